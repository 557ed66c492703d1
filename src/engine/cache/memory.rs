//! The checkpoints in memory: which to resume from, and which to give up.

use std::collections::BTreeMap;

use super::plan::{Kind, LEAST_GAIN};
use crate::Result;
use crate::draft::{Scope, shared_start};
use crate::engine::job::Job;
use crate::model::{Checkpoint, Model, SequenceState, unnamed_rows};
use crate::speculate::{Decoder, Sequence};

/// The weight of an entry that is likely to be wanted, where one that is there just in case has 1.
const LIKELY: usize = 16;

struct Entry {
    scope: Scope,
    tokens: Vec<u32>,
    /// `None` only while it competes for a place.
    checkpoint: Option<Checkpoint>,
    kind: Kind,
    /// The longest other entry that is a prefix of this one.
    parent: Option<u64>,
    /// The requests that saved it, and that last passed through it.
    saved_by: u64,
    used_by: u64,
}

/// Checkpoints are shared only within one scope; all scopes compete for the same places.
pub(super) struct Checkpoints {
    entries: BTreeMap<u64, Entry>,
    places: usize,
    next_id: u64,
    requests: u64,
}

impl Checkpoints {
    pub fn new(places: usize) -> Self {
        Self { entries: BTreeMap::new(), places, next_id: 0, requests: 0 }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_full(&self) -> bool {
        self.entries.len() >= self.places
    }

    /// An entry's scope, tokens and checkpoint, unless it has been given up.
    pub fn get(&self, id: u64) -> Option<(Scope, &[u32], &Checkpoint)> {
        let entry = self.entries.get(&id)?;
        Some((entry.scope, &entry.tokens, entry.checkpoint.as_ref()?))
    }

    /// Numbers a request. Entries age by requests, not by the clock.
    pub fn next_request(&mut self) -> u64 {
        self.requests += 1;
        self.requests
    }

    /// The scope's longest entry that `tokens` starts with. That one and those before it count as used.
    fn touch(&mut self, scope: Scope, tokens: &[u32]) -> Option<u64> {
        let prefixes =
            self.entries.iter_mut().filter(|(_, entry)| entry.scope == scope && tokens.starts_with(&entry.tokens));
        let touched = prefixes.map(|(&id, entry)| {
            entry.used_by = self.requests;
            (entry.tokens.len(), id)
        });
        touched.max().map(|(_, id)| id)
    }

    /// How many of `tokens` the cache can give a sequence, and from which entry.
    pub fn best(&self, model: &Model, scope: Scope, tokens: &[u32]) -> Option<(usize, u64)> {
        let hits = self.entries.iter().filter(|(_, entry)| entry.scope == scope).filter_map(|(&id, entry)| {
            let shared = shared_start(&entry.tokens, tokens);
            let shared = shared - unnamed_rows(&tokens[..shared]);
            (shared > 0 && model.can_resume(entry.checkpoint.as_ref()?, shared)).then_some((shared, id))
        });
        hits.max_by_key(|&(shared, id)| (shared, std::cmp::Reverse(self.entries[&id].tokens.len())))
    }

    /// Moves a sequence as far into `tokens` as the cache allows. Returns the entry that took it there, if one did.
    pub fn resume(
        &mut self,
        model: &mut Model,
        state: &mut SequenceState,
        scope: Scope,
        tokens: &[u32],
    ) -> Result<Option<u64>> {
        self.touch(scope, tokens);
        let hit = self.best(model, scope, tokens).filter(|&(position, _)| position > state.position());
        let Some((position, id)) = hit else { return Ok(None) };
        model.restart(state);
        while model.free_pages() == 0 && self.evict(model, Some(id)) {}
        // A context that fills its buffers leaves no page to copy the checkpoint's last into.
        let hit = self.entries.get_mut(&id).filter(|_| model.free_pages() > 0);
        let Some(Entry { checkpoint: Some(checkpoint), used_by, .. }) = hit else { return Ok(None) };
        *used_by = self.requests;
        model.resume(state, checkpoint, position)?;
        Ok(Some(id))
    }

    /// Notes which replies a prompt builds on, and which it goes on without. Returns where it leaves all entries.
    pub fn compare(&mut self, scope: Scope, usable: &[u32]) -> usize {
        let mut shared = 0;
        for entry in self.entries.values_mut().filter(|entry| entry.scope == scope) {
            let common = shared_start(&entry.tokens, usable);
            shared = shared.max(common);
            if let Kind::Reply(asked) = entry.kind {
                if common == entry.tokens.len() {
                    entry.kind = Kind::Turn;
                // A template may also drop the last tokens of the prompt, which opened the reasoning.
                } else if common > 0 && common + LEAST_GAIN >= asked && usable.len() > asked {
                    entry.kind = Kind::Superseded;
                }
            }
        }
        shared
    }

    /// Keeps the sequence's present state, and returns its entry. Unless it `is_needed` at once, it goes again if
    /// everything in a full cache is worth more.
    pub fn save(
        &mut self,
        decoder: &mut Decoder,
        sequence: &mut Sequence,
        kind: Kind,
        job: &Job,
        is_needed: bool,
    ) -> Result<u64> {
        let tokens = &sequence.tokens[..sequence.state.position()];
        let parent = self.touch(job.scope, tokens);
        if let Some(same) = parent.filter(|id| self.entries[id].tokens.len() == tokens.len()) {
            return Ok(same);
        }
        let id = self.next_id;
        self.next_id += 1;
        let siblings = self.entries.values_mut().filter(|entry| entry.scope == job.scope && entry.parent == parent);
        for child in siblings.filter(|entry| entry.tokens.starts_with(tokens)) {
            child.parent = Some(id);
        }
        let entry = Entry {
            scope: job.scope,
            tokens: tokens.to_vec(),
            checkpoint: None,
            kind,
            parent,
            saved_by: job.number,
            used_by: self.requests,
        };
        self.entries.insert(id, entry);
        if self.entries.len() > self.places {
            self.evict(&mut decoder.model, is_needed.then_some(id));
        }
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.checkpoint = decoder.save(sequence)?;
        }
        Ok(id)
    }

