//! How attention is cut into workgroups: by the queries in a tile, and by the keys that a workgroup reaches.

use std::ops::Range;

use smallvec::SmallVec;

use super::{BLOCK_ROWS, BUSY_WORKGROUPS, Candidates, Task, Tuning, even_teams};
use crate::backend::vulkan::kernel::{Kernel, Reach, Variant};
use crate::backend::{Attention, KvCache, KvFormat, PAGE};

/// As in `jobs.glsl`.
pub const CHUNK_PAGES: usize = 4;
pub const CHUNK: usize = CHUNK_PAGES * PAGE;
/// Those of a team, and of a workgroup of `attention_chunks.comp`.
const TEAM_QUERIES: usize = 16;
/// More teams in `attention_block.comp` would leave each lane too few registers on NVIDIA's GPUs.
const MOST_TEAMS: usize = 6;
const FEWEST_QUERIES: usize = 4;
/// What one workgroup may fold, within lavapipe's limit on loops.
pub const MOST_FOLDED_CHUNKS: usize = 128;
/// Workgroups that fold take long, so each of a GPU's cores needs several, or the last ones run alone.
const BUSY_FOLDING_WORKGROUPS: usize = 384;
/// Chunks are cut into pages while they make at most so many workgroups. Pages give the fold four times the loads.
const SPARSE_WORKGROUPS: usize = 32;

/// The chunks of all KV heads together for which a tile is chosen. Any other number takes the nearest.
const HEAD_CHUNKS: [usize; 3] = [16, 64, BUSY_WORKGROUPS];

/// What the choice of a tile depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionSize {
    pub format: KvFormat,
    pub head_dim: usize,
    /// The heads that share a KV head.
    pub ratio: usize,
    pub block_rows: usize,
    /// One of [`HEAD_CHUNKS`].
    pub head_chunks: usize,
    /// A prefill whose workgroups each fold a whole context.
    pub folds: bool,
}

impl AttentionSize {
    /// For blocks of `block_rows` that see so many `chunks` together.
    pub fn of(op: &Attention, block_rows: usize, chunks: usize) -> Self {
        let KvCache { format, kv_heads, head_dim, .. } = op.cache;
        let nearest = HEAD_CHUNKS.into_iter().find(|&near| chunks * kv_heads <= 2 * near);
        let (ratio, head_chunks) = (op.heads / kv_heads, nearest.unwrap_or(BUSY_WORKGROUPS));
        Self { format, head_dim, ratio, block_rows: block_rows.next_power_of_two(), head_chunks, folds: false }
    }

    /// For a batch of `rows`, at any position.
    pub fn widest(op: &Attention, rows: usize) -> Self {
        Self { folds: rows > BLOCK_ROWS, ..Self::of(op, rows.min(BLOCK_ROWS), 0).deepest() }
    }

    /// Its narrower sizes are all the others.
    pub fn prefill(format: KvFormat, head_dim: usize, ratio: usize) -> Self {
        Self { format, head_dim, ratio, block_rows: BLOCK_ROWS, head_chunks: BUSY_WORKGROUPS, folds: true }
    }

    fn deepest(self) -> Self {
        Self { head_chunks: BUSY_WORKGROUPS, ..self }
    }

    /// Goes through all depths, and then on to half the rows.
    pub fn narrower(self) -> Option<Self> {
        match HEAD_CHUNKS.into_iter().rfind(|&fewer| fewer < self.head_chunks) {
            _ if self.folds => Some(Self { folds: false, ..self }),
            Some(head_chunks) => Some(Self { head_chunks, ..self }),
            None => (self.block_rows > 1).then(|| Self { block_rows: self.block_rows / 2, ..self.deepest() }),
        }
    }

    fn queries(&self) -> usize {
        self.block_rows * self.ratio
    }

