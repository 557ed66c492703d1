//! The choice among variants by timing them.

use std::path::Path;

use super::network::{Layer, Network, matrix, run};
use super::*;
use crate::backend::vulkan::cache::Cache;
use crate::backend::vulkan::kernel::{Reach, Variant};
use crate::backend::vulkan::tuning::Task;
use crate::backend::vulkan::tuning::attention::AttentionSize;
use crate::backend::{Activations, Attention, MatMul, Op, Segment, SwiGlu};

fn gpu_with_cache(folder: &Path) -> VulkanBackend {
    let mut backend = VulkanBackend::new(&Options { gpu_tiles: true, ..Options::default() }).unwrap();
    backend.runtime.cache = Cache::new(Some(folder), &backend.runtime.context.adapter.properties);
    backend
}

/// These operations of `pass`, and one row of a product, whose weights evict the caches.
fn only(pass: &Pass, keep: fn(&Op) -> bool) -> Pass {
    let product = pass.ops.iter().find_map(|op| if let &Op::MatMul(op) = op { Some(op) } else { None }).unwrap();
    let mut part = pass.clone();
    part.ops.retain(keep);
    part.push(Op::MatMul(MatMul { rows: 1, ..product }));
    part
}

#[test]
fn candidates_are_timed_once_and_the_choice_is_kept() {
    let folder = tempfile::tempdir().unwrap();
    let start = || {
        let mut backend = gpu_with_cache(folder.path());
        let weights = backend.load(&[matrix(DType::Q8_0, 64, 32, 0)]).unwrap();
        let [values, output] = [(); 2].map(|()| backend.alloc("rows", 1, 1024).unwrap());
        let (input, mut pass) = (Activations { values, quantized: Some(values) }, Pass::default());
        pass.push(Op::MatMul(MatMul { weights, input, rows: 1, accumulate: false, output }));
        backend.runtime.time_variants(&pass).unwrap();
        let timestamps = backend.runtime.context.timestamp_bits > 0;
        let fastest = backend.runtime.tuning.fastest.get(&Task::product(weights.shape, 1, false)).copied();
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
    let weights = backend.load(&[matrix(DType::Q8_0, 64, 32, 0)]).unwrap();
    let [values, output] = [(); 2].map(|()| backend.alloc("rows", 1, 1024).unwrap());
    let (input, mut pass) = (Activations { values, quantized: Some(values) }, Pass::default());
    pass.push(Op::MatMul(MatMul { weights, input, rows: 2, accumulate: false, output }));
    let warnings = backend.runtime.time_variants(&pass).unwrap();
    assert!(!warnings.is_empty() && warnings.iter().all(|warning| warning.contains("x2 differs")), "{warnings:?}");
    assert_eq!(backend.runtime.tuning.fastest.get(&Task::product(weights.shape, 2, false)), None);
}

#[test]
fn a_gated_product_is_timed_fused_and_apart() {
    let folder = tempfile::tempdir().unwrap();
    let mut backend = gpu_with_cache(folder.path());
    let weights = backend.load(&[matrix(DType::Q8_0, 64, 32, 0)]).unwrap();
    let [values, gate, up, output] = [(); 4].map(|()| backend.alloc("rows", 1, 1024).unwrap());
    let (input, mut pass) = (Activations { values, quantized: Some(values) }, Pass::default());
    let activation = SwiGlu { gate, up, rows: 1, width: 64, output: Activations { values: output, quantized: None } };
    let [gate, up] = [gate, up].map(|output| MatMul { weights, input, rows: 1, accumulate: false, output });
    // In the order in which a model records them.
    pass.ops.extend([Op::MatMul(up), Op::MatMul(gate), Op::SwiGlu(activation)]);
    backend.runtime.time_variants(&pass).unwrap();
    let task = Task::gated(weights.shape, 1);
    let (tuning, timestamps) = (&backend.runtime.tuning, backend.runtime.context.timestamp_bits > 0);
    assert!(tuning.candidates(task).len() > 1);
    assert_eq!(tuning.fastest.get(&task).is_some_and(|fastest| tuning.candidates(task).contains(fastest)), timestamps);
}

#[test]
fn attention_and_the_delta_net_are_timed_at_the_sizes_that_a_model_reaches_and_leave_its_memory_alone() {
    let folder = tempfile::tempdir().unwrap();
    let mut backend = gpu_with_cache(folder.path());
    let pass = Network::load(&mut backend, 16).unwrap().pass(&[Layer::Attention, Layer::Delta], 1, 2, 900);
    let expected = run(&mut backend, &pass).unwrap();
    let mixers = only(&pass, |op| matches!(op, Op::Attention(_) | Op::DeltaNet(_)));
    assert_eq!(backend.guarded(|runtime| runtime.time_variants(&mixers)).unwrap(), [""; 0]);

    // 1,024 positions are 16 chunks of the four KV heads.
    let is_reached = |task: &Task| !matches!(task, Task::Attention(size) if size.head_chunks > 16);
    let (tuning, timestamps) = (&backend.runtime.tuning, backend.runtime.context.timestamp_bits > 0);
    let tasks = Task::all_of(&mixers).concat();
    assert_eq!(tasks.iter().filter(|task| is_reached(task)).count(), 5);
    for task in tasks {
        let is_timed = tuning.fastest.get(&task).is_some_and(|fastest| tuning.candidates(task).contains(fastest));
        assert_eq!(is_timed, timestamps && is_reached(&task), "{task:?}");
    }
    assert!(run(&mut backend, &pass).unwrap() == expected);
}

/// An MTP head has the target's attention, but only in passes of one row.
#[test]
fn a_block_is_timed_only_on_layers_that_have_its_rows() {
    let mut backend = backend(Options::default());
    let network = Network::load(&mut backend, 16).unwrap();
    let mut pass = network.pass(&[Layer::Attention], 1, 12, 900);
    let at = pass.ops.iter().position(|op| matches!(op, Op::Attention(_))).unwrap();
    let Op::Attention(op) = pass.ops[at] else { unreachable!() };
    let batch = pass.add_segments([Segment { rows: 1, ..pass.segments(op.batch)[0] }]);
    pass.ops.insert(at, Op::Attention(Attention { batch, ..op }));

    let timed = backend.runtime.timed_pass(&pass, Task::Attention(AttentionSize::of(&op, 16, 1))).unwrap();
    let rows =
        timed.ops.iter().filter_map(|op| if let Op::Attention(op) = op { Some(timed.rows(op.batch)) } else { None });
    assert_eq!(Vec::from_iter(rows), [12]);
}

#[test]
fn experts_are_timed_and_every_candidate_has_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    let mut backend = gpu_with_cache(folder.path());
    let pass = Network::load(&mut backend, 16).unwrap().pass(&[Layer::Experts], 1, 2, 100);
    let expected = run(&mut backend, &pass).unwrap();
    let experts = only(&pass, |op| matches!(op, Op::ExpertMatMul(_)));
    assert_eq!(backend.guarded(|runtime| runtime.time_variants(&experts)).unwrap(), [""; 0]);

    let tasks = Task::all_of(&experts).remove(0);
    assert!(matches!(tasks[..], [Task::Product(two), Task::Product(one)] if two.routed && one.routed));
    for (task, rows) in tasks.into_iter().zip([2, 1]) {
        let (tuning, timestamps) = (&backend.runtime.tuning, backend.runtime.context.timestamp_bits > 0);
        let candidates = tuning.candidates(task);
        assert!(candidates.len() > 1);
        assert_eq!(tuning.fastest.get(&task).is_some_and(|fastest| candidates.contains(fastest)), timestamps);
        let timed = backend.runtime.timed_pass(&pass, task).unwrap();
        let routing = timed.ops.iter().find_map(|op| if let Op::Route(op) = op { Some(op.routing) } else { None });
        assert_eq!(routing.map(|routing| (routing.rows, routing.experts, routing.chosen)), Some((rows, 10, 3)));
        for variant in candidates.into_iter().filter(|_| rows == 2) {
            backend.runtime.tuning.fastest.insert(task, variant);
            assert!(run(&mut backend, &pass).unwrap() == expected, "{variant}");
        }
    }
}

