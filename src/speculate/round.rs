//! The round itself. A prefill chunk and a plain step are rounds without drafts, and one pass may hold all three.

use std::time::{Duration, Instant};

use super::policy::Policy;
use super::sampling::Ranked;
use super::{Drafter, Origin, Rollback, Round, Token, Track};
use crate::backend::{Adjust, Op, Results, Split};
use crate::error::error;
use crate::model::{Feed, Kept, Model, Query, Ranking};
use crate::{Error, Result};

/// Runs rounds on one model.
pub(crate) struct Decoder {
    pub model: Model,
    pub split: Split,
    /// A drafter that sees tokens. There is then no DFlash drafter in the model.
    pub(super) drafter: Option<Box<dyn Drafter>>,
    pub(super) policy: Policy,
    pub(super) results: Results,
    /// The DFlash drafter's first drafts, judged and right, until it has proved good or been warned of.
    pub(super) first_drafts: Option<(u32, u32)>,
    rollback_time: Duration,
}

/// What a pass gave one track.
#[derive(Debug, Default)]
pub(crate) struct Outcome {
    /// The accepted drafts, then the target's own token.
    pub tokens: Vec<Token>,
    /// Why there is no token after these.
    pub error: Option<Error>,
}

/// Queries for one [`Ranking`], and then the words that answer them.
struct Asked {
    ranking: Ranking,
    queries: Vec<Query>,
    words: Vec<u32>,
}

impl Asked {
    fn ask(&mut self, query: Query) -> usize {
        self.queries.push(query);
        self.queries.len() - 1
    }

    fn answer(&self, index: usize) -> Ranked {
        let (keep, all) = (self.ranking.keep, self.ranking.keep * self.queries.len());
        let tokens =
            (index * keep..(index + 1) * keep).map(|at| (self.words[at], f32::from_bits(self.words[all + at])));
        Ranked { tokens: tokens.collect(), log_sum: f32::from_bits(self.words[2 * all + index]) }
    }
}

/// Where the answers for one row of logits are.
struct Row {
    row: usize,
    /// In `leading` if the sampling truncates, and otherwise in `best`.
    choice: usize,
    logprobs: Option<usize>,
    raw_logits: Option<usize>,
}

/// All that a verify pass reads back.
struct Answers {
    best: Asked,
    leading: Asked,
    raw_logits: Vec<u32>,
}

impl Decoder {
    pub fn new(model: Model, split: Split, drafter: Option<Box<dyn Drafter>>) -> Self {
        let first_drafts = model.max_drafts().map(|_| (0, 0));
        let (policy, results, rollback_time) = Default::default();
        Self { model, split, drafter, policy, results, first_drafts, rollback_time }
    }

    /// Drafts, verifies and accepts. Every track must then be given to [`Decoder::commit`].
    pub fn verify(&mut self, tracks: &mut [&mut Track]) -> Result<Vec<Outcome>> {
        for track in tracks.iter_mut() {
            let (start, rows) = (track.sequence.position(), if track.is_decoding() { 1 } else { track.prefill_rows });
            track.rows.clear();
            track.rows.extend_from_slice(&track.tokens[start..start + rows]);
        }
        let count_rows = |tracks: &[&mut Track]| tracks.iter().map(|track| track.rows.len()).sum::<usize>();
        let (capacity, count) = (self.model.capacity, tracks.len());
        let room = (capacity.logit_rows - count).min(capacity.rows - count_rows(tracks));
        let mut decoding: Vec<_> =
            tracks.iter_mut().map(|track| &mut **track).filter(|track| track.is_decoding()).collect();
        let anchors = decoding.len();
        let timed = anchors == count;
        self.draft(&mut decoding, room, timed)?;

        let began = Instant::now();
        let feeds = tracks.iter_mut().map(|track| {
            let (tentative, logits) = (!track.drafts().is_empty(), track.logit_rows());
            Feed { sequence: &mut track.sequence, tokens: &track.rows, tentative, logits }
        });
        self.model.feed(&mut feeds.collect::<Vec<_>>())?;
        let (rows, answers) = self.rank(tracks)?;
        let time = began.elapsed().saturating_sub(self.take_rollback_time(tracks));
        if timed {
            self.policy.verified(anchors, count_rows(tracks) - anchors, time.as_secs_f32());
        }

        let mut rows = rows.iter();
        let mut outcomes = Vec::new();
        for track in tracks {
            if track.is_decoding() {
                track.stats.verify_time += time;
            }
            let own: Vec<&Row> = rows.by_ref().take(track.logit_rows()).collect();
            outcomes.push(self.accept(track, &own, &answers)?);
        }
        Ok(outcomes)
    }

