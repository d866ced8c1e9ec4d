//! Orders a step's segments and copies. One thread does it all, so it starts whatever a GPU can run
//! before it blocks, be that to wait or to run the host's own segment.

use std::collections::HashSet;

use quantmill_graph::Value;

use crate::segments::Segment;

/// Devices and segments are given by their indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Start {
        device: usize,
        segment: usize,
    },
    /// Waits for a segment, and keeps its outputs on the host.
    Finish {
        device: usize,
        segment: usize,
    },
    /// Starts to copy the weights that a segment streams.
    Copy {
        device: usize,
        segment: usize,
    },
    AwaitCopy {
        device: usize,
        segment: usize,
    },
    /// The host needs this value no longer.
    Release(Value),
}

/// One device's segments, and how far it has come with them.
pub struct Lane<'a> {
    segments: &'a [Segment],
    steps_in_flight: usize,
    started: usize,
    finished: usize,
}

struct Scheduler<'a> {
    lanes: Vec<Lane<'a>>,
    /// The sets of buffers for streamed weights.
    buffers: usize,
    on_host: HashSet<Value>,
    actions: Vec<Action>,
}

impl<'a> Lane<'a> {
    pub fn new(segments: &'a [Segment], steps_in_flight: usize) -> Self {
        Self { segments, steps_in_flight, started: 0, finished: 0 }
    }

    fn next(&self) -> Option<&'a Segment> {
        self.segments.get(self.started)
    }

    /// Its segments that stream weights.
    fn streaming(&self) -> Vec<usize> {
        (0..self.segments.len()).filter(|&it| !self.segments[it].streamed.is_empty()).collect()
    }
}

/// The actions of one step. The host has `inputs` at its start, and still has `outputs` at its end.
pub fn schedule(lanes: Vec<Lane>, buffers: usize, [inputs, outputs]: [&[Value]; 2]) -> Vec<Action> {
    let (devices, on_host) = (0..lanes.len(), inputs.iter().copied().collect());
    let mut scheduler = Scheduler { lanes, buffers, on_host, actions: vec![] };
    for device in devices.clone() {
        let first = scheduler.lanes[device].streaming().first().copied();
        scheduler.actions.extend(first.map(|segment| Action::Copy { device, segment }));
    }
    while let Some(device) = scheduler.next_device() {
        scheduler.start(device, outputs);
    }
    for device in devices {
        scheduler.finish(device, scheduler.lanes[device].started);
    }
    scheduler.actions
}

impl Scheduler<'_> {
    /// A device that can start a segment without blocking, or else the one with the earliest. All
    /// segments that the earliest depends on have been started.
    fn next_device(&self) -> Option<usize> {
        let waiting = self.lanes.iter().enumerate().filter_map(|(device, lane)| {
            let segment = lane.next()?;
            let has_inputs = segment.inputs.iter().all(|value| self.on_host.contains(value));
            Some((!(has_inputs && lane.steps_in_flight > 1), segment.position, device))
        });
        waiting.min().map(|(.., device)| device)
    }

    fn start(&mut self, device: usize, kept: &[Value]) {
        let Lane { segments, steps_in_flight, started: segment, .. } = self.lanes[device];
        let inputs = &segments[segment].inputs;
        for sender in 0..self.lanes.len() {
            let sends = |it: &Segment| it.outputs.iter().any(|value| inputs.contains(value));
            let last = self.lanes[sender].segments.iter().rposition(sends);
            self.finish(sender, last.map_or(0, |last| last + 1));
        }
        self.finish(device, (segment + 1).saturating_sub(steps_in_flight));

        let streaming = self.lanes[device].streaming();
        let turn = streaming.iter().position(|&it| it == segment);
        self.actions.extend(turn.map(|_| Action::AwaitCopy { device, segment }));
        self.actions.push(Action::Start { device, segment });
        self.lanes[device].started += 1;
        for &value in inputs.iter().filter(|value| !kept.contains(value)) {
            let mut unstarted = self.lanes.iter().flat_map(|lane| &lane.segments[lane.started..]);
            if !unstarted.any(|later| later.inputs.contains(&value)) {
                self.actions.push(Action::Release(value));
            }
        }
        // The next weights go to the set of buffers whose turn was longest ago.
        if let Some(next) = turn.map(|turn| turn + 1).filter(|&next| next < streaming.len()) {
            self.finish(device, next.checked_sub(self.buffers).map_or(0, |it| streaming[it] + 1));
            self.actions.push(Action::Copy { device, segment: streaming[next] });
        }
    }

    /// Waits until a device has finished its first `count` segments.
    fn finish(&mut self, device: usize, count: usize) {
        let lane = &mut self.lanes[device];
        for segment in lane.finished..count {
            self.actions.push(Action::Finish { device, segment });
            self.on_host.extend(&lane.segments[segment].outputs);
        }
        lane.finished = lane.finished.max(count);
    }
}

