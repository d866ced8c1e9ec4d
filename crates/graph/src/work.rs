//! What a program costs in memory, traffic and arithmetic, read off its ops.

use crate::{Attention, Limits, Op, Program, Projection, Result, Rows, plan};

impl Program {
    /// Its attention ops, in order. Each has a KV cache.
    pub fn attention_ops(&self) -> impl Iterator<Item = &Attention> {
        self.ops.iter().filter_map(|op| match op {
            Op::Attention(op) => Some(op),
            _ => None,
        })
    }

    /// The most floats that one row of this kind has in any value, or within any op.
    pub fn widest_row(&self, rows: Rows) -> usize {
        let values = self.values.iter().filter(|info| info.rows == rows).map(|info| info.width);
        let within_experts = self.ops_over(rows).filter_map(|op| match op {
            Op::Experts(experts) => {
                let shape = experts.up.shape();
                Some(self.picks(op) * shape.rows.max(shape.columns))
            }
            _ => None,
        });
        values.chain(within_experts).max().unwrap_or(1)
    }

    /// About how much scratch memory a step within `limits` takes: the planner's buffers, and two
    /// of the widest row for a back end's staging.
    pub fn scratch_bytes(&self, limits: Limits) -> Result<usize> {
        let staging = 2 * size_of::<f32>() * limits.tokens * self.widest_row(Rows::Tokens);
        Ok(plan(&self.fused(), limits, usize::MAX)?.total_bytes().saturating_add(staging))
    }

    /// The bytes of weights that one step reads, if its tokens pick this many experts of each stack.
    pub fn weight_traffic(&self, distinct_experts: f64) -> f64 {
        let bytes = |projection: &Projection| {
            let stack = projection.shape().stack as f64;
            projection.weight.resident_bytes() as f64 * distinct_experts.clamp(1.0, stack) / stack
        };
        self.ops.iter().flat_map(Op::projections).map(bytes).sum()
    }

    /// The arithmetic of the matrix products for one row of this kind.
    pub fn matmul_flops(&self, rows: Rows) -> usize {
        let flops = |op: &Op| {
            let weights = op.projections().map(|each| each.shape().rows * each.shape().columns);
            2 * self.picks(op) * weights.sum::<usize>()
        };
        self.ops_over(rows).map(flops).sum()
    }

    fn ops_over(&self, rows: Rows) -> impl Iterator<Item = &Op> {
        self.ops.iter().filter(move |op| self.rows_of(op) == rows)
    }

    /// How many matrices of each of an op's stacks one row goes through.
    fn picks(&self, op: &Op) -> usize {
        if let Op::Experts(op) = op { self[op.selection.experts].width } else { 1 }
    }
}
