//! Routing, and the experts that it selects.

use quantmill_quant::Shape;

use super::{Builder, check_projection, check_vector};
use crate::{
    Activation, Element, Error, ExpertGroups, ExpertSelection, Experts, Op, Projection, Result,
    Route, Routing, Value,
};

impl Builder {
    /// Selects the top-k experts for each row. The router has one row for each expert.
    pub fn route(
        &mut self,
        input: Value,
        router: &Projection,
        routing: &Routing,
    ) -> Result<ExpertSelection> {
        const OP: &str = "route";
        let (rows, width) = self.shape(OP, input)?;
        let (count, top_k) = (router.shape().rows, routing.top_k);
        check_projection(OP, router, Shape::matrix(count, width))?;
        check_vector(OP, "the selection bias", routing.selection_bias.as_ref(), count)?;
        check_vector(OP, "the experts' scales", routing.expert_scales.as_ref(), count)?;
        let max = Routing::MAX_EXPERTS;
        ensure!(count <= max, OP, "{count} experts are more than {max}");
        let max = count.min(Routing::MAX_TOP_K);
        ensure!((1..=max).contains(&top_k), OP, "top-k is {top_k}, not from 1 to {max}");
        if let Some(groups @ ExpertGroups { count: runs, kept, ranked_by }) = routing.groups {
            let fits = runs <= Routing::MAX_GROUPS
                && count.is_multiple_of(runs)
                && kept <= runs
                && kept * (count / runs) >= top_k
                && (1..=2.min(count / runs)).contains(&ranked_by);
            ensure!(fits, OP, "{top_k} of {count} experts cannot be selected in {groups:?}");
        }

        let experts = self.value(rows, top_k, Element::U32);
        let selection = ExpertSelection { experts, weights: self.floats(rows, top_k) };
        let (router, routing) = (router.clone(), routing.clone());
        let op = Route { input, norm: None, router, routing, selection };
        self.push(Op::Route(op), selection)
    }

    /// Runs the experts of a [`Builder::route`]. The stacks are gate, up and down.
    pub fn experts(
        &mut self,
        input: Value,
        selection: ExpertSelection,
        stacks: [Projection; 3],
        activation: Activation,
    ) -> Result<Value> {
        let [gate, up, down] = stacks;
        self.push_experts(input, selection, Some(gate), [up, down], activation)
    }

    /// The same for experts without a gate. The stacks are up and down.
    pub fn ungated_experts(
        &mut self,
        input: Value,
        selection: ExpertSelection,
        stacks: [Projection; 2],
        activation: Activation,
    ) -> Result<Value> {
        ensure!(activation != Activation::ClampedSwiglu, "experts", "{activation:?} needs a gate");
        self.push_experts(input, selection, None, stacks, activation)
    }

    fn push_experts(
        &mut self,
        input: Value,
        selection: ExpertSelection,
        gate: Option<Projection>,
        [up, down]: [Projection; 2],
        activation: Activation,
    ) -> Result<Value> {
        const OP: &str = "experts";
        let (rows, width) = self.shape(OP, input)?;
        let route = self.program.ops.iter().rev().find_map(|op| match op {
            Op::Route(route) if op.writes() == [selection.experts, selection.weights] => {
                Some(route)
            }
            _ => None,
        });
        let stack = route.map_or(0, |route| route.router.shape().rows);
        let routed = stack > 0 && self.program[selection.weights].rows == rows;
        ensure!(routed, OP, "the selection does not come from routing these rows");
        let activated = gate.as_ref().unwrap_or(&up);
        let hidden = activated.shape().rows;
        check_projection(OP, activated, Shape { stack, rows: hidden, columns: width })?;
        check_projection(OP, &up, activated.shape())?;
        check_projection(OP, &down, Shape { stack, rows: width, columns: hidden })?;
        let (first, second) = (&activated.weight, &up.weight);
        ensure!(first.format() == second.format(), OP, "{first:?} and {second:?} differ in format");

        let output = self.floats(rows, width);
        let (norm, residual) = (None, None);
        let column_orders = [None, None];
        let mut op = Experts {
            input,
            norm,
            selection,
            gate,
            up,
            down,
            column_orders,
            activation,
            residual,
            output,
        };
        op.follow_column_orders()?;
        for (order, columns) in op.column_orders.iter().zip([width, hidden]) {
            check_vector(OP, "the column orders", order.as_ref(), stack * columns)?;
        }
        self.push(Op::Experts(op), output)
    }
}
