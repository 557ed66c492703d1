//! Finds out, once for each engine, whether its drafter is almost never right.

/// A drafter whose first drafts are right less often than one in this many is poor. A wrong RoPE leaves one in 7.
const LEAST_HIT_RATIO: u32 = 5;
/// The rounds by which a drafter must fall behind that rate to be found poor, and the hits that prove it good.
const EVIDENCE: u32 = 12;
/// A drafter that is right more often than one in this many is not suspect, and runs only as the policy sees fit.
const SUSPECT_HIT_RATIO: u32 = 3;
/// A lucky start clears no drafter: it needs so many hits too. Asking for more would cost fair drafters speed.
const CLEARING_HITS: u32 = 5;
/// A drafter is suspect again after so many rounds without a hit, so that early hits only put the verdict off.
/// A drafter that does not run costs nothing meanwhile.
const RESPITE_ROUNDS: u32 = 300;
/// A drafter that seldom offers a guess is made to run in at most this many rounds.
const MOST_PROBES: u32 = 128;

/// A drafter's first drafts, up to the verdict on it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Probation {
    pub judged: u32,
    pub right: u32,
    probes: u32,
    rounds_since_hit: u32,
}

impl Probation {
    /// Whether `auto` must run the drafter in this round, even if that does not pay.
    pub fn needs_evidence(&self) -> bool {
        let is_suspect = self.right < CLEARING_HITS
            || self.right * SUSPECT_HIT_RATIO <= self.judged
            || self.rounds_since_hit >= RESPITE_ROUNDS;
        !self.has_verdict() && is_suspect && self.probes < MOST_PROBES
    }

    /// Books a round in which the drafter had to run.
    pub fn count_probe(&mut self) {
        self.probes += 1;
    }

    /// Adds a round's first drafts, judged and right. Returns true once: when they show the drafter to be poor.
    pub fn finds_poor(&mut self, (judged, right): (u32, u32)) -> bool {
        if self.has_verdict() {
            return false;
        }
        (self.judged, self.right) = (self.judged + judged, self.right + right);
        self.rounds_since_hit = if right > 0 { 0 } else { self.rounds_since_hit.saturating_add(1) };
        self.is_poor()
    }

    fn has_verdict(&self) -> bool {
        self.right >= EVIDENCE || self.is_poor()
    }

    fn is_poor(&self) -> bool {
        self.right * LEAST_HIT_RATIO + EVIDENCE <= self.judged || self.judged > EVIDENCE * LEAST_HIT_RATIO
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verdict_comes_once_and_within_61_guesses() {
        let warnings = |period: u32| {
            let mut probation = Probation::default();
            let found: Vec<u32> = (1..200).filter(|at| probation.finds_poor((1, (at % period == 0).into()))).collect();
            assert!(!probation.needs_evidence());
            found
        };
        assert_eq!([1000, 7, 6, 5, 1].map(warnings), [vec![12], vec![27], vec![47], vec![], vec![]]);
    }

    #[test]
    fn a_lucky_start_does_not_clear_a_drafter() {
        let mut probation = Probation::default();
        assert!(!probation.finds_poor((3, 2)) && probation.needs_evidence());
        assert!(!probation.finds_poor((4, 3)) && !probation.needs_evidence());
        assert!((0..RESPITE_ROUNDS).all(|_| !probation.finds_poor((0, 0))) && probation.needs_evidence());
    }

    #[test]
    fn a_drafter_that_offers_nothing_is_not_probed_for_ever() {
        let mut probation = Probation::default();
        (0..MOST_PROBES).for_each(|_| probation.count_probe());
        assert!(!probation.needs_evidence() && probation.finds_poor((EVIDENCE, 0)));
    }
}
