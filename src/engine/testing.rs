//! Checks, for your own tests, that drafted output equals plain output bit for bit.
//!
//! The `demo` feature gives those tests [`Engine::demo`], a small pair that needs no download. Unoptimised kernels are
//! very slow, so optimise this crate in debug builds too:
//!
//! ```toml
//! [profile.dev.package.redraft]
//! opt-level = 3
//! ```
//!
//! ```
//! use redraft::{Engine, Message, Request, testing};
//!
//! let engine = Engine::demo().build()?;
//! let request = Request::chat([Message::user("Tell a story about Ada the fox in the forest.")]).max_tokens(100);
//! testing::assert_drafted_equals_plain(&engine, request.clone());
//!
//! let comparison = testing::compare(&engine, request, |_, _| {})?;
//! assert!(comparison.difference.is_none() && comparison.speedup() > 0.0);
//! # Ok::<(), redraft::Error>(())
//! ```

use super::{Engine, Event, FinishReason, Reply, Request};
use crate::Result;
use crate::error::{ensure, error};
use crate::speculate::{DraftLen, SpeculativeConfig, Token};

/// A request's plain and drafted replies.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// With no drafts.
    pub plain: Reply,
    /// With the request's own speculation.
    pub drafted: Reply,
    /// Where they first differ, if they do.
    pub difference: Option<Difference>,
}

/// The first place where drafted decoding differs from plain decoding.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The index of the token in the reply.
    pub index: usize,
    /// The token's position, counted from the start of the prompt.
    pub position: usize,
    what: String,
}

impl std::fmt::Display for Difference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "drafted differs from plain at position {} (token {} of the reply): {}",
            self.position, self.index, self.what
        )
    }
}

/// Which of the two runs an event belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Run {
    /// The first.
    Plain,
    /// The second.
    Drafted,
}

impl Comparison {
    /// How many times faster the drafted reply was decoded. Both runs also read back all their logits.
    pub fn speedup(&self) -> f64 {
        self.plain.stats.decode_time.as_secs_f64() / self.drafted.stats.decode_time.as_secs_f64().max(1e-9)
    }

    /// A [`Mismatch`](crate::ErrorKind::Mismatch) if the replies differ, and also if nothing was drafted or rolled
    /// back, since equality then proves nothing.
    pub fn check(&self) -> Result<()> {
        if let Some(difference) = &self.difference {
            return Err(error!(Mismatch, "{difference}"));
        }
        let stats = &self.drafted.stats;
        let hint = "give the engine a drafter, and the request a draft length above 0 and room for several tokens";
        ensure!(stats.drafted() > 0, Mismatch, "nothing was drafted, so nothing was compared: {hint}");
        let hint = "use a longer or less predictable reply";
        ensure!(stats.rollbacks() > 0, Mismatch, "no draft was rejected, so rollback was not tested: {hint}");
        Ok(())
    }
}

/// Runs `request` plain and then drafted, past the prefix cache and with one seed, and compares every logit's bits.
/// `watch` sees the events of both runs.
pub fn compare(engine: &Engine, request: Request, mut watch: impl FnMut(Run, &Event)) -> Result<Comparison> {
    let request = request.with_seed().logits(true).cache(false);
    let mut run = |run, request, each: &mut dyn FnMut(Token)| {
        for event in engine.stream(request)? {
            let event = event?;
            watch(run, &event);
            match event {
                Event::Token(token) => each(token),
                // Only the engine's closing can cancel it, and a reply that is cut short is no difference.
                Event::Done(reply) if reply.finish_reason == FinishReason::Cancelled => {
                    return Err(error!(ShutDown, "the engine has shut down"));
                }
                Event::Done(reply) => return Ok(*reply),
                _ => {}
            }
        }
        Err(error!(Internal, "the stream ended without a reply"))
    };
    let mut expected = Vec::new();
    let plain =
        run(Run::Plain, request.clone().speculation(SpeculativeConfig::PLAIN), &mut |token| expected.push(token))?;
    let (mut expected, mut index, mut first) = (expected.into_iter(), 0, None);
    let drafted = run(Run::Drafted, request, &mut |token| {
        first = first.take().or_else(|| Some((index, describe(expected.next().as_ref(), Some(&token))?)));
        index += 1;
    })?;
    let first = first.or_else(|| Some((index, describe(expected.next().as_ref(), None)?)));
    let difference = first.map(|(index, what)| Difference { index, position: plain.prompt_ids.len() + index, what });
    Ok(Comparison { plain, drafted, difference })
}

fn describe(plain: Option<&Token>, drafted: Option<&Token>) -> Option<String> {
    let (plain, drafted) = match (plain, drafted) {
        (None, None) => return None,
        (Some(plain), Some(drafted)) => (plain, drafted),
        (plain, _) => {
            return Some(format!("the {} reply has ended", if plain.is_none() { "plain" } else { "drafted" }));
        }
    };
    let pairs = plain.logits.iter().flatten().zip(drafted.logits.iter().flatten());
    let differing = Vec::from_iter(pairs.clone().enumerate().filter(|(_, (a, b))| a.to_bits() != b.to_bits()));
    if let Some((id, (a, b))) = differing.first() {
        let largest = differing.iter().map(|(_, (a, b))| (*a - *b).abs()).max_by(f32::total_cmp)?;
        let (count, all, [a_bits, b_bits]) = (differing.len(), pairs.count(), [a.to_bits(), b.to_bits()]);
        return Some(format!(
            "the logit of token {id} is {a:e} ({a_bits:#010x}) plain and {b:e} ({b_bits:#010x}) drafted; \
             {count} of {all} differ, by up to {largest:.1e}"
        ));
    }
    (plain.id != drafted.id).then(|| format!("the token is {} plain and {} drafted", plain.id, drafted.id))
}

/// [`compare`] and then [`Comparison::check`].
///
/// [`DraftLen::Auto`] depends on the clock, so here it stands for the longest draft: a test then always drafts.
pub fn check(engine: &Engine, mut request: Request, watch: impl FnMut(Run, &Event)) -> Result<Comparison> {
    if request.speculation.draft_len == DraftLen::Auto {
        request.speculation.draft_len = DraftLen::Fixed(usize::MAX);
    }
    compare(engine, request, watch).and_then(|comparison| comparison.check().map(|()| comparison))
}

/// Panics unless [`check`] succeeds.
#[track_caller]
pub fn assert_drafted_equals_plain(engine: &Engine, request: Request) -> Comparison {
    match check(engine, request, |_, _| {}) {
        Ok(comparison) => comparison,
        Err(error) => panic!("{error}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Origin;

    #[test]
    fn one_bit_one_token_or_one_token_more_is_a_difference() {
        let token =
            |id, logit: f32| Token { id, origin: Origin::Target, logprobs: None, logits: Some(vec![1.0, logit]) };
        let plain = token(3, 0.0);
        assert_eq!(describe(Some(&plain), Some(&token(3, 0.0))), None);
        insta::assert_snapshot!(describe(Some(&plain), Some(&token(3, -0.0))).unwrap(), @"the logit of token 1 is 0e0 (0x00000000) plain and -0e0 (0x80000000) drafted; 1 of 2 differ, by up to 0.0e0");
        insta::assert_snapshot!(describe(Some(&plain), Some(&token(4, 0.0))).unwrap(), @"the token is 3 plain and 4 drafted");
        insta::assert_snapshot!(describe(Some(&plain), None).unwrap(), @"the drafted reply has ended");
    }
}
