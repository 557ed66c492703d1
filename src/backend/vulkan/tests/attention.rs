//! How attention is cut into workgroups, waves and submissions, none of which may show in its bits.

use std::collections::BTreeSet;

use super::*;
use crate::backend::check::assert_passes;
use crate::backend::vulkan::kernel::Reach;
use crate::backend::vulkan::schedule::{Command, Dispatch, Schedule};
use crate::backend::vulkan::tuning::attention::{AttentionSize, AttentionWork, CHUNK, MOST_FOLDED_CHUNKS, TileRule};
use crate::backend::{Attention, KvCache, KvFormat, PAGE, Segment, Span, StoreKv, mix};

const LONGEST_CONTEXT: usize = 262_144;

fn gpu() -> VulkanBackend {
    let mut backend = super::gpu();
    backend.runtime.pace.least_work = 1 << 41;
    backend
}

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

/// The reach and the number of the workgroups that read keys.
fn workgroups(schedule: &Schedule) -> (Reach, u32) {
    (variant_of(schedule).reach(), readers_of_keys(schedule).map(|one| one.parameters[1] - one.parameters[0]).sum())
}

pub fn widest(format: KvFormat, head_dim: usize, ratio: usize) -> Task {
    Task::Attention(AttentionSize::prefill(format, head_dim, ratio))
}

#[test]
fn one_row_at_a_thousand_keys_starts_a_workgroup_for_each_page() {
    let mut backend = gpu();
    assert_eq!(workgroups(&record(&mut backend, 16, &[(1, 1023)])), (Reach::Page, 64));
    assert_eq!(workgroups(&record(&mut backend, 16, &[(1, 8191)])), (Reach::Chunk, 128));
}

/// Four KV heads have 64 pages at 1,024 keys, and 512 chunks at 32,768.
#[test]
fn a_key_is_read_by_one_workgroup_for_a_whole_block() {
    let mut backend = gpu();
    for (heads, rows) in [(16, 5), (16, 16), (24, 3), (24, 8), (24, 16)] {
        assert_eq!(workgroups(&record(&mut backend, heads, &[(rows, 1024 - rows)])), (Reach::Page, 64));
        assert_eq!(workgroups(&record(&mut backend, heads, &[(rows, 32_768 - rows)])), (Reach::Chunk, 512));
    }
}

#[test]
fn a_block_that_fits_no_workgroup_is_shared_evenly() {
    assert_eq!(variant_of(&record(&mut gpu(), 32, &[(16, 1008)])).width, 64);
    let mut poorest = backend(poorest_gpu());
    assert_eq!(variant_of(&record(&mut poorest, 32, &[(16, 1008)])).kernel, Kernel::AttentionChunks);
}

#[test]
fn a_prefill_folds_in_its_workgroups_unless_some_would_run_alone() {
    let mut backend = gpu();
    let schedule = record(&mut backend, 24, &[(512, 8192)]);
    assert_eq!(workgroups(&schedule).0, Reach::Context);
    assert_eq!(schedule.dispatches().count(), 3, "the queries, the keys, and the output");
    let beside_replies = [&[(17, 0)], &[(1, 8000); 16][..]].concat();
    for segments in [&[(32, 8192)][..], &[(511, 0), (1, 20_000)], &beside_replies, &[(512, 40_000)]] {
        assert_eq!(workgroups(&record(&mut backend, 24, segments)).0, Reach::Chunk, "{segments:?}");
    }
    backend.runtime.pace.least_work = 1 << 37;
    assert_eq!(workgroups(&record(&mut backend, 24, &[(512, 8192)])).0, Reach::Chunk, "in two submissions");
}

#[test]
fn a_prefill_takes_the_winner_of_its_size_where_that_suits_it() {
    let mut backend = gpu();
    let short_prompt = variant_of(&record(&mut backend, 16, &[(128, 0)]));
    let [too_deep, replies] = [&[(128, 40_000)][..], &[(16, 4096); 8]];
    let of_blocks = variant_of(&record(&mut backend, 16, replies));
    assert_eq!([short_prompt.reach(), of_blocks.reach()], [Reach::Page, Reach::Chunk]);
    for (task, rows) in widest(KvFormat::F16, 256, 4).and_narrower().zip([512, 256, 128]) {
        let candidates = backend.runtime.tuning.candidates(task);
        assert_eq!(BTreeSet::from_iter(candidates.iter().map(|variant| variant.reach() as usize)).len(), 2);
        for variant in candidates {
            backend.runtime.tuning.fastest.insert(task, variant);
            let mut chosen = |segments: &[_]| variant_of(&record(&mut backend, 16, segments));
            assert_eq!(chosen(&[(rows, 4096)]), variant);
            assert_eq!(chosen(replies), of_blocks);
            if rows == 128 {
                let expected =
                    if variant.reach() == Reach::Context { [variant, of_blocks] } else { [short_prompt, variant] };
                assert_eq!([chosen(&[(128, 0)]), chosen(too_deep)], expected);
            }
        }
    }
}