    /// If each takes one chunk, for so many queries.
    fn workgroups(&self, queries: usize) -> usize {
        self.head_chunks * self.queries().div_ceil(queries)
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
    pub fn choose_attention(&self, op: &Attention, work: AttentionWork) -> Variant {
        let size = AttentionSize::of(op, work.block_rows, work.chunks());
        #[cfg(test)]
        if let Some((queries, reach)) = self.forced_tile.map(|tile_for| tile_for(work)) {
            return self.attention(size, queries, reach);
        }
        if work.rows > BLOCK_ROWS && work.block_rows * size.ratio >= TEAM_QUERIES {
            let variant = self.choose(Task::Attention(AttentionSize::widest(op, work.rows)));
            if variant.reach() == Reach::Context && folding_pays(op, work, variant) {
                return variant;
            }
        }
        let variant = self.choose(Task::Attention(size));
        // Pages would not be worth a second wave.
        let overflows = variant.reach() == Reach::Page && work.chunks() * CHUNK_PAGES > work.wave_slots;
        if overflows { self.choose(Task::Attention(size.deepest())) } else { variant }
    }

    /// The likeliest to be fastest comes first. A wide tile decodes each key for more queries, and a long reach writes
    /// fewer partial results, but a GPU also needs enough workgroups. A software device gains only from the width.
    pub(super) fn attention_candidates(&self, size: AttentionSize) -> Candidates {
        // Each query has its elements, a weight for each key, the maxima and sums of 16 runs, and ten words more.
        let fits = |&queries: &usize| 4 * queries * (size.head_dim + CHUNK + 2 * 16 + 10) <= self.shared_memory;
        let widest = size.queries().next_power_of_two().max(FEWEST_QUERIES);
        let widths = [TEAM_QUERIES, 8, FEWEST_QUERIES].into_iter().filter(|&queries| queries <= widest).filter(fits);
        if size.folds {
            let width = widths.take(1).filter(|&queries| queries > FEWEST_QUERIES && !self.software);
            return width.map(|queries| self.attention(size, queries, Reach::Context)).collect();
        }
        let mut tiles: SmallVec<[_; 6]> = widths.map(|queries| (queries, Reach::Chunk)).collect();
        if !self.software {
            tiles.sort_by_key(|&(queries, _)| queries > FEWEST_QUERIES && size.workgroups(queries) < BUSY_WORKGROUPS);
            let narrowest = size.workgroups(FEWEST_QUERIES);
            if narrowest < BUSY_WORKGROUPS {
                let place = if narrowest <= SPARSE_WORKGROUPS { 0 } else { 1 };
                tiles.insert(place, (FEWEST_QUERIES, Reach::Page));
            }
            if let Some(queries) = self.block_queries(size) {
                let reaches = [Reach::Page, Reach::Chunk];
                let is_busy = size.workgroups(queries) >= BUSY_WORKGROUPS;
                tiles.insert_many(0, reaches.into_iter().skip(is_busy.into()).map(|reach| (queries, reach)));
            }
        }
        tiles.into_iter().map(|(queries, reach)| self.attention(size, queries, reach)).collect()
    }

    /// One sequence may be too short to time a size that a batch reaches. The next depth then decides on the kernel.
    pub(super) fn winner_when_shallower(&self, size: AttentionSize) -> Option<Kernel> {
        let shallower = HEAD_CHUNKS.into_iter().rev().filter(|&fewer| fewer < size.head_chunks);
        let mut tasks = shallower.map(|head_chunks| Task::Attention(AttentionSize { head_chunks, ..size }));
        tasks.find_map(|task| self.fastest.get(&task)).map(|fastest| fastest.kernel)
    }

    /// All of a block's if they fit a workgroup, or else an even share. `None` if that is no more than one team's.
    fn block_queries(&self, size: AttentionSize) -> Option<usize> {
        // A slice of keys and queries, or a page of scores; and for each query, four runs twice and six words more.
        let shared_bytes = |queries: usize| 16 * (4 * CHUNK + 4 * queries).max(16 * queries) + 56 * queries;
        let fits =
            |&teams: &usize| 64 * teams <= self.invocations && shared_bytes(teams * TEAM_QUERIES) <= self.shared_memory;
        let teams = even_teams(size.queries().div_ceil(TEAM_QUERIES), (1..=MOST_TEAMS).rfind(fits)?);
        (teams > 1).then_some(teams * TEAM_QUERIES)
    }

    pub(super) fn plainest_attention(&self, size: AttentionSize) -> Variant {
        self.attention(size, FEWEST_QUERIES, Reach::Chunk)
    }

    fn attention(
        &self,
        AttentionSize { format, head_dim, .. }: AttentionSize,
        queries: usize,
        reach: Reach,
    ) -> Variant {
        let (kernel, teams, ahead) = if queries > TEAM_QUERIES {
            (Kernel::AttentionBlock, queries / TEAM_QUERIES, 0)
        } else if self.software {
            (Kernel::AttentionChunks, 1, 1)
        } else {
            let teams = if reach == Reach::Page {
                1
            } else if self.invocations >= 256 {
                4
            } else {
                2
            };
            (Kernel::AttentionChunks, teams, if head_dim.is_multiple_of(64) { 8 } else { 4 })
        };
        let constants = [(format == KvFormat::Q8_0).into(), queries, head_dim, teams, reach as usize, ahead];
        Variant::new(kernel, &constants, queries)
    }
}

/// Whether workgroups that take whole contexts are enough for a GPU, and fit one submission.
fn folding_pays(op: &Attention, work: AttentionWork, variant: Variant) -> bool {
    let KvCache { kv_heads, head_dim, .. } = op.cache;
    let tiles = |rows: usize| kv_heads * (rows * op.heads / kv_heads).div_ceil(variant.width);
    let (longest, started) = (work.most_chunks(), (work.blocks.len() * tiles(work.block_rows)) as u64);
    let is_whole = started * workgroup_work(variant, head_dim, longest * CHUNK) as u64 <= work.submission_work;
    // Short blocks beside a long one count for less.
    let chunks: usize = work.blocks.iter().map(|block| block.chunks.len() * tiles(block.rows.len())).sum();
    is_whole && longest <= MOST_FOLDED_CHUNKS && chunks / longest >= BUSY_FOLDING_WORKGROUPS
}
