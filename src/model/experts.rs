//! A feed-forward sublayer with a mixture of experts.

use smallvec::SmallVec;

use super::ffn::GatedFfn;
use super::linear::Linear;
use super::loader::Loader;
use super::recorder::{Destination, Recorder};
use super::scratch::Scratch;
use crate::Result;
use crate::backend::{
    Activations, Buffer, Combine, ExpertMatMul, Formula, Op, Operand, Route, Routing, RowWise, SharedExpert, Side,
    Weights,
};
use crate::weights::{ExpertWeights, Join, SharedExpertWeights};

pub(super) struct Experts {
    router: Linear,
    chosen: usize,
    routed: GatedFfn,
    /// For gate, up and down: a row for each expert.
    biases: [Option<Buffer>; 3],
    /// A row for each expert, which has its scale in every column.
    scales: Option<Buffer>,
    /// The expert that serves every token.
    shared: Option<(GatedFfn, Join<Weights, Buffer>)>,
}

impl Experts {
    pub fn load(loader: &mut Loader, side: Side, weights: ExpertWeights) -> Result<Self> {
        let (widths, experts) = (&mut loader.footprint.widths, weights.router.matrix.rows);
        let (inner, hidden) = (weights.chosen * weights.gate[0].rows, weights.down[0].rows);
        widths.fit([inner.max(hidden), inner, weights.chosen * hidden, experts], inner);
        widths.experts = widths.experts.max(experts);
        widths.chosen_experts = widths.chosen_experts.max(weights.chosen);
        let inputs = [loader.stack(side, weights.gate)?, loader.stack(side, weights.up)?];
        let scale_rows =
            |scales: Vec<f32>| scales.into_iter().flat_map(|scale| vec![scale; hidden]).collect::<Vec<_>>();
        let mut biases = [None; 3];
        for (buffer, values) in biases.iter_mut().zip(weights.biases.into_iter().flatten()) {
            *buffer = Some(loader.constant(side, &values)?);
        }
        Ok(Self {
            router: Linear::load(loader, side, weights.router)?,
            chosen: weights.chosen,
            routed: GatedFfn { inputs, activation: weights.activation, down: loader.stack(side, weights.down)? },
            biases,
            scales: loader.optional_constant(side, weights.scales.map(scale_rows).as_deref())?,
            shared: weights.shared.map(|shared| load_shared(loader, side, shared)).transpose()?,
        })
    }

    /// The matrices that may read the sublayer's input.
    pub fn inputs(&self) -> SmallVec<[Weights; 6]> {
        let mut all: SmallVec<_> = self.routed.inputs.into_iter().chain([self.router.weights]).collect();
        all.extend(self.shared.iter().flat_map(|(ffn, _)| ffn.inputs));
        if let Some((_, Join::Gated(gate))) = self.shared {
            all.push(gate);
        }
        all
    }

    pub fn forward(&self, recorder: &mut Recorder, input: Activations, destination: Destination) {
        let Scratch { projected: [spare, .., scores], update, .. } = *recorder.scratch();
        match &self.shared {
            None => {
                self.router.forward(recorder, input, Destination::Set(scores));
                let routing = self.route(recorder, scores);
                self.combine(recorder, input, routing, None, destination);
            }
            // In this order, the router's and the shared expert's operations can run side by side.
            Some((shared, Join::Gated(gate))) => {
                self.router.forward(recorder, input, Destination::Set(scores));
                let inner = shared.inner(recorder, input);
                let routing = self.route(recorder, scores);
                recorder.project(shared.down, inner, update);
                recorder.project(*gate, input, scores);
                self.combine(
                    recorder,
                    input,
                    routing,
                    Some(SharedExpert { values: update, gate: scores }),
                    destination,
                );
            }
            Some((shared, Join::Normed { router_input, routed_input, routed_output, shared_output })) => {
                shared.forward(recorder, input, Destination::Set(update));
                let input = recorder.norm(*router_input, &[self.router.weights]);
                self.router.forward(recorder, input, Destination::Set(scores));
                let routing = self.route(recorder, scores);
                let input = recorder.norm(*routed_input, &self.routed.inputs);
                self.combine(recorder, input, routing, None, Destination::Set(spare));
                let shared = recorder.norm_floats(update, *shared_output);
                recorder.deliver(shared, destination);
                let routed = recorder.norm_floats(spare, *routed_output);
                recorder.add(destination.buffer(), 1.0, routed);
            }
        }
    }

    fn route(&self, recorder: &mut Recorder, logits: Buffer) -> Routing {
        let (buffer, experts) = (recorder.scratch().routing, self.router.weights.shape.rows);
        let routing = Routing { buffer, rows: recorder.rows, experts, chosen: self.chosen };
        recorder.push(Op::Route(Route { logits, routing }));
        routing
    }

    /// Runs the chosen experts, and adds up their outputs.
    fn combine(
        &self,
        recorder: &mut Recorder,
        input: Activations,
        routing: Routing,
        shared: Option<SharedExpert>,
        destination: Destination,
    ) {
        let ([gate, up, routed, _], rows) = (recorder.scratch().projected, recorder.rows * self.chosen);
        let by_expert = |recorder: &mut Recorder, values, width, formula, table: Option<Buffer>| {
            if let Some(table) = table {
                let operand = Some(Operand { by_expert: Some(routing), ..Operand::rows(table, width) });
                recorder.push(Op::RowWise(RowWise { values, rows, width, formula, operand }));
            }
        };
        let project = |recorder: &mut Recorder, weights: Weights, bias, (input, input_per_choice), output| {
            recorder.push(Op::ExpertMatMul(ExpertMatMul { weights, input, input_per_choice, routing, output }));
            by_expert(recorder, output, weights.shape.rows, Formula::ADD, bias);
        };
        project(recorder, self.routed.inputs[0], self.biases[0], (input, false), gate);
        project(recorder, self.routed.inputs[1], self.biases[1], (input, false), up);
        let inner = self.routed.activate(recorder, rows);
        project(recorder, self.routed.down, self.biases[2], (inner, true), routed);
        let (width, output, accumulate) = (recorder.hidden, destination.buffer(), destination.accumulates());
        by_expert(recorder, routed, width, Formula::Product, self.scales);
        recorder.push(Op::Combine(Combine { routed, routing, shared, width, accumulate, output }));
    }
}

fn load_shared(
    loader: &mut Loader,
    side: Side,
    weights: SharedExpertWeights,
) -> Result<(GatedFfn, Join<Weights, Buffer>)> {
    let ffn = GatedFfn::load(loader, side, weights.ffn)?;
    let join = match weights.join {
        Join::Gated(gate) => Join::Gated(loader.matrix(side, gate)?),
        Join::Normed { router_input, routed_input, routed_output, shared_output } => Join::Normed {
            router_input: loader.constant(side, &router_input)?,
            routed_input: loader.constant(side, &routed_input)?,
            routed_output: loader.constant(side, &routed_output)?,
            shared_output: loader.constant(side, &shared_output)?,
        },
    };
    Ok((ffn, join))
}
