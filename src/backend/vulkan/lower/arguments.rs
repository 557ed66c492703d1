//! What each kernel takes, under the names of its GLSL: its buffers from binding 1, then its push constants after the
//! range of groups. A test compares these lists with the SPIR-V.

use ash::vk;
use smallvec::{SmallVec, smallvec};

use crate::backend::vulkan::schedule::{Access, BINDINGS, PUSH_WORDS};

pub trait Arguments {
    fn buffers(&self) -> SmallVec<[Access; BINDINGS]>;
    fn parameters(&self) -> SmallVec<[u32; PUSH_WORDS]>;
}

trait Parameter {
    fn words(self) -> impl IntoIterator<Item = u32>;
}

impl Parameter for usize {
    fn words(self) -> impl IntoIterator<Item = u32> {
        [self as u32]
    }
}

impl Parameter for bool {
    fn words(self) -> impl IntoIterator<Item = u32> {
        [self.into()]
    }
}

impl Parameter for f32 {
    fn words(self) -> impl IntoIterator<Item = u32> {
        [self.to_bits()]
    }
}

/// A `uvec4`, which must follow a multiple of four words.
type Four = [usize; 4];

impl Parameter for Four {
    fn words(self) -> impl IntoIterator<Item = u32> {
        self.map(|value| value as u32)
    }
}

/// One of the lists below, as text.
#[cfg(test)]
pub struct Declaration {
    pub kernels: &'static [crate::backend::vulkan::kernel::Kernel],
    /// With whether the kernel writes to each.
    pub buffers: &'static [(&'static str, bool)],
    /// With the type of each.
    pub parameters: &'static [(&'static str, &'static str)],
}

macro_rules! writes {
    (reads) => {
        false
    };
    (writes) => {
        true
    };
}

macro_rules! arguments {
    ($($name:ident for $($kernel:ident),+ { $($mode:ident $buffer:ident),+; $($parameter:ident: $kind:ident),+ })+) => {
        $(
            #[derive(Clone, Copy, Default)]
            pub struct $name {
                $(pub $buffer: vk::Buffer,)+
                $(pub $parameter: $kind,)+
            }

            impl Arguments for $name {
                fn buffers(&self) -> SmallVec<[Access; BINDINGS]> {
                    smallvec![$(Access::whole(self.$buffer, writes!($mode))),+]
                }

                fn parameters(&self) -> SmallVec<[u32; PUSH_WORDS]> {
                    std::iter::empty()$(.chain(self.$parameter.words()))+.collect()
                }
            }
        )+

        #[cfg(test)]
        pub const DECLARATIONS: &[Declaration] = &[$(Declaration {
            kernels: &[$(crate::backend::vulkan::kernel::Kernel::$kernel),+],
            buffers: &[$((stringify!($buffer), writes!($mode))),+],
            parameters: &[$((stringify!($parameter), stringify!($kind))),+],
        }),+];
    };
}

