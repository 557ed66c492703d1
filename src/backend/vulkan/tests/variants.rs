//! The variants among which a GPU chooses.

use super::network::{ALL_LAYERS, Network, run};
use super::*;
use crate::backend::vulkan::fusion::Fusion;

/// The ids of those constants in `matmul.comp`.
const LANES: usize = 10;
const STAGED_STEPS: usize = 11;

#[test]
fn a_candidate_that_sums_in_another_order_is_named() {
    let mut backend = backend(Options::default());
    backend.runtime.tuning.miscompiled_width = Some(8);
    let error = backend.check_variants(DType::Q4_K).unwrap_err();
    let parts = ["Q4_K x8 differs", "row 0, column", " of 540 are wrong, by up to ", "; next at [0, "];
    assert!(
        error.kind() == ErrorKind::Mismatch && parts.iter().all(|part| error.to_string().contains(part)),
        "{error}"
    );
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
    let mut backend = gpu();
    let [(first, _), (second, later)] = [DType::Q8_0, DType::Q4_0].map(|dtype| small_product(&mut backend, dtype, 8));
    let pass = pass_of([first, second]);
    let runtime = &mut backend.runtime;
    runtime.queue.pipelines.refused = Some(runtime.tuning.choose(later));
    assert_eq!(runtime.self_check(&pass).unwrap().len(), 1);
    assert!(
        Task::all_of(&pass, &runtime.store)
            .concat()
            .iter()
            .all(|&task| runtime.checked.contains(&runtime.tuning.choose(task)))
    );
}

/// Each case has a type, the rows, and whether they go to experts. Without cooperative matrices, it checks the fallback.
fn check_first_choices(cases: impl IntoIterator<Item = (DType, usize, bool)>) {
    let mut backend = gpu();
    for (dtype, rows, routed) in cases {
        let task = Task::product(shape(dtype), rows, routed);
        let variant = backend.runtime.tuning.choose(task);
        if must_cooperate() && dtype.is_integer() && rows >= 16 {
            assert_eq!(variant.kernel, Kernel::MatMulCooperative, "{dtype:?}");
        }
        assert_eq!(differing(&mut backend, task, [variant]), []);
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

/// Each task must have so many candidates of the kind that is `wanted`.
fn check_candidates(tasks: &[Task], count: usize, wanted: fn(&Variant) -> bool) {
    let mut backend = gpu();
    for &task in tasks {
        let candidates = Vec::from_iter(backend.runtime.tuning.candidates(task).into_iter().filter(wanted));
        assert!(!must_cooperate() || candidates.len() == count, "{task:?}: {candidates:?}");
        assert_eq!(differing(&mut backend, task, candidates), []);
    }
}

#[test]
fn lanes_with_two_outputs_have_the_bits_of_the_plainest() {
    check_candidates(&[Task::product(shape(DType::Q6_K), 4, false)], 1, |variant| {
        variant.kernel != Kernel::MatMulCooperative && variant.outputs() == 2 * variant.constants[LANES] as usize
    });
}

#[test]
fn one_row_in_shared_memory_has_the_bits_of_the_plainest() {
    let is_staged = |variant: &Variant| variant.constants[STAGED_STEPS] > 0 && variant.outputs() >= 32;
    check_candidates(
        &[Task::product(shape(DType::Q6_K), 1, false), Task::product(shape(DType::BF16), 1, false)],
        1,
        is_staged,
    );
    check_candidates(&[Task::together(shape(DType::Q4_K), 1, Fusion::Gated)], 3, |variant| {
        variant.fusion() == Fusion::Gated
    });
}

/// On a GPU the narrow cut has two lanes for each output. Lavapipe's subgroups give that only in a team of several.
#[test]
fn lanes_that_share_an_output_have_the_bits_of_the_plainest() {
    let (mut backend, task) = (gpu(), Task::product(shape(DType::Q6_K), 16, false));
    let mut variant = backend.runtime.tuning.choose(task);
    assert!(variant.kernel == Kernel::MatMulCooperative || !must_cooperate());
    if variant.kernel == Kernel::MatMulCooperative && variant.subgroup() == Some(8) {
        // Two teams of two subgroups, which lie along the rows; runs of four blocks, of which two are in flight.
        variant.constants[7..12].copy_from_slice(&[32, 2, 2, 4, 2]);
    }
    assert_eq!(differing(&mut backend, task, [variant]), []);
}

/// One of the two cuts has the higher occupancy.
#[test]
fn fused_cooperative_cuts_have_the_bits_of_the_plainest() {
    let tasks = [(DType::Q4_K, Fusion::Gated), (DType::Q6_K, Fusion::Joined)];
    check_candidates(&tasks.map(|(dtype, fusion)| Task::together(shape(dtype), 16, fusion)), 2, |variant| {
        variant.kernel == Kernel::MatMulCooperative && variant.fusion() != Fusion::None
    });
}

#[test]
fn teams_narrower_than_the_usual_subgroup_have_the_bits_of_the_plainest() {
    let (mut backend, task) = (gpu(), Task::product(shape(DType::Q4_K), 2, false));
    backend.runtime.tuning.usual_subgroup = 64;
    let candidates = backend.runtime.tuning.candidates(task);
    // On other drivers than the one that has every feature, this may check the fallback.
    if must_cooperate() {
        let sizes = Vec::from_iter(candidates.iter().map(|variant| (variant.outputs(), variant.subgroup())));
        assert_eq!(sizes, [(8, Some(8)), (16, Some(8)), (32, Some(8)), (8, Some(8))]);
    }
    assert_eq!(differing(&mut backend, task, candidates), []);
}

#[test]
fn rows_in_four_parts_have_the_bits_of_the_plainest() {
    // The widest variant sets the number of rows that are compared.
    check_candidates(&[Task::product(shape(DType::Q4_K), 8, false)], 3, |variant| [2, 16].contains(&variant.width));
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
