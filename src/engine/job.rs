//! One request inside the engine: its settings, its text so far, and where it ends.

use std::time::{Duration, Instant};

use super::cache::CheckpointPlan;
use super::stream::Sender;
use super::{Event, FinishReason, Reply, Request};
use crate::Error;
use crate::sampling::Sampling;
use crate::speculate::{SpeculativeConfig, Token};
use crate::text::{Output, Parsing, Piece, Text};

pub(super) struct Job {
    pub speculation: SpeculativeConfig,
    pub sampling: Sampling,
    pub wants_logits: bool,
    pub cache: bool,
    /// The most tokens, prompt included.
    pub limit: usize,
    /// When it began to wait, to prefill or to decode, whichever it is doing.
    since: Instant,
    /// Tells its checkpoints from those of other requests.
    pub number: u64,
    pub checkpoints: CheckpointPlan,
    pub reply: Reply,
    pub sender: Sender,
    ignore_eos: bool,
    output: Output,
}

impl Job {
    pub fn new(
        request: &Request,
        (prompt_ids, parsing): (Vec<u32>, Parsing),
        sampling: Sampling,
        context: usize,
        sender: Sender,
    ) -> Self {
        Self {
            speculation: request.speculation,
            sampling,
            wants_logits: request.logits,
            cache: request.cache,
            limit: prompt_ids.len().saturating_add(request.max_tokens).min(context),
            since: Instant::now(),
            number: 0,
            checkpoints: CheckpointPlan::default(),
            reply: Reply { prompt_ids, ..Reply::default() },
            sender,
            ignore_eos: request.ignore_eos,
            output: Output::new(&request.stops, parsing),
        }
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

            let is_end = !self.ignore_eos && text.end_ids().contains(&id);
            let shown = self.ignore_eos || !text.is_special(id);
            if is_end || (shown && self.output.push(text.token_bytes(id), &mut pieces)) {
                ending = Some(FinishReason::Stop);
            } else if self.reply.prompt_ids.len() + self.reply.tokens.len() >= self.limit {
                ending = Some(FinishReason::Length);
            }
            events.extend(pieces.drain(..).map(|piece| self.keep(piece)));
            if ending.is_some() {
                break;
            }
        }
        self.sender.send(events);
        (self.reply.tokens[before..].to_vec(), ending)
    }

    fn keep(&mut self, piece: Piece) -> Event {
        match piece {
            Piece::Text(text) => {
                self.reply.text += &text;
                Event::Text(text)
            }
            Piece::Reasoning(text) => {
                self.reply.reasoning += &text;
                Event::Reasoning(text)
            }
            Piece::ToolCall(call) => {
                self.reply.tool_calls.push(call.clone());
                Event::ToolCall(call)
            }
        }
    }

    pub fn finish(mut self, finish_reason: FinishReason) {
        let mut pieces = Vec::new();
        self.output.finish(&mut pieces);
        let events: Vec<Event> = pieces.into_iter().map(|piece| self.keep(piece)).collect();
        self.sender.send(events);
        self.sender.finish(Reply { finish_reason, ..self.reply });
    }

    /// Text that was held back stays so: it may be the start of a stop string.
    pub fn fail(self, error: Error) {
        self.sender.fail(error, self.reply);
    }
}