/// The pass has 512 rows on four KV heads, and so reaches every size of prefill.
#[test]
fn every_candidate_for_a_prefill_runs_in_its_timed_pass() {
    let folder = tempfile::tempdir().unwrap();
    let mut backend = gpu_with_cache(folder.path());
    let mut pass = Network::load(&mut backend, 512).unwrap().pass(&[Layer::Attention], 1, 512, 0);
    pass = only(&pass, |op| matches!(op, Op::Attention(_)));
    let Op::Attention(op) = &mut pass.ops[0] else { unreachable!() };
    // Only the pool of pages is ever read, whatever the context.
    op.cache.max_positions = 4096;
    let runtime = &mut backend.runtime;
    let mut prefills = Task::all_of(&pass).concat();
    prefills.retain(|task| matches!(task, Task::Attention(size) if size.head_blocks.is_some()));
    assert_eq!(prefills.len(), 3);
    // A slow device's submissions hold four chunks of the longest.
    for (least_work, ends) in [(1 << 37, [2048; 3]), (1 << 30, [1024, 2048, 2048])] {
        runtime.pace.least_work = least_work;
        for ((&task, rows), keys) in prefills.iter().zip([512, 256, 128]).zip(ends) {
            assert!(runtime.can_be_timed(&pass, task));
            let timed = runtime.timed_pass(&pass, task).unwrap();
            let Op::Attention(op) = timed.ops[timed.ops.len() - 2] else { unreachable!() };
            let segment = timed.segments(op.batch)[0];
            assert_eq!((segment.rows, segment.position + segment.rows), (rows, keys));
            for variant in runtime.tuning.candidates(task) {
                runtime.tuning.fastest.insert(task, variant);
                let lowered = runtime.lower_timed(&timed).unwrap();
                assert!(lowered.fault.is_none() && lowered.schedule.dispatches().any(|one| one.variant == variant));
            }
        }
    }
}

/// 96 rows are the shortest prefill of four KV heads, and 1,024 positions leave it too shallow to be timed.
#[test]
fn a_prefill_is_timed_folding_and_in_chunks() {
    let folder = tempfile::tempdir().unwrap();
    let mut backend = gpu_with_cache(folder.path());
    let pass = Network::load(&mut backend, 96).unwrap().pass(&[Layer::Attention], 1, 96, 0);
    let mut pass = only(&pass, |op| matches!(op, Op::Attention(_)));
    let (runtime, task) = (&mut backend.runtime, Task::all_of(&pass)[0][0]);
    assert!(!runtime.can_be_timed(&pass, task));
    let Op::Attention(op) = &mut pass.ops[0] else { unreachable!() };
    op.cache.max_positions = 1500;
    let mut candidates = runtime.tuning.candidates(task);
    candidates.retain(|variant| variant.width == 16);
    assert_eq!(Vec::from_iter(candidates.iter().map(Variant::reach)), [Reach::Chunk, Reach::Context]);
    let timestamps = runtime.context.timestamp_bits > 0;
    for variant in candidates {
        let fastest = backend.guarded(|runtime| runtime.fastest(&pass, task, &[variant])).unwrap();
        assert_eq!(fastest, timestamps.then_some(variant));
    }
}
