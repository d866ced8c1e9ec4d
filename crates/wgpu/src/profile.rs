//! Times each dispatch with the device's own clock.
//!
//! Only the edges of a pass can be timed on every API, so each dispatch gets a pass of its own.
//! The gaps between them are therefore wider than in a plain step.

use quantmill_graph::{Error, KernelTime, Result};

use crate::gpu::{Gpu, Use};
use crate::launch::Dispatch;

/// Dispatches that one set of queries times.
const SET: usize = wgpu::QUERY_SET_MAX_QUERIES as usize / 2;
const PAIR_BYTES: usize = size_of::<[u64; 2]>();

pub struct Stopwatch {
    sets: Vec<wgpu::QuerySet>,
    ticks: wgpu::Buffer,
}

impl Stopwatch {
    pub fn new(gpu: &Gpu, dispatches: &[Dispatch]) -> Result<Self> {
        if !gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            let what = "a profile, since it has no timestamps".into();
            return Err(Error::Unsupported { device: gpu.id.clone(), what });
        }
        let set = |timed: &[Dispatch]| {
            let (ty, count) = (wgpu::QueryType::Timestamp, 2 * timed.len() as u32);
            gpu.device.create_query_set(&wgpu::QuerySetDescriptor { label: None, ty, count })
        };
        let ticks = gpu.buffer("timestamps", PAIR_BYTES * dispatches.len(), Use::Timestamps)?;
        Ok(Self { sets: dispatches.chunks(SET).map(set).collect(), ticks })
    }

    pub fn encode(&self, encoder: &mut wgpu::CommandEncoder, dispatches: &[Dispatch]) {
        for (index, (query_set, timed)) in self.sets.iter().zip(dispatches.chunks(SET)).enumerate()
        {
            for (dispatch, start) in timed.iter().zip((0..).step_by(2)) {
                let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                    query_set,
                    beginning_of_pass_write_index: Some(start),
                    end_of_pass_write_index: Some(start + 1),
                });
                dispatch.encode(&mut encoder.begin_compute_pass(&wgpu::ComputePassDescriptor {
                    label: None,
                    timestamp_writes,
                }));
            }
            let (queries, offset) = (0..2 * timed.len() as u32, index * SET * PAIR_BYTES);
            encoder.resolve_query_set(query_set, queries, &self.ticks, offset as u64);
        }
    }

    pub fn read(&self, gpu: &Gpu, dispatches: &[Dispatch]) -> Result<Vec<KernelTime>> {
        let mut ticks = vec![[0_u64; 2]; dispatches.len()];
        gpu.read(&self.ticks, 0, bytemuck::cast_slice_mut(&mut ticks))?;
        let tick_seconds = 1e-9 * f64::from(gpu.queue.get_timestamp_period());
        let between = |from: u64, to: u64| to.saturating_sub(from) as f64 * tick_seconds;
        let mut last_end = u64::MAX;
        let time = |(Dispatch { work, .. }, [start, end]): (&Dispatch, [u64; 2])| KernelTime {
            name: work.name.clone(),
            seconds: between(start, end),
            idle_seconds: between(std::mem::replace(&mut last_end, end), start),
            bytes: work.bytes,
            flops: work.flops,
        };
        Ok(dispatches.iter().zip(ticks).map(time).collect())
    }
}
