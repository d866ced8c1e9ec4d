//! A step in stages, between which values pass through the host.
//!
//! This is how one model runs on several devices. Each gets a single program with all of its ops,
//! so its stages share scratch memory, and a value that it needs again stays where it is.

use std::ops::Range;

use crate::{Error, Location, Op, Program, Result, Value, ValueInfo};

/// The ops between two [`Op::Exchange`]s, or between one and an end of the program.
#[derive(Clone, Debug)]
pub struct Stage {
    /// What the host supplies before them.
    pub inputs: Vec<Value>,
    /// Their places in [`Program::ops`].
    pub ops: Range<usize>,
    /// What the host gets back after them.
    pub outputs: Vec<Value>,
}

impl Program {
    /// Its stages, in order. A program without an [`Op::Exchange`] has one.
    pub fn stages(&self) -> Vec<Stage> {
        let (mut stages, mut inputs, mut start) = (vec![], self.inputs.clone(), 0);
        for (index, op) in self.ops.iter().enumerate() {
            if let Op::Exchange { sent, received } = op {
                let inputs = std::mem::replace(&mut inputs, received.clone());
                stages.push(Stage { inputs, ops: start..index, outputs: sent.clone() });
                start = index + 1;
            }
        }
        stages.push(Stage { inputs, ops: start..self.ops.len(), outputs: self.outputs.clone() });
        stages
    }

    /// A program of other ops over the same values. `locate` says where each of those lives now.
    pub fn with_ops(
        &self,
        inputs: Vec<Value>,
        ops: Vec<Op>,
        outputs: Vec<Value>,
        mut locate: impl FnMut(Value) -> Result<Location>,
    ) -> Result<Self> {
        let values = self.values.iter().enumerate();
        let values =
            values.map(|(index, it)| Ok(ValueInfo { location: locate(Value(index))?, ..*it }));
        let (precision, state_groups) = (self.precision, self.state_groups.clone());
        Ok(Self {
            precision,
            state_groups,
            values: values.collect::<Result<_>>()?,
            ops,
            inputs,
            outputs,
        })
    }
}

impl Stage {
    /// Checks that `inputs` has the rows of each of its inputs, given the step's `rows` of a value.
    pub fn check_inputs(
        &self,
        program: &Program,
        rows: impl Fn(&ValueInfo) -> usize,
        inputs: &[&[f32]],
    ) -> Result<()> {
        let lengths = self.inputs.iter().map(|&it| rows(&program[it]) * program[it].width);
        match lengths.eq(inputs.iter().map(|input| input.len())) {
            true => Ok(()),
            false => Err(Error::Input("these are not the inputs of the next stage".into())),
        }
    }
}

/// For each place in the lists of values that `list` picks from the stages, the size in bytes of the
/// largest that is ever there. Stages take turns with a buffer of that size.
pub fn largest_by_place(
    stages: &[Stage],
    list: impl Fn(&Stage) -> &[Value],
    bytes: impl Fn(Value) -> usize,
) -> Vec<usize> {
    let places = stages.iter().map(|stage| list(stage).len()).max().unwrap_or(0);
    let at = |place| stages.iter().filter_map(|it| list(it).get(place)).map(|&it| bytes(it)).max();
    (0..places).filter_map(at).collect()
}
