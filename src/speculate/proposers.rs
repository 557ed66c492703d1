//! The list of those who guess in a round, and the record of each.

use super::acceptance::Acceptance;
use super::tuning::FITTED;
use crate::draft::{Proposer, Scope};

/// A place in the list of [`Proposers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Guesser {
    Lookup(usize),
    Drafter,
}

pub(crate) struct Proposers {
    /// Look-ups cost nothing, so they go first, and under `auto` they run in every round.
    pub lookups: Vec<Box<dyn Proposer>>,
    /// The drafter takes time, so the policy decides when it runs.
    pub drafter: Option<Box<dyn Proposer>>,
}

impl Proposers {
    pub(super) fn get(&self, guesser: Guesser) -> Option<&dyn Proposer> {
        match guesser {
            Guesser::Lookup(index) => self.lookups.get(index).map(Box::as_ref),
            Guesser::Drafter => self.drafter.as_deref(),
        }
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (Guesser, &mut Box<dyn Proposer>)> {
        let lookups = self.lookups.iter_mut().enumerate().map(|(index, lookup)| (Guesser::Lookup(index), lookup));
        lookups.chain(self.drafter.iter_mut().map(|drafter| (Guesser::Drafter, drafter)))
    }

    /// The most drafts in a chain of a fixed length. That comes from the drafter, if there is one.
    pub fn max_drafts(&self) -> usize {
        self.drafter.as_ref().or(self.lookups.first()).map_or(0, |proposer| proposer.max_drafts())
    }
}

/// How often each of the [`Proposers`] has been right.
#[derive(Clone, Debug)]
pub(super) struct Records {
    pub lookups: Vec<Acceptance>,
    pub drafter: Acceptance,
    /// Of the request that the look-ups' records are from.
    scope: Option<Scope>,
}

impl Records {
    pub fn blank(proposers: &Proposers) -> Self {
        let blank = Acceptance::new(&FITTED);
        Self { lookups: vec![blank.clone(); proposers.lookups.len()], drafter: blank, scope: None }
    }

    /// What the next request starts from. The look-ups' records show whether a scope repeats itself, so they stay in it.
    pub fn successor(&self, scope: Option<Scope>) -> Self {
        let is_shared = scope.is_some() && scope == self.scope;
        let lookup = |record: &Acceptance| if is_shared { record.successor() } else { Acceptance::new(&FITTED) };
        Self { lookups: self.lookups.iter().map(lookup).collect(), drafter: self.drafter.successor().loosened(), scope }
    }

    pub fn of(&mut self, guesser: Guesser) -> &mut Acceptance {
        match guesser {
            Guesser::Lookup(index) => &mut self.lookups[index],
            Guesser::Drafter => &mut self.drafter,
        }
    }

    /// Judges all open drafts by the next real token.
    pub fn observe(&mut self, token: u32) {
        self.lookups.iter_mut().chain([&mut self.drafter]).for_each(|acceptance| acceptance.observe(token));
    }
}