#[test]
fn a_prefill_that_was_not_timed_and_does_not_fold_takes_the_winner_for_a_block() {
    let mut backend = gpu();
    let block =
        Task::Attention(AttentionSize { prefill_queries: None, ..AttentionSize::prefill(KvFormat::F16, 256, 4) });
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
fn any_of(tiles: &[(usize, Reach)], work: AttentionWork) -> (usize, Reach) {
    tiles[mix((work.longest_segment + work.chunks()) as u32) as usize % tiles.len()]
}

fn assert_tiles_pass(mut backend: VulkanBackend, checks: &[&str], tile_for: TileRule) {
    backend.runtime.tuning.forced_tile = Some(tile_for);
    for check in checks {
        assert_passes(check, &mut backend);
    }
}

const F16_CHECKS: [&str; 3] = ["attention_f16", "attention_bits_f16", "attention_trees_f16"];

#[test]
fn every_reach_has_the_same_bits() {
    assert_tiles_pass(backend(Options::default()), &F16_CHECKS, |work| {
        any_of(&[(4, Reach::Page), (4, Reach::Chunk), (4, Reach::Context)], work)
    });
}

#[test]
#[ignore = "lavapipe compiles for minutes: run `scripts/test drivers`"]
fn teams_that_fold_have_the_bits_of_pages() {
    let checks = ["attention_f16", "attention_trees_f16"];
    assert_tiles_pass(gpu(), &checks, |work| any_of(&[(4, Reach::Page), (8, Reach::Context)], work));
}

#[test]
fn whole_blocks_have_the_bits_of_narrow_tiles() {
    assert_tiles_pass(backend(Options::default()), &F16_CHECKS, |work| {
        any_of(&[(4, Reach::Chunk), (48, Reach::Chunk)], work)
    });
}

#[test]
#[ignore = "lavapipe compiles for minutes: run `scripts/test drivers`"]
fn blocks_of_every_reach_have_the_bits_of_narrow_tiles() {
    let checks = ["attention_q8_0", "attention_bits_q8_0", "attention_trees_q8_0"];
    assert_tiles_pass(backend(Options::default()), &checks, |work| {
        any_of(&[(4, Reach::Chunk), (32, Reach::Page), (96, Reach::Chunk)], work)
    });
}

/// Each (queries, reach) that is `wanted` must be a candidate for `widest` or a narrower size.
fn assert_bits_of_the_plainest(widest: Task, wanted: &[(usize, Reach)]) {
    let mut backend = gpu();
    let all = widest.and_narrower().flat_map(|task| backend.runtime.tuning.candidates(task));
    let due: BTreeSet<_> = all.filter(|variant| wanted.contains(&(variant.width, variant.reach()))).collect();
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
    let candidates = backend.runtime.tuning.candidates(Task::Attention(AttentionSize {
        prefill_queries: None,
        ..AttentionSize::prefill(KvFormat::Q8_0, 256, 4)
    }));
    backend.runtime.checked.clear();
    backend.runtime.tuning.miscompiled_attention = Some(candidates[0]);
    let error = backend.check_layer_variants().unwrap_err();
    assert!(error.to_string().contains(&format!("{} differs", candidates[0])), "{error}");
}

#[test]
fn the_widest_and_the_narrowest_tiles_of_a_gpu_have_the_bits_of_the_plainest() {
    let tiles = [(16, Reach::Context), (96, Reach::Page), (4, Reach::Page)];
    assert_bits_of_the_plainest(widest(KvFormat::F16, 32, 6), &tiles);
}

#[test]
#[ignore = "lavapipe compiles for minutes: run `scripts/test drivers`"]
fn every_tile_of_a_gpu_has_the_bits_of_the_plainest() {
    let mut tiles = vec![(16, Reach::Context), (8, Reach::Context)];
    tiles.extend([64, 32, 16, 8, 4].map(|queries| (queries, Reach::Chunk)));
    tiles.extend([64, 32, 4].map(|queries| (queries, Reach::Page)));
    // With larger heads, 16 queries do not fit lavapipe's shared memory.
    assert_bits_of_the_plainest(widest(KvFormat::Q8_0, 128, 4), &tiles);
    let tiles = [(8, Reach::Context), (8, Reach::Chunk), (4, Reach::Page), (32, Reach::Chunk)];
    assert_bits_of_the_plainest(widest(KvFormat::F16, 512, 2), &tiles);
}

#[test]
fn a_depth_that_was_not_timed_takes_the_kernel_that_won_before_it() {
    let tuning = &mut gpu().runtime.tuning;
    let prefill = AttentionSize::prefill(KvFormat::F16, 128, 4);
    let [shallow, deep] = [16, 256].map(|head_chunks| AttentionSize { head_chunks, prefill_queries: None, ..prefill });
    assert_eq!(tuning.choose(Task::Attention(deep)).kernel, Kernel::AttentionBlock);
    tuning.fastest.insert(Task::Attention(shallow), tuning.reference(Task::Attention(shallow)));
    let chosen = tuning.choose(Task::Attention(deep));
    assert_eq!((chosen.kernel, chosen.width), (Kernel::AttentionChunks, 16));
}

#[test]
fn a_variant_that_is_turned_off_gives_way_to_another() {
    let mut backend = gpu();
    for segments in [[(1, 1023)], [(16, 1008)], [(512, 8192)]] {
        let wrong = variant_of(&record(&mut backend, 24, &segments));
        assert_ne!(wrong.reach(), Reach::Chunk);
        backend.runtime.tuning.turn_off(wrong);
        assert_eq!(workgroups(&record(&mut backend, 24, &segments)).0, Reach::Chunk);
    }
}

/// The query is zero, so the output is the mean of the values, of which only the first and last pages' are not zero.
fn assert_both_ends_are_reached(mut backend: VulkanBackend, positions: usize) {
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

#[test]
fn attention_reaches_both_ends_of_the_longest_context() {
    assert_both_ends_are_reached(backend(Options::default()), LONGEST_CONTEXT);
}

#[test]
fn a_workgroup_reaches_both_ends_of_the_most_that_it_folds() {
    let mut backend = gpu();
    backend.runtime.tuning.forced_tile = Some(|_| (4, Reach::Context));
    assert_both_ends_are_reached(backend, MOST_FOLDED_CHUNKS * CHUNK);
}
