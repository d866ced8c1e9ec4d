//! Has the launches that write a matmul's input pack it too. kernels/prepack.cuh says how.
//!
//! Those launches are lowered before the matmul has chosen its panels, so the matmul fills in the
//! [`Prepack`] in their arguments.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Op, Result, Value};

use super::Lowering;
use super::gemm::Gemm;
use super::norm::NormKind;
use super::panels::{PanelFormat, Panels};
use crate::driver::Address;
use crate::layout::K_BLOCK_COLUMNS;

/// Mirrors `SQUARES_COLUMNS` in kernels/prepack.cuh.
const SQUARES_COLUMNS: usize = 128;

/// Mirrors `Prepack` in kernels/prepack.cuh. The default writes nothing.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Prepack {
    pub panels: Address,
    ranges: Address,
    norm_weight: Address,
    squares: Address,
    tokens: u32,
    reciprocal: u32,
    panel_gap: u32,
    skips_f32: u32,
}

/// A kernel that can prepack what it writes.
#[derive(Clone, Copy)]
pub struct Prepacker {
    /// Where the [`Prepack`] is in its arguments, in bytes.
    pub offset: usize,
    /// Whether it can also do its part of an RMS norm.
    pub takes_norm: bool,
}

/// A launch of a [`Prepacker`], which a later matmul may take up.
#[derive(Clone, Copy)]
pub struct Offer {
    launch: usize,
    /// Where it writes the rows in f32.
    rows: Address,
    kernel: Prepacker,
}

#[derive(Default)]
pub struct Offers {
    /// Those of the ops that are being lowered.
    recent: Vec<Offer>,
    of_value: HashMap<Value, Vec<Offer>>,
}

impl Lowering<'_> {
    /// Says that the last launch can prepack `rows`. So must any other that writes some of them.
    pub(super) fn offer_to_prepack(&mut self, rows: Address, kernel: Prepacker) {
        let launch = self.lowered.launches.len() - 1;
        self.offers.recent.push(Offer { launch, rows, kernel });
    }

    /// Files the offers that these ops have made under their values, since a buffer holds many in turn.
    pub(super) fn file_offers(&mut self, ops: &[Op]) -> Result<()> {
        let recent = std::mem::take(&mut self.offers.recent);
        for value in ops.iter().flat_map(Op::writes) {
            let address = self.value(value)?;
            let offers = recent.iter().copied().filter(|it| it.rows == address);
            self.offers.of_value.insert(value, offers.collect());
        }
        Ok(())
    }

    /// Has `value` prepacked as the input of these GEMMs, if that is possible. Only a matmul that
    /// `needs_no_pack`, not even to repair rows, can finish a norm.
    pub(super) fn prepack(
        &mut self,
        value: Value,
        gemms: &[Gemm],
        panels: Panels,
        needs_no_pack: bool,
    ) -> Option<Prepack> {
        let input = gemms[0].input;
        let (columns, is_normed) = (input.columns as usize, input.norm_weight != 0);
        let offers = self.offers.of_value.remove(&value)?;
        let Offer { launch: first, kernel, .. } = *offers.first()?;
        // An adapter reads the input in f32.
        let is_only_read =
            self.program.readers(value) == gemms.len() && !gemms.iter().any(Gemm::is_adapted);
        // Whether a row is scaled decides which of its elements are subnormal.
        let is_possible = !self.hardware.deterministic
            && (panels.format == PanelFormat::F16 || is_only_read)
            && columns.is_multiple_of(K_BLOCK_COLUMNS)
            && input.prologue.kind() == NormKind::None
            && input.row_weights == 0
            && (!is_normed || kernel.takes_norm && needs_no_pack);
        if !is_possible {
            return None;
        }
        let panels = Panels { format: PanelFormat::F16, ..panels };
        let squares = usize::from(is_normed) * panels.rows() * columns / SQUARES_COLUMNS;
        let prepack = Prepack {
            panels: self.temporary_since(first, panels.bytes(columns)),
            ranges: self.mailboxes(panels.rows()),
            norm_weight: input.norm_weight,
            squares: self.temporary_since(first, 4 * squares),
            tokens: panels.tokens as u32,
            reciprocal: (1_u64 << 32).div_ceil(panels.tokens as u64) as u32,
            panel_gap: ((panels.stages(columns) - 1) * panels.tokens) as u32,
            skips_f32: u32::from(is_only_read && !needs_no_pack),
        };
        for offer in offers {
            let args = &mut self.lowered.launches[offer.launch].args[offer.kernel.offset..];
            args[..size_of::<Prepack>()].copy_from_slice(bytemuck::bytes_of(&prepack));
        }
        Some(prepack)
    }
}
