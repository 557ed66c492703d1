//! How attention is cut into workgroups: by the queries in a tile, and by the keys that a workgroup reaches.

use std::ops::Range;

use super::{BLOCK_ROWS, BUSY_WORKGROUPS, Candidates, Task, Tuning};
use crate::backend::vulkan::kernel::{Kernel, Reach, Variant};
use crate::backend::{Attention, KvCache, KvFormat, PAGE};

/// As in `jobs.glsl`.
pub const CHUNK_PAGES: usize = 4;
pub const CHUNK: usize = CHUNK_PAGES * PAGE;
/// A whole block's queries would not fit shared memory.
const MOST_QUERIES: usize = 16;
const FEWEST_QUERIES: usize = 4;
/// What one workgroup may fold, within lavapipe's limit on loops.
pub const MOST_FOLDED_CHUNKS: usize = 128;
/// Workgroups that fold take long, so each of a GPU's cores needs several, or the last ones run alone.
const BUSY_FOLDING_WORKGROUPS: usize = 384;
/// Chunks are cut into pages while they make at most so many workgroups. Pages give the fold four times the loads.
const SPARSE_WORKGROUPS: usize = 32;

/// What a workgroup takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionTile {
    pub format: KvFormat,
    pub head_dim: usize,
    /// They share a KV head.
    pub queries: usize,
    pub reach: Reach,
}

impl AttentionTile {
    /// For a batch of `rows`, in blocks of `block_rows`.
    pub fn widest(op: &Attention, rows: usize, block_rows: usize) -> Self {
        let (format, head_dim) = (op.cache.format, op.cache.head_dim);
        let queries = (block_rows * op.heads / op.cache.kv_heads).next_power_of_two();
        let reach = if rows > BLOCK_ROWS && queries >= MOST_QUERIES { Reach::Context } else { Reach::Chunk };
        Self { format, head_dim, queries: queries.clamp(FEWEST_QUERIES, MOST_QUERIES), reach }
    }

    /// The next tile that makes more workgroups of the same work.
    pub fn narrower(self) -> Option<Self> {
        match self.reach {
            Reach::Context => Some(Self { reach: Reach::Chunk, ..self }),
            Reach::Chunk if self.queries > FEWEST_QUERIES => Some(Self { queries: self.queries / 2, ..self }),
            Reach::Chunk => Some(Self { reach: Reach::Page, ..self }),
            Reach::Page => None,
        }
    }
}

/// Rows of one segment, and the chunks of which they see something.
pub struct Block {
    pub rows: Range<usize>,
    pub chunks: Range<usize>,
}

/// The size of one attention over a batch.
#[derive(Clone, Copy)]
pub struct AttentionWork<'a> {
    pub rows: usize,
    pub block_rows: usize,
    pub blocks: &'a [Block],
    /// The partial results of a block that fit the workspace at once.
    pub wave_slots: usize,
    /// Past this, a dispatch is cut into parts that wait for each other.
    pub submission_work: u64,
}

/// Gives the queries and the reach, in place of the choice.
#[cfg(test)]
pub type TileRule = fn(AttentionWork) -> (usize, Reach);

impl AttentionWork<'_> {
    pub fn chunks(&self) -> usize {
        self.blocks.iter().map(|block| block.chunks.len()).sum()
    }

    /// Those of the block that sees the most.
    pub fn most_chunks(&self) -> usize {
        self.blocks.iter().map(|block| block.chunks.len()).fold(1, usize::max)
    }
}

/// What a workgroup costs for so many keys, in 8-bit multiply-adds, of which a float one counts as four.
pub fn workgroup_work(variant: Variant, head_dim: usize, keys: usize) -> usize {
    4 * 2 * keys * head_dim * variant.width.max(8)
}

impl Tuning {
    /// A wide tile decodes each key for more queries, and a long reach writes fewer partial results, but a GPU gains
    /// more from having enough workgroups.
    pub fn choose_attention(&self, op: &Attention, work: AttentionWork) -> Variant {
        let KvCache { kv_heads, head_dim, .. } = op.cache;
        let serves = |variant: &Variant| {
            let tiles = |rows: usize| kv_heads * (rows * op.heads / kv_heads).div_ceil(variant.width);
            // As many as have work, if each takes one chunk.
            let workgroups: usize = work.blocks.iter().map(|block| block.chunks.len() * tiles(block.rows.len())).sum();
            match variant.reach() {
                Reach::Context => {
                    let longest = work.most_chunks();
                    let started = (work.blocks.len() * tiles(work.block_rows)) as u64;
                    let is_whole =
                        started * workgroup_work(*variant, head_dim, longest * CHUNK) as u64 <= work.submission_work;
                    // Short blocks beside a long one count for less.
                    is_whole && longest <= MOST_FOLDED_CHUNKS && workgroups / longest >= BUSY_FOLDING_WORKGROUPS
                }
                Reach::Chunk if variant.width == FEWEST_QUERIES => workgroups > SPARSE_WORKGROUPS,
                Reach::Chunk => self.software || workgroups >= BUSY_WORKGROUPS,
                Reach::Page => work.chunks() * CHUNK_PAGES <= work.wave_slots,
            }
        };
        let tile = AttentionTile::widest(op, work.rows, work.block_rows);
        #[cfg(test)]
        if let Some((queries, reach)) = self.forced_tile.map(|tile_for| tile_for(work)) {
            return self.attention(AttentionTile { queries, reach, ..tile });
        }
        let widest = Task::Attention(tile);
        let chosen = self.forced.or_else(|| widest.and_narrower().map(|task| self.choose(task)).find(serves));
        chosen.unwrap_or_else(|| self.reference(widest))
    }

    /// The tile, or for a long reach the widest one that fits. A software device gains nothing from other reaches.
    pub(super) fn attention_candidates(&self, tile: AttentionTile) -> Candidates {
        // Each query has its elements, a weight for each key, the maxima and sums of 16 runs, and ten words more.
        let fits = |queries: &usize| 4 * queries * (tile.head_dim + CHUNK + 2 * 16 + 10) <= self.shared_memory;
        let queries = match tile.reach {
            Reach::Page | Reach::Context if self.software => None,
            Reach::Context => [tile.queries, tile.queries / 2].into_iter().find(fits),
            Reach::Page | Reach::Chunk => Some(tile.queries).filter(fits),
        };
        queries.map(|queries| self.attention(AttentionTile { queries, ..tile })).into_iter().collect()
    }

    pub(super) fn plainest_attention(&self, tile: AttentionTile) -> Variant {
        self.attention(AttentionTile { queries: FEWEST_QUERIES, reach: Reach::Chunk, ..tile })
    }

    fn attention(&self, AttentionTile { format, head_dim, queries, reach }: AttentionTile) -> Variant {
        let (teams, ahead) = match self.software {
            true => (1, 1),
            false => (if self.invocations >= 256 { 4 } else { 2 }, if head_dim.is_multiple_of(64) { 8 } else { 4 }),
        };
        let teams = if reach == Reach::Page { 1 } else { teams };
        let constants = [(format == KvFormat::Q8_0).into(), queries, head_dim, teams, ahead, reach as usize];
        Variant::new(Kernel::AttentionChunks, &constants, queries)
    }
}
