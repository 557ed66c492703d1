//! Quantising a target at load.

use super::*;
use crate::weights::quantize::quantized;

const WRITTEN_TYPES: [DType; 4] = [DType::Q8_0, DType::Q5_0, DType::Q4_K, DType::Q6_K];

fn with_recipe(name: &str, recipe: Recipe) -> TargetWeights {
    quantize_target(target(fixture(name)), recipe, None).unwrap()
}

fn float_matrix(values: &[f32], cols: usize) -> Matrix {
    let data = bytemuck::cast_slice(values).to_vec().into();
    Matrix { name: String::new(), dtype: DType::F32, rows: values.len() / cols, cols, data, scales: vec![] }
}

fn round_trip(input: &[f32], dtype: DType) -> Vec<f32> {
    values(&quantized(&float_matrix(input, 256), dtype, 1))
}

/// The error's RMS over that of the weights.
fn relative_error(actual: &[f32], exact: &[f32]) -> f64 {
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|it| f64::from(it).powi(2)).sum::<f64>();
    (squares(&mut actual.iter().zip(exact).map(|(a, b)| a - b)) / squares(&mut exact.iter().copied())).sqrt()
}

/// The types and values of matrices of the small pair's target, with the delta net's heads in GGUF's order.
fn samples(model: &TargetWeights) -> Vec<(DType, Vec<f32>)> {
    let mut all = vec![(model.embedding.dtype, values(&model.embedding))];
    for layer in &model.layers {
        if let MixerWeights::Delta(net) = &layer.mixer {
            let mut output = values(&net.output);
            if !net.shape.tiled_heads {
                output.as_chunks_mut::<64>().0.chunks_mut(4).for_each(|heads| heads.swap(1, 2));
            }
            all.push((net.output.dtype, output));
        }
        let FfnWeights::Dense(ffn) = &layer.ffn else { panic!("it has experts") };
        all.extend([&ffn.gate, &ffn.up, &ffn.down].map(|matrix| (matrix.dtype, values(matrix))));
    }
    all.extend(model.layers[3].mixer.matrices().into_iter().map(|matrix| (matrix.dtype, values(matrix))));
    all
}

fn dtypes(model: &TargetWeights) -> Vec<DType> {
    model.matrices().iter().map(|matrix| matrix.dtype).collect()
}

#[test]
fn q4_k_m_has_the_types_of_the_llama_cpp_file() {
    assert_eq!(
        dtypes(&with_recipe("pair/target", Recipe::Q4_K_M)),
        dtypes(&target(fixture("gguf/target-q4_k_m.gguf")))
    );
}

#[test]
fn every_type_is_as_close_to_the_weights_as_in_the_llama_cpp_files() {
    let (exact, mut compared) = (samples(&target(fixture("pair/target"))), Vec::new());
    for file in ["gguf/target-q4_k_m.gguf", "gguf/target-mixed.gguf"] {
        for ((_, exact), (dtype, theirs)) in exact.iter().zip(samples(&target(fixture(file)))) {
            if WRITTEN_TYPES.contains(&dtype) {
                let [ours, limit] = [round_trip(exact, dtype), theirs].map(|values| relative_error(&values, exact));
                assert!(ours <= 1.01 * limit && limit < 0.08, "{dtype}: {ours} against {limit}");
                compared.push(dtype);
            }
        }
    }
    assert!(WRITTEN_TYPES.iter().all(|dtype| compared.contains(dtype)), "{compared:?}");
}

#[test]
fn narrow_rows_take_blocks_of_32_and_routers_stay() {
    let (plain, model) = (target(fixture("models/moe-fp8")), with_recipe("models/moe-fp8", Recipe::Q4_K_M));
    let (FfnWeights::Experts(first), FfnWeights::Experts(last)) = (&model.layers[0].ffn, &model.layers[3].ffn) else {
        panic!("it is dense")
    };
    assert_eq!([first.up[7].dtype, first.down[7].dtype, last.down[7].dtype], [DType::Q4_K, DType::Q5_0, DType::Q8_0]);
    assert_eq!([model.embedding.dtype, model.head.as_ref().unwrap().dtype], [DType::Q4_K, DType::Q6_K]);
    assert!(!first.router.matrix.dtype.is_integer());
    assert!(matches!(&first.shared.as_ref().unwrap().join, Join::Gated(gate) if !gate.dtype.is_integer()));
    for (actual, exact) in model.matrices().into_iter().zip(plain.matrices()) {
        assert!(relative_error(&values(actual), &values(exact)) < 0.08, "{}", exact.name);
    }
    assert!(dtypes(&with_recipe("models/llama", Recipe::Q8_0)).iter().all(|&dtype| dtype == DType::Q8_0));
}

#[test]
fn the_thread_count_changes_no_byte() {
    let tall = float_matrix(&values(&target(fixture("pair/target")).embedding).repeat(5), 768);
    let [one, several] = [1, 3].map(|threads| quantized(&tall, DType::Q4_K, threads));
    assert!(one.data[..] == several.data[..]);
    assert!(relative_error(&values(&several), &values(&tall)) < 0.08);
}

#[test]
fn the_tasks_of_another_pool_may_be_the_first_to_read_a_matrix() {
    use rayon::prelude::*;

    let tall = float_matrix(&values(&target(fixture("pair/target")).embedding).repeat(5), 768);
    let [expected, lazy] = [1, 2].map(|threads| quantized(&tall, DType::Q8_0, threads));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    assert!(pool.install(|| (0..64).into_par_iter().with_max_len(1).all(|at| lazy.data[at] == expected.data[at])));
}

#[test]
fn level_tiny_and_lopsided_blocks_keep_their_values() {
    let wave = |at: usize| (at as f32 * 1.7).sin();
    let blocks: [&dyn Fn(usize) -> f32; 7] = [
        &|_| 0.3,
        &|_| -0.3,
        &|at| 2.0 + wave(at),
        &|at| wave(at) - 2.0,
        &|at| 2e-4 * wave(at),
        &|at| 3e4 * wave(at),
        &|at| if at == 77 { -5.0 } else { 0.0 },
    ];
    for dtype in WRITTEN_TYPES {
        assert_eq!(round_trip(&[0.0; 256], dtype), [0.0; 256]);
        assert!(round_trip(&[1e-30; 256], dtype).iter().all(|value| value.abs() < 1e-6), "{dtype}");
        for (index, block) in blocks.iter().enumerate() {
            let input: Vec<f32> = (0..256).map(block).collect();
            let error = relative_error(&round_trip(&input, dtype), &input);
            assert!(error < 0.07, "block {index} in {dtype}: {error}");
        }
    }
}

#[test]
fn a_damaged_weight_is_not_hidden() {
    for dtype in WRITTEN_TYPES {
        for fault in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e12, -1e12, f32::MAX] {
            let mut input = [0.5; 512];
            input[100] = fault;
            let output = round_trip(&input, dtype);
            assert!(!output[100].is_finite() && output[256..].iter().all(|it| it.is_finite()), "{fault} in {dtype}");
        }
    }
}

#[test]
fn a_quantised_model_is_refused() {
    let refusal = quantize_target(target(fixture("gguf/target-q4_k_m.gguf")), Recipe::Q8_0, None);
    let error = refusal.err().unwrap();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().ends_with("is already quantised: its tensor token_embd.weight has the type Q6_K"));
}