arguments! {
    Adjust for Adjust {
        writes logits;
        entries: usize, count: usize
    }
    AttentionChunks for AttentionBlock, AttentionChunks {
        writes partials, reads queries, reads keys, reads values;
        heads: usize, blocks: usize, block_rows: usize, first_block: usize, end_block: usize, first_job: usize,
        row_map: usize, ratio: usize, tiles: usize, causal: bool, window: usize, anchored: bool,
        first_head: usize, head_count: usize, part_words: usize
    }
    AttentionFold for AttentionFold {
        writes values, writes quantized, writes partials, reads queries, reads sinks;
        head_dim: usize, heads: usize, blocks: usize, block_rows: usize, first_block: usize,
        first_job: usize, end_job: usize, carry_slot: usize, has_sinks: bool, gated: bool, quantize: bool
    }
    AttentionQueries for AttentionQueries {
        reads head_norm, reads rotation, reads queries, writes transformed;
        head_dim: usize, normalise: bool, eps: f32, pairs: usize, adjacent_pairs: bool,
        heads: usize, gated: bool, scale: f32
    }
    BlockConv for BlockConv {
        writes values, writes quantized, reads inputs, reads base, reads delta;
        quantize: bool, row_map: usize, rows: usize, width: usize, side: usize, taps: usize, group_size: usize,
        accumulate: bool
    }
    Combine for Combine {
        writes outputs, reads routing, reads routed, reads shared_expert, reads shared_gate;
        rows: usize, width: usize, chosen: usize, has_shared: bool, accumulate: bool
    }
    DeltaNorm for DeltaNorm {
        writes values, writes quantized, reads gate, reads weight, writes windows, reads inputs;
        quantize: bool, rows: usize, width: usize, head_dim: usize, eps: f32, segments: usize, channels: usize
    }
    DeltaRecurrence for DeltaRecurrence {
        writes outputs, writes matrices, writes record, writes windows,
        reads inputs, reads conv, reads alpha, reads beta, reads decay, reads dt_bias;
        segments: usize, replay: bool, record_words: usize, key_heads: usize, value_heads: usize, tiled_heads: bool,
        first_head: usize, head_count: usize, part_words: usize
    }
    Embed for Embed {
        reads weights, reads ids, writes embedded;
        cols: usize, rows: usize, last_id: usize, tile_words: usize, first_tile: usize, end_tile: usize, codebook: usize
    }
    LayerNorm for LayerNorm {
        writes values, writes quantized, reads inputs, reads weight, reads bias;
        quantize: bool, width: usize, counted: usize, eps: f32
    }
    Mask for Mask {
        writes logits;
        masks: usize, count: usize, vocabulary: usize, forbidden: f32
    }
    MoveKv for MoveKv {
        writes key_cache, writes value_cache;
        head_dim: usize, segments: usize, head_count: usize, part_words: usize
    }
    Norm for Norm {
        writes values, writes quantized, reads inputs, reads weight;
        quantize: bool, width: usize, slices: usize, gather: usize, normalise: bool, eps: f32
    }
    Product for MatMul, MatMulCooperative, MatMulDot, MatMulTiled, MatMulTiledDot {
        reads weights, reads inputs, writes products, reads routing, writes second, writes third, writes fourth,
        writes quantized;
        cols: usize, segment_steps: usize, segments: usize, outputs: usize, accumulate: bool, rows: usize,
        row_blocks: usize, tile_words: usize, first_tile: usize, end_tile: usize,
        choices: usize, choices_per_input: usize, quantize: bool, codebook: usize, first_words: Four,
        joined_outputs: Four
    }
    RankMerge for RankMerge {
        reads logits, reads partials, writes ids, writes values, writes log_sums;
        queries: usize, first_query: usize, vocabulary: usize, slices: usize, keep: usize
    }
    RankSlices for RankSlices {
        reads logits, writes partials;
        queries: usize, first_query: usize, vocabulary: usize, slices: usize, keep: usize
    }
    Route for Route {
        writes routing, reads logits;
        choices: usize, experts: usize, chosen: usize
    }
    RouteJobs for RouteJobs {
        writes routing;
        choices: usize, experts: usize
    }
    RowWise for RowWise {
        writes values, reads operand, reads routing;
        rows: usize, width: usize, formula: usize, first: f32, second: f32, has_operand: bool, offset: usize,
        stride: usize, by_expert: bool
    }
    Scatter for Scatter {
        writes outputs, reads inputs;
        rows: usize, width: usize, targets: usize, stride: usize, offset: usize
    }
    Score for Score {
        writes logits, reads head, reads ids, reads hidden;
        first: usize, count: usize, first_row: usize, rows: usize, width: usize, vocabulary: usize
    }
    Select for Select {
        writes choices, reads ids, reads scores;
        segments: usize, candidates: usize
    }
    SelectScores for SelectScores {
        writes scores, reads values, reads gate, reads anchors, reads predecessors, reads successors;
        segments: usize, row_map: usize, rows: usize, candidates: usize, rank: usize
    }
    Spread for Spread {
        writes logits, reads base, reads bias, reads places;
        rows: usize, count: usize, width: usize, vocabulary: usize, has_bias: bool, has_places: bool, forbidden: f32
    }
    StoreKv for StoreKv {
        reads head_norm, reads rotation, reads keys, reads values, writes key_cache, writes value_cache;
        head_dim: usize, normalise: bool, eps: f32, pairs: usize, adjacent_pairs: bool,
        row_map: usize, kv_heads: usize, first_head: usize, head_count: usize, part_words: usize
    }
    SwiGlu for SwiGlu {
        writes values, writes quantized, reads gate, reads up;
        quantize: bool, rows: usize, width: usize
    }
}
