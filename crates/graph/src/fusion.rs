//! Operator fusion. It fills the optional prologue and epilogue slots of ops, so that a decoder
//! layer takes five launches.
//!
//! RMS norms are folded into the ops that read them. All other fusion is between adjacent ops.
//!
//! A few more pairs of ops are left for each back end to fuse where that pays: see
//! [`Op::may_fuse_with`].

use crate::{
    Affine, Convolution, Epilogue, Experts, ImageOp, Linear, Location, Norm, Op, Program, Route,
    Value,
};

impl Program {
    /// The same computation in fewer ops. Values keep their indices; those fused away go unused.
    pub fn fused(&self) -> Self {
        let readers = Readers::count(self);
        let mut ops: Vec<Op> = Vec::with_capacity(self.ops.len());
        for op in &self.ops {
            if !ops.last_mut().is_some_and(|last| absorb(last, op, &readers)) {
                ops.push(op.clone());
            }
        }
        let mut fused = Self { ops, ..self.clone() };
        fused.fold_norms();
        fused
    }

    /// Moves each norm into the ops that read it, if all of them have the slot.
    fn fold_norms(&mut self) {
        for index in (0..self.ops.len()).rev() {
            let Op::Norm { input, norm, output } = self.ops[index].clone() else { continue };
            if self.escapes(output) || norm.weight.spec().len != self[input].width {
                continue;
            }
            let later = self.ops[index + 1..].iter_mut();
            let slots: Option<Vec<_>> = later
                .filter(|op| op.reads().contains(&output))
                .map(|op| norm_slot(op, output))
                .collect();
            let Some(slots) = slots else { continue };
            for (operand, slot) in slots {
                (*operand, *slot) = (input, Some(norm.clone()));
            }
            self.ops.remove(index);
        }
    }

    /// How many operands of ops the value is, and one more if anything outside the program sees it. A
    /// back end that fuses all its readers with the op before need not write it.
    pub fn readers(&self, value: Value) -> usize {
        let reads = self.ops.iter().flat_map(Op::reads).filter(|&read| read == value);
        reads.count() + usize::from(self.escapes(value))
    }

    /// Whether anything outside the program sees the value.
    fn escapes(&self, value: Value) -> bool {
        self.outputs.contains(&value) || matches!(self[value].location, Location::Tensor(_))
    }
}

impl Op {
    /// Whether a back end may run this op and the next in one kernel: a norm as the prologue of a
    /// linear op, or an elementwise op as its epilogue. The planner then keeps the operands of the
    /// first apart from the results of the second.
    pub fn may_fuse_with(&self, next: &Self) -> bool {
        match (self, next) {
            (
                Self::PostNorm { output, .. } | Self::LayerNorm { output, .. },
                Self::Linear(next),
            ) => next.input == *output,
            (
                Self::Linear(Linear { epilogue: Epilogue::Separate(outputs), .. }),
                &(Self::Activate { input, .. } | Self::Affine(Affine { input, .. })),
            ) => *outputs == [input],
            _ => false,
        }
    }
}

/// How often each value is read, the host counting as a reader.
struct Readers(Vec<usize>);

impl Readers {
    fn count(program: &Program) -> Self {
        let escaping = |index| usize::from(program.escapes(Value(index)));
        let mut counts: Vec<_> = (0..program.values.len()).map(escaping).collect();
        for value in program.ops.iter().flat_map(Op::reads) {
            counts[value.0] += 1;
        }
        Self(counts)
    }

    fn only_one(&self, value: Value) -> bool {
        self.0[value.0] == 1
    }
}

/// Makes `last` do the work of `next` too, if it has a slot for it.
fn absorb(last: &mut Op, next: &Op, readers: &Readers) -> bool {
    match (last, next) {
        (Op::Image(last), Op::Image(next)) => absorb_into_image_op(last, next, readers),
        (Op::Linear(last), _) => absorb_into_linear(last, next, readers),
        (Op::Experts(last), &Op::Add { branch, residual, output })
            if last.residual.is_none() && last.output == branch && readers.only_one(branch) =>
        {
            (last.residual, last.output) = (Some(residual), output);
            true
        }
        _ => false,
    }
}

fn absorb_into_linear(last: &mut Linear, next: &Op, readers: &Readers) -> bool {
    let Epilogue::Separate(outputs) = &mut last.epilogue else { return false };
    let private = outputs.iter().all(|&output| readers.only_one(output));
    match *next {
        Op::Linear(Linear {
            input,
            norm: None,
            ref projections,
            epilogue: Epilogue::Separate(ref more),
        }) if input == last.input
            && last.norm.is_none()
            && outputs.len() + more.len() <= Linear::MAX_PROJECTIONS =>
        {
            outputs.extend(more);
            last.projections.extend_from_slice(projections);
        }
        Op::Gate { gate, up, up_offset: 0, activation, output }
            if private
                && *outputs == [gate, up]
                && last.projections[0].shape() == last.projections[1].shape()
                && last.projections[0].weight.format() == last.projections[1].weight.format() =>
        {
            last.epilogue = Epilogue::Gate { activation, output };
        }
        Op::Add { branch, residual, output } if private && *outputs == [branch] => {
            last.epilogue = Epilogue::Add { residual, output };
        }
        _ => return false,
    }
    true
}

fn absorb_into_image_op(last: &mut ImageOp, next: &ImageOp, readers: &Readers) -> bool {
    match (&mut *last, next) {
        (ImageOp::Activate { input, activation, output }, ImageOp::Convolution(next))
            if next.input == *output
                && next.activation.is_identity()
                && readers.only_one(*output) =>
        {
            let (input, activation) = (*input, activation.clone());
            *last = ImageOp::Convolution(Convolution { input, activation, ..next.clone() });
        }
        (ImageOp::Convolution(last), &ImageOp::Add { first, second, output })
            if last.residual.is_none()
                && [first, second].contains(&last.output)
                && readers.only_one(last.output) =>
        {
            let other = if first == last.output { second } else { first };
            (last.residual, last.output) = (Some(other), output);
        }
        (ImageOp::Convolution(last), &ImageOp::Statistics { input, output })
            if last.statistics.is_none() && input == last.output =>
        {
            last.statistics = Some(output);
        }
        _ => return false,
    }
    true
}

/// The input operand and the empty norm slot of `op`, if `value` is that input and none of its
/// other operands.
fn norm_slot(op: &mut Op, value: Value) -> Option<(&mut Value, &mut Option<Norm>)> {
    let read_once = op.reads().iter().filter(|&&read| read == value).count() == 1;
    match op {
        Op::Linear(Linear { input, norm, .. })
        | Op::Route(Route { input, norm, .. })
        | Op::Experts(Experts { input, norm, column_orders: [None, _], .. })
            if read_once && *input == value && norm.is_none() =>
        {
            Some((input, norm))
        }
        _ => None,
    }
}
