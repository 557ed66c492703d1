//! How attention is cut into workgroups: by the queries in a tile, and by the keys that a workgroup reaches.

use std::ops::Range;

use smallvec::SmallVec;

use super::{BLOCK_ROWS, BUSY_WORKGROUPS, Candidates, Task, Tuning, even_teams};
use crate::backend::vulkan::kernel::{Kernel, Reach, Variant};
use crate::backend::{Attention, KvCache, KvFormat, PAGE};

/// As in `jobs.glsl`.
pub const CHUNK_PAGES: usize = 4;
pub const CHUNK: usize = CHUNK_PAGES * PAGE;
/// The queries of a team, and of a workgroup of `attention_chunks.comp`.
const TEAM_QUERIES: usize = 16;
/// More teams in `attention_block.comp` would leave each lane too few registers on NVIDIA's GPUs.
const MOST_TEAMS: usize = 6;
const FEWEST_QUERIES: usize = 4;
/// What one workgroup may fold of heads up to 256, within lavapipe's limit on loops.
pub const MOST_FOLDED_CHUNKS: usize = 128;
/// Workgroups that fold take long, so each of a GPU's cores needs several, or the last ones run alone.
const BUSY_FOLDING_WORKGROUPS: usize = 384;
/// Chunks are cut into pages while they make at most so many workgroups. Pages give the fold four times the loads.
const SPARSE_WORKGROUPS: usize = 32;

/// The chunks of all KV heads together for which a tile is chosen. Any other number takes the nearest.
const HEAD_CHUNKS: [usize; 3] = [16, 64, BUSY_WORKGROUPS];
/// The queries of a prefill for which a tile is chosen. With fewer, workgroups that fold would leave a GPU idle.
const PREFILL_QUERIES: [usize; 3] = [2048, 4096, 8192];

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
    /// One of [`PREFILL_QUERIES`], where workgroups may fold whole contexts.
    pub prefill_queries: Option<usize>,
}

impl AttentionSize {
    /// For blocks of `block_rows` that see so many `chunks` together.
    pub fn of(op: &Attention, block_rows: usize, chunks: usize) -> Self {
        let KvCache { format, kv_heads, head_dim, .. } = op.cache;
        let nearest = HEAD_CHUNKS.into_iter().find(|&near| chunks * kv_heads <= 2 * near);
        let (ratio, head_chunks) = (op.heads / kv_heads, nearest.unwrap_or(BUSY_WORKGROUPS));
        Self { format, head_dim, ratio, block_rows: block_rows.next_power_of_two(), head_chunks, prefill_queries: None }
    }

    /// For a prefill of so many `rows`, at any depth. `None` if they are too few to fold.
    pub fn of_prefill(op: &Attention, rows: usize) -> Option<Self> {
        let nearest = PREFILL_QUERIES.into_iter().rfind(|&near| 4 * rows * op.heads >= 3 * near)?;
        (rows > BLOCK_ROWS).then(|| Self { prefill_queries: Some(nearest), ..Self::of(op, BLOCK_ROWS, 0).deepest() })
    }

    /// For a batch of `rows`, at any position.
    pub fn widest(op: &Attention, rows: usize) -> Self {
        Self::of_prefill(op, rows).unwrap_or_else(|| Self::of(op, rows.min(BLOCK_ROWS), 0).deepest())
    }

    /// The longest prefill, whose narrower sizes are all the others.
    pub fn prefill(format: KvFormat, head_dim: usize, ratio: usize) -> Self {
        let prefill_queries = PREFILL_QUERIES.last().copied();
        Self { format, head_dim, ratio, block_rows: BLOCK_ROWS, head_chunks: BUSY_WORKGROUPS, prefill_queries }
    }

    fn deepest(self) -> Self {
        Self { head_chunks: BUSY_WORKGROUPS, ..self }
    }

    pub fn is_deepest(self) -> bool {
        self == self.deepest()
    }

