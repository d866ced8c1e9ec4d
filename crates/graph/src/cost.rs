//! What a program costs in memory, traffic and arithmetic, read off its ops.

use crate::{Limits, Op, Program, Result, Rows, plan};

impl Program {
    /// The width of the widest row in this row space, among all values and ops' intermediates.
    pub fn widest_row(&self, rows: Rows) -> usize {
        let values = self.values.iter().filter(|info| info.rows == rows).map(|info| info.width);
        let within_experts = self.ops_over(rows).filter_map(|op| match op {
            Op::Experts(experts) => {
                let shape = experts.up.shape();
                Some(self.matrices_per_row(op) * shape.rows.max(shape.columns))
            }
            _ => None,
        });
        values.chain(within_experts).max().unwrap_or(1)
    }

    /// An estimate of the scratch memory of a step within `limits`: the planner's buffers, plus the
    /// back end's own. Those are two staging buffers of the widest row, or what experts take.
    pub fn scratch_bytes(&self, limits: Limits) -> Result<usize> {
        let widths = [Rows::Tokens, Rows::Text, Rows::Patches].map(|rows| self.widest_row(rows));
        let staging = 2 * size_of::<f32>() * limits.tokens * widths.into_iter().fold(0, usize::max);
        let staging =
            self.ops.iter().map(|op| self.expert_bytes(op, limits)).fold(staging, usize::max);
        Ok(plan(&self.fused(), limits, usize::MAX)?.total_bytes().saturating_add(staging))
    }

    /// The temporaries of a grouped GEMM. It pads each expert's rows to whole tiles, and keeps the
    /// inputs of both its stages as f16, and their results as f32.
    fn expert_bytes(&self, op: &Op, limits: Limits) -> usize {
        let Op::Experts(experts) = op else { return 0 };
        let shape = experts.up.shape();
        let assignments = self.rows_of(op).limit(limits) * self.matrices_per_row(op);
        let each = assignments / shape.stack;
        let tile_rows = (2 * each).min(64).max(each / 2).next_power_of_two().clamp(8, 128);
        let rows = assignments + shape.stack.min(assignments) * tile_rows;
        rows * (2 + 4) * (shape.rows + shape.columns)
    }

    /// The bytes of weights that one step reads, if its tokens select this many distinct experts in
    /// each layer.
    pub fn weight_traffic(&self, distinct_experts: f64) -> f64 {
        let bytes = |op: &Op| {
            let share = match op {
                Op::Experts(op) => {
                    let stack = op.up.shape().stack as f64;
                    distinct_experts.clamp(1.0, stack) / stack
                }
                _ => 1.0,
            };
            share * op.projections().map(|each| each.weight.resident_bytes()).sum::<usize>() as f64
        };
        self.ops.iter().map(bytes).sum()
    }

    /// The floating-point operations of all matmuls, for one row of this row space.
    pub fn matmul_flops(&self, rows: Rows) -> usize {
        let flops = |op: &Op| {
            let weights = op.projections().map(|each| each.shape().rows * each.shape().columns);
            2 * self.matrices_per_row(op) * weights.sum::<usize>()
        };
        self.ops_over(rows).map(flops).sum()
    }

    fn ops_over(&self, rows: Rows) -> impl Iterator<Item = &Op> {
        self.ops.iter().filter(move |op| self.rows_of(op) == rows)
    }

    /// How many matrices of each of an op's stacks one row goes through.
    fn matrices_per_row(&self, op: &Op) -> usize {
        match op {
            Op::Experts(op) => self[op.selection.experts].width,
            Op::HeadLinear { projection, .. } => projection.shape().stack,
            _ => 1,
        }
    }
}
