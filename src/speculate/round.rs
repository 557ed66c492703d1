//! The round: [`Decoder::draft`], [`Decoder::verify`], [`accept`] and [`Decoder::commit`].
//!
//! A prefill chunk and a plain step are rounds without drafts, and one pass may hold all three kinds.

use std::time::{Duration, Instant};

use super::acceptance::Acceptance;
use super::constraining::{FORCED, constrain};
use super::drafting::{BySource, Source};
use super::policy::{Load, Policy};
use super::verification::{self, Choice, Verdict};
use super::{DraftLen, Origin, Rollback, Round, Sequence, SpeculativeConfig, Stats, Token, scoring};
use crate::backend::{Devices, Op};
use crate::draft::Proposer;
use crate::error::error;
use crate::model::{Checkpoint, Input, Kept, Model};
use crate::sampling::Sampling;
use crate::{Error, Result};

/// Runs rounds on one model.
pub(crate) struct Decoder {
    pub model: Model,
    pub devices: Devices,
    pub drafters: BySource<Option<Box<dyn Proposer>>>,
    /// Whether the host can look at each draft as it is made, for nothing.
    pub(super) waits_are_free: bool,
    pub(super) policy: Policy,
    /// What the policy books when the round under way is committed: its load, and the seconds that the drafter took.
    pub(super) unsettled: Option<(Load, f32)>,
    /// Where the next request's acceptance starts.
    acceptance: BySource<Acceptance>,
    /// A network's first drafts, judged and right, until it has proved good or been warned of.
    pub(super) first_drafts: Option<(u32, u32)>,
}

/// What a round gave one sequence.
#[derive(Debug, Default)]
pub(crate) struct Outcome {
    /// The accepted drafts, then the target's own token.
    pub tokens: Vec<Token>,
    /// Why there is no token after these.
    pub error: Option<Error>,
}

impl Decoder {
    pub fn new(
        model: Model,
        devices: Devices,
        drafters: BySource<Option<Box<dyn Proposer>>>,
        waits_are_free: bool,
    ) -> Self {
        let is_stepwise = drafters.drafter.as_ref().is_some_and(|drafter| drafter.is_stepwise());
        let policy = Policy::new(model.capacity.logit_rows, is_stepwise);
        let (first_drafts, acceptance) = (model.has_guest().then_some((0, 0)), BySource::default());
        Self { model, devices, drafters, waits_are_free, policy, unsettled: None, acceptance, first_drafts }
    }

    /// Step 1. Gives each sequence its rows: a chunk of the prompt, or the anchor and the drafts worth verifying.
    pub fn draft(&mut self, sequences: &mut [Sequence]) -> Result<()> {
        for sequence in sequences.iter_mut() {
            let certain = &sequence.tokens[sequence.state.position()..][..sequence.certain_rows()];
            (sequence.rows, sequence.source) = (certain.to_vec(), None);
        }
        let (capacity, count) = (self.model.capacity, sequences.len());
        let (scored, certain) = (sequences.iter().map(Sequence::scored_rows).sum::<usize>(), count_rows(sequences));
        let room = capacity.logit_rows.saturating_sub(count + scored).min(capacity.rows - certain);
        let mut decoding: Vec<_> = sequences.iter_mut().filter(|sequence| sequence.is_decoding()).collect();
        self.add_drafts(&mut decoding, room)?;
        constrain(sequences, room + certain - count_rows(sequences));
        Ok(())
    }

