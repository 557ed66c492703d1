//! How many rows, pages and states the model's buffers hold.

use super::scratch::Widths;
use super::store::{Entry, SequenceStore};
use crate::Result;
use crate::backend::{KvFormat, MAX_TREE_ROWS, PAGE};
use crate::error::ensure;

/// The most rows of a drafter's block, and of a verified chain unless it is copied. Every sequence can verify so many.
pub(crate) const MAX_BLOCK: usize = 16;
pub(crate) const MAX_PASS_ROWS: usize = 512;
pub(crate) const MAX_SLOTS: usize = 64;
/// Logits take a megabyte a row, and no device gains from verifying more rows than this.
const MAX_LOGIT_ROWS: usize = 128;
const MAX_CHECKPOINTS: usize = 64;
/// The most tokens of a prompt from one checkpoint to the next.
pub(crate) const CHECKPOINT_INTERVAL: usize = 256;
/// The prefix cache gets pages of its own for at most this many full contexts.
const MAX_CACHED_CONTEXTS: usize = 8;
/// Resuming from a checkpoint holds its last page and a copy of it at once.
const SPARE_PAGES: usize = 1;

/// What the user asked for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Requested {
    pub slots: usize,
    pub context: usize,
    pub prefill_chunk: usize,
    pub kv_format: KvFormat,
    pub cache_bytes: u64,
    /// Whether a sequence may verify more than [`MAX_BLOCK`] rows.
    pub trees: bool,
    /// Whether pages will be saved to disk.
    pub saves_pages: bool,
}

/// What the layers need for each row, page and state. They add to it as they load, so a dry run at
/// [`Capacity::minimal`] finds it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Footprint {
    pub widths: Widths,
    pub(super) vocabulary: usize,
    /// 0 without a ring.
    pub(super) ring_width: usize,
    /// The longest window of a sliding layer.
    pub(super) window: Option<usize>,
    /// Whether some layer keeps a second state for each slot.
    pub(super) has_spare_states: bool,
    pub(super) store: SequenceStore,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub slots: usize,
    pub context: usize,
    /// The positions that a sequence's pages can hold. A drafter's block may pass the context, where buffers allow.
    pub positions: usize,
    pub kv_format: KvFormat,
    /// The most prompt rows in a pass.
    pub prefill_chunk: usize,
    /// The most rows in a pass, and the most of them that get logits.
    pub rows: usize,
    pub logit_rows: usize,
    /// The most rows that one sequence verifies at once.
    pub tree_rows: usize,
    /// How far a drafter may fall behind the target, and so the rows of each slot's ring.
    pub ring_rows: usize,
    pub pages: usize,
    pub window_pages: usize,
    pub checkpoints: usize,
    /// Whether each pool is followed by a page of zeros, which is copied over every page that a sequence takes. A saved
    /// page then holds nothing of its earlier owners, past its end.
    pub(super) has_blank_pages: bool,
    pub(super) window: Option<usize>,
    /// How long sliding layers keep what has left their window, so that a checkpoint can be resumed from before its end.
    pub(super) window_slack: usize,
    pub(super) widths: Widths,
}

impl Capacity {
    pub fn minimal(kv_format: KvFormat) -> Self {
        Self {
            slots: 1,
            context: 1,
            positions: 1 + MAX_BLOCK,
            kv_format,
            prefill_chunk: 1,
            rows: 1,
            logit_rows: 1,
            tree_rows: 1,
            ring_rows: 1,
            pages: 1,
            window_pages: 1,
            checkpoints: 0,
            has_blank_pages: false,
            window: None,
            window_slack: 0,
            widths: Widths::default(),
        }
    }

    /// Rows and the prefix cache shrink until every buffer part fits `max_part_bytes`, which changes no result.
    pub fn fit(footprint: &Footprint, requested: Requested, max_part_bytes: usize) -> Result<Self> {
        let Requested { slots, context, kv_format, saves_pages: has_blank_pages, .. } = requested;
        let Footprint { window, widths, .. } = *footprint;
        let window_slack =
            if requested.cache_bytes > 0 && !footprint.store.has_states() { CHECKPOINT_INTERVAL } else { 0 };
        let mut capacity =
            Self { slots, context, has_blank_pages, window, window_slack, widths, ..Self::minimal(kv_format) };
        capacity.fit_rows(footprint, requested, max_part_bytes / 4)?;
        capacity.fit_caches(footprint, requested.cache_bytes, max_part_bytes / 4)?;
        Ok(capacity)
    }

