# From the repository's root: docker build --file deploy/Dockerfile --tag quantmill .

FROM rust:1.94-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN cargo build --release --locked --package quantmill-cli --no-default-features --features cmf,cuda

# NVIDIA's run-time compiler. The driver comes from the node; for CUDA 12, take nvidia-cuda-nvrtc-cu12.
FROM python:3.12-slim-bookworm AS nvrtc
ARG NVRTC=nvidia-cuda-nvrtc==13.2.86
RUN pip install --no-cache-dir --prefix /opt/nvrtc "$NVRTC"

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 65532 --group 65532 /cache
COPY --from=nvrtc /opt/nvrtc /opt/nvrtc
COPY --from=build /source/target/release/quantmill /usr/local/bin/
# Downloaded models and compiled kernels both go to /cache. GKE mounts the driver's libraries under
# /usr/local/nvidia, and leaves it to the image to look there.
ENV QUANTMILL_NVRTC=/opt/nvrtc \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    HF_HOME=/cache/huggingface \
    XDG_CACHE_HOME=/cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["quantmill"]
