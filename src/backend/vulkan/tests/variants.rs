//! The variants among which a GPU chooses.

use std::collections::BTreeSet;

use super::network::{ALL_LAYERS, Network, matrix, run};
use super::*;
use crate::backend::vulkan::kernel::Kernel;
use crate::backend::vulkan::tuning::Task;
use crate::backend::{Activations, MatMul, Norm, Op};
use crate::weights::DeltaShape;

/// The ids of those constants in `matmul.comp`.
const LANES: usize = 10;
const PAIRED: usize = 11;

fn gpu() -> VulkanBackend {
    backend(Options { gpu_tiles: true, ..Options::default() })
}

fn shape(dtype: DType) -> WeightShape {
    WeightShape { dtype, rows: 2560, cols: 2560, experts: 1 }
}

#[test]
fn a_candidate_that_sums_in_another_order_is_named() {
    let mut backend = backend(Options::default());
    backend.runtime.tuning.miscompiled_width = Some(8);
    let error = backend.check_variants(DType::Q4_K).unwrap_err();
    assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains("Q4_K x8 differs"), "{error}");
}

#[test]
fn one_wrong_cooperative_variant_turns_them_all_off() {
    let (mut backend, task) = (gpu(), |dtype, rows| Task::product(shape(dtype), rows, false));
    let (tuning, wide) = (&mut backend.runtime.tuning, task(DType::Q6_K, 512));
    tuning.fastest.insert(wide, tuning.choose(wide));
    tuning.turn_off(tuning.choose(task(DType::Q4_K, 16)));
    assert!(wide.and_narrower().all(|task| tuning.choose(task).kernel != Kernel::MatMulCooperative));
    assert!(tuning.choose(wide).width > 16, "a prefill keeps its wide tiles");
}

#[test]
fn what_replaces_a_cooperative_variant_is_checked_even_if_that_one_had_passed() {
    let (mut backend, mut pass) = (gpu(), Pass::default());
    let [values, output] = [(); 2].map(|()| backend.alloc("rows", 1, 4096).unwrap());
    let input = Activations { values, quantized: Some(values) };
    let [_, later] = [DType::Q8_0, DType::Q4_0].map(|dtype| {
        let weights = backend.load(&[matrix(dtype, 64, 32, 0)]).unwrap();
        pass.push(Op::MatMul(MatMul { weights, input, rows: 8, accumulate: false, output }));
        Task::product(weights.shape, 8, false)
    });
    let runtime = &mut backend.runtime;
    runtime.queue.pipelines.refused = Some(runtime.tuning.choose(later));
    assert_eq!(runtime.self_check(&pass).unwrap().len(), 1);
    assert!(Task::all_of(&pass).concat().iter().all(|&task| runtime.checked.contains(&runtime.tuning.choose(task))));
}

/// Each case has a type, the rows, and whether they go to experts. Without cooperative matrices, it checks the fallback.
fn check_first_choices(cases: impl IntoIterator<Item = (DType, usize, bool)>) {
    let mut backend = gpu();
    for (dtype, rows, routed) in cases {
        let task = Task::product(shape(dtype), rows, routed);
        let variant = backend.runtime.tuning.choose(task);
        if std::env::var_os("REDRAFT_TEST_COOPERATIVE").is_some() && dtype.is_integer() && rows >= 16 {
            assert_eq!(variant.kernel, Kernel::MatMulCooperative, "{dtype:?}");
        }
        assert_eq!(backend.guarded(|runtime| runtime.differing(task, &BTreeSet::from([variant]))).unwrap(), []);
    }
}

/// The types differ in their parts and offsets, and NVFP4's scales use all the bits of an f32.
#[test]
fn wide_products_of_each_kind_of_block_have_the_bits_of_the_plainest() {
    check_first_choices([
        (DType::Q8_0, 64, false),
        (DType::Q6_K, 16, false),
        (DType::Q2_K, 32, false),
        (DType::NVFP4, 16, false),
        (DType::Q4_1, 512, true),
    ]);
}

#[test]
#[ignore = "lavapipe compiles for minutes: run `scripts/test drivers`"]
fn products_of_every_type_have_the_bits_of_the_plainest() {
    check_first_choices(DType::ALL.into_iter().flat_map(|dtype| [1, 16, 512].map(|rows| (dtype, rows, false))));
}

#[test]
fn a_tile_of_floats_leaves_room_in_the_least_shared_memory() {
    let limits = Limits { shared_memory: Limits::minimal().shared_memory, ..Limits::default() };
    let backend = backend(Options { gpu_tiles: true, limits, ..Options::default() });
    let variant = backend.runtime.tuning.choose(Task::product(shape(DType::F16), 512, false));
    assert_eq!((variant.kernel, variant.width), (Kernel::MatMulTiled, 32));
}

#[test]
fn lanes_with_two_outputs_have_the_bits_of_the_plainest() {
    let mut backend = gpu();
    for task in [Task::product(shape(DType::Q6_K), 4, false), Task::gated(shape(DType::Q4_0), 4)] {
        let mut candidates = backend.runtime.tuning.candidates(task);
        candidates.retain(|variant| {
            variant.kernel != Kernel::MatMulCooperative && variant.outputs() == 2 * variant.constants[LANES] as usize
        });
        let offered = backend.runtime.context.adapter.device.subgroup_size <= 32;
        assert_eq!(candidates.len(), usize::from(offered));
        assert_eq!(backend.guarded(|runtime| runtime.differing(task, &candidates.into_iter().collect())).unwrap(), []);
    }
}