    /// Step 2. Runs the target over all rows in one pass, and returns its verdict on each row that has logits.
    pub fn verify(&mut self, sequences: &mut [Sequence]) -> Result<Vec<Vec<Verdict>>> {
        let (began, ring_rows) = (Instant::now(), self.model.capacity.ring_rows);
        let outruns = |sequence: &&mut Sequence| sequence.state.would_outrun_guest(sequence.rows.len(), ring_rows);
        let drafter_ran = self.catch_up(sequences.iter_mut().filter(outruns))?;

        let inputs = sequences.iter_mut().map(|sequence| {
            let (tentative, logits) = (!sequence.drafts().is_empty(), sequence.scored_rows() + sequence.logit_rows());
            Input { state: &mut sequence.state, tokens: &sequence.rows, tentative, logits }
        });
        self.model.record_forward(&mut inputs.collect::<Vec<_>>())?;
        let tickets = verification::record_ranking(&mut self.model, sequences);
        let scores = scoring::record(&mut self.model, sequences);
        let results = self.model.run(&mut self.devices)?;
        scores.hand_out(results, sequences);
        let mut verdicts = tickets.verdicts(results, sequences);
        verification::settle_from_whole_rows(&mut self.model, &mut self.devices, sequences, &mut verdicts)?;

        let time = began.elapsed().saturating_sub(self.take_rollback_time(sequences.iter_mut()));
        if sequences.iter().all(Sequence::is_decoding) && !drafter_ran {
            self.policy.verified(count_rows(sequences), time.as_secs_f32());
        }
        for sequence in sequences.iter_mut().filter(|sequence| sequence.is_decoding()) {
            sequence.stats.verify_time += time;
        }
        Ok(verdicts)
    }

    /// Step 4. Each sequence takes these tokens, a prefix of its outcome. The rollback of its recurrent state is
    /// recorded, and opens the next submission.
    pub fn commit(&mut self, sequences: &mut [Sequence], taken: &[Vec<u32>]) {
        self.settle(sequences, taken);
        let mut kept = Vec::new();
        for (sequence, taken) in sequences.iter_mut().zip(taken) {
            // The last token taken is the next anchor, and enters the state in the next round.
            let rows = if sequence.is_decoding() { taken.len().max(1) } else { sequence.rows.len() };
            self.append(sequence, taken);
            let redecode = sequence.config.rollback == Rollback::Redecode;
            kept.push(Kept { state: &mut sequence.state, tokens: &sequence.rows[..rows], redecode });
        }
        let recorded = self.model.program.ops.len();
        self.model.commit(&mut kept);
        if self.model.program.ops.len() > recorded {
            self.model.program.push(Op::Mark);
        }
    }

    /// Adds tokens to a reply, and tells all who keep count of them.
    fn append(&mut self, sequence: &mut Sequence, taken: &[u32]) {
        let (drafts, accepted) = (sequence.drafts(), sequence.accepted_among(taken));
        if sequence.is_decoding() {
            // Drafts past the end of the reply were neither kept nor rejected.
            let draft = drafts[..if accepted == taken.len() { accepted } else { drafts.len() }].to_vec();
            let drafter = sequence.source.map_or(Some(FORCED), |source| self.kind_of(source));
            let drafter = drafter.filter(|_| !draft.is_empty());
            sequence.rolling_back = !drafts.is_empty();
            sequence.stats.rounds.push(Round { anchor: sequence.state.position(), draft, accepted, drafter });
        }
        if let Some(matcher) = &mut sequence.matcher {
            let began = Instant::now();
            matcher.commit(taken);
            sequence.stats.mask_time += began.elapsed();
        }
        for &token in taken {
            sequence.tokens.push(token);
            sequence.penalties.count(token);
            sequence.acceptance.drafter.observe(token);
            sequence.acceptance.copy.observe(token);
        }
        if let Some(drafter) = self.drafters.drafter.as_mut().filter(|_| !taken.is_empty()) {
            let own = if sequence.source == Some(Source::Drafter) { sequence.proposed_among(taken) } else { 0 };
            drafter.commit(sequence.state.slot(), taken, own);
        }
        self.watch_acceptance(sequence);
    }

