//! One reply's constraint, from round to round.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{TokenSet, UserMask};
use crate::error::{ensure, error};
use crate::{Error, Result};

/// A place in a grammar. It only moves forward.
pub(crate) trait Guide: Send {
    /// `None` if any token may come.
    fn allowed(&mut self) -> Result<Option<TokenSet>>;

    fn advance(&mut self, token: u32) -> Result<()>;

    fn fork(&self) -> Box<dyn Guide>;
}

/// Gives the allowed tokens after the reply so far and any path of drafts. Paths may come in any order; one that
/// continues the last is cheapest.
pub(crate) struct Matcher {
    vocabulary: usize,
    end_ids: Vec<u32>,
    user_mask: Option<UserMask>,
    reply: Vec<u32>,
    /// At the end of `reply`. Drafts never move it.
    guide: Option<Box<dyn Guide>>,
    /// A fork of it, and the path that the fork has gone.
    scout: Option<(Vec<u32>, Box<dyn Guide>)>,
    /// The paths looked at since the last commit.
    seen: Vec<(Vec<u32>, Option<TokenSet>)>,
    /// Why the reply cannot go on.
    failure: Option<Error>,
}

impl Matcher {
    pub fn new(guide: Option<Box<dyn Guide>>, user_mask: Option<UserMask>, vocabulary: usize, ends: &[u32]) -> Self {
        let (reply, seen, end_ids) = (Vec::new(), Vec::new(), ends.into());
        Self { vocabulary, end_ids, user_mask, reply, guide, scout: None, seen, failure: None }
    }

    /// Works out which tokens may follow `path`, whose own tokens must have been allowed. `None` if any may.
    pub fn explore(&mut self, path: &[u32]) -> Result<Option<&TokenSet>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        if self.seen.iter().all(|(seen, _)| seen != path) {
            let found = self.find(path);
            // Further on, the failure belongs to a draft, and is met again if the reply gets there.
            self.failure = found.as_ref().err().filter(|_| path.is_empty()).cloned();
            self.seen.push((path.into(), found?));
        }
        Ok(self.allowed(path))
    }

    /// What [`explore`](Self::explore) found.
    pub fn allowed(&self, path: &[u32]) -> Option<&TokenSet> {
        self.seen.iter().find(|(seen, _)| seen == path)?.1.as_ref()
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub fn is_end(&self, token: u32) -> bool {
        self.end_ids.contains(&token)
    }

    pub fn commit(&mut self, tokens: &[u32]) {
        if tokens.is_empty() {
            return;
        }
        self.seen.clear();
        self.scout = None;
        self.reply.extend(tokens);
        if let Some(guide) = &mut self.guide {
            self.failure = tokens.iter().try_for_each(|&token| guide.advance(token)).err();
        }
    }

    fn find(&mut self, path: &[u32]) -> Result<Option<TokenSet>> {
        let by_guide = match &mut self.guide {
            None => None,
            Some(guide) if path.is_empty() => guide.allowed()?,
            Some(guide) => {
                let on_the_way = self.scout.take().filter(|(gone, _)| path.starts_with(gone));
                let (gone, mut scout) = on_the_way.unwrap_or_else(|| (Vec::new(), guide.fork()));
                path[gone.len()..].iter().try_for_each(|&token| scout.advance(token))?;
                self.scout.insert((path.into(), scout)).1.allowed()?
            }
        };
        let Some(UserMask(narrow)) = &self.user_mask else { return Ok(by_guide) };
        let mut allowed = by_guide.unwrap_or_else(|| TokenSet::all(self.vocabulary));
        let reply = [&self.reply, path].concat();
        let narrowed = catch_unwind(AssertUnwindSafe(|| (narrow.0)(&reply, &mut allowed)));
        narrowed.map_err(|_| error!(InvalidInput, "the token mask panicked"))?;
        ensure!(
            allowed.iter().next().is_some(),
            InvalidInput,
            "the token mask allows nothing as token {}",
            reply.len()
        );
        Ok(Some(allowed))
    }
}
