//! The costs that carry over to any GPU.

use super::network::{ALL_LAYERS, Layer, Network, POSITIONS, SEQUENCES, run};
use super::*;
use crate::backend::vulkan::schedule::Command;

fn cost(backend: &mut VulkanBackend, pass: &Pass, counter: fn(Counters) -> u64) -> u64 {
    let before = counter(backend.counters());
    run(backend, pass).unwrap();
    counter(backend.counters()) - before
}

fn dispatches_and_barriers(backend: &mut VulkanBackend, pass: &Pass) -> [usize; 2] {
    let schedule = backend.runtime.lower(pass).unwrap().schedule;
    let barriers = schedule.commands.iter().filter(|command| matches!(command, Command::Barrier));
    [schedule.dispatches().count(), barriers.count()]
}

/// With 24 delta-net layers, 8 of attention and what surrounds them, that is 4B's 277 dispatches and 271 barriers.
#[test]
fn a_layer_has_few_dispatches_and_barriers_on_a_gpu() {
    let mut backend = gpu();
    let network = Network::load(&mut backend, 16).unwrap();
    for (layer, expected) in [(Layer::Attention, [10, 9]), (Layer::Delta, [8, 8])] {
        for rows in [1, 16] {
            let passes = [1, 2].map(|layers| network.pass(&vec![layer; layers], 1, rows, 900));
            let [one, two] = passes.map(|pass| dispatches_and_barriers(&mut backend, &pass));
            assert_eq!([two[0] - one[0], two[1] - one[1]], expected, "{layer:?} at {rows} rows");
        }
    }
}

#[test]
fn the_windows_of_a_plain_step_move_without_a_dispatch_or_a_barrier_of_their_own() {
    let mut backend = gpu();
    let mut pass = Network::load(&mut backend, 16).unwrap().pass(&[Layer::Delta; 2], 1, 1, 900);
    let [recorded, plain] = [Some(0), None].map(|record| {
        pass.segments[0].record = record;
        dispatches_and_barriers(&mut backend, &pass)
    });
    assert_eq!(plain, recorded);
}

#[test]
fn dispatches_do_not_grow_with_the_slots() {
    let mut backend = backend(Options::default());
    let network = Network::load(&mut backend, 32).unwrap();
    let dispatches = [1, 2, SEQUENCES].map(|sequences| {
        cost(&mut backend, &network.pass(ALL_LAYERS, sequences, 4, 900), |counters| counters.dispatches)
    });
    assert_eq!(dispatches, [dispatches[0]; 3]);
}

#[test]
fn a_prepared_backend_holds_what_it_planned_and_then_only_submits_and_waits_once() {
    let mut backend = backend(Options::default());
    let shape = WeightShape { dtype: crate::weights::DType::Q6_K, rows: 100, cols: 512, experts: 1 };
    let network = Network::load(&mut backend, 32).unwrap();
    let widest = network.pass(ALL_LAYERS, 1, 32, 0);
    // Filling the cache took a workspace of its own.
    backend.runtime.workspace = Default::default();
    backend.prepare(&widest).unwrap();

    let before = backend.counters().allocated_bytes;
    backend.load(&[network::matrix(shape.dtype, shape.rows, shape.cols, 0)]).unwrap();
    assert_eq!(backend.counters().allocated_bytes - before, backend.weight_bytes(shape));
    let held = backend.runtime.store.splits.iter().map(|split| 4 * (split.units * split.unit_words) as u64);
    let workspace = backend.counters().allocated_bytes - held.sum::<u64>();
    assert_eq!(workspace, backend.workspace_bytes(&widest));
    backend.prepare(&widest).unwrap();

    for (sequences, rows, position) in [(1, 1, 0), (1, 3, 70), (2, 4, 500), (1, 13, 9), (SEQUENCES, 4, POSITIONS - 4)] {
        let before = backend.counters();
        let read = run(&mut backend, &network.pass(ALL_LAYERS, sequences, rows, position)).unwrap().len() as u64;
        let after = backend.counters();
        let expected = Counters {
            submissions: after.submissions,
            host_waits: before.host_waits + 1,
            bytes_read_back: before.bytes_read_back + 4 * read,
            ..before
        };
        assert_eq!(Counters { dispatches: before.dispatches, barriers: before.barriers, ..after }, expected);
    }
}

#[test]
fn a_pass_lowered_in_pieces_has_the_bits_and_the_marks_of_a_whole_one() {
    let mut backend = backend(Options::default());
    backend.runtime.queue.polls = true;
    let mut pass = Network::load(&mut backend, 16).unwrap().pass(&ALL_LAYERS.repeat(5), 2, 3, 900);
    [150, 100, 10].into_iter().for_each(|at| pass.ops.insert(at, Op::Mark));
    let (mut whole, mut in_pieces) = (Results::default(), Results::default());
    backend.guarded(|runtime| runtime.lower(&pass).and_then(|lowered| runtime.run(lowered, &mut whole))).unwrap();
    let before = backend.counters();
    backend.execute(&pass, &mut in_pieces).unwrap();
    let after = backend.counters();
    assert_eq!([after.submissions - before.submissions, after.host_waits - before.host_waits], [4, 1]);
    assert!(in_pieces.words == whole.words && in_pieces.marks.len() == whole.marks.len());
}

#[test]
fn work_cut_into_many_submissions_gives_the_same_bits_after_one_wait() {
    let mut backend = backend(Options::default());
    let network = Network::load(&mut backend, 16).unwrap();
    let pass = network.pass(ALL_LAYERS, 2, 8, 900);
    let expected = run(&mut backend, &pass).unwrap();
    backend.runtime.pace.least_work = 1 << 20;
    let before = backend.counters();
    assert!(run(&mut backend, &pass).unwrap() == expected);
    assert!(backend.counters().submissions > before.submissions + 50);
    assert_eq!(backend.counters().host_waits, before.host_waits + 1);
}

#[test]
fn marks_profiles_and_overheads_are_measured() {
    let limits = Limits { heap_size: 64 << 20, ..Limits::default() };
    let mut backend = backend(Options { limits, ..Options::default() });
    let network = Network::load(&mut backend, 16).unwrap();
    let mut pass = network.pass(&[Layer::Delta], 1, 1, 0);
    pass.ops.insert(2, Op::Mark);
    pass.push(Op::Mark);
    let (mut results, timestamps) = (Results::default(), backend.runtime.context.timestamp_bits > 0);
    backend.profile(true);
    let dispatches = backend.counters().dispatches;
    backend.execute(&pass, &mut results).unwrap();
    let calls: u64 = backend.profile(false).iter().map(|kernel| kernel.calls).sum();
    let expected = if timestamps { (2, backend.counters().dispatches - dispatches) } else { (0, 0) };
    assert_eq!((results.marks.len(), calls), expected);

    let held = backend.counters().allocated_bytes;
    let Overheads { bytes_per_second, dispatch, wait, matrices } = backend.measure_overheads().unwrap();
    assert!(bytes_per_second.is_normal() && dispatch.iter().chain(&wait).all(|time| !time.is_zero()));
    assert!(!must_cooperate() || matrices.iter().any(|one| one.ends_with("SINT8 to SINT32")), "{matrices:?}");
    assert_eq!(backend.counters().allocated_bytes, held);
}
