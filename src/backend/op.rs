//! The operations, and the contract that every backend keeps.
//!
//! Buffers hold 32-bit words: f32 rows, densely packed from word 0, unless a field says otherwise. Offsets and lengths
//! count words. An operation's outputs are other buffers than its inputs, except where it says "in place". It reads
//! nothing outside the rows it is given: the rest of any buffer may hold NaN. Row counts are at least 1.
//! `extents.rs` has the words that each operation uses.

use serde::{Deserialize, Serialize};

use super::{Buffer, PAGE, Span, Weights};
use crate::weights::{CONV_TAPS, DeltaShape};

/// The most candidates that [`Rank`] returns for a query.
pub(crate) const MAX_RANKED: usize = 64;

/// Rows on their way into a matrix product. Their width is a multiple of 32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Activations {
    pub values: Buffer,
    /// The same rows in 8 bits, for integer weights, in the backend's own layout. Each block of 32 has the f32 scale
    /// `max|x| / 127` and codes rounded to nearest, ties to even. A block with a NaN or infinity gets a scale that is
    /// not finite, so that the fault reaches the logits.
    pub quantized: Option<Buffer>,
}

impl Activations {
    /// The size of `quantized`.
    pub fn quantized_bytes(rows: usize, width: usize) -> usize {
        rows.next_multiple_of(16) * width / 32 * 48
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Op {
    /// Copies `data`, from the pass's words, into one part of a buffer.
    Write {
        buffer: Buffer,
        part: usize,
        offset: usize,
        data: Span,
    },
    /// Appends words to the results.
    Read {
        buffer: Buffer,
        part: usize,
        offset: usize,
        len: usize,
    },
    /// Sets every word of every part.
    Fill {
        buffer: Buffer,
        word: u32,
    },
    /// Copies within each part of a buffer, between ranges that do not overlap: a page, or a recurrent state.
    Copy {
        buffer: Buffer,
        from: usize,
        to: usize,
        len: usize,
    },
    /// Notes the time at which everything before it has finished.
    Mark,
    Embed(Embed),
    Norm(Norm),
    Scatter(Scatter),
    MatMul(MatMul),
    SwiGlu(SwiGlu),
    RowWise(RowWise),
    StoreKv(StoreKv),
    /// Moves the keys and values of each segment's `path` to their positions. They have the right rotation already.
    MoveKv {
        cache: KvCache,
        batch: Span,
    },
    Attention(Attention),
    DeltaNet(DeltaNet),
    /// Advances each segment's state and conv window over the `rows` rows that it keeps of those which [`DeltaNet`]
    /// recorded at `record`, to the bits that those rows alone would have left. `position` is that of the first of them.
    DeltaReplay {
        state: DeltaState,
        batch: Span,
    },
    Route(Route),
    ExpertMatMul(ExpertMatMul),
    Combine(Combine),
    BlockConv(BlockConv),
    Spread(Spread),
    Score(Score),
    Adjust(Adjust),
    Forbid(Forbid),
    Rank(Rank),
    Select(Select),
    LayerNorm(LayerNorm),
}

impl Op {
    /// What it reads of its pass's words.
    pub fn words_mut(&mut self) -> Option<&mut Span> {
        match self {
            Self::Write { data: words, .. }
            | Self::Norm(Norm { gather: Some(words), .. })
            | Self::Scatter(Scatter { targets: words, .. })
            | Self::Spread(Spread { rows: words, .. })
            | Self::Adjust(Adjust { entries: words, .. })
            | Self::Forbid(Forbid { masks: words, .. })
            | Self::Rank(Rank { queries: words, .. }) => Some(words),
            _ => None,
        }
    }

    /// What it reads of its pass's segments.
    pub fn batch_mut(&mut self) -> Option<&mut Span> {
        match self {
            Self::StoreKv(StoreKv { batch, .. })
            | Self::MoveKv { batch, .. }
            | Self::Attention(Attention { batch, .. })
            | Self::DeltaNet(DeltaNet { batch, .. })
            | Self::DeltaReplay { batch, .. }
            | Self::BlockConv(BlockConv { batch, .. })
            | Self::Select(Select { batch, .. }) => Some(batch),
            _ => None,
        }
    }
}

/// `output[r] = table[ids[r]]`, dequantised. An id past the table reads its last row.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Embed {
    pub table: Weights,
    /// u32.
    pub ids: Buffer,
    pub rows: usize,
    pub output: Buffer,
}

/// `output[r] = weight * x / sqrt(mean(x^2) + eps)`, where x is `input[gather[r]]`, or `input[r]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Norm {
    pub input: Buffer,
    pub gather: Option<Span>,
    /// `None` copies x without a norm.
    pub weight: Option<Buffer>,
    pub eps: f32,
    pub rows: usize,
    pub width: usize,
    pub output: Activations,
}

