//! Products in exact precision: one plain kernel for each projection, then the ending.

use bytemuck::{Pod, Zeroable};
use quantmill_quant::Format;

use super::linear::{Ending, Input, Product, Projection};
use super::low_rank::Jobs;
use super::rows::Partials;
use super::{Extent, Header, Lowering};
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
    jobs: Jobs,
}

pub fn kernel(format: Format, tokens: usize) -> Kernel {
    Kernel::new::<Args>("matmul_exact", WARPS)
        .define("FORMAT", Codec::of(format).cpp_type())
        .define("TOKENS", tokens)
}

impl Lowering<'_> {
    /// The jobs must have no places of their own.
    pub(super) fn exact_product(&mut self, product: &Product, jobs: Jobs, extent: Extent) {
        let tokens = if jobs.experts == 0 { DENSE_TOKENS } else { 1 };
        let rows = extent.rows * jobs.picks as usize;
        if !matches!(product.ending, Ending::Separate) || product.is_adapted() {
            let bare = product.unfinished(self.temporary(4 * rows * product.rows()), rows);
            self.exact_product(&bare, jobs, extent);
            return self.complete(product, &bare, Partials::WHOLE, jobs, extent);
        }
        for part in &product.parts {
            let (header, projection) = (extent.header, part.projection());
            let args = Args { header, input: product.input, projection, jobs };
            let grid = [
                part.matrix.strips().div_ceil(WARPS),
                rows.div_ceil(tokens).min(MOST_GRID_ROWS),
                1,
            ];
            self.launch(kernel(part.format, tokens), grid, args);
        }
    }
}
