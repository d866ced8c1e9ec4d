//! The adapters of this machine, and the families of kernels that each can run.

use std::fmt;

use wgpu::{CooperativeScalarType, DeviceType, Features};

use crate::matrix_units;

const APPLE_SUBGROUP: u32 = 32;

/// wgpu can link DXC into the binary on this target alone.
const HAS_STATIC_DXC: bool =
    cfg!(all(feature = "static-dxc", windows, target_arch = "x86_64", target_env = "msvc"));

/// What to do about having no adapter.
pub const NO_ADAPTER_CURE: &str = if cfg!(windows) && !HAS_STATIC_DXC {
    "install its driver; without Vulkan, DX12 also needs dxcompiler.dll, 1.8.2502 or later, from \
     https://github.com/microsoft/DirectXShaderCompiler/releases, beside this program or on PATH"
} else {
    "install its driver, and on Linux libvulkan1"
};

/// A GPU as one graphics API sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Adapter {
    /// What [`crate::Wgpu::open`] takes.
    pub index: usize,
    /// The hardware's own name.
    pub name: String,
    /// `vulkan`, `metal` or `dx12`.
    pub backend: String,
    /// Whether the processor emulates it.
    pub software: bool,
    /// Whether it has memory of its own.
    pub discrete: bool,
}

impl Adapter {
    pub(crate) fn describe(index: usize, adapter: &wgpu::Adapter) -> Self {
        let info = adapter.get_info();
        Self {
            index,
            name: info.name,
            backend: info.backend.to_string(),
            software: info.device_type == DeviceType::Cpu,
            discrete: info.device_type == DeviceType::DiscreteGpu,
        }
    }
}

pub fn enumerate() -> Vec<wgpu::Adapter> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.flags = wgpu::InstanceFlags::empty();
    // Left to choose, wgpu falls back on FXC, which rejects the kernels' barriers. This way DX12
    // lists no adapter where there is no DXC.
    descriptor.backend_options.dx12.shader_compiler = match HAS_STATIC_DXC {
        true => wgpu::Dx12Compiler::StaticDxc,
        false => wgpu::Dx12Compiler::default_dynamic_dxc(),
    };
    let instance = wgpu::Instance::new(descriptor);
    pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all()))
}

/// A family of kernels, given by the optional features that it uses.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub subgroups: bool,
    pub matrices: Option<CoopMatrices>,
}

/// Square cooperative matrices of f16, with f32 accumulators.
#[derive(Clone, Copy, Debug)]
pub struct CoopMatrices {
    pub side: usize,
    /// The narrowest and the widest subgroup that a kernel may be given.
    pub widths: [usize; 2],
}

impl Path {
    const MATRIX_FEATURES: Features =
        Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16);

    pub fn best(adapter: &wgpu::Adapter) -> Self {
        let (info, features) = (adapter.get_info(), adapter.features());
        let subgroups = features.contains(Features::SUBGROUP);
        let shapes = adapter.cooperative_matrix_properties().into_iter().filter(|shape| {
            (shape.ab_type, shape.cr_type)
                == (CooperativeScalarType::F16, CooperativeScalarType::F32)
                && [shape.n_size, shape.k_size] == [shape.m_size; 2]
        });
        // Metal reports the range of every GPU that it has ever run on.
        let widths = match info.name.starts_with("Apple") {
            true => [APPLE_SUBGROUP; 2],
            false => [info.subgroup_min_size, info.subgroup_max_size],
        };
        let side =
            shapes.map(|shape| shape.m_size as usize).filter(|side| [8, 16].contains(side)).max();
        let offered = subgroups && features.contains(Self::MATRIX_FEATURES);
        let side = side.filter(|_| offered && matrix_units::are_usable(adapter));
        let widths = widths.map(|width| width as usize);
        Self { subgroups, matrices: side.map(|side| CoopMatrices { side, widths }) }
    }

    pub fn features(self) -> Features {
        let wanted = |wanted: bool, features| if wanted { features } else { Features::empty() };
        wanted(self.subgroups, Features::SUBGROUP)
            | wanted(self.matrices.is_some(), Self::MATRIX_FEATURES)
    }

    /// The most rows in a query tile of prefill attention.
    pub fn query_tile_rows(self) -> usize {
        self.matrices.map_or(32, |matrices| 8 * matrices.side)
    }

    /// The path with one feature fewer.
    pub fn lesser(&self) -> Option<Self> {
        self.subgroups.then_some(Self { subgroups: self.matrices.is_some(), matrices: None })
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.matrices {
            Some(CoopMatrices { side, .. }) => write!(f, "matrices-{side}x{side}"),
            None => f.write_str(if self.subgroups { "subgroups" } else { "portable" }),
        }
    }
}
