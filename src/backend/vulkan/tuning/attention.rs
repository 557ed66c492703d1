//! How the queries of attention are cut into tiles. A workgroup takes one tile, and one chunk of keys.

use super::{BLOCK_ROWS, BUSY_WORKGROUPS, Candidates, Task, Tuning, even_teams};
use crate::backend::vulkan::kernel::{Kernel, Variant};
use crate::backend::{Attention, KvCache, KvFormat, PAGE};

/// As in `attention_tile.glsl`.
pub const CHUNK: usize = 4 * PAGE;
/// The queries of a team, and of a workgroup of `attention_chunks.comp`.
const TEAM_QUERIES: usize = 16;
/// More teams in `attention_block.comp` would leave each lane too few registers on NVIDIA's GPUs.
const MOST_TEAMS: usize = 6;
const FEWEST_QUERIES: usize = 4;

/// What the choice of a tile depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionSize {
    pub format: KvFormat,
    pub head_dim: usize,
    /// The heads that share a KV head.
    pub ratio: usize,
    pub block_rows: usize,
}

impl AttentionSize {
    /// For segments of up to so many `rows`.
    pub fn of(op: &Attention, rows: usize) -> Self {
        let KvCache { format, kv_heads, head_dim, .. } = op.cache;
        Self { format, head_dim, ratio: op.heads / kv_heads, block_rows: rows.next_power_of_two().min(BLOCK_ROWS) }
    }

    fn queries(&self) -> usize {
        self.block_rows * self.ratio
    }
}

impl Tuning {
    /// For blocks of `block_rows` that see so many `chunks` together. A wide tile decodes each key for more queries, but
    /// in a short context it would leave a GPU idle, so the choice for fewer rows then takes its place.
    pub fn choose_attention(&self, op: &Attention, block_rows: usize, chunks: usize) -> Variant {
        let size = AttentionSize::of(op, block_rows);
        #[cfg(test)]
        if let Some(tiles) = self.forced_tiles {
            let random = crate::backend::mix((block_rows + chunks) as u32) as usize;
            return self.attention(size, tiles[random % tiles.len()]);
        }
        let workgroups = |variant: &Variant| chunks * op.cache.kv_heads * size.queries().div_ceil(variant.width);
        let mut choices = Task::Attention(size).and_narrower().map(|task| self.choose(task));
        let busy = choices.find(|variant| self.software || workgroups(variant) >= BUSY_WORKGROUPS);
        self.forced.or(busy).unwrap_or_else(|| self.plainest_attention(size))
    }

    /// The widest comes first, as the likeliest to be fastest in a long context.
    pub(super) fn attention_candidates(&self, size: AttentionSize) -> Candidates {
        // Each query has its elements, a weight for each key, the maxima and sums of 16 runs, and seven words more.
        let fits = |&queries: &usize| 4 * queries * (size.head_dim + CHUNK + 2 * 16 + 7) <= self.shared_memory;
        let widest = size.queries().next_power_of_two().max(FEWEST_QUERIES);
        let of_one_team =
            [TEAM_QUERIES, 8, FEWEST_QUERIES].into_iter().filter(|&queries| queries <= widest).filter(fits);
        let of_teams = self.block_queries(size).filter(|_| !self.software);
        of_teams.into_iter().chain(of_one_team).map(|queries| self.attention(size, queries)).collect()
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
        self.attention(size, FEWEST_QUERIES)
    }

    fn attention(&self, AttentionSize { format, head_dim, .. }: AttentionSize, queries: usize) -> Variant {
        let (kernel, teams, ahead) = if queries > TEAM_QUERIES {
            (Kernel::AttentionBlock, queries / TEAM_QUERIES, 0)
        } else if self.software {
            (Kernel::AttentionChunks, 1, 1)
        } else {
            let teams = if self.invocations >= 256 { 4 } else { 2 };
            (Kernel::AttentionChunks, teams, if head_dim.is_multiple_of(64) { 8 } else { 4 })
        };
        let constants = [(format == KvFormat::Q8_0).into(), queries, head_dim, teams, ahead];
        Variant::new(kernel, &constants, queries)
    }
}
