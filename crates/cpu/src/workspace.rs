//! Memory that ops use within themselves, sized once for the largest op and batch.

use quantmill_graph::{Limits, Linear, Op, Program, Result};

use crate::memory::Memory;
use crate::ops::{attention, experts, image, product};

pub struct Workspace {
    /// One for each weight of a product.
    pub operands: [product::Operand; Linear::MAX_PROJECTIONS],
    /// Floats that pass between the stages of an op.
    pub stages: Memory,
    /// The cosines and sines of each row's position, which layers share.
    pub rotations: Memory,
    /// The address of the frequencies that this step's rotations were made from.
    pub rotated_by: Option<usize>,
    /// The runs of rows that an op's work is divided into.
    pub runs: Vec<product::Run>,
}

/// The least that each part of a workspace must hold.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    pub operand_bytes: usize,
    pub amount_floats: usize,
    pub stage_floats: usize,
    pub rotation_floats: usize,
    pub runs: usize,
}

impl Workspace {
    pub fn new(program: &Program, limits: Limits) -> Result<Self> {
        let needs = program.ops().iter().map(|op| {
            let rows = program.rows_of(op).limit(limits);
            let rank = op.loras().map(|(lora, _)| lora.rank).max().unwrap_or(0);
            match op {
                Op::Linear(op) => product::needs(rows, program[op.input].width, rank),
                Op::Attention(op) => attention::needs(&op.layer, limits),
                Op::Route(op) => experts::route_needs(op, rows, rank),
                Op::Experts(op) => {
                    experts::mix_needs(op, size([rows, program[op.selection.weights].width]), rank)
                }
                Op::Image(op) => image::needs(program, op, rows),
                _ => Needs::default(),
            }
        });
        let most = |part: fn(Needs) -> usize| needs.clone().map(part).max().unwrap_or(0);
        let reserve = |bytes| Memory::zeroed("the scratch of a step", bytes);
        let operand = || -> Result<_> {
            let input = reserve(most(|needs| needs.operand_bytes))?;
            let amounts = reserve(most(|needs| needs.amount_floats).saturating_mul(4))?;
            Ok(product::Operand { input, amounts })
        };
        Ok(Self {
            operands: [operand()?, operand()?, operand()?],
            stages: reserve(most(|needs| needs.stage_floats).saturating_mul(4))?,
            rotations: reserve(most(|needs| needs.rotation_floats).saturating_mul(4))?,
            rotated_by: None,
            runs: Vec::with_capacity(most(|needs| needs.runs)),
        })
    }

    pub fn poison(&mut self) {
        let operands = self.operands.iter_mut().flat_map(|it| [&mut it.input, &mut it.amounts]);
        for memory in operands.chain([&mut self.stages, &mut self.rotations]) {
            memory.as_mut_slice().fill(u8::MAX);
        }
    }
}

/// A product of sizes, or `usize::MAX`, which no allocation will satisfy.
pub fn size<const N: usize>(factors: [usize; N]) -> usize {
    factors.into_iter().fold(1, usize::saturating_mul)
}
