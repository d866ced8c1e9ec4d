//! How much of an adapter's memory this process may use. wgpu does not say, but each API does.

#![allow(unsafe_code, reason = "the APIs beneath wgpu are asked directly")]

use wgpu::hal::api;

/// In bytes.
#[derive(Clone, Copy)]
pub struct Budget {
    allowed: u64,
    used: u64,
}

impl Budget {
    /// The budget at this moment. Other processes can change it.
    pub fn of(adapter: &wgpu::Adapter) -> Option<Self> {
        match adapter.get_info().backend {
            #[cfg(not(target_vendor = "apple"))]
            wgpu::Backend::Vulkan => vulkan(adapter),
            #[cfg(target_vendor = "apple")]
            wgpu::Backend::Metal => metal(adapter),
            #[cfg(windows)]
            wgpu::Backend::Dx12 => dx12(adapter),
            _ => None,
        }
    }

    pub fn free(self) -> usize {
        self.allowed.saturating_sub(self.used).try_into().unwrap_or(usize::MAX)
    }
}

/// The budget of the largest device-local heap.
#[cfg(not(target_vendor = "apple"))]
fn vulkan(adapter: &wgpu::Adapter) -> Option<Budget> {
    use ash::vk;

    // SAFETY: nothing is destroyed through it.
    let adapter = unsafe { adapter.as_hal::<api::Vulkan>() }?;
    let (instance, device) = (adapter.shared_instance(), adapter.physical_device_capabilities());
    let version = instance.instance_api_version().min(device.properties().api_version);
    if version < vk::API_VERSION_1_1 || !device.supports_extension(ash::ext::memory_budget::NAME) {
        return None;
    }
    let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
    let (instance, device) = (instance.raw_instance(), adapter.raw_physical_device());
    // SAFETY: the device is this instance's, and has both the call and the extension.
    unsafe { instance.get_physical_device_memory_properties2(device, &mut query) };
    let properties = query.memory_properties;
    let heaps = properties.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (heap, _) = local.max_by_key(|(_, heap)| heap.size)?;
    Some(Budget { allowed: budgets.heap_budget[heap], used: budgets.heap_usage[heap] })
}

#[cfg(target_vendor = "apple")]
fn metal(adapter: &wgpu::Adapter) -> Option<Budget> {
    use objc2_metal::MTLDevice;

    // SAFETY: nothing is destroyed through it.
    let adapter = unsafe { adapter.as_hal::<api::Metal>() }?;
    let device = adapter.raw_device();
    let used = device.currentAllocatedSize() as u64;
    Some(Budget { allowed: device.recommendedMaxWorkingSetSize(), used })
}

#[cfg(windows)]
fn dx12(adapter: &wgpu::Adapter) -> Option<Budget> {
    // SAFETY: nothing is destroyed through it.
    let adapter = unsafe { adapter.as_hal::<api::Dx12>() }?;
    // The default group of segments is the one local to the adapter.
    let info = adapter.raw_adapter().query_video_memory_info(Default::default()).ok()?;
    Some(Budget { allowed: info.Budget, used: info.CurrentUsage })
}
