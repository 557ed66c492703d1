//! What happens to a request on its caller's thread: checks, the template, the tokenizer and the grammar.

use std::sync::Arc;

use super::request::Prompt;
use super::vision::{Viewing, Vision};
use super::{Info, Request};
use crate::Result;
use crate::constraint::{Compiled, Compiler, Constraint, Guide, Setting, ToolChoice};
use crate::draft::Brief;
use crate::error::{ensure, error};
use crate::sampling::Sampling;
use crate::text::{Binding, Chat, Ending, Infill, Parsing, ReasoningBudget, ReplyText, Section, Text};
use crate::weights::SamplingDefaults;

/// Far above any token, so that a longer prompt can be refused without tokenizing it.
const MAX_BYTES_PER_TOKEN: usize = 256;
/// The part of a prediction that is read: so many bytes for each token that the reply may have, and at least so many.
const PREDICTED_BYTES_PER_TOKEN: usize = 8;
const LEAST_PREDICTED_BYTES: usize = 64 << 10;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 4096;
const MAX_STOP_TOKENS: usize = 1024;
/// An infill's related files leave room for the reply, or for this part of the context if that is less.
const MOST_RESERVED_SHARE: usize = 4;

pub(super) struct Preparer {
    text: Arc<Text>,
    pub vision: Vision,
    compiler: Compiler,
    sampling: SamplingDefaults,
    vocabulary: usize,
    context: usize,
}

/// A request that is ready to become jobs.
pub(super) struct PreparedRequest {
    pub request: Request,
    pub ids: Vec<u32>,
    /// `None` without images.
    pub viewing: Option<Viewing>,
    pub sampling: Sampling,
    /// At the start of a reply.
    pub output: ReplyText,
    /// The most tokens, prompt included.
    pub limit: usize,
    pub constraint: Option<Constraint>,
    /// What the proposers are told of it, as far as that is known before it has a slot.
    pub brief: Brief,
}

#[derive(Default)]
struct Encoded {
    ids: Vec<u32>,
    viewing: Option<Viewing>,
    /// `None` unless it is a chat.
    start: Option<Start>,
}

/// Where a chat's reply begins, for its parser and for its constraint.
#[derive(Clone, Copy)]
struct Start {
    parser: Section,
    constraint: Section,
}

/// What a request's rules and its chat format make of its reply.
struct Form {
    guide: Option<Arc<dyn Guide>>,
    /// `None` unless it is a chat.
    parsing: Option<Parsing>,
}

impl Preparer {
    pub fn new(
        text: Arc<Text>,
        vision: Vision,
        sampling: SamplingDefaults,
        &Info { vocabulary, context, .. }: &Info,
    ) -> Self {
        Self { compiler: Compiler::new(text.clone(), vocabulary), text, vision, sampling, vocabulary, context }
    }

    pub fn render(&self, request: &Request) -> Result<String> {
        Ok(match &request.prompt {
            Prompt::Tokens(ids) => self.text.decode(ids),
            Prompt::Text(prompt) => prompt.clone(),
            Prompt::Chat => self.text.prompt(self.shown_chat(request))?.into_text(),
            Prompt::Infill(_) => self.text.decode(&self.tokenize(request)?),
        })
    }

    /// Tools that may not be called are no reason to refuse a chat, where the template has no way to show them.
    fn shown_chat(&self, request: &Request) -> Chat {
        let mut chat = request.chat.clone();
        if request.rules.tool_choice == ToolChoice::None && !self.text.shows_tools() {
            chat.tools.clear();
        }
        chat
    }

    pub fn tokenize(&self, request: &Request) -> Result<Vec<u32>> {
        Ok(self.encode(request, usize::MAX)?.ids)
    }

    fn encode(&self, request: &Request, context: usize) -> Result<Encoded> {
        let check_size = |bytes: usize| {
            ensure!(
                bytes / MAX_BYTES_PER_TOKEN < context,
                TooLong,
                "the prompt's {bytes} bytes exceed {context} tokens"
            );
            Ok(())
        };
        let takes_files = matches!(request.prompt, Prompt::Infill(_));
        ensure!(takes_files || request.related_files.is_empty(), InvalidInput, "only an infill can have related files");
        let ids = match &request.prompt {
            Prompt::Infill(gap) => {
                let infill = Infill::new(&self.text, request.chat.reads_special_tokens)?;
                check_size(gap.prefix.len() + gap.suffix.len())?;
                let room = self.context - request.max_tokens.min(self.context / MOST_RESERVED_SHARE).max(1);
                infill.prompt(gap, &request.related_files, room)?
            }
            Prompt::Tokens(ids) => ids.clone(),
            Prompt::Text(prompt) => check_size(prompt.len()).and_then(|()| self.text.encode(prompt, true))?,
            Prompt::Chat => {
                let prompt = self.text.prompt(self.shown_chat(request))?;
                check_size(prompt.len())?;
                let constraint = if prompt.skips_reasoning { Section::Answer } else { prompt.section };
                let (mut ids, images) = self.text.encode_prompt(&prompt)?;
                let viewing = self.vision.place(&mut ids, images)?;
                return Ok(Encoded { ids, viewing, start: Some(Start { parser: prompt.section, constraint }) });
            }
        };
        Ok(Encoded { ids, ..Encoded::default() })
    }

