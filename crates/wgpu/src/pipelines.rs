//! Compiles each variant of a kernel once, and keeps the driver's work on disk where it can.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use quantmill_graph::{Result, kernel_cache};
use rayon::prelude::*;

use crate::Options;
use crate::gpu::Gpu;
use crate::preprocess::{Binding, Source, preprocess};
use crate::shader::Shader;

/// The size of `Launch` in `common.wgsl`.
const IMMEDIATE_BYTES: u32 = 16;

pub struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    pub bindings: Vec<Binding>,
}

pub struct Pipelines {
    compiled: Mutex<HashMap<Shader, Arc<Pipeline>>>,
    cache: Option<(wgpu::PipelineCache, PathBuf)>,
    #[cfg(test)]
    broken_kernels: &'static [&'static str],
}

impl Pipelines {
    #[allow(unsafe_code)]
    pub fn new(gpu: &Gpu, adapter: &wgpu::AdapterInfo, options: &Options) -> Self {
        let cache_dir = options.cache_dir.as_deref();
        let offered = gpu.device.features().contains(wgpu::Features::PIPELINE_CACHE);
        let file = cache_dir.filter(|_| offered).zip(wgpu::util::pipeline_cache_key(adapter));
        let cache = file.map(|(folder, name)| folder.join(name)).map(|path| {
            let data = kernel_cache::read(&path);
            let descriptor = wgpu::PipelineCacheDescriptor {
                label: None,
                data: data.as_deref(),
                fallback: true,
            };
            // SAFETY: the checksum shows that this is what `get_data` gave for this adapter.
            (unsafe { gpu.device.create_pipeline_cache(&descriptor) }, path)
        });
        Self {
            compiled: Mutex::default(),
            cache,
            #[cfg(test)]
            broken_kernels: options.broken_kernels,
        }
    }

    /// The pipeline of each shader. New ones are compiled in parallel.
    pub fn get(&self, gpu: &Gpu, shaders: &[&Shader]) -> Result<Vec<Arc<Pipeline>>> {
        let new: HashSet<_> =
            shaders.iter().filter(|shader| !self.compiled().contains_key(shader)).collect();
        new.par_iter().try_for_each(|&&shader| -> Result<()> {
            let source = preprocess(shader).map_err(|problem| gpu.failed(problem))?;
            let pipeline = gpu.guard(shader.file, 0, || self.compile(gpu, shader.file, source))?;
            self.compiled().insert(shader.clone(), Arc::new(pipeline));
            Ok(())
        })?;
        if !new.is_empty()
            && let Some((cache, path)) = &self.cache
            && let Some(data) = cache.get_data()
        {
            // A cache that cannot be written only costs time at the next start.
            _ = kernel_cache::write(path, &data);
        }
        let compiled = self.compiled();
        Ok(shaders.iter().map(|shader| Arc::clone(&compiled[shader])).collect())
    }

    #[cfg(test)]
    pub fn shaders(&self) -> Vec<Shader> {
        self.compiled().keys().cloned().collect()
    }

    fn compiled(&self) -> MutexGuard<'_, HashMap<Shader, Arc<Pipeline>>> {
        self.compiled.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[allow(unsafe_code)]
    fn compile(
        &self,
        gpu: &Gpu,
        name: &str,
        Source { text, bindings }: Source,
    ) -> Result<Pipeline> {
        #[cfg(test)]
        let text = if self.broken_kernels.contains(&name) { "not WGSL".into() } else { text };
        let (device, label) = (&gpu.device, Some(name));
        let descriptor =
            wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(text.into()) };
        // SAFETY: kernels index only by shapes that the builder has checked and by batches that
        // `Program::validate` has checked. They clamp reads past an edge, and their loops are bounded.
        let module = unsafe {
            device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked())
        };
        let messages = pollster::block_on(module.get_compilation_info()).messages;
        if let Some(error) =
            messages.iter().find(|it| it.message_type == wgpu::CompilationMessageType::Error)
        {
            return Err(gpu.failed(&error.message));
        }
        let entry = |(binding, index): (&Binding, u32)| wgpu::BindGroupLayoutEntry {
            binding: index,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: !binding.writable },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let entries = &bindings.iter().zip(0..).map(entry).collect::<Vec<_>>();
        let layout =
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries });
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: IMMEDIATE_BYTES,
            })),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: self.cache.as_ref().map(|(cache, _)| cache),
        });
        Ok(Pipeline { pipeline, layout, bindings })
    }
}
