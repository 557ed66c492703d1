//! Finds the allowed tokens after a reply, and after drafts, so that the drafts cannot affect the reply's.
//!
//! A grammar's limits count work, and work depends on what its caches hold. So the reply's own guide sees exactly the
//! calls of plain decoding: one mask and one step for each token. Only that guide can fail the reply. Drafts are tried
//! on a scout with caches of its own, and a token that was chosen under a scout's mask counts only once the reply's
//! guide has found the same mask.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::{Interrupt, TokenSet, UserMask};
use crate::Result;
use crate::error::{ensure, error};
use crate::text::ReasoningBudget;

/// A new scout copies the guide's caches, so a lost one is replaced only after this many tokens.
const TOKENS_WITHOUT_SCOUT: usize = 16;

/// The allowed tokens. `None` if any token may come.
pub(crate) type Mask = Option<Arc<TokenSet>>;

/// A place in a grammar, which only moves forward.
pub(crate) trait Guide: Send + Sync {
    /// `None` if any token may come.
    fn allowed(&mut self) -> Result<Option<TokenSet>>;

    fn advance(&mut self, token: u32) -> Result<()>;

    /// Whether the last mask took so much work that a draft would cost more than it saves.
    fn is_costly(&self) -> bool;

    /// Empties the caches if they have grown large.
    fn trim(&mut self) -> Result<()>;

    /// A cheap copy, which shares this guide's caches and their failures.
    fn fork(&self) -> Box<dyn Guide>;

    /// A copy that shares nothing, and whose work ends with `interrupt`.
    fn isolate(&self, interrupt: &Arc<Interrupt>) -> Box<dyn Guide>;
}

/// What binds each reply to one request.
#[derive(Clone)]
pub(crate) struct Constraint {
    /// At the reply's start. Replies only copy it.
    pub guide: Option<Arc<dyn Guide>>,
    /// At the reply's start. An explorer moves its own along with the reply.
    pub budget: Option<ReasoningBudget>,
    /// None of the reply's first so many tokens is an end token, unless the guide allows nothing else.
    pub min_tokens: usize,
    pub user_mask: Option<UserMask>,
    pub vocabulary: usize,
    pub end_ids: Arc<[u32]>,
}

impl Constraint {
    /// Whether it could forbid any token.
    pub fn binds(&self) -> bool {
        let delays_the_end = self.min_tokens > 0 && !self.end_ids.is_empty();
        self.guide.is_some() || self.budget.is_some() || delays_the_end || self.user_mask.is_some()
    }
}

/// A guide that has taken some tokens.
struct Walk {
    tokens: Vec<u32>,
    guide: Box<dyn Guide>,
}

pub(crate) struct Explorer {
    constraint: Constraint,
    interrupt: Arc<Interrupt>,
    reply: Vec<u32>,
    /// At the end of `reply`. Drafts never touch it.
    guide: Option<Box<dyn Guide>>,
    /// The mask of the reply's next token, or why there can be none.
    next: Result<Mask>,
    /// Follows the reply, and catches up when there are drafts.
    scout: Option<Walk>,
    /// A fork of the scout, with the drafts that it has taken.
    fork: Option<Walk>,
    /// The reply's length from which drafts are explored again.
    resumes_at: usize,
}

impl Explorer {
    pub(super) fn new(constraint: Constraint, interrupt: Arc<Interrupt>) -> Self {
        let guide = constraint.guide.as_ref().map(|guide| guide.isolate(&interrupt));
        let mut explorer = Self {
            constraint,
            interrupt,
            reply: Vec::new(),
            guide,
            next: Ok(None),
            scout: None,
            fork: None,
            resumes_at: 0,
        };
        explorer.next = explorer.find_next();
        explorer
    }

    pub fn next(&self) -> &Result<Mask> {
        &self.next
    }

    pub(super) fn reply_len(&self) -> usize {
        self.reply.len()
    }

    pub fn is_end(&self, token: u32) -> bool {
        self.constraint.end_ids.contains(&token)
    }

    /// Adds a token to the reply, and finds the mask after it.
    pub(super) fn advance(&mut self, token: u32) {
        self.reply.push(token);
        self.constraint.budget.iter_mut().for_each(|budget| budget.advance(token));
        self.fork = None;
        if self.next.is_ok() {
            let moved = self.guide.iter_mut().try_for_each(|guide| guide.advance(token).and_then(|()| guide.trim()));
            self.next = moved.and_then(|()| self.find_next());
        }
    }