    /// The lengths of the entries before this one from which other conversations are likely to start.
    pub fn shared_starts(&self, id: u64) -> impl Iterator<Item = usize> {
        let ancestors = std::iter::successors(self.entries[&id].parent, |parent| self.entries[parent].parent);
        ancestors.filter(|&id| self.weight(id) == LIKELY).map(|id| self.entries[&id].tokens.len())
    }

    /// How likely an entry is to be wanted.
    fn weight(&self, id: u64) -> usize {
        let entry = &self.entries[&id];
        let is_child =
            |other: &&Entry| other.parent == Some(id) && !matches!(other.kind, Kind::Reply(_) | Kind::Superseded);
        match (self.entries.values().filter(is_child).count(), entry.kind) {
            (0, Kind::Superseded) => 0,
            // The latest state of a conversation, a start that several share, or a system prompt.
            (0 | 2.., _) | (_, Kind::Opening) => LIKELY,
            // A preamble without turns, or one that has come from the disk.
            (1, Kind::Turn) if entry.parent.is_none() => LIKELY,
            (1, Kind::Interval) => 1,
            (1, _) => 2,
        }
    }

    /// The tokens that losing an entry would cost, by its weight and its age.
    fn worth(&self, id: u64, entry: &Entry) -> f64 {
        let gain = entry.tokens.len() - entry.parent.map_or(0, |parent| self.entries[&parent].tokens.len());
        (gain * self.weight(id)) as f64 / (1 + self.requests - entry.used_by) as f64
    }

    fn evict(&mut self, model: &mut Model, spared: Option<u64>) -> bool {
        let candidates = self.entries.iter().filter(|(id, _)| Some(**id) != spared);
        let least = candidates.map(|(&id, entry)| (self.worth(id, entry), id)).min_by(|a, b| a.0.total_cmp(&b.0));
        least.map(|(_, id)| self.remove(model, id)).is_some()
    }

    fn remove(&mut self, model: &mut Model, id: u64) {
        let Some(entry) = self.entries.remove(&id) else { return };
        for child in self.entries.values_mut().filter(|child| child.parent == Some(id)) {
            child.parent = entry.parent;
        }
        entry.checkpoint.into_iter().for_each(|checkpoint| model.discard(checkpoint));
    }

    /// Gives up entries until `wanted` pages are free. The pool is large enough for the slots alone.
    pub fn free_pages(&mut self, model: &mut Model, wanted: usize) {
        while model.free_pages() < wanted {
            // Only the end of a chain holds pages of its own, and only if no slot shares them.
            let frees = |entry: &Entry| entry.checkpoint.as_ref().is_some_and(|saved| model.alone_holds_a_page(saved));
            let useful = self.entries.iter().filter(|(_, entry)| frees(entry));
            match useful.min_by_key(|(_, entry)| entry.used_by).map(|(&id, _)| id) {
                Some(id) => self.remove(model, id),
                None if self.evict(model, None) => {}
                None => return,
            }
        }
    }

    /// Drops what a failed request saved.
    pub fn forget_request(&mut self, model: &mut Model, request: u64) {
        while let Some((&id, _)) = self.entries.iter().find(|(_, entry)| entry.saved_by == request) {
            self.remove(model, id);
        }
    }

    pub fn clear(&mut self, model: &mut Model) {
        while let Some(&id) = self.entries.keys().next() {
            self.remove(model, id);
        }
    }
}