#[cfg(test)]
mod tests {
    use quantmill_graph::{
        Activation, Builder, Norm, Op, Precision, Program, Projection, Routing, Scoring, Tensor,
        TensorSpec, Weight,
    };
    use quantmill_quant::Shape;

    use super::*;
    use crate::assign::Assignment;
    use crate::segments::cut;

    const GPU: usize = 0;
    const HOST: usize = 1;

    /// Layers of a router, a shared expert of one matrix, and routed experts.
    fn mixtures(layers: usize) -> Program {
        let weight =
            |stack, rows| Projection::of(Weight::named("", Shape { stack, rows, columns: 32 }));
        let norm = Norm { weight: Tensor::named("", TensorSpec::floats(32)), epsilon: 1e-6 };
        let routing = Routing {
            scoring: Scoring::Softmax,
            top_k: 2,
            renormalise: true,
            selection_bias: None,
            scale: 1.0,
            expert_scales: None,
            groups: None,
        };
        let mut builder = Builder::new(Precision::Fast);
        let mut x = builder.input(32).unwrap();
        for _ in 0..layers {
            let normed = builder.norm(x, &norm).unwrap();
            let selection = builder.route(normed, &weight(1, 4), &routing).unwrap();
            let shared = builder.linear(normed, &weight(1, 32)).unwrap();
            let sum = builder.add(x, shared, 1.0).unwrap();
            let stacks = [(); 3].map(|()| weight(4, 32));
            let routed = builder.experts(normed, selection, stacks, Activation::Silu).unwrap();
            x = builder.add(sum, routed, 1.0).unwrap();
        }
        builder.output(x).unwrap();
        builder.finish()
    }

    /// The actions in words, with `g` for the GPU and `h` for the host.
    fn actions(layers: usize, experts: Assignment, buffers: usize) -> String {
        let program = mixtures(layers);
        let assignments = Vec::from_iter(program.ops().iter().map(|op| match op {
            Op::Norm { .. } => Assignment::WithItsReaders,
            Op::Experts(_) => experts,
            _ => Assignment::On(GPU),
        }));
        let segments = cut(&program, &assignments, 2);
        let lanes = vec![Lane::new(&segments[GPU], 2), Lane::new(&segments[HOST], 1)];
        let actions = schedule(lanes, buffers, [program.inputs(), program.outputs()]);
        let words = actions.into_iter().filter_map(|action| {
            let (verb, device, segment) = match action {
                Action::Start { device, segment } => ("start", device, segment),
                Action::Finish { device, segment } => ("finish", device, segment),
                Action::Copy { device, segment } => ("copy", device, segment),
                Action::AwaitCopy { device, segment } => ("await", device, segment),
                Action::Release(_) => return None,
            };
            Some(format!("{verb} {}{segment}", ["g", "h"][device]))
        });
        Vec::from_iter(words).join(", ")
    }

    #[test]
    fn the_shared_expert_is_started_before_the_host_runs_the_routed_ones() {
        assert_eq!(
            actions(2, Assignment::On(HOST), 0),
            "start g0, start g1, finish g0, start h0, finish h0, \
             start g2, finish g1, start g3, finish g2, start h1, finish h1, \
             start g4, finish g3, finish g4"
        );
    }

    #[test]
    fn weights_are_copied_while_a_segment_runs_and_never_to_buffers_in_use() {
        assert_eq!(
            actions(3, Assignment::Streamed(GPU), 2),
            "copy g1, start g0, await g1, start g1, copy g2, \
             finish g0, await g2, start g2, finish g1, copy g3, \
             await g3, start g3, finish g2, finish g3"
        );
        assert_eq!(
            actions(2, Assignment::Streamed(GPU), 1),
            "copy g1, start g0, await g1, start g1, finish g0, finish g1, copy g2, \
             await g2, start g2, finish g2"
        );
    }
}