    /// Whether a mask that was explored for this place is the reply's own.
    pub(super) fn confirms(&mut self, explored: &Mask) -> bool {
        let is_same = self.next.as_ref().is_ok_and(|own| own == explored);
        if !is_same {
            self.drop_scout();
        }
        is_same
    }

    fn find_next(&mut self) -> Result<Mask> {
        let by_guide = self.guide.as_mut().map_or(Ok(None), |guide| guide.allowed())?;
        if self.guide.as_ref().is_some_and(|guide| guide.is_costly()) {
            self.rest_until_the_next_token();
        }
        self.narrow(by_guide, &[])
    }

    /// The mask after the drafts of `path`, each of which was allowed. `None` if it is not to be had, or not cheaply.
    /// Paths may come in any order; one that continues the last is cheapest.
    pub fn explore(&mut self, path: &[u32]) -> Option<Mask> {
        if self.reply.len() < self.resumes_at {
            return None;
        }
        let by_guide = self.scout_along(path).inspect_err(|_| self.drop_scout()).ok()?;
        if self.fork.as_ref().is_some_and(|fork| fork.guide.is_costly()) {
            self.rest_until_the_next_token();
        }
        self.narrow(by_guide, path).ok()
    }

    fn scout_along(&mut self, path: &[u32]) -> Result<Option<TokenSet>> {
        let Some(guide) = &self.guide else { return Ok(None) };
        let mut fork = match self.fork.take().filter(|fork| path.starts_with(&fork.tokens)) {
            Some(fork) => fork,
            None => {
                let scout = self
                    .scout
                    .get_or_insert_with(|| Walk { tokens: self.reply.clone(), guide: guide.isolate(&self.interrupt) });
                scout.go_on_to(&self.reply)?;
                scout.guide.trim()?;
                Walk { tokens: Vec::new(), guide: scout.guide.fork() }
            }
        };
        fork.go_on_to(path)?;
        self.fork.insert(fork).guide.allowed()
    }

    fn rest_until_the_next_token(&mut self) {
        self.resumes_at = self.resumes_at.max(self.reply.len() + 1);
    }

    fn drop_scout(&mut self) {
        (self.scout, self.fork, self.resumes_at) = (None, None, self.reply.len() + TOKENS_WITHOUT_SCOUT);
    }

    /// Applies the budget and the least length after the reply and `path`. Both give way to the guide.
    fn bound_length(&self, mut allowed: Option<TokenSet>, path: &[u32]) -> Option<TokenSet> {
        let Constraint { budget, min_tokens, vocabulary, end_ids, .. } = &self.constraint;
        let all = || TokenSet::all(*vocabulary);
        if let Some(mut budget) = budget.clone() {
            path.iter().for_each(|&token| budget.advance(token));
            if let Some(due) = budget.due().filter(|&due| allowed.as_ref().is_none_or(|it| it.contains(due))) {
                allowed.get_or_insert_with(all).keep_only([due]);
            } else if let Some(barred) = budget.barred() {
                allowed.get_or_insert_with(all).avoid(&[barred]);
            }
        }
        if self.reply.len() + path.len() < *min_tokens {
            allowed.get_or_insert_with(all).avoid(end_ids);
        }
        allowed
    }

    /// Applies all but the guide after the reply and `path`.
    fn narrow(&self, by_guide: Option<TokenSet>, path: &[u32]) -> Result<Mask> {
        let allowed = self.bound_length(by_guide, path);
        let Some(UserMask(narrow)) = &self.constraint.user_mask else { return Ok(allowed.map(Arc::new)) };
        let mut allowed = allowed.unwrap_or_else(|| TokenSet::all(self.constraint.vocabulary));
        let reply = [&self.reply, path].concat();
        let narrowed = catch_unwind(AssertUnwindSafe(|| (narrow.0)(&reply, &mut allowed)));
        narrowed.map_err(|_| error!(InvalidInput, "the token mask panicked"))?;
        let is_empty = allowed.iter().next().is_none();
        ensure!(!is_empty, InvalidInput, "the token mask allows nothing as token {}", reply.len());
        Ok(Some(Arc::new(allowed)))
    }
}

impl Walk {
    /// `tokens` starts with those already taken.
    fn go_on_to(&mut self, tokens: &[u32]) -> Result<()> {
        for &token in &tokens[self.tokens.len()..] {
            self.guide.advance(token)?;
            self.tokens.push(token);
        }
        Ok(())
    }
}
