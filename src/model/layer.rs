//! A decoder layer, of the target or of a drafter: a mixer and an FFN, each in a frame of norms and scalars.

use super::LayerSides;
use super::attention::Attention;
use super::batch::Spans;
use super::conv::BlockConv;
use super::delta::DeltaNet;
use super::experts::Experts;
use super::ffn::GatedFfn;
use super::layer_inputs::InputGate;
use super::loader::Loader;
use super::recorder::{Destination, Recorder};
use super::rotations::Rotations;
use crate::Result;
use crate::backend::{Activations, Buffer, Side, Span, Weights};
use crate::weights::{FfnWeights, FrameWeights, LayerWeights, MixerWeights};

pub(super) struct Layer {
    mixer_frame: Frame,
    mixer: Mixer,
    ffn_frame: Frame,
    ffn: Ffn,
    input_gate: Option<InputGate>,
    output_scale: f32,
}

#[allow(clippy::large_enum_variant)]
enum Mixer {
    Attention(Attention),
    Delta(DeltaNet),
}

enum Ffn {
    Dense(GatedFfn),
    Experts(Box<Experts>),
}

impl Layer {
    /// See [`Attention::load`] for `kv_owner`.
    pub fn load(
        loader: &mut Loader,
        weights: LayerWeights,
        sides: LayerSides,
        rotations: &mut Rotations,
        kv_owner: Option<&Attention>,
    ) -> Result<Self> {
        let (mixer_side, mixer) = match weights.mixer {
            MixerWeights::Attention(mixer) => {
                let attention = Attention::load(loader, sides.mixer, mixer, rotations, kv_owner)?;
                (attention.side, Mixer::Attention(attention))
            }
            MixerWeights::Delta(mixer) => (sides.mixer, Mixer::Delta(DeltaNet::load(loader, sides.mixer, mixer)?)),
        };
        Ok(Self {
            mixer,
            ffn: match weights.ffn {
                FfnWeights::Dense(ffn) => Ffn::Dense(GatedFfn::load(loader, sides.ffn, ffn)?),
                FfnWeights::Experts(ffn) => Ffn::Experts(Box::new(Experts::load(loader, sides.ffn, ffn)?)),
            },
            mixer_frame: Frame::load(loader, mixer_side, weights.mixer_frame)?,
            ffn_frame: Frame::load(loader, sides.ffn, weights.ffn_frame)?,
            input_gate: weights.input_gate.map(|gate| InputGate::load(loader, sides.ffn, gate)).transpose()?,
            output_scale: weights.output_scale,
        })
    }

    pub fn attention(&self) -> Option<&Attention> {
        match &self.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::Delta(_) => None,
        }
    }

    pub fn delta_net(&self) -> Option<(&DeltaNet, Side)> {
        match &self.mixer {
            Mixer::Attention(_) => None,
            Mixer::Delta(net) => Some((net, self.mixer_frame.side)),
        }
    }

    /// For an attention layer whose output nobody reads: caches the rows' keys and values, and does nothing else.
    pub fn remember(&self, recorder: &mut Recorder, spans: Spans) {
        if let Some(attention) = self.attention() {
            let normed = recorder.norm(self.mixer_frame.norm, &attention.inputs());
            attention.remember(recorder, normed, spans);
        }
    }

    /// `place` is the layer's index and the number of layers.
    pub fn forward(&self, recorder: &mut Recorder, spans: Spans, place: (usize, usize)) {
        let (frame, batch) = (&self.mixer_frame, spans.full);
        match &self.mixer {
            Mixer::Attention(attention) => {
                let (input, destination) = frame.enter(recorder, &attention.inputs(), batch);
                attention.forward(recorder, input, spans, destination);
            }
            Mixer::Delta(net) => {
                let (input, destination) = frame.enter(recorder, &net.inputs, batch);
                net.forward(recorder, input, batch, destination);
            }
        }
        frame.leave(recorder, batch);

        let frame = &self.ffn_frame;
        match &self.ffn {
            Ffn::Dense(dense) => {
                let (input, destination) = frame.enter(recorder, &dense.inputs, batch);
                dense.forward(recorder, input, destination);
            }
            Ffn::Experts(experts) => {
                let (input, destination) = frame.enter(recorder, &experts.inputs(), batch);
                experts.forward(recorder, input, destination);
            }
        }
        frame.leave(recorder, batch);
        self.input_gate.iter().for_each(|gate| gate.forward(recorder, place));
        recorder.scale(recorder.scratch().residual, recorder.hidden, self.output_scale);
    }
}

/// See [`FrameWeights`].
struct Frame {
    side: Side,
    norm: Buffer,
    conv: Option<BlockConv>,
    post_norm: Option<Buffer>,
    scale: f32,
}

impl Frame {
    fn load(loader: &mut Loader, side: Side, weights: FrameWeights) -> Result<Self> {
        Ok(Self {
            side,
            norm: loader.constant(side, &weights.norm)?,
            conv: weights.conv.map(|conv| BlockConv::load(loader, side, conv)).transpose()?,
            post_norm: loader.optional_constant(side, weights.post_norm.as_deref())?,
            scale: weights.scale,
        })
    }

    /// Whether the sublayer's last product can be added to the residual stream as it is.
    fn adds_directly(&self) -> bool {
        self.conv.is_none() && self.post_norm.is_none() && self.scale == 1.0
    }

    /// Gives the sublayer its input for `readers`, and the place for its output.
    fn enter(&self, recorder: &mut Recorder, readers: &[Weights], batch: Span) -> (Activations, Destination) {
        recorder.move_to(self.side);
        let (input, scratch) = match &self.conv {
            Some(conv) => (conv.before(recorder, self.norm, readers, batch), recorder.scratch()),
            None => (recorder.norm(self.norm, readers), recorder.scratch()),
        };
        (
            input,
            if self.adds_directly() { Destination::Add(scratch.residual) } else { Destination::Set(scratch.update) },
        )
    }

    /// Brings the sublayer's output into the residual stream, unless it is there already.
    fn leave(&self, recorder: &mut Recorder, batch: Span) {
        if self.adds_directly() {
            return;
        }
        let (update, residual) = (recorder.scratch().update, recorder.scratch().residual);
        let update = self.post_norm.map_or(update, |weight| recorder.norm_floats(update, weight));
        match &self.conv {
            Some(conv) => {
                recorder.scale(update, recorder.hidden, self.scale);
                conv.after(recorder, update, batch);
            }
            None => recorder.add(residual, self.scale, update),
        }
    }
}
