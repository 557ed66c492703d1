//! The choice among variants by timing them.

use std::collections::BTreeSet;
use std::path::Path;

use super::attention::widest;
use super::network::{Layer, Network, matrix, run};
use super::*;
use crate::backend::vulkan::cache::Cache;
use crate::backend::vulkan::fusion::Fusion;
use crate::backend::vulkan::probe::Probe;
use crate::backend::vulkan::timing::key;
use crate::backend::{Attention, ExpertMatMul, KvCache, KvFormat, Route, Routing, Segment};

fn gpu_with_cache(folder: &Path) -> VulkanBackend {
    let mut backend = gpu();
    backend.runtime.cache = Cache::new(Some(folder), &backend.runtime.context.adapter.properties);
    backend
}

/// The attention of `pass` with a context of so many positions, and one row of a product, whose weights evict the caches.
fn attention_of(pass: &Pass, max_positions: usize) -> Pass {
    let ops = pass.ops.iter().filter_map(|&op| match op {
        Op::Attention(op) => Some(Op::Attention(Attention { cache: KvCache { max_positions, ..op.cache }, ..op })),
        Op::MatMul(op) if op.accumulate => Some(Op::MatMul(MatMul { rows: 1, ..op })),
        _ => None,
    });
    Pass { ops: ops.take(2).collect(), ..pass.clone() }
}

#[test]
fn candidates_are_timed_once_and_the_choice_is_kept() {
    let folder = tempfile::tempdir().unwrap();
    let start = || {
        let mut backend = gpu_with_cache(folder.path());
        let (op, task) = small_product(&mut backend, DType::Q8_0, 1);
        backend.guarded(|runtime| runtime.time_variants(&pass_of([op]))).unwrap();
        let timestamps = backend.runtime.context.timestamp_bits > 0;
        let fastest = backend.runtime.tuning.fastest.get(&task).copied();
        assert_eq!(fastest.is_some(), timestamps, "a device without timestamps takes the first candidate");
        (fastest, backend.counters().dispatches)
    };
    let (fastest, dispatches) = start();
    assert!(dispatches > 0);
    assert_eq!(start(), (fastest, if fastest.is_some() { 0 } else { dispatches }));

    let file = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
    std::fs::write(file, "damaged by a full disk").unwrap();
    assert_eq!(start().1, dispatches);
}

#[test]
fn a_candidate_with_other_bits_is_not_timed() {
    let folder = tempfile::tempdir().unwrap();
    let mut backend = gpu_with_cache(folder.path());
    backend.runtime.tuning.miscompiled_width = Some(2);
    let (op, task) = small_product(&mut backend, DType::Q8_0, 2);
    let warnings = backend.guarded(|runtime| runtime.time_variants(&pass_of([op]))).unwrap();
    assert!(!warnings.is_empty() && warnings.iter().all(|warning| warning.contains("x2 differs")), "{warnings:?}");
    assert_eq!(backend.runtime.tuning.fastest.get(&task), None);
}

#[test]
fn four_widths_are_timed_and_the_others_follow_the_next_wider() {
    let (tuning, widest) = (&mut gpu().runtime.tuning, Task::product(shape(DType::Q4_K), 512, false));
    let timed = widest.and_narrower().filter(|task| task.is_timed(widest));
    assert_eq!(Vec::from_iter(timed.map(Task::rows)), [512, 16, 4, 1]);
    let [sixteen, eight] = [16, 8].map(|rows| Task::together(shape(DType::Q4_K), rows, Fusion::Gated));
    for winner in tuning.candidates(sixteen) {
        tuning.fastest.insert(sixteen, winner);
        tuning.follow_wider(eight);
        let traits = |variant: Variant| (variant.kernel, variant.fusion(), variant.outputs());
        assert_eq!(traits(tuning.choose(eight)), traits(winner));
    }
}

/// 16,384 positions are 256 chunks of the four KV heads.
#[test]
fn attention_is_timed_only_in_a_long_context_and_leaves_the_models_memory_alone() {
    let folder = tempfile::tempdir().unwrap();
    let mut backend = gpu_with_cache(folder.path());
    let pass = Network::load(&mut backend, 16).unwrap().pass(&[Layer::Attention], 1, 4, 900);
    let (expected, task) = (run(&mut backend, &pass).unwrap(), widest(KvFormat::F16, 32, 2).with_rows(4));
    for (positions, is_timed) in [(16_383, false), (16_384, backend.runtime.context.timestamp_bits > 0)] {
        assert_eq!(backend.guarded(|runtime| runtime.time_variants(&attention_of(&pass, positions))).unwrap(), [""; 0]);
        assert_eq!(backend.runtime.tuning.fastest.contains_key(&task), is_timed);
    }
    assert!(run(&mut backend, &pass).unwrap() == expected);
}

