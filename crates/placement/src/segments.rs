//! Cuts each device's ops into segments, between which values pass through the host.
//!
//! A value is received just before the op that needs it, and sent as soon as that op's last operand
//! exists. What its device does after that, such as a shared expert, is then a segment of its own,
//! which runs while the receiver works.

use std::collections::{HashMap, HashSet};

use quantmill_graph::{Linear, Op, Program, Value};

use crate::assign::Assignment;

/// Consecutive ops of one device.
#[derive(Default)]
pub struct Segment {
    /// The place of its first op in the whole program.
    pub position: usize,
    pub inputs: Vec<Value>,
    pub ops: Vec<Op>,
    pub outputs: Vec<Value>,
    /// The places in `ops` of those whose weights are streamed. They come first, but for norms.
    pub streamed: Vec<usize>,
}

/// Where a value comes from, unless that is the host or a tensor.
#[derive(Clone, Copy)]
enum Origin<'a> {
    /// A piece of a device.
    Piece { device: usize, index: usize },
    /// A norm that each reader computes for itself.
    Norm(&'a Op),
}

struct Cutter<'a> {
    /// For each device, a piece for each of its ops: a segment of that op, after any norms.
    pieces: Vec<Vec<Segment>>,
    origins: HashMap<Value, Origin<'a>>,
    /// The values that each device has.
    present: Vec<HashSet<Value>>,
    /// The values that the host has, or will be sent.
    on_host: HashSet<Value>,
}

/// The segments of each of `devices` devices.
pub fn cut(program: &Program, assignments: &[Assignment], devices: usize) -> Vec<Vec<Segment>> {
    let mut cutter = Cutter {
        pieces: (0..devices).map(|_| vec![]).collect(),
        origins: HashMap::new(),
        present: vec![HashSet::new(); devices],
        on_host: program.inputs().iter().copied().collect(),
    };
    for (position, (op, &assignment)) in program.ops().iter().zip(assignments).enumerate() {
        cutter.add(position, op, assignment);
    }
    for output in program.outputs() {
        if let Some(&Origin::Piece { device, .. }) = cutter.origins.get(output)
            && let Some(last) = cutter.pieces[device].last_mut()
            && cutter.on_host.insert(*output)
        {
            last.outputs.push(*output);
        }
    }
    cutter.pieces.into_iter().map(join).collect()
}

impl<'a> Cutter<'a> {
    fn add(&mut self, position: usize, op: &'a Op, assignment: Assignment) {
        let (Assignment::On(device) | Assignment::Streamed(device)) = assignment else {
            self.origins.extend(op.writes().into_iter().map(|value| (value, Origin::Norm(op))));
            return;
        };
        let mut piece = Segment { position, ..Segment::default() };
        self.append(&mut piece, op, device);
        piece
            .streamed
            .extend((assignment == Assignment::Streamed(device)).then(|| piece.ops.len() - 1));
        (0..self.pieces.len()).for_each(|sender| self.send(sender, &piece.inputs));
        let origin = Origin::Piece { device, index: self.pieces[device].len() };
        self.origins.extend(op.writes().into_iter().map(|value| (value, origin)));
        self.pieces[device].push(piece);
    }

    /// Appends an op to a piece, after whatever brings its operands to the device.
    fn append(&mut self, piece: &mut Segment, op: &Op, device: usize) {
        for value in op.reads() {
            if self.present[device].insert(value) {
                match self.origins.get(&value) {
                    Some(&Origin::Norm(norm)) => self.append(piece, norm, device),
                    Some(Origin::Piece { .. }) => piece.inputs.push(value),
                    None => piece.inputs.extend(self.on_host.get(&value)),
                }
            }
        }
        self.present[device].extend(op.writes());
        piece.ops.push(op.clone());
    }

    /// Makes a device send those of `values` that it computes, all at once.
    fn send(&mut self, sender: usize, values: &[Value]) {
        let (mut unsent, mut last) = (vec![], 0);
        for &value in values {
            if let Some(&Origin::Piece { device, index }) = self.origins.get(&value)
                && device == sender
                && self.on_host.insert(value)
            {
                unsent.push(value);
                last = last.max(index);
            }
        }
        // If the device has to send something later anyway, that saves a cut.
        let later = &mut self.pieces[sender][last..];
        let index = later.iter().position(|piece| !piece.outputs.is_empty()).unwrap_or(0);
        later.get_mut(index).into_iter().for_each(|piece| piece.outputs.append(&mut unsent));
    }
}

/// Joins each piece to the one before it, unless something has to pass between them.
fn join(pieces: Vec<Segment>) -> Vec<Segment> {
    let mut segments: Vec<Segment> = vec![];
    for piece in pieces {
        match segments.last_mut() {
            Some(last) if last.can_take(&piece) => {
                last.streamed.extend(piece.streamed.iter().map(|index| last.ops.len() + index));
                last.ops.extend(piece.ops);
                last.outputs = piece.outputs;
            }
            _ => segments.push(piece),
        }
    }
    segments
}

impl Segment {
    /// Streamed weights start a segment, but those of projections that can be fused arrive together.
    fn can_take(&self, next: &Self) -> bool {
        let is_fused = || match (self.ops.last(), &next.ops[..]) {
            (Some(Op::Linear(last)), [Op::Linear(next)]) => {
                last.input == next.input
                    && self.streamed.last() == Some(&(self.ops.len() - 1))
                    && self.streamed.len() < Linear::MAX_PROJECTIONS
            }
            _ => false,
        };
        self.outputs.is_empty()
            && next.inputs.is_empty()
            && (next.streamed.is_empty() || is_fused())
    }
}
