//! What the drafter's network has read, in each place of its memory, and how to bring it to another text.
//!
//! Keys past a position are simply overwritten. A recurrent state cannot go back, so a copy is saved now and then, and
//! the tokens since are read again.

use std::ops::Range;

use crate::Result;
use crate::backend::Devices;
use crate::draft::{Scope, shared_start};
use crate::model::{Annex, Batch, Logits, Model, Network, Tokens};

/// A recurrent state is saved once it can be moved on by so many tokens. Saving takes a pass of its own.
const SAVING_INTERVAL: usize = 8;

#[derive(Clone, Default)]
struct Place {
    /// Whose text it is. `None` if no later request may use it.
    scope: Option<Scope>,
    tokens: Vec<u32>,
    /// The tokens that the saved recurrent state has read.
    saved: usize,
    is_taken: bool,
    /// How many requests had taken a place when this one was last taken.
    age: u64,
}

/// The text that a place is to hold. Its last `tail` tokens are read in one pass, and the first and last of those get logits.
#[derive(Clone, Copy)]
pub(super) struct Reading<'a> {
    pub place: usize,
    pub tokens: &'a [u32],
    pub tail: usize,
}

pub(super) struct Memory {
    network: Network,
    pub logits: Logits,
    annex: Annex,
    places: Vec<Place>,
    requests: u64,
}

impl Memory {
    pub fn new(network: Network, logits: Logits, annex: Annex) -> Self {
        Self { network, logits, places: vec![Place::default(); annex.places()], annex, requests: 0 }
    }

    /// The free place that holds the most of `tokens`, unless that would lose more than it gains. Otherwise the oldest.
    pub fn take(&mut self, scope: Option<Scope>, tokens: &[u32]) -> usize {
        let gain = |place: &Place| {
            let shared = if scope.is_some() && place.scope == scope { shared_start(&place.tokens, tokens) } else { 0 };
            if 4 * shared >= place.tokens.len() { shared } else { 0 }
        };
        let free = self.places.iter().enumerate().filter(|(_, place)| !place.is_taken);
        let best = free.max_by_key(|(_, place)| (gain(place), std::cmp::Reverse(place.age)));
        let index = best.expect("there is a place for each slot").0;
        if scope.is_none() || self.places[index].scope != scope {
            self.places[index] = Place { scope, ..Place::default() };
        }
        self.requests += 1;
        (self.places[index].is_taken, self.places[index].age) = (true, self.requests);
        index
    }

    pub fn release(&mut self, place: usize) {
        self.places[place].is_taken = false;
    }

    /// For after a failed pass, when no place can be trusted.
    pub fn forget(&mut self) {
        self.places.iter_mut().for_each(|place| (place.tokens, place.saved) = (Vec::new(), 0));
    }

    /// How many of `tokens` a place need not read again.
    pub fn held(&self, place: usize, tokens: &[u32]) -> usize {
        let Place { tokens: read, saved, .. } = &self.places[place];
        match shared_start(read, tokens) {
            shared if shared == read.len() || !self.network.stack.is_recurrent() => shared,
            shared if shared >= *saved => *saved,
            _ => 0,
        }
    }

    /// Reads up to the end of `settled`, which no later text changes, and saves a recurrent state there.
    pub fn read(&mut self, model: &mut Model, devices: &mut Devices, place: usize, settled: &[u32]) -> Result<()> {
        self.record(model, devices, &[Reading { place, tokens: settled, tail: 0 }])?;
        self.annex.save_state(&mut model.program, place);
        self.places[place].saved = settled.len();
        model.run(devices).map(drop)
    }

    /// Whether a recurrent state is worth a pass of its own, to be saved at the end of `settled`.
    pub fn should_save(&self, place: usize, settled: &[u32]) -> bool {
        let saved = self.held(place, settled).min(self.places[place].saved);
        self.network.stack.is_recurrent() && settled.len() >= saved + SAVING_INTERVAL
    }

    /// Records the pass that ends these readings, and runs any that must come before it. The rows of logits are in the
    /// order of the readings, whose tails must fit one pass.
    pub fn record(&mut self, model: &mut Model, devices: &mut Devices, readings: &[Reading]) -> Result<()> {
        let mut unread: Vec<Range<usize>> = readings.iter().map(|reading| self.rewind(model, reading)).collect();
        while unread.iter().map(Range::len).sum::<usize>() > model.capacity.rows {
            let mut room = model.capacity.rows;
            let early = readings.iter().zip(&mut unread).map(|(reading, unread)| {
                let rows = (unread.len() - reading.tail).min(room);
                (room, unread.start) = (room - rows, unread.start + rows);
                (Reading { tokens: &reading.tokens[..unread.start], tail: 0, ..*reading }, rows)
            });
            self.record_pass(model, &early.collect::<Vec<_>>());
            model.run(devices)?;
        }
        self.record_pass(model, &readings.iter().copied().zip(unread.iter().map(Range::len)).collect::<Vec<_>>());
        for reading in readings {
            let tokens = &mut self.places[reading.place].tokens;
            tokens.extend(&reading.tokens[tokens.len()..]);
        }
        Ok(())
    }

    /// Takes a place back to where it agrees with the reading, and returns the positions that are left.
    fn rewind(&mut self, model: &mut Model, &Reading { place: index, tokens, tail }: &Reading) -> Range<usize> {
        let (start, place) = (self.held(index, &tokens[..tokens.len() - tail]), &mut self.places[index]);
        if start < place.tokens.len() {
            self.annex.restore_state(&mut model.program, index);
        }
        place.tokens.truncate(start);
        place.saved = place.saved.min(start);
        start..tokens.len()
    }

    /// One pass over so many of the last tokens of each reading.
    fn record_pass(&self, model: &mut Model, readings: &[(Reading, usize)]) {
        let (mut batch, mut ids, mut logit_rows) = (Batch::default(), Vec::new(), Vec::new());
        for &(Reading { place, tokens, tail }, rows) in readings.iter().filter(|(_, rows)| *rows > 0) {
            self.annex.add(&mut model.program, &mut batch, place, tokens.len() - rows..tokens.len());
            ids.extend(&tokens[tokens.len() - rows..]);
            let ends = [ids.len() - tail, ids.len() - 1].map(|row| row as u32);
            logit_rows.extend(&ends[..tail.min(2)]);
        }
        if ids.is_empty() {
            return;
        }
        let (batch, logit_rows) = (batch.finish(&mut model.program), model.program.add_words(logit_rows));
        let mut recorder = self.network.begin(&mut model.program, &model.scratch, batch, Tokens::Listed(ids));
        self.network.stack.forward(&mut recorder, batch);
        if logit_rows.len > 0 {
            self.network.logits(&mut recorder, logit_rows, self.logits.buffer);
        }
    }

    /// Records the largest pass, which is not meant to run.
    pub fn rehearse(&self, model: &mut Model) {
        let (tokens, places) = (vec![0; self.annex.positions()], self.places.len());
        let reading = |place: usize| {
            let rows = ((model.capacity.rows + place) / places).min(tokens.len());
            (Reading { place, tokens: &tokens, tail: rows }, rows)
        };
        let readings: Vec<_> = (0..places).map(reading).collect();
        (0..=places).for_each(|_| self.annex.restore_state(&mut model.program, 0));
        self.record_pass(model, &readings);
    }
}
