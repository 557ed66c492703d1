//! The round: [`Decoder::draft`], [`Decoder::verify`], [`accept`] and [`Decoder::commit`].
//!
//! A prefill chunk and a plain step are rounds without drafts, and one pass may hold all three kinds.

use std::time::{Duration, Instant};

use super::constraining::{FORCED, constrain};
use super::offer::Offer;
use super::policy::{Load, Policy};
use super::probation::Probation;
use super::proposers::{Proposers, Records};
use super::tuning::FITTED;
use super::verification::{self, Choice, Verdict};
use super::{DraftLen, Node, Origin, Rollback, Round, Sequence, SpeculativeConfig, Stats, Token, scoring};
use crate::backend::{Devices, Op};
use crate::constraint::Patience;
use crate::draft::Brief;
use crate::error::error;
use crate::model::{Checkpoint, Images, Input, Kept, Model};
use crate::sampling::Sampling;
use crate::{Error, Result};

/// Runs rounds on one model.
pub(crate) struct Decoder {
    pub model: Model,
    pub devices: Devices,
    pub proposers: Proposers,
    /// Whether the host can look at each draft as it is made, without a costly wait for the device.
    pub(super) host_sync_is_cheap: bool,
    /// Whether `auto` may verify branches.
    pub(super) auto_trees: bool,
    pub(super) policy: Policy,
    /// What the policy books when the round under way is committed: its load, and the seconds that the drafter took.
    pub(super) unsettled: Option<(Load, f32)>,
    /// Those of the last request under `auto`, from which the next starts.
    records: Records,
    pub(super) probation: Probation,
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
        proposers: Proposers,
        host_sync_is_cheap: bool,
        auto_trees: bool,
    ) -> Self {
        let is_stepwise = proposers.drafter.as_ref().is_some_and(|drafter| drafter.is_stepwise());
        let policy = Policy::new(&FITTED, model.capacity.logit_rows, is_stepwise);
        Self {
            model,
            devices,
            records: Records::blank(&proposers),
            proposers,
            host_sync_is_cheap,
            auto_trees,
            policy,
            unsettled: None,
            probation: Probation::default(),
        }
    }

    /// The most drafts in a chain of a fixed length; 0 if nobody drafts.
    pub fn max_drafts(&self) -> usize {
        self.proposers.max_drafts()
    }

    pub fn max_tree_drafts(&self) -> usize {
        if self.max_drafts() > 0 { self.model.capacity.tree_rows - 1 } else { 0 }
    }

    /// Step 1. Gives each sequence its rows: a chunk of the prompt, or the anchor and the drafts worth verifying.
    pub fn draft(&mut self, sequences: &mut [Sequence]) -> Result<()> {
        for sequence in sequences.iter_mut() {
            let certain = &sequence.tokens[sequence.state.position()..][..sequence.certain_rows()];
            (sequence.rows, sequence.drafts) = (certain.to_vec(), Offer::default());
        }
        let room = self.spare_rows(sequences);
        self.add_drafts(sequences.iter_mut().filter(|sequence| sequence.is_decoding()).collect(), room)
    }

    /// The rest of step 1, for sequences under a constraint, whose matchers must be ready.
    pub fn constrain(&self, sequences: &mut [Sequence], patience: Patience) {
        let spare_rows = self.spare_rows(sequences);
        constrain(sequences, &self.model.capacity, spare_rows, patience);
    }

    /// How many more drafts the pass has room for.
    fn spare_rows(&self, sequences: &[Sequence]) -> usize {
        let with_logits: usize = sequences.iter().map(|it| it.scored_rows() + 1 + it.drafts.len()).sum();
        let capacity = &self.model.capacity;
        capacity.logit_rows.saturating_sub(with_logits).min(capacity.rows - count_rows(sequences))
    }

    /// Step 2. Runs the target over all rows in one pass, and returns its verdict on each row that has logits.
    pub fn verify(&mut self, sequences: &mut [Sequence]) -> Result<Vec<Vec<Verdict>>> {
        let (began, ring_rows) = (Instant::now(), self.model.capacity.ring_rows);
        let outruns = |sequence: &&mut Sequence| sequence.state.would_outrun_drafter(sequence.rows.len(), ring_rows);
        let drafter_ran = self.catch_up(sequences.iter_mut().filter(outruns))?;

        let parents: Vec<_> = sequences.iter().map(Sequence::parent_rows).collect();
        let inputs = sequences.iter_mut().zip(&parents).map(|(sequence, parents)| {
            let (tentative, logits) = (!sequence.drafts.is_empty(), sequence.scored_rows() + sequence.logit_rows());
            Input { state: &mut sequence.state, tokens: &sequence.rows, parents, tentative, logits }
        });
        self.model.record_forward(&mut inputs.collect::<Vec<_>>())?;
        let has_learner = self.proposers.lookups.iter().any(|lookup| lookup.learns());
        let tickets = verification::record_ranking(&mut self.model, sequences, has_learner);
        let scores = scoring::record(&mut self.model, sequences);
        let results = self.model.run(&mut self.devices)?;
        scores.hand_out(results, sequences);
        let mut verdicts = tickets.verdicts(results, sequences);
        verification::settle_from_whole_rows(&mut self.model, &mut self.devices, sequences, &mut verdicts)?;
        self.teach(sequences, &verdicts);

        let time = began.elapsed().saturating_sub(self.take_rollback_time(sequences.iter_mut()));
        if sequences.iter().all(Sequence::is_decoding) && !drafter_ran {
            self.policy.verified(count_rows(sequences), time.as_secs_f32());
        }
        for sequence in sequences.iter_mut().filter(|sequence| sequence.is_decoding()) {
            sequence.stats.verify_time += time;
        }
        Ok(verdicts)
    }

    /// Shows the look-ups the leading tokens of every row, whether or not it will be kept.
    fn teach(&mut self, sequences: &mut [Sequence], verdicts: &[Vec<Verdict>]) {
        for (sequence, verdicts) in sequences.iter_mut().zip(verdicts) {
            let (slot, tokens) = (sequence.state.slot(), &sequence.tokens);
            for (row, verdict) in verdicts.iter().enumerate().filter(|(_, verdict)| !verdict.leading.is_empty()) {
                let path = sequence.path_to(row);
                sequence.lesson.iter_mut().for_each(|lesson| lesson.add_row(tokens, &path, &verdict.leading));
                self.proposers
                    .lookups
                    .iter_mut()
                    .for_each(|lookup| lookup.learn(slot, tokens, &path, &verdict.leading));
            }
        }
    }

    /// Step 4. Each sequence takes these tokens, a prefix of its outcome. The rollback of its recurrent state is
    /// recorded, and opens the next submission.
    pub fn commit(&mut self, sequences: &mut [Sequence], taken: &[Vec<u32>]) {
        self.settle(sequences, taken);
        let paths: Vec<_> =
            sequences.iter().zip(taken).map(|(sequence, taken)| displaced_rows(sequence, taken)).collect();
        let mut kept = Vec::new();
        for ((sequence, taken), path) in sequences.iter_mut().zip(taken).zip(&paths) {
            // The last token taken is the next anchor, and enters the state in the next round.
            let rows = if sequence.is_decoding() { taken.len().max(1) } else { sequence.rows.len() };
            self.append(sequence, taken);
            let (tokens, redecode) =
                (&sequence.tokens[sequence.state.position()..][..rows], sequence.config.rollback == Rollback::Redecode);
            kept.push(Kept { state: &mut sequence.state, tokens, path, redecode });
        }
        let recorded = self.model.program.ops.len();
        self.model.commit(&mut kept);
        if self.model.program.ops.len() > recorded {
            self.model.program.push(Op::Mark);
        }
    }

    /// Adds tokens to a reply, and tells all who keep count of them.
    fn append(&mut self, sequence: &mut Sequence, taken: &[u32]) {
        let accepted = sequence.drafts.follow(taken);
        if sequence.is_decoding() {
            sequence.rolling_back = !sequence.drafts.is_empty();
            let round = self.describe_round(sequence, &accepted, taken);
            sequence.stats.rounds.push(round);
        }
        if let Some(matcher) = &mut sequence.matcher {
            matcher.commit(taken);
            sequence.stats.mask_time = matcher.busy_time();
        }
        for &token in taken {
            sequence.tokens.push(token);
            sequence.penalties.count(token);
            sequence.records.observe(token);
        }
        for (guesser, proposer) in self.proposers.iter_mut().filter(|_| !taken.is_empty()) {
            let own =
                accepted.iter().take_while(|&&node| sequence.drafts.nodes[node].estimate.is_from(guesser)).count();
            proposer.commit(sequence.state.slot(), taken, own);
        }
        self.warn_of_a_poor_drafter(sequence);
    }

    fn describe_round(&self, sequence: &Sequence, accepted: &[usize], taken: &[u32]) -> Round {
        let drafts = &sequence.drafts;
        // Drafts past the end of the reply were neither kept nor rejected.
        let rejected = drafts.first_choices(accepted.last().copied()).filter(|_| accepted.len() < taken.len());
        let chain: Vec<usize> = accepted.iter().copied().chain(rejected).collect();
        let guesser = accepted.iter().rev().chain(&chain).find_map(|&node| sequence.guesser_of(node));
        let is_tree = !drafts.is_chain() || matches!(sequence.config.draft_len, DraftLen::Tree(_));
        let nodes = drafts.nodes.iter().map(|node| Node { token: node.token, parent: node.parent });
        Round {
            anchor: sequence.state.position(),
            draft: drafts.path(chain.last().copied()),
            accepted: accepted.len(),
            drafter: guesser
                .map_or(Some(FORCED), |guesser| Some(self.proposers.get(guesser)?.kind()))
                .filter(|_| !chain.is_empty()),
            nodes: if is_tree { nodes.collect() } else { Vec::new() },
        }
    }

    /// An empty sequence in `slot`. In a scope of the cache, the drafter follows it even if it drafts nothing, since
    /// another request may draft from where it saves.
    pub fn open(
        &mut self,
        slot: usize,
        (prompt, images): (Vec<u32>, Images),
        limit: usize,
        (config, sampling): (SpeculativeConfig, Sampling),
        brief: &Brief,
    ) -> Sequence {
        let mut state = self.model.open(slot, brief.scope.is_some() || !config.draft_len.is_plain());
        let tokens = images.tokens(&prompt);
        state.images = images;
        self.proposers.iter_mut().for_each(|(_, proposer)| proposer.begin(slot, &tokens, brief));
        // A tree of a fixed size takes no shape from earlier requests, so that its rounds can be repeated.
        let records = if config.draft_len == DraftLen::Auto {
            self.policy.begin_reply();
            self.records.successor(brief.scope)
        } else {
            Records::blank(&self.proposers)
        };
        Sequence::new(state, prompt, limit, config, sampling, records)
    }

    /// `None` if every checkpoint is taken.
    pub fn save(&mut self, sequence: &mut Sequence) -> Result<Option<Checkpoint>> {
        self.catch_up([&mut *sequence].into_iter())?;
        Ok(self.model.save(&sequence.state))
    }

    pub fn close(&mut self, sequence: Sequence) -> Stats {
        let (slot, cached) = (sequence.state.slot(), sequence.stats.cached_tokens.min(sequence.tokens.len()));
        self.proposers.iter_mut().for_each(|(_, proposer)| proposer.end(slot, &sequence.tokens, cached));
        if sequence.is_auto() && !sequence.stats.rounds.is_empty() {
            self.records = sequence.records;
        }
        self.model.close(sequence.state);
        sequence.stats
    }

    /// Records the drafter's way to these sequences' positions. Returns whether there were any.
    fn catch_up<'a>(&mut self, sequences: impl Iterator<Item = &'a mut Sequence>) -> Result<bool> {
        let mut asks: Vec<_> = sequences.map(|sequence| sequence.ask(0)).collect();
        if let Some(drafter) = &mut self.proposers.drafter {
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

/// Step 3. Takes the longest path of drafts that the target agrees with, and the target's own next token.
pub(crate) fn accept(sequence: &Sequence, verdicts: Vec<Verdict>) -> Outcome {
    let mut outcome = Outcome { tokens: Vec::new(), error: failure(sequence) };
    if outcome.error.is_some() {
        return outcome;
    }
    let mut next = Some(0);
    for (row, verdict) in verdicts.into_iter().enumerate() {
        if next != Some(row) {
            continue;
        }
        let Choice::Token(id, logit) = verdict.choice else {
            outcome.error = Some(not_finite(sequence.tokens.len() + outcome.tokens.len()));
            break;
        };
        next = sequence.row_after(row, id);
        let origin = match next {
            Some(_) => Origin::Drafted,
            None if sequence.drafts.children(row.checked_sub(1)).next().is_some() => Origin::Corrected,
            None => Origin::Target,
        };
        let logprobs = sequence.sampling.logprobs.and_then(|count| verdict.logprobs(logit, count));
        outcome.tokens.push(Token { id, origin, logprobs, logits: verdict.logits });
    }
    outcome
}

/// The rows that a sequence keeps if it takes these tokens, or nothing if they are its first rows.
fn displaced_rows(sequence: &Sequence, taken: &[u32]) -> Vec<u32> {
    let nodes = sequence.drafts.follow(&taken[..taken.len().saturating_sub(1)]);
    let rows = [0].into_iter().chain(nodes.iter().map(|&node| node as u32 + 1));
    if nodes.iter().copied().eq(0..nodes.len()) { Vec::new() } else { rows.collect() }
}

/// Why the round under way can give this sequence no token, whatever its rows say.
fn failure(sequence: &Sequence) -> Option<Error> {
    let scores = &sequence.prompt_logprobs;
    let faulty = (scores.len() - sequence.scored_rows()..scores.len()).find(|&at| scores[at].logprob.is_nan());
    faulty.map(|at| not_finite(at + 1)).or_else(|| sequence.matcher.as_ref()?.next().clone().err())
}

fn not_finite(position: usize) -> Error {
    let cause = "the model's file is damaged, or the device computes wrongly";
    error!(NonFinite, "the logits for position {position} are not finite: {cause}")
}

fn count_rows(sequences: &[Sequence]) -> usize {
    sequences.iter().map(|sequence| sequence.rows.len()).sum()
}
