//! The conformance suite: every operation against a plain reference in f64, and the invariant in bits.
//!
//! The suite is part of the library, so that users can run it on their device. Inputs are seeded, all memory that an
//! operation is not given holds NaN, and the words after each output must stay as they were.

mod attention;
mod compare;
mod delta;
mod drafting;
mod experts;
mod logits;
mod matmul;
mod memory;
mod random;
mod rig;
mod rowwise;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use self::compare::same_bits;
use super::Backend;
use crate::Result;
use crate::weights::DType;

/// A type's variants share its decoder, and each has to be compiled. Where that takes too long, these stand for all.
const REPRESENTATIVE_TYPES: [DType; 4] = [DType::BF16, DType::Q8_0, DType::Q4_K, DType::Q6_K];

/// How many cases a check tries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Depth {
    /// For a user who is waiting: all checks together take seconds, even on a software device.
    Quick,
    Full,
}

impl Depth {
    /// All of `cases`, or the first `quick` of them.
    fn take<T>(self, quick: usize, cases: &[T]) -> &[T] {
        if self == Self::Quick { &cases[..quick] } else { cases }
    }

    /// The batch sizes at which a row must have the bits that it has alone.
    fn widths(self) -> &'static [usize] {
        self.take(2, &[7, 65, 2, 3, 4, 5, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 33, 64, 130])
    }
}

/// A failed check gives [`crate::ErrorKind::Mismatch`], which says how many values differ, by how much and where.
pub(crate) struct Check {
    pub name: &'static str,
    pub run: fn(&mut dyn Backend, Depth) -> Result<()>,
}

/// Hands the list of checks to the macro `$then`, so that the table and the tests cannot drift apart.
macro_rules! with_checks {
    ($then:ident $(, $argument:expr)?) => {
        $crate::backend::check::$then! {
            [$($argument)?]
            memory: memory::transfers(),
            scatter: memory::scatter(),
            norm: rowwise::norm(),
            layer_norm: rowwise::layer_norm(),
            swiglu: rowwise::swiglu(),
            formulas: rowwise::formulas(),
            weights_f32: matmul::weights(F32),
            weights_f16: matmul::weights(F16),
            weights_bf16: matmul::weights(BF16),
            weights_fp8: matmul::weights(FP8),
            weights_q4_0: matmul::weights(Q4_0),
            weights_q4_1: matmul::weights(Q4_1),
            weights_q5_0: matmul::weights(Q5_0),
            weights_q5_1: matmul::weights(Q5_1),
            weights_q8_0: matmul::weights(Q8_0),
            weights_q2_k: matmul::weights(Q2_K),
            weights_q3_k: matmul::weights(Q3_K),
            weights_q4_k: matmul::weights(Q4_K),
            weights_q5_k: matmul::weights(Q5_K),
            weights_q6_k: matmul::weights(Q6_K),
            weights_iq4_nl: matmul::weights(IQ4_NL),
            weights_iq4_xs: matmul::weights(IQ4_XS),
            weights_iq2_xxs: matmul::weights(IQ2_XXS),
            weights_iq2_xs: matmul::weights(IQ2_XS),
            weights_iq2_s: matmul::weights(IQ2_S),
            weights_iq3_xxs: matmul::weights(IQ3_XXS),
            weights_iq3_s: matmul::weights(IQ3_S),
            weights_iq1_s: matmul::weights(IQ1_S),
            weights_iq1_m: matmul::weights(IQ1_M),
            weights_mxfp4: matmul::weights(MXFP4),
            weights_nvfp4: matmul::weights(NVFP4),
            shared_input: matmul::shared_input(),
            attention_f16: attention::accuracy(KvFormat::F16),
            attention_q8_0: attention::accuracy(KvFormat::Q8_0),
            attention_bits_f16: attention::invariance(KvFormat::F16),
            attention_bits_q8_0: attention::invariance(KvFormat::Q8_0),
            attention_trees_f16: attention::trees(KvFormat::F16),
            attention_trees_q8_0: attention::trees(KvFormat::Q8_0),
            delta_net: delta::accuracy(),
            delta_net_bits: delta::invariance(),
            delta_replay: delta::replay(),
            delta_trees: delta::trees(),
            routing: experts::routing(),
            experts_float: experts::products(&[BF16, FP8, F16, F32]),
            experts_small_blocks: experts::products(&[Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL]),
            experts_large_blocks: experts::products(&[Q4_K, Q2_K, Q3_K, Q5_K, Q6_K, IQ4_XS]),
            experts_codebooks: experts::products(&[IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S]),
            experts_fp4: experts::products(&[MXFP4, NVFP4]),
            spread: drafting::spread(),
            score: drafting::score(),
            adjust: logits::adjust(),
            forbid: logits::forbid(),
            rank: logits::rank(),
            block_conv: drafting::block_conv(),
            select: drafting::select(),
        }
    };
}

macro_rules! check_list {
    ([] $($name:ident: $module:ident::$function:ident($($argument:expr)?),)+) => {
        &[$(Check {
            name: stringify!($name),
            run: |backend, depth| $module::$function(&mut rig::Rig::new(backend, depth) $(, $argument)?),
        }),+]
    };
}
use check_list;

pub(crate) const CHECKS: &[Check] = {
    use super::KvFormat;
    use crate::weights::DType::*;
    with_checks!(check_list)
};

#[cfg(test)]
macro_rules! test_functions {
    ([$backend:expr] $($name:ident: $module:ident::$function:ident($($argument:expr)?),)+) => {
        $(#[test]
        fn $name() {
            $crate::backend::check::assert_passes(stringify!($name), &mut $backend);
        })+
    };
}

/// Makes one `#[test]` per check, each on its own `$backend`: a value of a type that implements [`Backend`].
#[cfg(test)]
macro_rules! conformance_tests {
    ($backend:expr) => {
        $crate::backend::check::with_checks!(test_functions, $backend);
    };
}

#[cfg(test)]
pub(crate) use {conformance_tests, test_functions, with_checks};

#[cfg(test)]
pub(crate) fn assert_passes(name: &str, backend: &mut dyn Backend) {
    let check = CHECKS.iter().find(|check| check.name == name).expect("the name comes from the same list");
    if let Err(error) = (check.run)(backend, Depth::Full) {
        panic!("{error}");
    }
}