/// `output[r] = weight * (x - mean(x)) / sqrt(variance(x) + eps) + bias`, where x is the start of `input[r]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LayerNorm {
    pub input: Buffer,
    pub weight: Buffer,
    pub bias: Buffer,
    pub eps: f32,
    pub rows: usize,
    pub width: usize,
    /// The length of x. The rest of a row is padding, whose output is the bias.
    pub counted: usize,
    pub output: Activations,
}

/// Copies `input[r]` to `output[targets[r] * stride + offset..]`. A target of `u32::MAX` is skipped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Scatter {
    pub input: Buffer,
    pub width: usize,
    pub targets: Span,
    pub stride: usize,
    pub offset: usize,
    pub output: Buffer,
}

/// `output[r] = weights * input[r]`. The weights may have any number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct MatMul {
    pub weights: Weights,
    pub input: Activations,
    pub rows: usize,
    /// Adds the finished product to `output`, in place.
    pub accumulate: bool,
    pub output: Buffer,
}

/// `output = silu(gate) * up`. Afterwards, `gate` and `up` may hold anything.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SwiGlu {
    pub gate: Buffer,
    pub up: Buffer,
    pub rows: usize,
    pub width: usize,
    pub output: Activations,
}

/// The maths that has no fused operation. Replaces each element x of `values` with `formula(x, y)`, in place, where y is
/// the operand's element for that row and column, or 0 without one. The rows may have any width.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RowWise {
    pub values: Buffer,
    pub rows: usize,
    pub width: usize,
    pub formula: Formula,
    pub operand: Option<Operand>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Formula {
    /// `of_x * x + of_y * y`.
    Sum { of_x: f32, of_y: f32 },
    /// `x * y`.
    Product,
    /// `cap * tanh(x / cap)`.
    SoftCap { cap: f32 },
    /// `gelu(x) * y`, with the tanh form of GELU.
    GeGlu,
    /// `g * sigmoid(steepness * g) * (clamp(y, -limit, limit) + 1)`, where g is `min(x, limit)`.
    ClampedSwiGlu { steepness: f32, limit: f32 },
    /// The tanh form of GELU.
    Gelu,
    /// `x * P(X < x)`, for a standard normal X.
    ExactGelu,
}

impl Formula {
    pub const ADD: Self = Self::Sum { of_x: 1.0, of_y: 1.0 };
    /// GELU's tanh form is `x * sigmoid(x * (a + b * x^2))`, with these a and b.
    pub const GELU_TERMS: [f32; 2] = [1.595_769_2, 0.071_354_814];
    /// For x of 0 or more, `P(X > x)` is `exp(-x^2 / 2)` times a polynomial of `1 / (1 + p * x)` without a constant term.
    /// These are p, and the terms from the highest (Abramowitz and Stegun, 26.2.17).
    pub const NORMAL_TAIL_TERMS: (f32, [f32; 5]) =
        (0.231_641_9, [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_36, 0.127_414_8]);
}