    /// An empty sequence in `slot`. With `checkpoints`, the drafter follows it even if it drafts nothing, since another
    /// request may draft from where it saves.
    pub fn open(
        &mut self,
        slot: usize,
        prompt: Vec<u32>,
        limit: usize,
        (config, sampling): (SpeculativeConfig, Sampling),
        checkpoints: bool,
    ) -> Sequence {
        let state = self.model.open(slot, checkpoints || config.draft_len != DraftLen::Fixed(0));
        self.drafters.drafter.iter_mut().for_each(|drafter| drafter.begin(slot, &prompt));
        self.policy.welcome_request();
        Sequence::new(state, prompt, limit, config, sampling, self.acceptance.clone())
    }

    /// `None` if every checkpoint is taken.
    pub fn save(&mut self, sequence: &mut Sequence) -> Result<Option<Checkpoint>> {
        self.catch_up([&mut *sequence].into_iter())?;
        Ok(self.model.save(&sequence.state))
    }

    pub fn close(&mut self, sequence: Sequence) -> Stats {
        self.drafters.drafter.iter_mut().for_each(|drafter| drafter.end(sequence.state.slot()));
        if sequence.config.draft_len == DraftLen::Auto && !sequence.stats.rounds.is_empty() {
            let BySource { drafter, copy } = &sequence.acceptance;
            self.acceptance = BySource { drafter: drafter.successor(), copy: copy.successor() };
        }
        self.model.close(sequence.state);
        sequence.stats
    }

    /// Records the drafter's way to these sequences' positions. Returns whether there were any.
    fn catch_up<'a>(&mut self, sequences: impl Iterator<Item = &'a mut Sequence>) -> Result<bool> {
        let mut asks: Vec<_> = sequences.map(|sequence| sequence.ask(0)).collect();
        if let Some(drafter) = &mut self.drafters.drafter {
            drafter.catch_up(&mut self.model, &mut asks)?;
        }
        Ok(!asks.is_empty())
    }

    /// Credits the rollback that opened the last submission, if one did.
    pub(super) fn take_rollback_time<'a>(&mut self, sequences: impl Iterator<Item = &'a mut Sequence>) -> Duration {
        let time = self.devices.take_marked_time();
        if !time.is_zero() {
            self.policy.rolled_back(time.as_secs_f32());
            for sequence in sequences.filter(|sequence| sequence.rolling_back) {
                sequence.stats.rollback_time += time;
                sequence.rolling_back = false;
            }
        }
        time
    }
}

/// Step 3. Takes the longest prefix of the drafts that the target agrees with, and the target's own next token.
pub(crate) fn accept(sequence: &Sequence, verdicts: Vec<Verdict>) -> Outcome {
    let mut outcome = Outcome { tokens: Vec::new(), error: failure(sequence) };
    if outcome.error.is_some() {
        return outcome;
    }
    for (index, verdict) in verdicts.into_iter().enumerate() {
        let Choice::Token(id, logit) = verdict.choice else {
            outcome.error = Some(not_finite(sequence.tokens.len() + index));
            break;
        };
        let origin = match sequence.drafts().get(index) {
            Some(&draft) if draft == id => Origin::Drafted,
            Some(_) => Origin::Corrected,
            None => Origin::Target,
        };
        let logprobs = sequence.sampling.logprobs.and_then(|count| verdict.logprobs(logit, count));
        outcome.tokens.push(Token { id, origin, logprobs, logits: verdict.logits });
        if origin != Origin::Drafted {
            break;
        }
    }
    outcome
}

/// Why the round under way can give this sequence no token, whatever its rows say.
fn failure(sequence: &Sequence) -> Option<Error> {
    let scores = &sequence.prompt_logprobs;
    let faulty = (scores.len() - sequence.scored_rows()..scores.len()).find(|&at| scores[at].logprob.is_nan());
    faulty.map(|at| not_finite(at + 1)).or_else(|| sequence.matcher.as_ref()?.failure().cloned())
}

fn not_finite(position: usize) -> Error {
    let cause = "the model's file is damaged, or the device computes wrongly";
    error!(NonFinite, "the logits for position {position} are not finite: {cause}")
}

fn count_rows(sequences: &[Sequence]) -> usize {
    sequences.iter().map(|sequence| sequence.rows.len()).sum()
}
