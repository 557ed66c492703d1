//! The operations that work on a row at a time.

use super::{Lowering, NONE, extent, float, per_item};
use crate::backend::vulkan::kernel::Kernel;
use crate::backend::vulkan::schedule::WORD_WORK;
use crate::backend::{BlockConv, Norm, Scatter, SwiGlu};

impl Lowering<'_> {
    pub(super) fn norm(&mut self, op: &Norm) {
        let sources = op.gather.map(|span| self.pass.words(span));
        self.fits("gathered rows", op.rows, sources.map_or(op.rows, <[_]>::len));
        let sources = sources.map(|sources| &sources[..op.rows.min(sources.len())]);
        self.loops("a norm", op.width / 256);
        let (values, quantized, quantize) = self.activations(op.output, op.rows * op.width);
        let input = self.input(op.input, sources.map_or(op.rows, |rows| extent(rows.iter().copied())) * op.width);
        let weight = op.weight.map_or(input.clone(), |weight| self.input(weight, op.width));
        let gather = sources.map_or(NONE, |sources| self.tabulate(sources));
        self.dispatch(
            Kernel::Norm,
            &[values, quantized, input, weight],
            &[quantize, op.width, gather, op.weight.is_some().into(), float(op.eps)],
            (op.rows, 3 * op.width * WORD_WORK),
        );
    }

    pub(super) fn swiglu(&mut self, op: &SwiGlu) {
        let elements = op.rows * op.width;
        let (values, quantized, quantize) = self.activations(op.output, elements);
        let buffers = [values, quantized, self.input(op.gate, elements), self.input(op.up, elements)];
        self.dispatch(Kernel::SwiGlu, &buffers, &[quantize, elements / 32], per_item(elements / 32, 3 * 32));
    }

    pub(super) fn scatter(&mut self, op: &Scatter) {
        let targets = self.pass.words(op.targets);
        let last = extent(targets.iter().copied().filter(|&target| target != u32::MAX)).checked_sub(1);
        let output = self.output(op.output, last.map_or(0, |last| last * op.stride + op.offset + op.width));
        let buffers = [output, self.input(op.input, targets.len() * op.width)];
        let parameters = [targets.len(), op.width, self.tabulate(targets), op.stride, op.offset];
        self.dispatch(Kernel::Scatter, &buffers, &parameters, per_item(targets.len() * op.width, 2));
    }

    pub(super) fn block_conv(&mut self, op: &BlockConv) {
        let &BlockConv { side, taps, group_size, width, .. } = op;
        let (rows, row_map) = (self.pass.rows(op.batch), self.batch(op.batch).row_map);
        self.loops("a block convolution", taps);
        let (values, quantized, quantize) = self.activations(op.output, rows * width);
        let buffers = [
            values,
            quantized,
            self.input(op.input, rows * width),
            self.input(op.base, 2 * taps * width),
            self.input(op.delta, rows * 2 * taps * width / group_size),
        ];
        let parameters = [quantize, row_map, rows, width, side, taps, group_size, op.accumulate.into()];
        self.dispatch(Kernel::BlockConv, &buffers, &parameters, per_item(rows * width / 32, 3 * 32 * taps));
    }
}