/// Row r's elements start at `offset + r * stride`, so with a stride of 0 all rows have the same.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Operand {
    pub buffer: Buffer,
    pub offset: usize,
    pub stride: usize,
    /// The rows are this routing's choices, and each takes its expert's number as r.
    pub by_expert: Option<Routing>,
}

impl Operand {
    pub fn rows(buffer: Buffer, stride: usize) -> Self {
        Self { buffer, offset: 0, stride, by_expert: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum KvFormat {
    /// Rounded to nearest, and clamped to the finite range.
    F16,
    /// Blocks of 32 along the head, with an f16 scale.
    Q8_0,
}

/// One layer's pool of pages. Both buffers have a part per KV head, in which page p takes the words from
/// `p * page_words`, in the backend's own layout.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct KvCache {
    pub keys: Buffer,
    pub values: Buffer,
    pub format: KvFormat,
    pub kv_heads: usize,
    /// A multiple of 32, at most [`MAX_HEAD_DIM`](crate::weights::MAX_HEAD_DIM).
    pub head_dim: usize,
    /// The most positions that a sequence can have.
    pub max_positions: usize,
}

impl KvFormat {
    pub fn page_words(self, head_dim: usize) -> usize {
        match self {
            Self::F16 => PAGE * head_dim / 2,
            Self::Q8_0 => PAGE * head_dim / 32 * 34 / 4,
        }
    }
}

/// What happens to each head of a query or key: an RMS norm, then a rotation of its first `2 * pairs` elements.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct HeadTransform {
    pub norm: Option<Buffer>,
    pub eps: f32,
    /// `[rows, pairs, (cos, sin)]`, from the host: devices are inexact at large angles.
    pub rotation: Buffer,
    pub pairs: usize,
    /// Pair i is (2i, 2i + 1), and not (i, i + pairs).
    pub adjacent_pairs: bool,
}

/// Writes each row's transformed key and its value to the cache, at its position.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoreKv {
    pub keys: Buffer,
    pub values: Buffer,
    pub transform: HeadTransform,
    pub cache: KvCache,
    pub batch: Span,
}

/// Softmax attention of the transformed queries over the cache.
///
/// A row at position i sees the key at j if `j < position + rows` of its segment, `j <= i` when causal, and
/// `|i - j| < window`. Query head h uses KV head `h / (heads / kv_heads)`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Attention {
    /// `[rows, heads, head_dim]`, or `[rows, heads, (query | gate)]` when gated.
    pub queries: Buffer,
    pub heads: usize,
    /// Multiplies the output by the sigmoid of the gate.
    pub gated: bool,
    pub transform: HeadTransform,
    /// What the scores are multiplied by.
    pub scale: f32,
    /// `[heads]`: a score that joins the softmax's sum, and has no value.
    pub sinks: Option<Buffer>,
    pub cache: KvCache,
    pub causal: bool,
    pub window: Option<usize>,
    /// Every row's window is that of its segment's first row, together with the whole segment.
    pub anchored: bool,
    pub batch: Span,
    pub output: Activations,
}

impl Attention {
    /// Causal attention over the whole context with the usual scale, whose queries are taken as they are.
    pub fn plain(queries: Buffer, heads: usize, cache: KvCache, batch: Span, output: Activations) -> Self {
        Self {
            queries,
            heads,
            gated: false,
            transform: HeadTransform { norm: None, eps: 0.0, rotation: queries, pairs: 0, adjacent_pairs: false },
            scale: (cache.head_dim as f32).sqrt().recip(),
            sinks: None,
            cache,
            causal: true,
            window: None,
            anchored: false,
            batch,
            output,
        }
    }
}

/// One layer's recurrent state for all sequences. Within an entry or a record row the layout is the backend's own.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeltaState {
    pub shape: DeltaShape,
    /// A part per value head; entry e takes the words from `e * matrix_words`.
    pub matrices: Buffer,
    /// The conv windows; entry e takes the words from `e * window_words`.
    pub windows: Buffer,
    /// Row r takes the words from `r * record_words`.
    pub record: Buffer,
}

