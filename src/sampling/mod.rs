//! Choosing a token from a row of logits. The target and the drafters choose by the same rules.
//!
//! Sampling is Gumbel-max with noise hashed from (seed, position, token). It keeps no generator state, so a row that is
//! thrown away uses nothing up, and drafted output equals plain output for the same seed.

mod draw;
mod penalties;
mod settings;

pub(crate) use draw::rank_on_host;
pub(crate) use penalties::Penalties;
pub(crate) use settings::Sampling;
