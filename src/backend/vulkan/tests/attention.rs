//! How attention is cut into workgroups, waves and submissions, none of which may show in its bits.

use std::collections::BTreeSet;

use super::*;
use crate::backend::check::assert_passes;
use crate::backend::vulkan::schedule::{Command, Dispatch, Schedule};
use crate::backend::vulkan::tuning::attention::AttentionSize;
use crate::backend::{Attention, KvCache, KvFormat, PAGE, Segment, Span, StoreKv};

const LONGEST_CONTEXT: usize = 262_144;

/// Causal attention whose queries are taken as they are.
fn plain_attention(heads: usize, cache: KvCache, batch: Span, [queries, output]: [Buffer; 2]) -> Attention {
    Attention::plain(queries, heads, cache, batch, Activations { values: output, quantized: None })
}

/// The attention of Qwen3.5 for these (rows, position), recorded but not run. 4B has 16 heads, and 27B has 24.
fn record(backend: &mut VulkanBackend, heads: usize, segments: &[(usize, usize)]) -> Schedule {
    let (kv_heads, head_dim, format, max_positions) = (4, 256, KvFormat::F16, LONGEST_CONTEXT);
    let (mut pass, mut all_rows) = (Pass::default(), 0);
    let pages = pass.add_words(vec![0; max_positions / PAGE]);
    let batch = pass.add_segments(segments.iter().map(|&(rows, position)| {
        let first_row = all_rows as u32;
        all_rows += rows;
        Segment { first_row, rows: rows as u32, position: position as u32, pages, ..Segment::default() }
    }));
    let mut alloc = |parts, words: usize| backend.alloc("test", parts, 4 * words).unwrap();
    let [keys, values] = [(); 2].map(|()| alloc(kv_heads, format.page_words(head_dim)));
    let cache = KvCache { keys, values, format, kv_heads, head_dim, max_positions };
    let buffers = [(); 2].map(|()| alloc(1, all_rows * heads * head_dim));
    pass.push(Op::Attention(plain_attention(heads, cache, batch, buffers)));
    let lowered = backend.runtime.lower(&pass).unwrap();
    assert!(lowered.fault.is_none());
    lowered.schedule
}

fn readers_of_keys(schedule: &Schedule) -> impl Iterator<Item = &Dispatch> {
    schedule.dispatches().filter(|one| matches!(one.variant.kernel, Kernel::AttentionBlock | Kernel::AttentionChunks))
}

fn variant_of(schedule: &Schedule) -> Variant {
    readers_of_keys(schedule).next().unwrap().variant
}

/// The queries and the number of the workgroups that read keys.
fn workgroups(schedule: &Schedule) -> (usize, u32) {
    (variant_of(schedule).width, readers_of_keys(schedule).map(|one| one.parameters[1] - one.parameters[0]).sum())
}

pub fn widest(format: KvFormat, head_dim: usize, ratio: usize) -> Task {
    Task::Attention(AttentionSize { format, head_dim, ratio, block_rows: 16 })
}

/// Four KV heads have 16 chunks at 1,024 keys, and 128 at 8,192.
#[test]
fn a_short_context_takes_narrower_tiles_for_more_workgroups() {
    let mut backend = gpu();
    for (rows, keys, expected) in [(1, 1024, (4, 32)), (16, 1024, (4, 384)), (16, 8192, (48, 256))] {
        assert_eq!(workgroups(&record(&mut backend, 24, &[(rows, keys - rows)])), expected);
    }
}

/// Four KV heads have 512 chunks at 32,768 keys.
#[test]
fn a_key_of_a_long_context_is_read_by_one_workgroup_for_a_whole_block() {
    let mut backend = gpu();
    for (heads, rows) in [(16, 5), (16, 16), (24, 3), (24, 8), (24, 16)] {
        assert_eq!(workgroups(&record(&mut backend, heads, &[(rows, 32_768 - rows)])).1, 512);
    }
}

#[test]
fn a_block_that_fits_no_workgroup_is_shared_evenly() {
    assert_eq!(variant_of(&record(&mut gpu(), 32, &[(16, 20_000)])).width, 64);
    let mut poorest = backend(poorest_gpu());
    assert_eq!(variant_of(&record(&mut poorest, 32, &[(16, 20_000)])).kernel, Kernel::AttentionChunks);
}

#[test]
fn a_prefill_takes_the_winner_for_a_block() {
    let (mut backend, block) = (gpu(), widest(KvFormat::F16, 256, 4));
    let plainest = backend.runtime.tuning.reference(block);
    backend.runtime.tuning.fastest.insert(block, plainest);
    assert_eq!(variant_of(&record(&mut backend, 16, &[(128, 4096)])), plainest);
}

#[test]
fn submissions_stay_bounded_however_deep_a_prefill_is() {
    let (rows, heads, head_dim) = (512, 24, 256);
    let mut backend = backend(Options::default());
    let submissions = [0, 50_000, LONGEST_CONTEXT - rows].map(|position| {
        let schedule = record(&mut backend, heads, &[(rows, position)]);
        let bound = backend.runtime.pace.submission_work();
        assert!(schedule.largest_submission <= bound);
        let submissions = 1 + schedule.commands.iter().filter(|command| matches!(command, Command::Submit)).count();
        let multiply_adds = (2 * rows * heads * head_dim * position) as u64;
        assert!(submissions as u64 >= multiply_adds / bound);
        submissions
    });
    assert!(submissions.is_sorted() && submissions[2] > 4 * submissions[1], "{submissions:?}");
}