    fn fit_rows(&mut self, footprint: &Footprint, requested: Requested, max_words: usize) -> Result<()> {
        let Requested { slots, prefill_chunk, trees, .. } = requested;
        let scratch_rows = max_words / footprint.widths.widest();
        let most_rows = MAX_PASS_ROWS.min(scratch_rows / MAX_BLOCK * MAX_BLOCK);
        let most_logit_rows = MAX_LOGIT_ROWS.min(max_words / footprint.vocabulary).min(most_rows);
        let most_ring_rows = max_words.checked_div(slots * footprint.ring_width).unwrap_or(usize::MAX);
        ensure!(
            most_logit_rows >= slots.max(MAX_BLOCK) && most_ring_rows >= MAX_BLOCK,
            OutOfMemory,
            "the device's buffers, of at most {} bytes, are too small for this model with {slots} slots",
            4 * max_words
        );
        let block_rows = most_logit_rows.min(slots * MAX_BLOCK);
        self.tree_rows = if trees { MAX_TREE_ROWS.min(most_logit_rows).min(most_ring_rows) } else { MAX_BLOCK };
        self.logit_rows = block_rows.max(self.tree_rows);
        self.prefill_chunk = prefill_chunk.min(most_rows).min(most_ring_rows).min(self.context);
        self.ring_rows = self.prefill_chunk.max(self.tree_rows);
        // The fullest pass has one slot's prompt chunk, and a block from each of the others.
        self.rows = (self.prefill_chunk + block_rows - MAX_BLOCK).clamp(self.logit_rows, most_rows);
        Ok(())
    }

    fn fit_caches(&mut self, footprint: &Footprint, cache_bytes: u64, max_words: usize) -> Result<()> {
        let Self { slots, context, .. } = *self;
        let store = &footprint.store;
        let most_pages =
            store.most_entries(Entry::Page, max_words).min(store.most_entries(Entry::WindowPage, max_words));
        let most_pages = most_pages.saturating_sub(self.has_blank_pages.into());
        self.positions = (context + MAX_BLOCK).min(most_pages.saturating_mul(PAGE));
        let context_pages = self.pages_for(context);
        // A window may begin anywhere in a page. A slot also holds a pass's rows, or those that its drafter has yet
        // to take in.
        let window_pages = |extra_rows: usize| {
            self.kept_window()
                .map_or(0, |window| ((window.min(context) + extra_rows).div_ceil(PAGE) + 1).min(context_pages))
        };
        let slots_window_pages = slots * window_pages(self.ring_rows + MAX_BLOCK);
        let checkpoint_window_pages = window_pages(0);
        ensure!(
            context <= self.positions && slots_window_pages <= most_pages,
            OutOfMemory,
            "a context of {context} tokens is too long for {slots} slots on this device, whose largest buffer holds {} \
             tokens of one KV head; lower the context or the slots, or use the q8_0 KV type",
            most_pages * PAGE
        );

        // A checkpoint costs a state and a window, and needs at least one page to be of use.
        let page_bytes = store.bytes(Entry::Page).max(1);
        let own_bytes = store.bytes(Entry::State) + checkpoint_window_pages as u64 * store.bytes(Entry::WindowPage);
        let affordable = affordable_checkpoints(cache_bytes, own_bytes + page_bytes);
        let slots_states = if footprint.has_spare_states { 2 * slots } else { slots };
        let room_for_states = store.most_entries(Entry::State, max_words).saturating_sub(slots_states);
        let room_for_windows = match (most_pages - slots_window_pages).checked_div(checkpoint_window_pages) {
            Some(windows) => windows.saturating_sub(1),
            None => usize::MAX,
        };
        let checkpoints = affordable.min(room_for_states).min(room_for_windows);

        let useful_pages = checkpoints.min(MAX_CACHED_CONTEXTS) * context_pages;
        let cache_pages = ((cache_bytes - checkpoints as u64 * own_bytes) / page_bytes).min(useful_pages as u64);
        self.checkpoints = checkpoints;
        self.pages = (slots * context_pages + SPARE_PAGES + cache_pages as usize).min(most_pages);
        self.window_pages = slots_window_pages + checkpoints * checkpoint_window_pages;
        Ok(())
    }

    /// The positions before its own whose pages a sequence holds in the sliding layers.
    pub(super) fn kept_window(&self) -> Option<usize> {
        self.window.map(|window| window + self.window_slack)
    }

    fn pages_for(&self, tokens: usize) -> usize {
        (tokens + MAX_BLOCK).min(self.positions).div_ceil(PAGE)
    }

    /// Whether sequences can grow to these lengths side by side. One alone always can.
    pub fn holds(&self, lengths: impl Iterator<Item = usize>) -> bool {
        let (count, pages) = lengths.fold((0, 0), |(count, pages), length| (count + 1, pages + self.pages_for(length)));
        count <= 1 || pages + SPARE_PAGES <= self.pages
    }

    pub fn holds_full_slots(&self) -> bool {
        self.holds(std::iter::repeat_n(self.context, self.slots))
    }

    /// The state entries of the slots and the checkpoints.
    pub fn states(&self) -> usize {
        self.slots + self.checkpoints
    }

    /// The entry in which a drafter keeps a second state for `slot`, to run ahead in.
    pub fn spare_state(&self, slot: usize) -> u32 {
        (self.states() + slot) as u32
    }
}

/// Checkpoints get two thirds of the cache, and the rest buys pages for them to hold. A cache that is too small to
/// divide gets one checkpoint, if that fits.
fn affordable_checkpoints(cache_bytes: u64, checkpoint_bytes: u64) -> usize {
    let count = (cache_bytes / 3 * 2 / checkpoint_bytes).max(u64::from(cache_bytes >= checkpoint_bytes));
    count.min(MAX_CHECKPOINTS as u64) as usize
}