    pub fn prepare(&self, request: Request) -> Result<PreparedRequest> {
        let (mut request, Self { vocabulary, context, .. }) = (request.with_seed(), self);
        let sampling = request.sampling(self.sampling);
        sampling.validate(*vocabulary)?;
        let ending = self.ending(&request)?;

        let Encoded { ids, viewing, start } = self.encode(&request, *context)?;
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

        let limit = ids.len().saturating_add(request.max_tokens).min(*context);
        let Form { guide, parsing: in_format } = self.compile(&request, start)?;
        // A budget that cannot be reached would only slow the reply down.
        let budget = in_format.clone().zip(request.reasoning_budget.filter(|&tokens| tokens < limit - ids.len()));
        let budget = budget.map_or(Ok(None), |(parsing, tokens)| ReasoningBudget::new(&self.text, parsing, tokens))?;
        let constraint = Some(Constraint {
            guide,
            budget: budget.clone(),
            min_tokens: ending.min_tokens,
            user_mask: request.rules.mask.clone(),
            vocabulary: *vocabulary,
            end_ids: ending.ids(&self.text).collect(),
        })
        .filter(Constraint::binds);
        let parsing = in_format.filter(|_| request.parse_reasoning).unwrap_or_else(Parsing::plain);
        let output = ReplyText::new(parsing.without_first_space(self.drops_first_space(&request)), ending, budget);
        let prediction = request.prediction.as_deref().map(|text| self.predicted_tokens(text, limit - ids.len()));
        let chat = start.map(|start| (Arc::new(std::mem::take(&mut request.chat)), start.parser == Section::Reasoning));
        let brief = Brief { prediction, chat, ..Brief::default() };
        Ok(PreparedRequest { request, ids, viewing, sampling, output, limit, constraint, brief })
    }

    fn ending(&self, request: &Request) -> Result<Ending> {
        let &Request { max_tokens, min_tokens, min_indent, ignore_eos, ref stops, .. } = request;
        ensure!(max_tokens > 0, InvalidInput, "max_tokens must be at least 1");
        ensure!(min_tokens <= max_tokens, InvalidInput, "min_tokens is {min_tokens}, and max_tokens only {max_tokens}");
        ensure!(stops.len() <= MAX_STOPS, InvalidInput, "there may be at most {MAX_STOPS} stop strings");
        let is_valid = |stop: &Arc<str>| (1..=MAX_STOP_BYTES).contains(&stop.len());
        ensure!(stops.iter().all(is_valid), InvalidInput, "a stop string must have 1 to {MAX_STOP_BYTES} bytes");

        let (mut stop_ids, vocabulary) = (request.stop_token_ids.clone(), self.vocabulary);
        ensure!(
            stop_ids.len() <= MAX_STOP_TOKENS,
            InvalidInput,
            "there may be at most {MAX_STOP_TOKENS} stop_token_ids"
        );
        if let Some(id) = stop_ids.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(error!(InvalidInput, "stop_token_ids names token {id}; the vocabulary has {vocabulary}"));
        }
        if matches!(request.prompt, Prompt::Infill(_)) && !ignore_eos {
            stop_ids.extend(Infill::new(&self.text, false)?.end_ids());
        }
        Ok(Ending { stops: stops.clone(), stop_ids: stop_ids.into(), ignores_eos: ignore_eos, min_tokens, min_indent })
    }

    fn compile(&self, request: &Request, start: Option<Start>) -> Result<Form> {
        let Request { rules, chat, .. } = request;
        let (has_form, is_forced) = (rules.shape.is_some(), rules.forces_a_call());
        let is_begun = chat.continues && start.is_some_and(|start| start.parser == Section::Answer);
        ensure!(
            !(is_begun && has_form),
            InvalidInput,
            "an answer that is continued cannot also have a schema, a pattern or a grammar"
        );
        let offered = if start.is_some() { &chat.tools[..] } else { &[] };
        let tools = &rules.callable(offered)?[..];
        if !tools.is_empty() && request.parse_reasoning && request.parse_tool_calls && !is_forced {
            self.text.check_calls_are_read()?;
        }
        let setting = Setting {
            tools,
            is_restricted: !offered.is_empty() && (rules.restricts_calls() || self.text.has_plain_tools()),
            start: start.map_or(Section::Answer, |start| start.constraint),
        };
        let (guide, binding) = match rules.needs_grammar(setting).then(|| self.compiler.compile(rules, setting)) {
            Some(compiled) => compiled.map(|Compiled { guide, binding }| (Some(guide), binding))?,
            None => (None, Binding::default()),
        };
        let parsing = start.map(|start| {
            let tools = if request.parse_tool_calls { tools } else { &[] };
            Parsing::chat(self.text.format().clone(), start.parser, tools, binding)
                .under_grammar(has_form || is_forced)
                .without_first_space(self.drops_first_space(request))
        });
        Ok(Form { guide, parsing })
    }

    /// Under a form, a space is the grammar's own.
    fn drops_first_space(&self, request: &Request) -> bool {
        let is_new_turn = matches!(request.prompt, Prompt::Chat) && !request.chat.continues;
        self.text.adds_space() && is_new_turn && request.rules.shape.is_none()
    }

    /// A prediction is only a guess, so one that is far longer than the reply can be is cut, and not refused.
    fn predicted_tokens(&self, prediction: &str, most_in_reply: usize) -> Arc<[u32]> {
        let most_bytes = most_in_reply.saturating_mul(PREDICTED_BYTES_PER_TOKEN).max(LEAST_PREDICTED_BYTES);
        self.text.encode_bytes(&prediction.as_bytes()[..prediction.len().min(most_bytes)]).into()
    }
}
