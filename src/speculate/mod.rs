//! One round of speculative decoding: draft, verify, accept, roll back.

mod acceptance;
mod config;
mod costs;
mod drafter;
mod drafting;
mod policy;
mod round;
mod sampling;
mod stats;
mod track;

pub use config::{DraftLen, Rollback, SpeculativeConfig};
pub(crate) use drafter::CopyDrafter;
pub use drafter::{Draft, Drafter};
pub(crate) use policy::spread;
pub(crate) use round::Decoder;
pub(crate) use sampling::Sampling;
pub use stats::{Logprobs, Origin, Round, Stats, Token};
pub(crate) use track::Track;
