//! A launch as an op describes it, and as it is dispatched.

use std::ops::Range;
use std::sync::Arc;

use quantmill_graph::Result;
use wgpu::Buffer;

use crate::Wgpu;
use crate::pipelines::Pipeline;
use crate::shader::{Constant, Constants, Shader};

/// What a launch does, for profiles and for keeping submissions short.
#[derive(Clone, Default)]
pub struct Work {
    pub name: String,
    pub bytes: usize,
    pub flops: usize,
}

/// One kernel over a one-dimensional grid of workgroups.
#[derive(Clone)]
pub struct Launch {
    shader: Shader,
    /// Each variable's buffer, and the bytes of it that are bound.
    buffers: Vec<(String, Buffer, Range<usize>)>,
    groups: usize,
    dynamic_count: usize,
    rows: [u32; 2],
    work: Work,
    /// The buffer and the width of its results, if its kernel includes `stage_results.wgsl`.
    stageable: Option<(Buffer, usize)>,
}

impl Launch {
    pub fn new(file: &'static str, threads: usize) -> Self {
        let shader = Shader { file, constants: Constants::default().with("THREADS", threads) };
        let work = Work { name: file.into(), ..Work::default() };
        Self {
            shader,
            buffers: vec![],
            groups: 1,
            dynamic_count: 1,
            rows: [0, u32::MAX],
            work,
            stageable: None,
        }
    }

    pub fn shader(&self) -> &Shader {
        &self.shader
    }

    pub fn with(mut self, name: &'static str, value: impl Into<Constant>) -> Self {
        self.shader.constants = self.shader.constants.with(name, value);
        self
    }

    pub fn and(mut self, constants: &Constants) -> Self {
        self.shader.constants = self.shader.constants.and(constants);
        self
    }

    /// Offers a buffer to the variable of this name, if the variant declares it.
    pub fn bind(self, name: impl Into<String>, buffer: &Buffer) -> Self {
        self.bind_range(name, buffer, 0..buffer.size() as usize)
    }

    pub fn bind_range(
        mut self,
        name: impl Into<String>,
        buffer: &Buffer,
        bytes: Range<usize>,
    ) -> Self {
        self.buffers.push((name.into(), buffer.clone(), bytes));
        self
    }

    /// Changes the bytes of a buffer that are bound, wherever it is offered.
    pub fn rebind(&mut self, buffer: &Buffer, bytes: Range<usize>) {
        for (.., bound) in self.buffers.iter_mut().filter(|(_, offered, _)| offered == buffer) {
            bound.clone_from(&bytes);
        }
    }

    pub fn bind_some(self, name: impl Into<String>, buffer: Option<&Buffer>) -> Self {
        match buffer {
            Some(buffer) => self.bind(name, buffer),
            None => self,
        }
    }

    /// The buffers that it offers.
    pub fn bound(&self) -> impl Iterator<Item = &Buffer> {
        self.buffers.iter().map(|(_, buffer, _)| buffer)
    }

    /// Says that it computes all of these rows, and would stage them too if `STAGES` were set.
    pub fn offer_staging(self, output: &Buffer, width: usize) -> Self {
        Self { stageable: Some((output.clone(), width)), ..self }
    }

    pub fn can_stage(&self, input: &Buffer, width: usize) -> bool {
        self.stageable.as_ref().is_some_and(|it| (&it.0, it.1) == (input, width))
    }

    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Sets `launch.dynamic_count`: see `common.wgsl`.
    pub fn dynamic_count(self, dynamic_count: usize) -> Self {
        Self { dynamic_count, ..self }
    }

    /// Restricts a launch to a range of rows.
    pub fn rows(self, rows: &Range<usize>) -> Self {
        Self { rows: [rows.start as u32, rows.end as u32], ..self }
    }

    pub fn work(mut self, detail: impl std::fmt::Display, bytes: usize, flops: usize) -> Self {
        self.work = Work { name: format!("{} {detail}", self.shader.file), bytes, flops };
        self
    }
}

/// Some workgroups of a launch, ready to be encoded.
pub struct Dispatch {
    pipeline: Arc<Pipeline>,
    bind_group: wgpu::BindGroup,
    groups: Range<u32>,
    dynamic_count: u32,
    rows: [u32; 2],
    pub work: Work,
}

impl Dispatch {
    /// Compiles and binds launches, and cuts up any that is too wide or too long for one dispatch.
    pub fn prepare(device: &Wgpu, launches: &[Launch]) -> Result<Vec<Self>> {
        let gpu = &*device.gpu;
        let shaders: Vec<_> = launches.iter().map(|launch| &launch.shader).collect();
        let mut dispatches = vec![];
        for (launch, pipeline) in launches.iter().zip(device.pipelines.get(gpu, &shaders)?) {
            let entries = pipeline.bindings.iter().zip(0..).map(|(wanted, binding)| {
                let offered = launch.buffers.iter().find(|(name, ..)| *name == wanted.name);
                let missing =
                    || gpu.failed(format!("{} has no `{}`", launch.work.name, wanted.name));
                let (_, buffer, bytes) = offered.ok_or_else(missing)?;
                let (offset, size) =
                    (bytes.start as u64, wgpu::BufferSize::new(bytes.len() as u64));
                let resource =
                    wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size });
                Ok(wgpu::BindGroupEntry { binding, resource })
            });
            let bind_group = gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: Some(launch.shader.file),
                layout: &pipeline.layout,
                entries: &entries.collect::<Result<Vec<_>>>()?,
            });

            let Work { name, bytes, flops } = &launch.work;
            let by_width =
                launch.groups.div_ceil(gpu.limits.max_compute_workgroups_per_dimension as usize);
            let cuts = by_width.max(flops.div_ceil(device.submission_flops)).min(launch.groups);
            let bound = |cut: usize| (launch.groups * cut / cuts) as u32;
            dispatches.extend((0..cuts).map(|cut| Self {
                pipeline: Arc::clone(&pipeline),
                bind_group: bind_group.clone(),
                groups: bound(cut)..bound(cut + 1),
                dynamic_count: launch.dynamic_count as u32,
                rows: launch.rows,
                work: Work { name: name.clone(), bytes: bytes / cuts, flops: flops / cuts },
            }));
        }
        Ok(dispatches)
    }

    pub fn encode(&self, pass: &mut wgpu::ComputePass) {
        pass.set_pipeline(&self.pipeline.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.set_immediates(
            0,
            bytemuck::cast_slice(&[[self.groups.start, self.dynamic_count], self.rows]),
        );
        pass.dispatch_workgroups(self.groups.len() as u32, 1, 1);
    }
}
