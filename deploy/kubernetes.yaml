# Stateless replicas with a GPU each. docs/server.md says what the cluster must have.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: quantmill
spec:
  # The autoscaler sets the count of replicas.
  selector:
    matchLabels: {app: quantmill}
  strategy:
    # One at a time, since a cluster seldom has a GPU to spare.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app: quantmill}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      # Above --drain-delay and --drain-timeout together.
      terminationGracePeriodSeconds: 300
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: quantmill
          # Your own build of deploy/Dockerfile.
          image: quantmill:0.2.0
          args:
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --device=cuda
            - --host=0.0.0.0
            - --drain-delay=15
            - --drain-timeout=270
          env:
            - name: QUANTMILL_API_KEY
              valueFrom:
                secretKeyRef: {name: quantmill, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: quantmill, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {nvidia.com/gpu: "1"}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
          # The port opens once the model is ready. This allows half an hour for a first download.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 2
          # After a lost GPU, /health fails until the container is restarted.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: quantmill-cache}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: quantmill-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: quantmill
spec:
  selector: {app: quantmill}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: quantmill
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: quantmill}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: quantmill
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: quantmill}
  minReplicas: 2
  maxReplicas: 8
  # An empty queue alone does not mean that a replica can go, so the running answers count too.
  metrics:
    - type: Pods
      pods:
        metric: {name: "vllm:num_requests_waiting"}
        target: {type: AverageValue, averageValue: "4"}
    - type: Pods
      pods:
        metric: {name: "vllm:num_requests_running"}
        target: {type: AverageValue, averageValue: "24"}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600}