impl DeltaState {
    pub fn matrix_words(shape: DeltaShape) -> usize {
        shape.head_dim * shape.head_dim
    }

    pub fn window_words(shape: DeltaShape) -> usize {
        (CONV_TAPS - 1) * shape.channels()
    }

    /// Room for the inputs before and after the convolution, and both gates.
    pub fn record_words(shape: DeltaShape) -> usize {
        2 * shape.channels() + (2 * shape.value_heads).next_multiple_of(16)
    }
}

/// The gated delta net between its input and output projections: convolution, recurrence, gated norm.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeltaNet {
    /// `[rows, channels]`: all queries, all keys, all values.
    pub qkv: Buffer,
    /// `[rows, value_width]`.
    pub gate: Buffer,
    /// Alpha and beta are `[rows, value_heads]`.
    pub alpha: Buffer,
    pub beta: Buffer,
    /// `[channels, CONV_TAPS]`.
    pub conv: Buffer,
    /// `-exp(A_log)` per value head.
    pub decay: Buffer,
    pub dt_bias: Buffer,
    pub norm: Buffer,
    pub eps: f32,
    pub state: DeltaState,
    pub batch: Span,
    pub output: Activations,
}

/// Each row's choice of experts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Routing {
    /// In the backend's own layout.
    pub buffer: Buffer,
    pub rows: usize,
    /// At most 512.
    pub experts: usize,
    /// At most 16.
    pub chosen: usize,
}

impl Routing {
    pub fn words(rows: usize, experts: usize, chosen: usize) -> usize {
        8 * rows * chosen + 4 * experts + 64
    }
}

/// Chooses each row's largest logits, best first and ties to the lowest id, and takes the softmax over those.
/// Whatever the logits hold, the choices are valid experts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Route {
    pub logits: Buffer,
    pub routing: Routing,
}

/// `output[r * chosen + c] = weights[choice c of row r] * x`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ExpertMatMul {
    pub weights: Weights,
    pub input: Activations,
    /// x is `input[r * chosen + c]`, and not `input[r]`.
    pub input_per_choice: bool,
    pub routing: Routing,
    pub output: Buffer,
}

/// `output[r] = sum over c of weight(r, c) * routed[r * chosen + c] + sigmoid(shared.gate[r]) * shared.values[r]`.
/// Without a shared expert, the last term is left out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Combine {
    pub routed: Buffer,
    pub routing: Routing,
    pub shared: Option<SharedExpert>,
    pub width: usize,
    /// Adds the sum to `output`, in place.
    pub accumulate: bool,
    pub output: Buffer,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SharedExpert {
    pub values: Buffer,
    pub gate: Buffer,
}

/// DFlash2's convolution along each segment's rows, with zeros before its first:
/// `y[r][c] = sum over t of (base[side, t, c] + delta[r][side, t, c / group_size]) * input[r - t][c]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BlockConv {
    pub input: Buffer,
    /// `[2, taps, width]`.
    pub base: Buffer,
    /// `[rows, 2, taps, width / group_size]`.
    pub delta: Buffer,
    pub side: usize,
    pub taps: usize,
    pub group_size: usize,
    pub width: usize,
    pub batch: Span,
    /// Adds y to `output.values`, in place. There is then no `quantized`.
    pub accumulate: bool,
    pub output: Activations,
}

/// From a drafter's logits to those of the target's vocabulary:
/// `output[r][t] = base[rows[r]][p] + bias[r][p]`, where p is `places[t]`, or [`FORBIDDEN`] if p is `width` or more.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Spread {
    /// The base and the bias have rows of `width`.
    pub base: Buffer,
    pub bias: Option<Buffer>,
    pub rows: Span,
    pub width: usize,
    /// u32 `[vocabulary]`. Without it, p is t.
    pub places: Option<Buffer>,
    pub vocabulary: usize,
    pub output: Buffer,
}