    /// Records the penalties and the choice of a token for every row of logits, and runs the pass.
    fn rank(&mut self, tracks: &[&mut Track]) -> Result<(Vec<Row>, Answers)> {
        let Model { program, logits, .. } = &mut self.model;
        let [mut best, mut leading] =
            [logits.best, logits.leading].map(|ranking| Asked { ranking, queries: Vec::new(), words: Vec::new() });
        let (mut rows, mut penalties, mut raw_rows) = (Vec::new(), Vec::new(), 0);
        for track in tracks.iter().filter(|track| track.logit_rows() > 0) {
            let (sampling, first, vocabulary) = (&track.sampling, rows.len(), logits.vocabulary);
            if track.wants_logits {
                logits.read(program, first, track.logit_rows());
            }
            track.penalties.entries(sampling, track.drafts(), first * vocabulary, vocabulary, &mut penalties);
            for (row, position) in (first..first + track.logit_rows()).zip(track.tokens.len()..) {
                let draw = sampling.draw(row, position);
                let choice =
                    if sampling.truncates() { leading.ask(Query { noise: None, ..draw }) } else { best.ask(draw) };
                let logprobs = sampling.logprobs.map(|_| leading.ask(Query { row, scale: 1.0, noise: None }));
                rows.push(Row { row, choice, logprobs, raw_logits: track.wants_logits.then_some(raw_rows) });
                raw_rows += usize::from(track.wants_logits);
            }
        }
        if !penalties.is_empty() {
            let entries = program.add_words(penalties);
            program.push(Op::Adjust(Adjust { logits: logits.buffer, entries }));
        }
        for asked in [&best, &leading].into_iter().filter(|asked| !asked.queries.is_empty()) {
            logits.rank(program, asked.ranking, &asked.queries);
            asked.ranking.read(program, asked.queries.len());
        }
        self.run()?;
        let words = &mut self.results.words;
        for asked in [&mut leading, &mut best] {
            asked.words = words.split_off(words.len() - (2 * asked.ranking.keep + 1) * asked.queries.len());
        }
        Ok((rows, Answers { best, leading, raw_logits: std::mem::take(words) }))
    }

    /// Takes the longest prefix of the drafts that the target agrees with, and the target's own next token.
    fn accept(&mut self, track: &Track, rows: &[&Row], answers: &Answers) -> Result<Outcome> {
        let (sampling, vocabulary) = (&track.sampling, self.model.logits.vocabulary);
        let mut outcome = Outcome::default();
        for (index, row) in rows.iter().enumerate() {
            let position = track.tokens.len() + index;
            let ranked = if sampling.truncates() { &answers.leading } else { &answers.best }.answer(row.choice);
            if !ranked.log_sum.is_finite() {
                let cause = "the model's file is damaged, or the device computes wrongly";
                outcome.error = Some(error!(NonFinite, "the logits for position {position} are not finite: {cause}"));
                break;
            }
            let (id, logit) = match sampling.truncates() {
                true => self.draw_truncated(track, ranked, row.row, position)?,
                false => ranked.tokens[0],
            };
            let origin = match track.drafts().get(index) {
                Some(&draft) if draft == id => Origin::Drafted,
                Some(_) => Origin::Corrected,
                None => Origin::Target,
            };
            let logprobs = row.logprobs.zip(sampling.logprobs);
            let raw_logits = |at: usize| &answers.raw_logits[at * vocabulary..][..vocabulary];
            outcome.tokens.push(Token {
                id,
                origin,
                logprobs: logprobs.map(|(query, count)| answers.leading.answer(query).logprobs(logit, count)),
                logits: row.raw_logits.map(|at| bytemuck::cast_slice(raw_logits(at)).to_vec()),
            });
            if origin != Origin::Drafted {
                break;
            }
        }
        Ok(outcome)
    }

    fn draw_truncated(&mut self, track: &Track, leading: Ranked, row: usize, position: usize) -> Result<(u32, f32)> {
        let vocabulary = self.model.logits.vocabulary;
        if let Some(token) = track.sampling.draw_truncated(&leading, vocabulary, position) {
            return Ok(token);
        }
        self.model.logits.read(&mut self.model.program, row, 1);
        self.run()?;
        let whole = Ranked::from_row(bytemuck::cast_slice(&self.results.words), track.sampling.top_k, leading.log_sum);
        track.sampling.draw_truncated(&whole, vocabulary, position).ok_or_else(|| error!(Internal, "no token was left"))
    }

    /// Ends the round. Each track takes these tokens, a prefix of its outcome, and its state is rolled back to match.
    pub fn commit(&mut self, tracks: &mut [&mut Track], taken: &[Vec<u32>]) {
        let mut kept = Vec::new();
        for (track, taken) in tracks.iter_mut().zip(taken) {
            let mut rows = track.rows.len();
            if track.is_decoding() {
                // The last token taken is the next anchor, and enters the state in the next round.
                rows = taken.len().max(1);
                let drafts = track.drafts();
                let accepted = drafts.iter().zip(taken).take_while(|(draft, token)| draft == token).count();
                let draft = drafts[..if accepted == taken.len() { accepted } else { drafts.len() }].to_vec();
                track.rolling_back = !drafts.is_empty();
                track.stats.rounds.push(Round { anchor: track.sequence.position(), draft, accepted });
            }
            for &token in taken {
                track.tokens.push(token);
                track.penalties.count(token);
                track.acceptance.observe(token);
            }
            self.watch_acceptance(track);
            let redecode = track.config.rollback == Rollback::Redecode;
            kept.push(Kept { sequence: &mut track.sequence, tokens: &track.rows[..rows], redecode });
        }
        let recorded = self.model.program.ops.len();
        self.model.commit(&mut kept);
        if self.model.program.ops.len() > recorded {
            self.model.program.push(Op::Mark);
        }
    }

    pub fn run(&mut self) -> Result<()> {
        self.model.run(&mut self.split, &mut self.results)?;
        self.rollback_time += self.results.marks.first().copied().unwrap_or_default();
        Ok(())
    }

    /// Credits the rollback that opened the last submission, if one did.
    pub(super) fn take_rollback_time(&mut self, tracks: &mut [&mut Track]) -> Duration {
        let time = std::mem::take(&mut self.rollback_time);
        if !time.is_zero() {
            self.policy.rolled_back(time.as_secs_f32());
            for track in tracks.iter_mut().filter(|track| track.rolling_back) {
                track.stats.rollback_time += time;
                track.rolling_back = false;
            }
        }
        time
    }
}