    /// Goes through the shorter prefills, then through all depths of a block, and then on to half the rows.
    pub fn narrower(self) -> Option<Self> {
        if let Some(queries) = self.prefill_queries {
            return Some(Self { prefill_queries: PREFILL_QUERIES.into_iter().rfind(|&fewer| fewer < queries), ..self });
        }
        match HEAD_CHUNKS.into_iter().rfind(|&fewer| fewer < self.head_chunks) {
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
    pub longest_segment: usize,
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

    /// The chunks of the block that sees the most.
    pub fn most_chunks(&self) -> usize {
        self.blocks.iter().map(|block| block.chunks.len()).fold(1, usize::max)
    }

    /// Rows with a short context count for less, since their workgroups would leave the others to run alone.
    fn deep_rows(&self) -> usize {
        self.blocks.iter().map(|block| block.rows.len() * block.chunks.len()).sum::<usize>() / self.most_chunks()
    }
}

/// What so many queries and keys cost, in 8-bit multiply-adds, of which a float one counts as four.
pub fn attention_work(queries: usize, head_dim: usize, keys: usize) -> usize {
    4 * 2 * keys * head_dim * queries.max(8)
}

impl Tuning {
    pub fn choose_attention(&self, op: &Attention, work: AttentionWork) -> Variant {
        let size = AttentionSize::of(op, work.block_rows, work.chunks());
        #[cfg(test)]
        if let Some((queries, reach)) = self.forced_tile.map(|tile_for| tile_for(work)) {
            return self.attention(size, queries, reach);
        }
        if let Some(variant) = self.choose_for_prefill(op, work, size) {
            return variant;
        }
        let variant = self.choose(Task::Attention(size));
        // Pages would not be worth a second wave.
        let overflows = variant.reach() == Reach::Page && work.chunks() * CHUNK_PAGES > work.wave_slots;
        if overflows { self.choose(Task::Attention(size.deepest())) } else { variant }
    }

    /// `None` where the choice for a `block` is the better guess. That is so for the blocks of many sequences, which
    /// share no keys as a prefill's do.
    fn choose_for_prefill(&self, op: &Attention, work: AttentionWork, block: AttentionSize) -> Option<Variant> {
        if work.longest_segment <= BLOCK_ROWS || work.block_rows != BLOCK_ROWS {
            return None;
        }
        let task = Task::Attention(AttentionSize::of_prefill(op, work.deep_rows())?);
        Some(self.choose(task)).filter(|&variant| match variant.reach() {
            Reach::Context => can_fold(op, work, variant),
            _ => block.is_deepest() && self.fastest.get(&task) == Some(&variant),
        })
    }

    /// The likeliest to be fastest comes first. A wide tile decodes each key for more queries, and a long reach writes
    /// fewer partial results, but a GPU also needs enough workgroups. A software device gains only from the width.
    pub(super) fn attention_candidates(&self, size: AttentionSize) -> Candidates {
        // Each query has its elements, a weight for each key, the maxima and sums of 16 runs, and ten words more.
        let fits = |&queries: &usize| 4 * queries * (size.head_dim + CHUNK + 2 * 16 + 10) <= self.shared_memory;
        let widest = size.queries().next_power_of_two().max(FEWEST_QUERIES);
        let widths = [TEAM_QUERIES, 8, FEWEST_QUERIES].into_iter().filter(|&queries| queries <= widest).filter(fits);
        let mut tiles: SmallVec<[_; 6]> = widths.clone().map(|queries| (queries, Reach::Chunk)).collect();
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
            if let Some(all_queries) = size.prefill_queries {
                for (index, queries) in widths.filter(|&queries| queries > FEWEST_QUERIES).enumerate() {
                    let is_busy = all_queries / queries >= BUSY_FOLDING_WORKGROUPS;
                    tiles.insert(if index == 0 && is_busy { 0 } else { tiles.len() }, (queries, Reach::Context));
                }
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

/// Whether workgroups that take whole contexts stay within their loops' limit, and within one submission.
fn can_fold(op: &Attention, work: AttentionWork, variant: Variant) -> bool {
    let (KvCache { kv_heads, head_dim, .. }, longest) = (op.cache, work.most_chunks());
    let started = work.blocks.len() * kv_heads * (work.block_rows * op.heads / kv_heads).div_ceil(variant.width);
    let all_work = started as u64 * attention_work(variant.width, head_dim, longest * CHUNK) as u64;
    longest * head_dim.div_ceil(256) <= MOST_FOLDED_CHUNKS && all_work <= work.submission_work
}