/// The checks compare batches of many sizes, with windows and trees. This gives each size a tile of its own.
fn assert_tiles_pass(mut backend: VulkanBackend, checks: &[&str], tiles: &'static [usize]) {
    backend.runtime.tuning.forced_tiles = Some(tiles);
    for check in checks {
        assert_passes(check, &mut backend);
    }
}

#[test]
#[ignore = "lavapipe compiles for minutes: run `scripts/test drivers`"]
fn tiles_in_teams_have_the_same_bits() {
    assert_tiles_pass(gpu(), &["attention_f16", "attention_trees_f16"], &[4, 8]);
}

#[test]
fn whole_blocks_have_the_bits_of_narrow_tiles() {
    let checks = ["attention_f16", "attention_bits_f16", "attention_trees_f16"];
    assert_tiles_pass(backend(Options::default()), &checks, &[4, 48]);
}

#[test]
#[ignore = "lavapipe compiles for minutes: run `scripts/test drivers`"]
fn whole_blocks_have_the_bits_of_narrow_tiles_in_a_cache_of_8_bits() {
    let checks = ["attention_q8_0", "attention_bits_q8_0", "attention_trees_q8_0"];
    assert_tiles_pass(backend(Options::default()), &checks, &[4, 32, 96]);
}

/// Each number of queries that is `wanted` must be a candidate for `widest` or a narrower size.
fn assert_bits_of_the_plainest(widest: Task, wanted: &[usize]) {
    let mut backend = gpu();
    let all = widest.and_narrower().flat_map(|task| backend.runtime.tuning.candidates(task));
    let due: BTreeSet<_> = all.filter(|variant| wanted.contains(&variant.width)).collect();
    assert_eq!(due.len(), wanted.len());
    assert_eq!(differing(&mut backend, widest, due), []);
}

#[test]
fn a_variant_that_writes_nothing_does_not_pass_on_the_results_of_the_plainest() {
    let mut backend = backend(Options::default());
    let task = widest(KvFormat::F16, 32, 1);
    let variant = backend.runtime.tuning.choose(task);
    backend.runtime.tuning.miscompiled_attention = Some(variant);
    assert!(differing(&mut backend, task, [variant])[0].1.contains("by up to NaN"));
}

#[test]
fn the_check_of_all_layers_names_a_wrong_variant_of_attention() {
    let mut backend = backend(Options::default());
    backend.check_layer_variants().unwrap();
    let candidates = backend.runtime.tuning.candidates(widest(KvFormat::Q8_0, 256, 4));
    backend.runtime.checked.clear();
    backend.runtime.tuning.miscompiled_attention = Some(candidates[0]);
    let error = backend.check_layer_variants().unwrap_err();
    assert!(error.to_string().contains(&format!("{} differs", candidates[0])), "{error}");
}

#[test]
fn the_widest_tiles_of_both_kernels_have_the_bits_of_the_plainest() {
    assert_bits_of_the_plainest(widest(KvFormat::F16, 32, 6), &[96, 16]);
}

#[test]
#[ignore = "lavapipe compiles for minutes: run `scripts/test drivers`"]
fn every_tile_of_a_gpu_has_the_bits_of_the_plainest() {
    // With larger heads, 16 queries do not fit lavapipe's shared memory.
    assert_bits_of_the_plainest(widest(KvFormat::Q8_0, 128, 4), &[64, 32, 16, 8]);
    assert_bits_of_the_plainest(widest(KvFormat::F16, 512, 2), &[32, 8]);
}

#[test]
fn a_variant_that_is_turned_off_gives_way_to_another() {
    let mut backend = gpu();
    for segments in [[(1, 20_000)], [(16, 8000)], [(512, 8192)]] {
        let wrong = variant_of(&record(&mut backend, 24, &segments));
        backend.runtime.tuning.turn_off(wrong);
        assert_ne!(variant_of(&record(&mut backend, 24, &segments)), wrong);
    }
}

/// The query is zero, so the output is the mean of the values, of which only the first and last pages' are not zero.
#[test]
fn attention_reaches_both_ends_of_the_longest_context() {
    let (mut backend, positions) = (backend(Options::default()), LONGEST_CONTEXT);
    let (head_dim, format) = (32, KvFormat::F16);
    let [keys, values, rows, output] =
        [(); 4].map(|()| backend.alloc("test", 1, 12 * format.page_words(head_dim)).unwrap());
    let cache = KvCache { keys, values, format, kv_heads: 1, head_dim, max_positions: positions };
    let (mut pass, mut results) = (Pass::default(), Results::default());
    let pages = pass.add_words([0].into_iter().chain(std::iter::repeat_n(1, positions / PAGE - 2)).chain([2]));
    let batch = pass.add_segments([Segment { rows: 1, position: positions as u32 - 1, pages, ..Default::default() }]);
    let attention = plain_attention(1, cache, batch, [rows, output]);
    for (position, share) in [(0, 1), (PAGE, 0), (positions - PAGE, 2)] {
        let batch =
            pass.add_segments([Segment { rows: PAGE as u32, position: position as u32, pages, ..Default::default() }]);
        pass.push(Op::Fill { buffer: rows, word: ((share * positions / PAGE) as f32).to_bits() });
        pass.push(Op::StoreKv(StoreKv { keys: rows, values: rows, transform: attention.transform, cache, batch }));
    }
    pass.push(Op::Fill { buffer: rows, word: 0 });
    pass.push(Op::Attention(attention));
    pass.push(Op::Read { buffer: output, part: 0, offset: 0, len: head_dim });
    backend.execute(&pass, &mut results).unwrap();
    assert_eq!(results.words, [3f32.to_bits(); 32]);
}
