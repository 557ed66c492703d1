//! How many rows, pages and states the model's buffers hold.

use super::Blueprint;
use super::scratch::Widths;
use crate::Result;
use crate::backend::{DeltaState, KvFormat, PAGE};
use crate::error::ensure;
use crate::weights::{AttentionShape, MixerWeights};

/// The most rows that one sequence verifies at once: the anchor and its drafts.
pub(crate) const MAX_BLOCK: usize = 16;
const MAX_PASS_ROWS: usize = 512;
pub(crate) const MAX_SLOTS: usize = 64;
/// Logits take a megabyte a row, and no device gains from drafting beyond this many rows.
const MAX_LOGIT_ROWS: usize = 128;
const MAX_CHECKPOINTS: usize = 64;
/// Resuming from a checkpoint holds its last page and a copy of it at once.
const SPARE_PAGES: usize = 1;

/// What the user asked for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wishes {
    pub slots: usize,
    pub context: usize,
    pub prefill_chunk: usize,
    pub kv_format: KvFormat,
    pub cache_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub slots: usize,
    pub context: usize,
    pub kv_format: KvFormat,
    /// The most prompt rows in a pass.
    pub prefill_chunk: usize,
    /// The most rows in a pass, and the most of them that get logits.
    pub rows: usize,
    pub logit_rows: usize,
    /// The rows of each slot's ring of hidden states.
    pub ring_rows: usize,
    pub pages: usize,
    pub window_pages: usize,
    pub checkpoints: usize,
}

impl Capacity {
    /// Rows and the prefix cache shrink until every buffer part fits `max_part_bytes`, which changes no result.
    pub fn fit(blueprint: &Blueprint, wishes: Wishes, max_part_bytes: usize) -> Result<Self> {
        let Wishes { slots, context, kv_format, .. } = wishes;
        let (target, drafter) = (&blueprint.target, blueprint.drafter.as_ref());
        let max_words = max_part_bytes / 4;

        let most_rows = MAX_PASS_ROWS.min(max_words / Widths::of(target, drafter).widest() / MAX_BLOCK * MAX_BLOCK);
        let logit_rows = (slots * MAX_BLOCK).min(MAX_LOGIT_ROWS).min(max_words / target.embedding.rows).min(most_rows);
        let most_ring_rows = drafter.map_or(usize::MAX, |drafter| max_words / (slots * drafter.fusion.cols));
        ensure!(
            logit_rows >= slots.max(MAX_BLOCK) && most_ring_rows >= MAX_BLOCK,
            OutOfMemory,
            "the device's buffers, of at most {max_part_bytes} bytes, are too small for this model with {slots} slots"
        );
        let prefill_chunk = wishes.prefill_chunk.min(most_rows).min(most_ring_rows).min(context);
        let ring_rows = prefill_chunk.max(MAX_BLOCK);

        let sequence_pages = pages_for(context);
        let window = drafter.and_then(|drafter| drafter.layers.iter().find_map(|layer| layer.window));
        let pages_of = |positions: usize| (positions.div_ceil(PAGE) + 1).min(sequence_pages);
        let (sequence_window, checkpoint_window) =
            window.map_or((0, 0), |window| (pages_of(window + ring_rows + MAX_BLOCK), pages_of(window)));

        let head_dim = drafter.map_or(0, |drafter| drafter.attention.head_dim).max(target.attention.head_dim);
        let most_pages = max_words / kv_format.page_words(head_dim);
        ensure!(
            sequence_pages < most_pages && slots * sequence_window <= most_pages,
            OutOfMemory,
            "a context of {context} tokens is too long for {slots} slots on this device, whose largest buffer holds {} \
             tokens of one KV head; lower the context or the slots, or use the q8_0 KV type",
            most_pages * PAGE
        );

        let costs = Costs::of(blueprint, kv_format);
        let checkpoint_bytes = costs.state + checkpoint_window as u64 * costs.window_page + costs.page;
        let most_states = target.delta.map_or(usize::MAX, |shape| {
            max_words / DeltaState::matrix_words(shape).max(DeltaState::window_words(shape))
        });
        let most_windows = (most_pages - slots * sequence_window).checked_div(checkpoint_window);
        // Up to a third of the cache goes to pages. Checkpoints also use the pages that idle slots leave free.
        let affordable = (wishes.cache_bytes / 3 * 2).max(wishes.cache_bytes.min(checkpoint_bytes)) / checkpoint_bytes;
        let checkpoints = (affordable.min(MAX_CHECKPOINTS as u64) as usize)
            .min(most_states.saturating_sub(slots))
            .min(most_windows.map_or(usize::MAX, |most| most.saturating_sub(1)));
        let left = wishes.cache_bytes - checkpoints as u64 * (checkpoint_bytes - costs.page);
        let cache_pages = (left / costs.page.max(1)).min((checkpoints.min(8) * sequence_pages) as u64) as usize;

        Ok(Self {
            slots,
            context,
            kv_format,
            prefill_chunk,
            // A slot that prefills does not verify.
            rows: (prefill_chunk + logit_rows - MAX_BLOCK).clamp(logit_rows, most_rows),
            logit_rows,
            ring_rows,
            pages: (slots * sequence_pages + SPARE_PAGES + cache_pages).min(most_pages),
            window_pages: slots * sequence_window + checkpoints * checkpoint_window,
            checkpoints,
        })
    }

    /// Whether sequences can grow to these lengths side by side.
    pub fn holds(&self, lengths: impl Iterator<Item = usize>) -> bool {
        lengths.map(pages_for).sum::<usize>() + SPARE_PAGES <= self.pages
    }

    pub fn holds_full_slots(&self) -> bool {
        self.holds(std::iter::repeat_n(self.context, self.slots))
    }

    /// The entries of each recurrent-state buffer.
    pub fn states(&self) -> usize {
        self.slots + self.checkpoints
    }

    pub fn max_positions(&self) -> usize {
        self.context + MAX_BLOCK
    }
}

/// A block of drafts may reach past the last position.
fn pages_for(tokens: usize) -> usize {
    (tokens + MAX_BLOCK).div_ceil(PAGE)
}

/// Bytes over all layers.
struct Costs {
    state: u64,
    page: u64,
    window_page: u64,
}

impl Costs {
    fn of(blueprint: &Blueprint, format: KvFormat) -> Self {
        let page = |shape: &AttentionShape| (2 * shape.kv_heads * format.page_words(shape.head_dim) * 4) as u64;
        let target = &blueprint.target;
        let recurrent = target.layers.iter().filter(|layer| matches!(layer.mixer, MixerWeights::Delta(_))).count();
        let state_words = target
            .delta
            .map_or(0, |shape| shape.value_heads * DeltaState::matrix_words(shape) + DeltaState::window_words(shape));
        let mut costs = Self {
            state: (recurrent * state_words * 4) as u64,
            page: ((target.layers.len() - recurrent) as u64 * page(&target.attention)).max(1),
            window_page: 0,
        };
        if let Some(drafter) = &blueprint.drafter {
            for layer in &drafter.layers {
                *if layer.window.is_some() { &mut costs.window_page } else { &mut costs.page } +=
                    page(&drafter.attention);
            }
        }
        costs
    }
}
