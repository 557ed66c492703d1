//! Which waiting reply gets a slot, which running reply gives one up, and which take part in a round.

use std::time::Duration;

use super::job::Job;
use super::queue::Candidate;
use crate::model::Capacity;

/// The matchers that may exist beyond one for each slot. Each has a thread and its grammar's caches.
const SPARE_MATCHERS: usize = 8;
/// A reply gives way once it has spent this much longer waiting for masks or images than in rounds.
pub(super) const MOST_STALLED: Duration = Duration::from_millis(20);

/// The first in line, unless the device's buffers cannot hold a full context for every slot and it has to wait for
/// pages. Smaller replies then pass it, but only while it is waiting for earlier ones anyway, so it cannot starve.
pub(super) fn next_to_run<'a>(line: &'a [Candidate], running: &[Job], capacity: &Capacity) -> Option<&'a Candidate> {
    let first = line.first()?;
    let is_earlier =
        |job: &&Job| if job.batch == first.batch { job.place < first.place } else { job.turn < first.turn };
    let waits_for_earlier =
        !capacity.holds(running.iter().filter(is_earlier).map(|job| job.limit).chain([first.limit]));
    let fits = |candidate: &&Candidate| capacity.holds(running.iter().map(|job| job.limit).chain([candidate.limit]));
    line.iter().take(if waits_for_earlier { line.len() } else { 1 }).find(fits)
}

/// How many slots a reply's batch has.
pub(super) fn slots_of(job: &Job, running: &[Job]) -> usize {
    running.iter().filter(|other| other.batch == job.batch).count()
}

pub(super) fn has_room_for_a_matcher(running: &[Job], paused_matchers: usize, capacity: &Capacity) -> bool {
    running.iter().filter(|job| job.constraint.is_some()).count() + paused_matchers < capacity.slots + SPARE_MATCHERS
}

/// The running reply to pause for one whose batch has no slot: one that mostly waits for its grammar or the tower, or
/// else the youngest of the batch with the most slots, if that has several.
pub(super) fn next_to_pause(newcomer: &Candidate, running: &[Job], capacity: &Capacity) -> Option<usize> {
    let makes_room = |index: usize| {
        let others = running.iter().enumerate().filter(|&(other, _)| other != index);
        capacity.holds(others.map(|(_, job)| job.limit).chain([newcomer.limit]))
    };
    let may_pause = |&(index, job): &(usize, &Job)| {
        newcomer.running == 0 && (job.is_stalled || slots_of(job, running) > 1) && makes_room(index)
    };
    let candidates = running.iter().enumerate().filter(may_pause);
    candidates.max_by_key(|(_, job)| (job.is_stalled, slots_of(job, running), job.turn)).map(|(index, _)| index)
}

/// Shares the engine's time between replies that run alone for their batch, and batches with several slots.
///
/// Where a pass costs more with each row, a single reply would be slowed by every reply of a large batch. So the time
/// by which a full round is longer than one of the single replies alone is paid back in such rounds. Where rows cost
/// little, so does this.
#[derive(Default)]
pub(super) struct TimeShare {
    /// In seconds.
    owed: f32,
    single_round: f32,
    full_round: f32,
}

impl TimeShare {
    /// A full round is taken to be this much longer at least, so that a wrong estimate gets corrected.
    const LEAST_EXCESS: f32 = 0.1;

    /// Whether the next round is for the single replies alone.
    pub fn is_owed(&self) -> bool {
        self.owed > 0.0
    }

    /// Books a round for which both kinds of reply were ready.
    pub fn book(&mut self, time: Duration) {
        let seconds = time.as_secs_f32();
        if self.is_owed() {
            // One slow round, such as a prefill, must not count against the single replies for long.
            (self.owed, self.single_round) = ((self.owed - seconds).max(-self.full_round), seconds);
        } else {
            self.owed += (seconds - self.single_round).max(Self::LEAST_EXCESS * seconds);
            self.full_round = seconds;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of the time in full rounds, and a single reply's mean time for a round.
    fn shares(full: f32, single: f32) -> (f32, f32) {
        let (mut share, mut in_full, mut total) = (TimeShare::default(), 0.0, 0.0);
        for _ in 0..1000 {
            let seconds = if share.is_owed() { single } else { full };
            in_full += if share.is_owed() { 0.0 } else { seconds };
            total += seconds;
            share.book(Duration::from_secs_f32(seconds));
        }
        (in_full / total, total / 1000.0)
    }

    #[test]
    fn a_single_reply_keeps_half_its_speed_and_a_batch_half_the_time() {
        for full in [1.5, 7.0, 60.0] {
            let (in_full, round) = shares(full, 1.0);
            assert!(in_full >= 0.49 && round <= 2.1, "{full}: {in_full}, {round}");
        }
        assert!(shares(1.0, 1.0).0 >= 0.89, "where rows are free");
    }
}
