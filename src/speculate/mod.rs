//! One round of speculative decoding: draft, verify, accept, commit. Start at `round.rs`.

mod acceptance;
mod config;
mod constraining;
mod credit;
mod drafting;
mod offer;
mod policy;
mod probation;
mod proposers;
mod round;
mod scoring;
mod sequence;
mod settling;
mod stats;
mod timings;
mod tuning;
mod verification;

pub use config::{DraftLen, Rollback, SpeculativeConfig};
pub(crate) use constraining::confirm;
pub(crate) use policy::spread;
pub(crate) use proposers::Proposers;
pub(crate) use round::{Decoder, accept};
pub(crate) use sequence::Sequence;
pub use stats::{Logprobs, Node, Origin, Round, Stats, Token};
