//! The settings of speculation. None of them can change the output.

/// How a request speculates.
///
/// ```
/// use redraft::{DraftLen, Request, SpeculativeConfig};
///
/// let request = Request::text("Once upon a time")
///     .speculation(SpeculativeConfig { draft_len: DraftLen::Fixed(7), ..Default::default() });
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SpeculativeConfig {
    /// How many tokens to draft in each round.
    pub draft_len: DraftLen,
    /// How to take rejected drafts back out of the recurrent state.
    pub rollback: Rollback,
}

impl SpeculativeConfig {
    /// No drafts: one token per pass.
    pub const PLAIN: Self = Self { draft_len: DraftLen::Fixed(0), rollback: Rollback::Replay };
}

/// The drafts per round. See [`SpeculativeConfig`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DraftLen {
    /// Chosen each round for the most expected tokens per measured millisecond, down to zero.
    #[default]
    Auto,
    /// This many, or as many as the drafter gives (at most 15) and the pass has room for. 0 is plain decoding.
    Fixed(usize),
}

/// How the recurrent state gets from the snapshot to the last accepted token. See [`SpeculativeConfig`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rollback {
    /// Runs only the recurrence again, from its recorded inputs.
    #[default]
    Replay,
    /// Runs the accepted tokens through the whole target again. It is slower, and serves as a cross-check.
    Redecode,
}
