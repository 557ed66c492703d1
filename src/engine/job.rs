//! One request inside the engine: its settings, its text so far, and where it ends.

use std::time::{Duration, Instant};

use super::cache::Reading;
use super::prepare::PreparedRequest;
use super::stream::Sender;
use super::vision::Viewing;
use super::{Event, FinishReason, Reply};
use crate::Error;
use crate::constraint::{Constraint, Matcher};
use crate::draft::{Brief, Scope};
use crate::sampling::Sampling;
use crate::speculate::{SpeculativeConfig, Token};
use crate::text::{Piece, ReplyText, Text};

pub(super) struct Job {
    pub speculation: SpeculativeConfig,
    pub sampling: Sampling,
    pub wants_logits: bool,
    pub scores_prompt: bool,
    pub constraint: Option<Constraint>,
    /// While the reply is paused, unless another has needed the room. A running reply's sequence has it.
    pub matcher: Option<Matcher>,
    pub cache: bool,
    pub scope: Scope,
    pub brief: Brief,
    /// The most tokens, prompt included.
    pub limit: usize,
    /// When it began to wait, to prefill or to decode, whichever it is doing.
    since: Instant,
    /// The reply's batch, its number in that, and the turn in which it took its slot.
    pub batch: u64,
    pub place: usize,
    pub turn: u64,
    pub was_paused: bool,
    /// How much longer the reply has lately waited for masks or images than it has run, and whether that is too long.
    pub stalled_for: Duration,
    pub is_stalled: bool,
    /// Tells its checkpoints from those of other requests.
    pub number: u64,
    pub reading: Reading,
    /// `None` without images.
    pub viewing: Option<Viewing>,
    pub reply: Reply,
    pub sender: Sender,
    one_call: bool,
    output: ReplyText,
}

impl Job {
    /// Each `choice` of one request has a seed of its own.
    pub fn new(prepared: &PreparedRequest, choice: usize, sender: Sender) -> Self {
        let PreparedRequest { request, ids, sampling, output, limit, .. } = prepared;
        Self {
            speculation: request.speculation,
            sampling: Sampling { seed: sampling.seed.wrapping_add(choice as u64), ..sampling.clone() },
            wants_logits: request.logits,
            scores_prompt: request.prompt_logprobs,
            constraint: prepared.constraint.clone(),
            matcher: None,
            cache: request.cache && !request.prompt_logprobs,
            scope: Scope::of(request.cache_salt.as_deref()),
            brief: prepared.brief.clone(),
            limit: *limit,
            batch: 0,
            place: 0,
            turn: 0,
            was_paused: false,
            stalled_for: Duration::ZERO,
            is_stalled: false,
            since: Instant::now(),
            number: 0,
            reading: Reading::default(),
            viewing: prepared.viewing.clone(),
            reply: Reply { prompt_ids: ids.clone(), ..Reply::default() },
            sender,
            one_call: request.rules.one_call,
            output: output.clone(),
        }
    }

    /// A paused reply takes no slot until its next image and the mask of its next token are known. One that has lost its
    /// matcher waits for room, since two such replies could otherwise undo each other's work for ever.
    pub fn is_ready(&mut self, has_room_for_a_matcher: bool) -> bool {
        match &mut self.matcher {
            _ if self.viewing.as_ref().is_some_and(Viewing::waits_for_the_tower) => false,
            Some(matcher) => matcher.wait(Duration::ZERO),
            None => has_room_for_a_matcher || !self.was_paused || self.constraint.is_none(),
        }
    }

    pub fn lacks_matcher(&self) -> bool {
        self.constraint.is_some() && self.matcher.is_none()
    }

    /// Ends one phase of the request and begins the next. Returns how long it took.
    pub fn lap(&mut self) -> Duration {
        std::mem::replace(&mut self.since, Instant::now()).elapsed()
    }

    /// Sends tokens one by one, as plain decoding would, until one ends the reply. Returns those sent, and the ending.
    pub fn take(&mut self, tokens: Vec<Token>, text: &Text) -> (Vec<u32>, Option<FinishReason>) {
        let (before, mut events, mut pieces, mut ending) = (self.reply.tokens.len(), Vec::new(), Vec::new(), None);
        for token in tokens {
            let id = token.id;
            self.reply.tokens.push(id);
            self.reply.logprobs.extend(token.logprobs.clone());
            events.push(Event::Token(token));

            let was_reasoning = self.output.is_reasoning();
            let has_stopped = self.output.push(text, id, &mut pieces);
            self.reply.reasoning_tokens += usize::from(was_reasoning || self.output.is_reasoning());
            if has_stopped {
                ending = Some(FinishReason::Stop);
            } else if self.reply.prompt_ids.len() + self.reply.tokens.len() >= self.limit {
                ending = Some(FinishReason::Length);
            }
            events.extend(pieces.drain(..).filter_map(|piece| self.keep(piece)));
            if ending.is_some() {
                break;
            }
        }
        self.sender.send(events);
        (self.reply.tokens[before..].to_vec(), ending)
    }

    fn keep(&mut self, piece: Piece) -> Option<Event> {
        Some(match piece {
            Piece::Text(text) => {
                self.reply.text += &text;
                Event::Text(text)
            }
            Piece::Reasoning(text) => {
                self.reply.reasoning += &text;
                Event::Reasoning(text)
            }
            _ if self.one_call && !self.reply.tool_calls.is_empty() => return None,
            Piece::CallBegun(name) => Event::ToolCallBegun { name },
            Piece::CallArguments(text) => Event::ToolCallArguments(text),
            Piece::CallAbandoned => Event::ToolCallAbandoned,
            Piece::ToolCall(call) => {
                self.reply.tool_calls.push(call.clone());
                Event::ToolCall(call)
            }
        })
    }

    pub fn finish(mut self, finish_reason: FinishReason) {
        let mut pieces = Vec::new();
        self.output.finish(&mut pieces);
        let events: Vec<Event> = pieces.into_iter().filter_map(|piece| self.keep(piece)).collect();
        self.sender.send(events);
        self.sender.finish(Reply { finish_reason, stop: self.output.stop().map(Into::into), ..self.reply });
    }

    /// Text that was held back stays so: it may be the start of a stop string.
    pub fn fail(self, error: Error) {
        self.sender.fail(error, self.reply);
    }
}
