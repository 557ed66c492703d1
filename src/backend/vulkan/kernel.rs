//! The compiled kernels, and their variants.

use std::fmt;

use super::features::Fragments;
use super::fusion::Fusion;
use super::repack::Layout;
use crate::backend::KvFormat;
use crate::weights::DType;

macro_rules! kernels {
    ($($kernel:ident: $file:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Kernel {
            $($kernel),+
        }

        impl Kernel {
            #[cfg(test)]
            pub const ALL: &[Kernel] = &[$(Self::$kernel),+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$kernel => $file),+
                }
            }

            pub fn spirv(self) -> &'static [u8] {
                match self {
                    $(Self::$kernel => include_bytes!(concat!("../../../shaders/spirv/", $file, ".spv"))),+
                }
            }
        }
    };
}

kernels! {
    Adjust: "adjust",
    AttentionBlock: "attention_block",
    AttentionChunks: "attention_chunks",
    AttentionFold: "attention_fold",
    AttentionQueries: "attention_queries",
    Bandwidth: "bandwidth",
    BlockConv: "block_conv",
    Combine: "combine",
    DeltaNorm: "delta_norm",
    DeltaRecurrence: "delta_recurrence",
    Embed: "embed",
    LadderBias: "ladder_bias",
    LadderBuffer: "ladder_buffer",
    LadderFloatBits: "ladder_float_bits",
    LadderFma: "ladder_fma",
    LadderPairs: "ladder_pairs",
    LadderPlaces: "ladder_places",
    LadderProduct: "ladder_product",
    LadderStrideZero: "ladder_stride_zero",
    LadderSubgroupBarrier: "ladder_subgroup_barrier",
    LayerNorm: "layer_norm",
    Mask: "mask",
    MatMul: "matmul",
    MatMulCooperative: "matmul_cooperative",
    MatMulDot: "matmul_dot",
    MatMulTiled: "matmul_tiled",
    MatMulTiledDot: "matmul_tiled_dot",
    MoveKv: "move_kv",
    Norm: "norm",
    RankMerge: "rank_merge",
    RankSlices: "rank_slices",
    Route: "route",
    RouteJobs: "route_jobs",
    RowWise: "row_wise",
    Scatter: "scatter",
    Score: "score",
    Select: "select",
    SelectScores: "select_scores",
    Spread: "spread",
    StoreKv: "store_kv",
    SwiGlu: "swiglu",
}

/// The id of a matrix kernel's [`Fusion`].
const FUSION: usize = 17;
/// The ids of `INVOCATIONS` and `SUBGROUP` in `fragments.glsl`. `M`, `N` and `K` follow the second.
const FRAGMENT_INVOCATIONS: usize = 7;
const FRAGMENT_SUBGROUP: usize = 12;

/// A kernel with its specialisation constants: one pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Variant {
    pub kernel: Kernel,
    /// By `constant_id`.
    pub constants: [u32; 18],
    /// The rows, or queries, that a workgroup takes.
    pub width: usize,
}

impl Variant {
    pub fn new(kernel: Kernel, given: &[usize], width: usize) -> Self {
        Self { kernel, constants: std::array::from_fn(|id| given.get(id).map_or(0, |&value| value as u32)), width }
    }

    /// A matrix kernel's `own` constants follow those of the weights, and start with a workgroup's rows, its
    /// outputs, and whether they are routed.
    pub fn matrix(kernel: Kernel, layout: &Layout, fusion: Fusion, own: &[usize]) -> Self {
        let mut variant = Self::new(kernel, &layout.constants(), own[0]);
        variant.constants[4..].iter_mut().zip(own).for_each(|(constant, &value)| *constant = value as u32);
        variant.constants[FUSION] = fusion as u32;
        variant
    }

    /// A kernel whose only constants are those of `fragments.glsl`.
    pub fn of_fragments(kernel: Kernel, subgroups: usize, Fragments { subgroup, m, n, k }: Fragments) -> Self {
        let mut variant = Self::from(kernel);
        variant.constants[FRAGMENT_INVOCATIONS] = (subgroups * subgroup) as u32;
        variant.constants[FRAGMENT_SUBGROUP..][..4].copy_from_slice(&[subgroup, m, n, k].map(|size| size as u32));
        variant
    }

    /// One of the kernels that include `head_lanes.glsl`.
    pub fn by_head(kernel: Kernel, format: KvFormat, head_dim: usize) -> Self {
        Self::new(kernel, &[(format == KvFormat::Q8_0).into(), head_dim.next_multiple_of(256) / 4], 1)
    }

    pub fn fusion(&self) -> Fusion {
        [Fusion::None, Fusion::Gated, Fusion::Joined][self.constants[FUSION] as usize]
    }

    /// The size of the full subgroups that it needs, if it does.
    pub fn subgroup(&self) -> Option<u32> {
        let id = if self.kernel == Kernel::MatMulDot { 9 } else { FRAGMENT_SUBGROUP };
        Some(self.constants[id]).filter(|&size| size != 0)
    }

    /// The outputs that a workgroup of a matrix kernel takes. A gated one has half of them in each matrix.
    pub fn outputs(&self) -> usize {
        self.constants[5] as usize
    }
}

impl From<Kernel> for Variant {
    fn from(kernel: Kernel) -> Self {
        Self::new(kernel, &[], 1)
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        use Kernel::*;
        let (first, width) = (self.constants[0] as usize, self.width);
        let format = if first == 0 { KvFormat::F16 } else { KvFormat::Q8_0 };
        f.write_str(self.kernel.name())?;
        match self.kernel {
            MatMul | MatMulCooperative | MatMulDot | MatMulTiled | MatMulTiledDot => {
                let routed = if self.constants[6] == 0 { "" } else { " experts" };
                write!(f, " {:?} x{width}{routed}{}", DType::ALL[first], self.fusion().suffix())
            }
            Embed => write!(f, " {:?}", DType::ALL[first]),
            AttentionBlock | AttentionChunks => write!(f, " {format:?} x{width}"),
            StoreKv | MoveKv => write!(f, " {format:?}"),
            DeltaRecurrence => write!(f, " {first}"),
            _ => Ok(()),
        }
    }
}
