//! The codebooks of the formats that have one, as C++ for kernels/grid.cuh.

use std::collections::BTreeMap;

use quantmill_quant::{Format, Grid};

/// A larger grid would take longer to copy to shared memory than that saves, and is read through L1.
const MAX_SHARED_BYTES: usize = 8 << 10;

/// The name of a grid's type.
pub fn cpp_type(grid: &Grid) -> String {
    format!("Grid_{}_", grid.name)
}

/// The shared memory that a kernel takes for a grid, beside what it is launched with.
pub fn shared_bytes(grid: &Grid) -> usize {
    let bytes = grid.entries.len() * if grid.is_signed { grid.width } else { 4 };
    if bytes <= MAX_SHARED_BYTES { bytes } else { 0 }
}

/// Defines the types that `source` names.
pub fn definitions(source: &str) -> String {
    let grids = Format::ALL.iter().filter_map(|format| format.grid());
    let grids = BTreeMap::from_iter(grids.map(|grid| (cpp_type(grid), grid)));
    let named = grids.into_iter().filter(|(name, _)| source.contains(name));
    named.map(|(name, grid)| definition(&name, grid)).collect()
}

fn definition(name: &str, grid: &Grid) -> String {
    let words: Vec<u32> = match grid.is_signed {
        true => grid.magnitudes().map(u32::from_le_bytes).collect(),
        false => grid.entries.into(),
    };
    let (count, in_shared, zero) = (words.len(), shared_bytes(grid) > 0, grid.zero());
    let (lookups, high_bits, signed) = (grid.lookups(), grid.high_bits(), grid.is_signed);
    let list = Vec::from_iter(words.iter().map(|word| format!("{word:#x}"))).join(",");
    format!(
        "__device__ __align__(16) const unsigned {name}words[] = {{{list}}};\n\
         struct {name} {{\n\
           static constexpr int WORDS = {count}, LOOKUPS = {lookups}, HIGH_BITS = {high_bits};\n\
           static constexpr int ZERO = {zero};\n\
           static constexpr bool SIGNED = {signed}, IN_SHARED = {in_shared};\n\
           static __device__ const unsigned* words() {{ return {name}words; }}\n\
         }};\n"
    )
}
