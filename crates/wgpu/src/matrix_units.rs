//! Whether an adapter that offers cooperative matrices has hardware that is worth using for them.
//!
//! AMD's own drivers offer them on every card, but only RDNA3 and later have them. wgpu offers them
//! on Intel Macs, but only Apple's GPUs from the M1 on have them. Intel's discrete cards before Xe2
//! have them, but are slower with them, and older Adrenos lack them. llama.cpp draws the same
//! lines.

#![allow(unsafe_code, reason = "the APIs beneath wgpu are asked directly")]

#[cfg(target_vendor = "apple")]
pub fn are_usable(adapter: &wgpu::Adapter) -> bool {
    use objc2_metal::{MTLDevice, MTLGPUFamily};

    // SAFETY: nothing is destroyed through it.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() };
    adapter.is_some_and(|adapter| adapter.raw_device().supportsFamily(MTLGPUFamily::Apple7))
}

#[cfg(not(target_vendor = "apple"))]
pub fn are_usable(adapter: &wgpu::Adapter) -> bool {
    vulkan::Card::of(adapter).is_some_and(vulkan::Card::has_usable_matrices)
}

/// Apple does not say.
#[cfg(target_vendor = "apple")]
pub fn multiprocessors(_: &wgpu::Adapter) -> Option<usize> {
    None
}

/// How many multiprocessors share the matrix units' work. Only NVIDIA's cards are asked.
#[cfg(not(target_vendor = "apple"))]
pub fn multiprocessors(adapter: &wgpu::Adapter) -> Option<usize> {
    vulkan::Card::of(adapter).map(|card| card.multiprocessors as usize).filter(|&count| count > 0)
}

#[cfg(not(target_vendor = "apple"))]
mod vulkan {
    use ash::vk::{self, DriverId};

    const AMD: u32 = 0x1002;
    const INTEL: u32 = 0x8086;
    const QUALCOMM: u32 = 0x5143;

    /// Vulkan does not name a card's generation, so it is inferred from these properties.
    #[derive(Clone, Copy, Debug, Default)]
    pub struct Card {
        vendor: u32,
        driver: DriverId,
        integrated: bool,
        narrowest_subgroup: u32,
        /// Whether packed int8 dot products are accelerated: signed by signed, and by unsigned.
        signed_dots: bool,
        mixed_dots: bool,
        float8: bool,
        matrix_conversion: bool,
        pub multiprocessors: u32,
    }

    impl Card {
        pub fn of(adapter: &wgpu::Adapter) -> Option<Self> {
            let info = adapter.get_info();
            // SAFETY: nothing is destroyed through it.
            let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
            let (instance, device) =
                (adapter.shared_instance(), adapter.physical_device_capabilities());
            let version = instance.instance_api_version().min(device.properties().api_version);
            if version < vk::API_VERSION_1_2 {
                return None;
            }
            let mut driver = vk::PhysicalDeviceDriverProperties::default();
            let mut dots = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
            let mut counts = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
            let mut query = vk::PhysicalDeviceProperties2::default().push_next(&mut driver);
            if device.supports_extension(ash::khr::shader_integer_dot_product::NAME) {
                query = query.push_next(&mut dots);
            }
            if device.supports_extension(ash::nv::shader_sm_builtins::NAME) {
                query = query.push_next(&mut counts);
            }
            let (instance, raw) = (instance.raw_instance(), adapter.raw_physical_device());
            // SAFETY: the device is this instance's, and knows the call and these structures.
            unsafe { instance.get_physical_device_properties2(raw, &mut query) };
            Some(Self {
                vendor: info.vendor,
                driver: driver.driver_id,
                integrated: info.device_type == wgpu::DeviceType::IntegratedGpu,
                narrowest_subgroup: info.subgroup_min_size,
                signed_dots: dots.integer_dot_product4x8_bit_packed_signed_accelerated != 0,
                mixed_dots: dots.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated
                    != 0,
                float8: device.supports_extension(c"VK_EXT_shader_float8"),
                matrix_conversion: device
                    .supports_extension(c"VK_QCOM_cooperative_matrix_conversion"),
                multiprocessors: counts.shader_sm_count,
            })
        }

        pub fn has_usable_matrices(self) -> bool {
            match (self.vendor, self.driver) {
                // RDNA has subgroups of 32. Mixed dots came with RDNA3, and float8 with RDNA4.
                (AMD, DriverId::AMD_PROPRIETARY | DriverId::AMD_OPEN_SOURCE) => {
                    self.narrowest_subgroup == 32 && (self.mixed_dots || self.float8)
                }
                // Xe2 dropped subgroups of 8. Before it, only integrated Xe on Windows gains.
                (INTEL, driver) => {
                    let on_windows = driver == DriverId::INTEL_PROPRIETARY_WINDOWS;
                    self.narrowest_subgroup == 16
                        || self.signed_dots && self.integrated && on_windows
                }
                // This extension came with the matrix units.
                (QUALCOMM, _) => self.matrix_conversion,
                _ => true,
            }
        }
    }

    #[test]
    fn only_cards_that_gain_from_matrices_use_them() {
        let card = |vendor, driver, narrowest_subgroup| Card {
            vendor,
            driver,
            narrowest_subgroup,
            signed_dots: true,
            ..Card::default()
        };
        let rdna2 = card(AMD, DriverId::AMD_PROPRIETARY, 32);
        let xe = card(INTEL, DriverId::INTEL_PROPRIETARY_WINDOWS, 8);
        let mesa_xe = card(INTEL, DriverId::INTEL_OPEN_SOURCE_MESA, 8);
        let adreno = card(QUALCOMM, DriverId::QUALCOMM_PROPRIETARY, 64);
        for (name, card, usable) in [
            ("GCN", Card { narrowest_subgroup: 64, mixed_dots: true, ..rdna2 }, false),
            ("RDNA2", rdna2, false),
            ("RDNA2, AMDVLK", Card { driver: DriverId::AMD_OPEN_SOURCE, ..rdna2 }, false),
            ("RDNA3", Card { mixed_dots: true, ..rdna2 }, true),
            ("RDNA4", Card { float8: true, ..rdna2 }, true),
            ("RADV, which reports truly", Card { driver: DriverId::MESA_RADV, ..rdna2 }, true),
            ("Arc A770", xe, false),
            ("integrated Xe, Windows", Card { integrated: true, ..xe }, true),
            ("integrated Xe, Mesa", Card { integrated: true, ..mesa_xe }, false),
            ("Xe2", Card { narrowest_subgroup: 16, ..mesa_xe }, true),
            ("older Adreno", adreno, false),
            ("newer Adreno", Card { matrix_conversion: true, ..adreno }, true),
            ("NVIDIA", card(0x10de, DriverId::NVIDIA_PROPRIETARY, 32), true),
        ] {
            assert_eq!(card.has_usable_matrices(), usable, "{name}");
        }
    }
}