/// An MTP head has the target's attention, but only in passes of one row.
#[test]
fn a_block_is_timed_only_on_layers_that_have_its_rows() {
    let mut backend = backend(Options::default());
    let network = Network::load(&mut backend, 16).unwrap();
    let mut pass = attention_of(&network.pass(&[Layer::Attention], 1, 12, 900), 16_384);
    let Op::Attention(op) = pass.ops[0] else { unreachable!() };
    let batch = pass.add_segments([Segment { rows: 1, ..pass.segments(op.batch)[0] }]);
    pass.ops.insert(0, Op::Attention(Attention { batch, ..op }));

    let timed = backend.runtime.timed_pass(&pass, widest(KvFormat::F16, 32, 2)).unwrap();
    let rows =
        timed.ops.iter().filter_map(|op| if let Op::Attention(op) = op { Some(timed.rows(op.batch)) } else { None });
    assert_eq!(Vec::from_iter(rows), [12]);
}

/// An expert's 80 outputs do not fill its second tile, and each choice has an input of its own.
#[test]
fn experts_are_timed_and_every_candidate_has_the_same_bits() {
    let (folder, [rows, experts, chosen, outputs, cols]) = (tempfile::tempdir().unwrap(), [16, 5, 3, 80, 64]);
    let (mut backend, choices) = (gpu_with_cache(folder.path()), rows * chosen);
    let stack = Vec::from_iter((0..experts).map(|expert| matrix(DType::Q8_0, outputs, cols, expert as u32)));
    let weights = backend.load(&stack).unwrap();
    let mut probe = Probe::new(&mut backend.runtime);
    let (input, output) = (probe.random_activations(choices, cols).unwrap(), probe.buffer(choices * outputs).unwrap());
    let routing =
        Routing { buffer: probe.buffer(Routing::words(rows, experts, chosen)).unwrap(), rows, experts, chosen };
    probe.pass.push(Op::Route(Route { logits: input.values, routing }));
    probe.pass.push(Op::ExpertMatMul(ExpertMatMul { weights, input, input_per_choice: true, routing, output }));
    probe.read(output, choices * outputs);
    let pass = probe.pass;
    let expected = run(&mut backend, &pass).unwrap();
    assert_eq!(backend.guarded(|runtime| runtime.time_variants(&pass)).unwrap(), [""; 0]);

    let (tuning, timestamps) = (&backend.runtime.tuning, backend.runtime.context.timestamp_bits > 0);
    let task = Task::product(weights.shape, rows, true);
    let candidates = tuning.candidates(task);
    assert!(candidates.len() > 1);
    assert_eq!(tuning.fastest.get(&task).is_some_and(|fastest| candidates.contains(fastest)), timestamps);
    assert_eq!(tuning.fastest.contains_key(&task.with_rows(1)), timestamps);
    for variant in candidates {
        backend.runtime.tuning.fastest.insert(task, variant);
        assert!(backend.runtime.lower(&pass).unwrap().schedule.dispatches().any(|one| one.variant == variant));
        assert!(run(&mut backend, &pass).unwrap() == expected, "{variant}");
    }
}

/// The shared expert of 35B-A3B has the shape of the others.
#[test]
fn no_two_tasks_share_a_saved_choice() {
    let shape = WeightShape { dtype: DType::Q4_K, rows: 512, cols: 2048, experts: 1 };
    let experts = Task::product(WeightShape { experts: 256, ..shape }, 512, true);
    let [gated, joined] = [Fusion::Gated, Fusion::Joined].map(|fusion| Task::together(shape, 16, fusion));
    let all = [Task::product(shape, 512, false), gated, joined, experts, widest(KvFormat::F16, 256, 8)];
    let keys = Vec::from_iter(all.into_iter().flat_map(Task::and_narrower).map(key));
    assert_eq!(BTreeSet::from_iter(&keys).len(), keys.len());
}
