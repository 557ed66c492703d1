//! The tensors of an attention sublayer.

use crate::error::Result;
use crate::weights::ledger::Order;
use crate::weights::rope::RopeStatement;
use crate::weights::scope::{Names, Scope};
use crate::weights::{AttentionShape, AttentionWeights, KvWeights, Matrix, OwnKvWeights, Projection};

const QUERY: Names = ["self_attn.q_proj", "attn_q"];
const KEY: Names = ["self_attn.k_proj", "attn_k"];
const VALUE: Names = ["self_attn.v_proj", "attn_v"];
const FUSED: Names = ["self_attn.qkv_proj", "attn_qkv"];
const KEY_NORM: Names = ["self_attn.k_norm.weight", "attn_k_norm.weight"];

#[derive(Clone, Debug)]
pub(in crate::weights) struct AttentionSpec {
    pub shape: AttentionShape,
    pub kv: KvSpec,
    /// Each head's queries and keys are normed.
    pub head_norms: bool,
    /// Each head's values are normed, with no weights.
    pub value_norm: bool,
    /// The query, key and value matrices have biases.
    pub input_biases: bool,
    pub output_bias: bool,
    pub sinks: bool,
    /// llama.cpp's converter puts the two elements of each rotated pair side by side, in layers without RoPE too.
    pub pairs_in_gguf: bool,
    /// What a `config.json` says of RoPE.
    pub rope_statement: Option<RopeStatement>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::weights) enum KvSpec {
    Own,
    /// Without a matrix for the values, they are the keys as they were projected.
    OwnWithOptionalValues,
    /// The cache of this earlier layer.
    Of(usize),
}

impl From<AttentionShape> for AttentionSpec {
    fn from(shape: AttentionShape) -> Self {
        let [head_norms, value_norm, input_biases, output_bias, sinks, pairs_in_gguf] = [false; 6];
        let (kv, rope_statement) = (KvSpec::Own, None);
        Self { shape, kv, head_norms, value_norm, input_biases, output_bias, sinks, pairs_in_gguf, rope_statement }
    }
}

impl AttentionSpec {
    pub(super) fn read(&self, scope: &mut Scope) -> Result<AttentionWeights> {
        let (mut shape, hidden) = (self.shape.clone(), scope.hidden);
        let (width, kv_width) = (shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim);
        let query_rows = if shape.gated { 2 * width } else { width };
        // Rotation is linear, so its gain may come before it, with the norm.
        let gain = if self.head_norms { std::mem::replace(&mut shape.rope.gain, 1.0) } else { 1.0 };
        let head_norm = |scope: &mut Scope, names: Names| -> Result<_> {
            let mut norm = self.head_norms.then(|| scope.norm(names, self.shape.head_dim)).transpose()?;
            let rotated = norm.iter_mut().flat_map(|norm| &mut norm[..2 * self.shape.rope.frequencies.len()]);
            rotated.for_each(|weight| *weight *= gain);
            Ok(norm)
        };
        let input = |scope: &mut Scope, module, rows| scope.projection(module, rows, hidden, self.input_biases);
        let own = |scope: &mut Scope, key, value| -> Result<_> {
            let key_norm = head_norm(scope, KEY_NORM)?;
            let value_norm = self.value_norm.then(|| vec![1.0; self.shape.head_dim]);
            Ok(KvWeights::Own(OwnKvWeights { key, key_norm, value, value_norm }))
        };
        let (query, kv) = match self.kv {
            KvSpec::Of(layer) => {
                // The first checkpoints of Gemma 4 have these tensors in every layer, though nothing reads them.
                let unread = [scope.part(KEY, "weight"), scope.part(VALUE, "weight"), scope.name(KEY_NORM)];
                scope.tensors.skip(|name| unread.iter().any(|unread| unread == name));
                (input(scope, QUERY, query_rows)?, KvWeights::Of(layer))
            }
            _ if scope.tensors.contains(&scope.part(FUSED, "weight")) => {
                let [query, key, value] = self.fused(scope, [query_rows, kv_width, kv_width])?;
                for (module, projection) in [(QUERY, &query), (KEY, &key), (VALUE, &value)] {
                    scope.ledger.projection(module, projection);
                }
                (query, own(scope, key, Some(value))?)
            }
            kv => {
                let (query, key) = (input(scope, QUERY, query_rows)?, input(scope, KEY, kv_width)?);
                let has_values = kv == KvSpec::Own || scope.tensors.contains(&scope.part(VALUE, "weight"));
                let value = has_values.then(|| input(scope, VALUE, kv_width)).transpose()?;
                (query, own(scope, key, value)?)
            }
        };
        for (module, heads) in [(QUERY, shape.heads), (KEY, shape.kv_heads)].into_iter().filter(|_| self.pairs_in_gguf)
        {
            for part in ["weight", "bias"] {
                scope.ledger.reorder(&format!("{}.{part}", module[1]), || Order::Rows(self.paired_rows(heads)));
            }
        }
        Ok(AttentionWeights {
            query,
            kv,
            output: scope.projection(["self_attn.o_proj", "attn_output"], hidden, width, self.output_bias)?,
            query_norm: head_norm(scope, ["self_attn.q_norm.weight", "attn_q_norm.weight"])?,
            sinks: (self.sinks.then(|| scope.values(["self_attn.sinks", "attn_sinks.weight"], &[shape.heads])))
                .transpose()?,
            shape,
        })
    }

    /// The rows of `heads` heads, with each pair (i, i + pairs) at (2i, 2i + 1).
    fn paired_rows(&self, heads: usize) -> Vec<usize> {
        let (head_dim, rotated_pairs) = (self.shape.head_dim, self.shape.rope.frequencies.len());
        let pairs = if rotated_pairs == 0 { head_dim / 2 } else { rotated_pairs };
        let in_head = |at: usize| if at < 2 * pairs { at / 2 + at % 2 * pairs } else { at };
        (0..heads * head_dim).map(|row| row - row % head_dim + in_head(row % head_dim)).collect()
    }

    /// The query, key and value projections, of these `rows`, from one tensor.
    fn fused(&self, scope: &mut Scope, rows: [usize; 3]) -> Result<[Projection; 3]> {
        let matrices = scope.tensors.fused(&scope.part(FUSED, "weight"), rows, scope.hidden)?;
        let name = scope.part(FUSED, "bias");
        let mut biases = self.input_biases.then(|| scope.tensors.values(&name, &[rows.iter().sum()])).transpose()?;
        Ok(matrices.map(|matrix: Matrix| Projection {
            bias: biases.as_mut().map(|biases| biases.drain(..matrix.rows).collect()),
            matrix,
        }))
    }
}