/// The logits of listed tokens, in place: `output[r][ids[i]] = table[i] . input[r]`, for `count` i from `first` and `rows`
/// r from `first_row`. The ids differ from each other, and one past the vocabulary is skipped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Score {
    /// The table and the input have rows of `width`, a multiple of 32.
    pub table: Buffer,
    /// u32.
    pub ids: Buffer,
    pub first: usize,
    pub count: usize,
    pub input: Buffer,
    pub first_row: usize,
    pub rows: usize,
    pub width: usize,
    pub vocabulary: usize,
    pub output: Buffer,
}

/// Penalties and bias, in place.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Adjust {
    pub logits: Buffer,
    /// Four words each: a word index into `logits` (all different), then the f32s `positive`, `negative` and `bias`.
    /// The logit x becomes `fma(x, if x > 0 { positive } else { negative }, bias)`.
    pub entries: Span,
}

/// The logit of a token that may not be chosen. It is finite at every temperature, and its exponential is 0.
pub(crate) const FORBIDDEN: f32 = -1e30;

/// Sets the logits of forbidden tokens to [`FORBIDDEN`], in place. One that is not finite stays, so that [`Rank`]
/// reports it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Forbid {
    pub logits: Buffer,
    pub vocabulary: usize,
    /// [`Forbid::mask_words`] each: a row (all different), then a bit for each token, lowest first, set if it is allowed.
    pub masks: Span,
}

impl Forbid {
    pub fn mask_words(&self) -> usize {
        1 + self.vocabulary.div_ceil(32)
    }
}

/// For each query, the `keep` tokens of one row with the highest `fma(logit, scale, noise)`: best first, ties to the
/// lowest id. Whatever the logits hold, the ids are below `vocabulary`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rank {
    pub logits: Buffer,
    pub vocabulary: usize,
    /// Four words each: the row, `scale` as an f32 above 0, whether there is noise (0 or 1), and the key for [`gumbel`].
    pub queries: Span,
    /// At most [`MAX_RANKED`] and `vocabulary`.
    pub keep: usize,
    /// u32 `[queries, keep]`.
    pub ids: Buffer,
    /// `[queries, keep]`: those tokens' logits, as they are in `logits`.
    pub values: Buffer,
    /// Per query, `ln(sum(exp(logit * scale)))`. It is NaN if any logit of the row is NaN or infinite.
    pub log_sums: Buffer,
}

/// The integer hash behind [`gumbel`].
pub(crate) fn mix(mut x: u32) -> u32 {
    x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
    x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
    x ^ x >> 16
}

/// The Gumbel noise of one token. Backends share the hash; the last bits of their logarithms may differ.
/// A large value needs `-ln(u)` to be accurate, relatively, for u just below 1.
pub(crate) fn gumbel(key: u32, token: u32) -> f32 {
    let bits = mix(mix(token ^ key).wrapping_add(key)) >> 9;
    let uniform = (bits as f32 + 0.5) / (1 << 23) as f32;
    -(-uniform.ln()).ln()
}

/// DFlash2's walk along each segment's rows. Row r takes the candidate c with the highest
/// `values[r][c] + sum over i of p[i] * gate[r][i] * successors[r][c][i]`, ties to the first, where p is
/// `anchors[segment]` for the first row, and after that `predecessors[r - 1][its choice]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Select {
    /// The ids and the values are `[rows, candidates]`, from [`Rank`].
    pub ids: Buffer,
    pub values: Buffer,
    pub candidates: usize,
    pub rank: usize,
    /// `[rows, rank]`.
    pub gate: Buffer,
    /// `[segments, rank]`.
    pub anchors: Buffer,
    /// The predecessors and the successors are `[rows, candidates, rank]`.
    pub predecessors: Buffer,
    pub successors: Buffer,
    pub batch: Span,
    /// Two words per row: the chosen id, and its softmax probability among the candidates' scores.
    pub output: Buffer,
}
