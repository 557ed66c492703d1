//! The operations that work on a row at a time.

use super::{Emitted, GROUP_ELEMENTS, Lowering, NONE, arguments, per_item, per_quad};
use crate::backend::vulkan::kernel::Kernel;
use crate::backend::vulkan::schedule::WORD_WORK;
use crate::backend::{BlockConv, Formula, LayerNorm, Norm, RowWise, Scatter, SwiGlu};

impl Lowering<'_> {
    pub(super) fn norm(&mut self, op: &Norm) {
        let &Norm { rows, width, eps, .. } = op;
        let sources = op.gather.map(|span| self.pass.words(span));
        self.fits("gathered rows", rows, sources.map_or(rows, <[_]>::len));
        let sources = sources.map(|sources| &sources[..rows.min(sources.len())]);
        self.loops("a norm", width / 64);
        let Emitted { values, quantized, quantize } = self.activations(op.output);
        let inputs = self.buffer(op.input);
        let (weight, normalise) = (op.weight.map_or(inputs, |weight| self.buffer(weight)), op.weight.is_some());
        let gather = sources.map_or(NONE, |sources| self.tabulate(sources));
        let slices = self.tuning.norm_slices(rows, width.div_ceil(GROUP_ELEMENTS));
        self.dispatch(
            Kernel::Norm,
            arguments::Norm { values, quantized, inputs, weight, quantize, width, slices, gather, normalise, eps },
            (rows * slices, (width + 2 * width / slices) * WORD_WORK),
        );
    }

    pub(super) fn layer_norm(&mut self, op: &LayerNorm) {
        let &LayerNorm { rows, width, counted, eps, .. } = op;
        self.loops("a layer norm", width / 64);
        let Emitted { values, quantized, quantize } = self.activations(op.output);
        let [inputs, weight, bias] = [op.input, op.weight, op.bias].map(|buffer| self.buffer(buffer));
        let arguments = arguments::LayerNorm { values, quantized, inputs, weight, bias, quantize, width, counted, eps };
        self.dispatch(Kernel::LayerNorm, arguments, (rows, 6 * width * WORD_WORK));
    }

    pub(super) fn swiglu(&mut self, op: &SwiGlu) {
        let &SwiGlu { rows, width, .. } = op;
        let Emitted { values, quantized, quantize } = self.activations(op.output);
        let [gate, up] = [op.gate, op.up].map(|buffer| self.buffer(buffer));
        let arguments = arguments::SwiGlu { values, quantized, gate, up, quantize, rows, width };
        self.dispatch(Kernel::SwiGlu, arguments, per_quad(rows * width, 2));
    }

    pub(super) fn row_wise(&mut self, op: &RowWise) {
        let &RowWise { rows, width, operand, .. } = op;
        let (formula, [first, second]) = match op.formula {
            Formula::Sum { of_x, of_y } => (0, [of_x, of_y]),
            Formula::Product => (1, [0.0; 2]),
            Formula::SoftCap { cap } => (2, [cap, 2.0 / cap]),
            Formula::GeGlu => (3, Formula::GELU_TERMS),
            Formula::ClampedSwiGlu { steepness, limit } => (4, [steepness, limit]),
            Formula::Gelu => (5, Formula::GELU_TERMS),
            Formula::ExactGelu => (6, [0.0; 2]),
        };
        let (values, routing) = (self.buffer(op.values), operand.and_then(|it| it.by_expert));
        self.fits("a routing's choices", rows, routing.map_or(rows, |routing| routing.rows * routing.chosen));
        let arguments = arguments::RowWise {
            values,
            // A binding that is not used still needs a buffer.
            operand: operand.map_or(values, |it| self.buffer(it.buffer)),
            routing: routing.map_or(values, |routing| self.buffer(routing.buffer)),
            rows,
            width,
            formula,
            first,
            second,
            has_operand: operand.is_some(),
            offset: operand.map_or(0, |it| it.offset),
            stride: operand.map_or(0, |it| it.stride),
            by_expert: routing.is_some(),
        };
        self.dispatch(Kernel::RowWise, arguments, per_item(rows * width, 3));
    }

    pub(super) fn scatter(&mut self, op: &Scatter) {
        let (&Scatter { width, stride, offset, .. }, targets) = (op, self.pass.words(op.targets));
        let outputs = self.buffer(op.output);
        let (rows, targets) = (targets.len(), self.tabulate(targets));
        let inputs = self.buffer(op.input);
        let arguments = arguments::Scatter { outputs, inputs, rows, width, targets, stride, offset };
        self.dispatch(Kernel::Scatter, arguments, per_item(rows * width, 2));
    }

    pub(super) fn block_conv(&mut self, op: &BlockConv) {
        let &BlockConv { side, taps, group_size, width, accumulate, .. } = op;
        let (rows, row_map) = (self.pass.rows(op.batch), self.batch(op.batch).row_map);
        self.loops("a block convolution", taps);
        let Emitted { values, quantized, quantize } = self.activations(op.output);
        let inputs = self.buffer(op.input);
        let base = self.buffer(op.base);
        let delta = self.buffer(op.delta);
        let arguments = arguments::BlockConv {
            values,
            quantized,
            inputs,
            base,
            delta,
            quantize,
            row_map,
            rows,
            width,
            side,
            taps,
            group_size,
            accumulate,
        };
        self.dispatch(Kernel::BlockConv, arguments, per_quad(rows * width, 3 * taps));
    }
}
