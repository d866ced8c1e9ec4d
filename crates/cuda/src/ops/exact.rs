//! Products in exact precision: one plain kernel for each projection, then the ending.

use bytemuck::{Pod, Zeroable};
use quantmill_quant::Format;

use super::linear::{Ending, Input, Product, Projection};
use super::rows::Partials;
use super::{Extent, Header, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;
use crate::layout::Codec;

const WARPS: usize = 4;
/// Rows that share one decoding of the weights. Picks cannot, since their experts differ.
const DENSE_TOKENS: usize = 4;
const MOST_GRID_ROWS: usize = 65_535;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: Header,
    input: Input,
    projection: Projection,
    experts: Address,
    picks: u32,
    picks_per_input: u32,
}

/// Makes each row of the output one pick of one expert.
#[derive(Clone, Copy)]
pub struct Picks {
    pub experts: Address,
    pub top_k: usize,
    /// How many picks read each row of the input.
    pub per_input: usize,
}

pub fn kernel(format: Format, tokens: usize) -> Kernel {
    Kernel::new::<Args>("matmul_exact", WARPS)
        .define("FORMAT", Codec::of(format).cpp_type())
        .define("TOKENS", tokens)
}

impl Lowering<'_> {
    pub(super) fn exact_product(
        &mut self,
        product: &Product,
        picks: Option<Picks>,
        extent: Extent,
    ) {
        let tokens = if picks.is_some() { 1 } else { DENSE_TOKENS };
        let Picks { experts, top_k, per_input } =
            picks.unwrap_or(Picks { experts: 0, top_k: 1, per_input: 1 });
        let rows = extent.rows * top_k;
        if !matches!(product.ending, Ending::Separate) {
            let (bare, operands) =
                product.unfinished(self.temporary(4 * rows * product.rows()), rows);
            self.exact_product(&bare, picks, extent);
            return self.finish(
                &operands,
                product.ending,
                Partials { picks: top_k, ..Partials::WHOLE },
                extent,
            );
        }
        for part in &product.parts {
            let args = Args {
                header: extent.header,
                input: product.input,
                projection: part.projection(),
                experts,
                picks: top_k as u32,
                picks_per_input: per_input as u32,
            };
            let grid = [
                part.matrix.strips().div_ceil(WARPS),
                rows.div_ceil(tokens).min(MOST_GRID_ROWS),
                1,
            ];
            self.launch(kernel(part.format, tokens), grid, args);
        }
    }
}
