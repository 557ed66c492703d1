//! What happens to a request on its caller's thread: checks, the template, the tokenizer and the grammar.

use std::sync::Arc;

use super::request::Prompt;
use super::{Info, Request};
use crate::Result;
use crate::constraint::{Compiled, Compiler, Constraint, Setting};
use crate::draft::Brief;
use crate::error::{ensure, error};
use crate::sampling::Sampling;
use crate::text::{Binding, Parsing, Section, Text};
use crate::weights::SamplingDefaults;

/// Far above any token, so that a longer prompt can be refused without tokenizing it.
const MAX_BYTES_PER_TOKEN: usize = 256;
/// The part of a prediction that is read: so many bytes for each token that the reply may have, and at least so many.
const PREDICTED_BYTES_PER_TOKEN: usize = 8;
const LEAST_PREDICTED_BYTES: usize = 64 << 10;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 4096;

pub(super) struct Preparer {
    text: Arc<Text>,
    compiler: Compiler,
    sampling: SamplingDefaults,
    vocabulary: usize,
    context: usize,
}

/// A request that is ready to become jobs.
pub(super) struct PreparedRequest {
    pub request: Request,
    pub ids: Vec<u32>,
    pub sampling: Sampling,
    pub parsing: Parsing,
    /// The most tokens, prompt included.
    pub limit: usize,
    pub constraint: Option<Constraint>,
    /// What the proposers are told of it, as far as that is known before it has a slot.
    pub brief: Brief,
}

/// Where a chat's reply begins, for its parser and for its constraint.
#[derive(Clone, Copy)]
struct Start {
    parser: Section,
    constraint: Section,
}

impl Preparer {
    pub fn new(text: Arc<Text>, sampling: SamplingDefaults, &Info { vocabulary, context, .. }: &Info) -> Self {
        Self { compiler: Compiler::new(text.clone(), vocabulary), text, sampling, vocabulary, context }
    }

    pub fn render(&self, request: &Request) -> Result<String> {
        Ok(match &request.prompt {
            Prompt::Tokens(ids) => self.text.decode(ids),
            Prompt::Text(prompt) => prompt.clone(),
            Prompt::Chat => self.text.prompt(request.chat.clone())?.into_text(),
        })
    }

    pub fn tokenize(&self, request: &Request) -> Result<Vec<u32>> {
        Ok(self.encode(request, usize::MAX)?.0)
    }

    fn encode(&self, request: &Request, context: usize) -> Result<(Vec<u32>, Option<Start>)> {
        let check_size = |bytes: usize| {
            ensure!(
                bytes / MAX_BYTES_PER_TOKEN < context,
                TooLong,
                "the prompt's {bytes} bytes exceed {context} tokens"
            );
            Ok(())
        };
        match &request.prompt {
            Prompt::Tokens(ids) => Ok((ids.clone(), None)),
            Prompt::Text(prompt) => check_size(prompt.len()).and_then(|()| Ok((self.text.encode(prompt, true)?, None))),
            Prompt::Chat => {
                let prompt = self.text.prompt(request.chat.clone())?;
                check_size(prompt.len())?;
                let constraint = if prompt.skips_reasoning { Section::Answer } else { prompt.section };
                Ok((self.text.encode_prompt(&prompt)?, Some(Start { parser: prompt.section, constraint })))
            }
        }
    }

    pub fn prepare(&self, request: Request) -> Result<PreparedRequest> {
        let (mut request, Self { vocabulary, context, .. }) = (request.with_seed(), self);
        let sampling = request.sampling(self.sampling);
        sampling.validate(*vocabulary)?;
        ensure!(request.max_tokens > 0, InvalidInput, "max_tokens must be at least 1");
        ensure!(request.stops.len() <= MAX_STOPS, InvalidInput, "there may be at most {MAX_STOPS} stop strings");
        let is_valid = |stop: &Arc<str>| (1..=MAX_STOP_BYTES).contains(&stop.len());
        ensure!(
            request.stops.iter().all(is_valid),
            InvalidInput,
            "a stop string must have 1 to {MAX_STOP_BYTES} bytes"
        );

        let (ids, start) = self.encode(&request, *context)?;
        ensure!(!ids.is_empty(), InvalidInput, "the prompt is empty");
        ensure!(
            ids.len() < *context,
            TooLong,
            "the prompt has {} tokens, and the context holds {context} including the reply",
            ids.len()
        );
        if let Some(id) = ids.iter().find(|&&id| id as usize >= *vocabulary) {
            return Err(error!(InvalidInput, "the prompt has token {id}; the vocabulary has {vocabulary}"));
        }

        let tools = if start.is_some() { &request.chat.tools[..] } else { &[] };
        let setting = Setting { tools, start: start.map_or(Section::Answer, |start| start.constraint) };
        let is_begun = request.chat.continues && start.is_some_and(|start| start.parser == Section::Answer);
        let has_form = request.rules.shape.is_some();
        ensure!(
            !(is_begun && has_form),
            InvalidInput,
            "an answer that is continued cannot also have a schema, a pattern or a grammar"
        );
        let is_forced = request.rules.tool_choice != crate::ToolChoice::Auto;
        if !tools.is_empty() && request.parse_reasoning && request.parse_tool_calls && !is_forced {
            self.text.check_calls_are_read()?;
        }
        let compiled = request.rules.needs_grammar(tools).then(|| self.compiler.compile(&request.rules, setting));
        let (guide, binding) = match compiled.transpose()? {
            Some(Compiled { guide, binding }) => (Some(guide), binding),
            None => (None, Binding::default()),
        };
        let parsing = match start.filter(|_| request.parse_reasoning) {
            Some(start) => {
                let tools = if request.parse_tool_calls { tools } else { &[] };
                Parsing::chat(self.text.format().clone(), start.parser, tools, binding)
                    .under_grammar(has_form || is_forced)
            }
            None => Parsing::plain(),
        };
        // Under a form, a space is the grammar's own.
        let is_new_turn = start.is_some() && !request.chat.continues;
        let parsing = parsing.without_first_space(self.text.adds_space() && is_new_turn && !has_form);
        let limit = ids.len().saturating_add(request.max_tokens).min(*context);
        let (user_mask, end_ids) = (request.rules.mask.clone(), self.text.end_ids().into());
        let constraint = (guide.is_some() || user_mask.is_some()).then_some(Constraint {
            guide,
            user_mask,
            vocabulary: *vocabulary,
            end_ids,
        });
        let prediction = request.prediction.as_deref().map(|text| self.predicted_tokens(text, limit - ids.len()));
        let chat = start.map(|start| (Arc::new(std::mem::take(&mut request.chat)), start.parser == Section::Reasoning));
        let brief = Brief { prediction, chat, ..Brief::default() };
        Ok(PreparedRequest { request, ids, sampling, parsing, limit, constraint, brief })
    }

    /// A prediction is only a guess, so one that is far longer than the reply can be is cut, and not refused.
    fn predicted_tokens(&self, prediction: &str, most_in_reply: usize) -> Arc<[u32]> {
        let most_bytes = most_in_reply.saturating_mul(PREDICTED_BYTES_PER_TOKEN).max(LEAST_PREDICTED_BYTES);
        self.text.encode_bytes(&prediction.as_bytes()[..prediction.len().min(most_bytes)]).into()
    }
}