#[test]
fn teams_narrower_than_the_usual_subgroup_have_the_bits_of_the_plainest() {
    let (mut backend, task) = (gpu(), Task::product(shape(DType::Q4_K), 2, false));
    backend.runtime.tuning.usual_subgroup = 64;
    let candidates = backend.runtime.tuning.candidates(task);
    // On other drivers than the one that has every feature, this may check the fallback.
    if std::env::var_os("REDRAFT_TEST_COOPERATIVE").is_some() {
        let sizes = Vec::from_iter(candidates.iter().map(|variant| (variant.outputs(), variant.subgroup())));
        assert_eq!(sizes, [(8, Some(8)), (16, Some(8)), (32, Some(8))]);
    }
    assert_eq!(backend.guarded(|runtime| runtime.differing(task, &candidates.into_iter().collect())).unwrap(), []);
}

#[test]
fn a_software_device_takes_eight_outputs_a_lane_of_a_large_matrix() {
    let mut backend = backend(Options::default());
    backend.runtime.tuning.software = true;
    for (dtype, rows) in [(DType::Q6_K, 1), (DType::BF16, 1), (DType::Q4_K, 2)] {
        let task = Task::product(shape(dtype), rows, false);
        let variant = backend.runtime.tuning.choose(task);
        assert_eq!(variant.outputs(), 8 * variant.constants[LANES] as usize);
        assert_eq!(backend.guarded(|runtime| runtime.differing(task, &[variant].into())).unwrap(), []);
    }
}

#[test]
fn paired_products_do_not_overflow_on_the_largest_weights_and_inputs() {
    const COLS: usize = 256;
    let mut backend = backend(Options::default());
    backend.runtime.tuning.software = true;
    let [source, values, quantized, output] = [(); 4].map(|()| backend.alloc("rows", 1, 64 * COLS).unwrap());
    let input = Activations { values, quantized: Some(quantized) };
    use DType::*;
    for (dtype, scales) in [(Q4_K, 0..16), (Q5_0, 0..2), (Q5_K, 0..16), (Q6_K, 192..210), (Q8_0, 0..2)] {
        // Each output has one byte for all its codes.
        let bytes = [0x00, 0xff, 0x80, 0x7f].map(|byte| vec![byte; dtype.row_bytes(COLS)]);
        let mut data = bytes.concat();
        data.chunks_mut(dtype.block().1).for_each(|block| block[scales.clone()].fill(0x11));
        let weights = backend.load(&[Matrix { data: data.into(), ..matrix(dtype, 4, COLS, 0) }]).unwrap();
        let mut pass = Pass::default();
        pass.write(source, [1f32, -1.0].into_iter().flat_map(|x| [x.to_bits(); COLS]));
        let norm = Norm { input: source, gather: None, weight: None, eps: 0.0, rows: 2, width: COLS, output: input };
        pass.push(Op::Norm(norm));
        pass.push(Op::MatMul(MatMul { weights, input, rows: 2, accumulate: false, output }));
        pass.push(Op::Read { buffer: output, part: 0, offset: 0, len: 8 });

        let (task, tuning) = (Task::product(weights.shape, 2, false), &backend.runtime.tuning);
        let variants = [tuning.choose(task), tuning.reference(task)];
        assert_eq!(variants.map(|variant| variant.constants[PAIRED]), [1, 0]);
        let [paired, plainest] = variants.map(|variant| {
            backend.runtime.tuning.fastest.insert(task, variant);
            run(&mut backend, &pass).unwrap()
        });
        assert_eq!(paired, plainest, "{dtype:?}");
    }
}

#[test]
fn rows_in_four_parts_have_the_bits_of_the_plainest() {
    let (mut backend, task) = (gpu(), Task::product(shape(DType::Q4_K), 8, false));
    let mut candidates = backend.runtime.tuning.candidates(task);
    candidates.retain(|variant| variant.width == 2);
    assert_eq!(candidates.len(), 1);
    // The widest variant sets the number of rows that are compared.
    candidates.push(backend.runtime.tuning.choose(task));
    assert_eq!(backend.guarded(|runtime| runtime.differing(task, &candidates.into_iter().collect())).unwrap(), []);
}

fn delta_net(head_dim: usize) -> DeltaShape {
    DeltaShape { key_heads: 16, value_heads: 32, head_dim, tiled_heads: true }
}

#[test]
fn a_recurrence_with_its_norm_has_the_bits_of_one_without() {
    let mut backend = gpu();
    for head_dim in [32, 128] {
        let task = Task::delta(delta_net(head_dim), 16);
        let variant = backend.runtime.tuning.choose(task);
        assert!(variant.normalises() && !backend.runtime.tuning.reference(task).normalises());
        assert_eq!(backend.guarded(|runtime| runtime.differing(task, &[variant].into())).unwrap(), []);
    }
}

#[test]
fn the_norm_stays_apart_in_a_prefill_on_a_small_device_and_where_its_variant_is_wrong() {
    let [block, prefill] = [16, 17].map(|rows| Task::delta(delta_net(128), rows));
    assert!(!backend(poorest_gpu()).runtime.tuning.choose(block).normalises());
    let tuning = &mut gpu().runtime.tuning;
    assert!(!tuning.choose(prefill).normalises());
    tuning.turn_off(tuning.choose(block));
    assert_eq!(tuning.choose(block), tuning.reference(block));
}

#[test]
fn halves_widened_by_hand_keep_their_subnormals_and_all_other_bits() {
    let mut backend = backend(Options::default());
    let pass = Network::load(&mut backend, 16).unwrap().pass(ALL_LAYERS, 1, 1, 300);
    backend.guarded(Runtime::check_halves).unwrap();
    let expected = run(&mut backend, &pass).unwrap();
    backend.runtime.queue.pipelines.widen_halves_by_hand();
    assert!(backend.guarded(Runtime::keeps_subnormal_halves).unwrap());
    assert!(run(&mut backend, &pass).unwrap() == expected);
}
