//! Reading and writing the tensor types.

use super::edit::{Gguf, floats};
use super::*;
use crate::weights::dequantize::fp8;
use crate::weights::tensors::Tensor;

/// `blocks.gguf` holds random blocks, and what the Python `gguf` package reads in them.
#[test]
fn every_type_reads_as_in_the_gguf_package() {
    let file = Gguf::read("expected/blocks.gguf");
    let read = |name: &str| {
        let (dtype, data) = file.tensors[name].content.clone().unwrap();
        let scales = if dtype == DType::FP8 { vec![1.0; 4] } else { vec![] };
        values(&Matrix { name: name.into(), dtype, rows: 2, cols: 512, data, scales })
    };
    for dtype in DType::ALL.into_iter().filter(|&dtype| dtype != DType::F32) {
        for (index, (got, expected)) in read(dtype.name()).into_iter().zip(read(&format!("{dtype}.values"))).enumerate()
        {
            assert!(got == expected || got.is_nan() && expected.is_nan(), "{dtype}[{index}]: {got} for {expected}");
        }
    }
}

#[test]
fn an_nvfp4_matrix_takes_the_multiplier_that_lies_beside_it() {
    let blocks = Gguf::read("expected/blocks.gguf").tensors["NVFP4"].content.clone().unwrap().1.repeat(32);
    let key = Tensor { shape: vec![128, 256], content: Ok((DType::NVFP4, blocks.into())) };
    let bare = Gguf::read("gguf/target-q4_k_m.gguf").with("blk.3.attn_k.weight", key);
    let scaled =
        bare.clone().with("blk.3.attn_k.scale", floats(&[1], 0.25)).with("blk.3.attn_k.input_scale", floats(&[1], 7.0));
    let [bare, scaled] = [bare, scaled].map(|file| match &target(file.file()).layers[3].mixer {
        MixerWeights::Attention(attention) => values(&attention.own_kv().unwrap().key.matrix),
        MixerWeights::Delta(_) => unreachable!(),
    });
    assert_eq!(scaled, Vec::from_iter(bare.iter().map(|value| value / 4.0)));
}

#[test]
fn fp8_has_subnormals_and_nan_but_no_infinity() {
    let codes = [0x00, 0x01, 0x07, 0x08, 0x38, 0x3c, 0x78, 0x7e, 0xfe];
    assert_eq!(codes.map(fp8), [0.0, 1.0 / 512.0, 7.0 / 512.0, 1.0 / 64.0, 1.0, 1.5, 256.0, 448.0, -448.0]);
    assert!(fp8(0x7f).is_nan() && fp8(0xff).is_nan());
}

#[test]
fn fp8_scales_cover_partial_squares() {
    let (data, scales) = (vec![0x38; 130 * 160].into(), vec![2.0, 3.0, 5.0, 7.0]);
    let values = values(&Matrix { name: String::new(), dtype: DType::FP8, rows: 130, cols: 160, data, scales });
    let corners = [(127, 127), (127, 128), (128, 127), (129, 159)];
    assert_eq!(corners.map(|(row, col)| values[row * 160 + col]), [2.0, 3.0, 5.0, 7.0]);
}

#[test]
fn q8_0_is_within_half_a_step_and_keeps_zeros_and_faults() {
    let mut input = values(&drafter(fixture("pair/dflash")).fusion);
    input[..32].fill(0.0);
    input[40] = f32::NAN;
    let data = input.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>().into();
    let plain = Matrix { name: String::new(), dtype: DType::F32, rows: 256, cols: 768, data, scales: vec![] };
    let output = values(&plain.quantized(DType::Q8_0, None));
    assert_eq!(output[..32], [0.0; 32]);
    assert!(output[40].is_nan());
    for (input, output) in input.chunks(32).zip(output.chunks(32)).skip(2) {
        let step = input.iter().fold(0.0f32, |most, value| most.max(value.abs())) / 127.0;
        // The scale is rounded to f16, which can move the largest code by 127 / 2048 of a step.
        assert!(input.iter().zip(output).all(|(a, b)| (a - b).abs() <= 0.563 * step));
    }
}

#[test]
fn released_pages_read_the_same() {
    let weights = target(fixture("gguf/target-mixed.gguf"));
    let before = digest(&weights);
    weights.matrices().iter().for_each(|matrix| matrix.data.release());
    assert_eq!(digest(&weights), before);
}

#[test]
fn lazy_bytes_are_not_made_for_their_length() {
    assert_eq!(Bytes::lazy(100, || -> Bytes { panic!("they were made") }).slice(10..40).len(), 30);
}
