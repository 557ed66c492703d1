//! What to generate.

use std::hash::{BuildHasher, RandomState};

use serde_json::Value;

use crate::sampling::Sampling;
use crate::speculate::SpeculativeConfig;
use crate::text::{Chat, Message};
use crate::weights::SamplingDefaults;

/// A prompt, and how to continue it. Without further settings it is greedy and ends at an end token.
///
/// ```
/// use redraft::{Engine, Message, Request};
///
/// let engine = Engine::demo().build()?;
/// let request = Request::chat([Message::user("Tell a story about Ada the fox in the forest.")])
///     .max_tokens(40)
///     .stop(".")
///     .temperature(0.3)
///     .top_k(20)
///     .seed(7);
/// assert_eq!(engine.generate(request)?.text, "Ada the fox lived in the forest");
/// # Ok::<(), redraft::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub(super) prompt: Prompt,
    pub(super) chat: Chat,
    pub(super) max_tokens: usize,
    pub(super) stops: Vec<String>,
    pub(super) ignore_eos: bool,
    pub(super) parse_reasoning: bool,
    pub(super) parse_tool_calls: bool,
    pub(super) logits: bool,
    pub(super) cache: bool,
    pub(super) speculation: SpeculativeConfig,
    /// The settings that a model's files may also give.
    chosen: SamplingDefaults,
    model_sampling: bool,
    seed: Option<u64>,
    others: Sampling,
}

#[derive(Clone, Debug)]
pub(super) enum Prompt {
    Chat,
    Text(String),
    Tokens(Vec<u32>),
}

impl Request {
    fn new(prompt: Prompt, chat: Chat) -> Self {
        Self {
            prompt,
            chat,
            max_tokens: usize::MAX,
            stops: Vec::new(),
            ignore_eos: false,
            parse_reasoning: true,
            parse_tool_calls: true,
            logits: false,
            cache: true,
            speculation: SpeculativeConfig::default(),
            chosen: SamplingDefaults::default(),
            model_sampling: false,
            seed: None,
            others: Sampling::default(),
        }
    }

    /// The assistant's next turn in a conversation, through the model's chat template.
    pub fn chat(messages: impl IntoIterator<Item = Message>) -> Self {
        Self::new(Prompt::Chat, Chat { messages: messages.into_iter().collect(), ..Chat::default() })
    }

    /// The continuation of a text, with no template.
    pub fn text(prompt: impl Into<String>) -> Self {
        Self::new(Prompt::Text(prompt.into()), Chat::default())
    }

    /// The continuation of token ids, with nothing added.
    pub fn tokens(ids: impl Into<Vec<u32>>) -> Self {
        Self::new(Prompt::Tokens(ids.into()), Chat::default())
    }

    /// The most tokens to generate, at least 1. The end of the context ends a reply too.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Adds a string that ends the reply and is left out of it.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stops.push(text.into());
        self
    }

    /// Generates end tokens like any other. Special tokens then show in the text.
    pub fn ignore_eos(self, ignore_eos: bool) -> Self {
        Self { ignore_eos, ..self }
    }

    /// Sets the draft length and the rollback method.
    pub fn speculation(self, speculation: SpeculativeConfig) -> Self {
        Self { speculation, ..self }
    }

    /// Offers tools to a chat, as OpenAI's `{"type": "function", "function": {...}}` objects.
    pub fn tools(mut self, tools: impl IntoIterator<Item = Value>) -> Self {
        self.chat.tools = tools.into_iter().collect();
        self
    }

    /// Sets a variable of the chat template, such as `enable_thinking`.
    pub fn template_arg(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.chat.template_args.insert(name.into(), value.into());
        self
    }

    /// With `false`, a chat's reasoning and tool calls stay in its text as the model wrote them.
    pub fn parse_reasoning(self, parse_reasoning: bool) -> Self {
        Self { parse_reasoning, ..self }
    }

    /// With `false`, tool calls stay in the text although tools were offered.
    pub fn parse_tool_calls(self, parse_tool_calls: bool) -> Self {
        Self { parse_tool_calls, ..self }
    }

    /// 0, the default, is greedy.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.chosen.temperature = Some(temperature);
        self
    }

    /// Samples among this many tokens; 0 is all.
    pub fn top_k(mut self, top_k: usize) -> Self {
        self.chosen.top_k = Some(top_k);
        self
    }

    /// Samples among the fewest tokens that hold this share of what `top_k` left.
    pub fn top_p(mut self, top_p: f32) -> Self {
        self.chosen.top_p = Some(top_p);
        self
    }

    /// Samples among the tokens at least this share as likely as the best.
    pub fn min_p(mut self, min_p: f32) -> Self {
        self.chosen.min_p = Some(min_p);
        self
    }

    /// Makes sampling repeatable, whatever the drafter and the other requests. Without it each request gets a new seed.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the reply.
    pub fn repetition_penalty(mut self, penalty: f32) -> Self {
        self.chosen.repetition_penalty = Some(penalty);
        self
    }

    /// Is subtracted from the logit of each token that is in the reply.
    pub fn presence_penalty(mut self, penalty: f32) -> Self {
        self.others.presence_penalty = penalty;
        self
    }

    /// Is subtracted from a token's logit for each time that it is in the reply.
    pub fn frequency_penalty(mut self, penalty: f32) -> Self {
        self.others.frequency_penalty = penalty;
        self
    }

    /// Adds `bias`, from -100 to 100, to one token's logit.
    pub fn logit_bias(mut self, token: u32, bias: f32) -> Self {
        self.others.logit_bias.insert(token, bias);
        self
    }

    /// Takes the temperature, `top_k`, `top_p`, `min_p` and repetition penalty from the model's own files, where the
    /// files give them and this request does not.
    pub fn model_sampling(self, model_sampling: bool) -> Self {
        Self { model_sampling, ..self }
    }

    /// Reports each token's log-probability, with that of the `top` most likely tokens (at most 20).
    pub fn logprobs(mut self, top: usize) -> Self {
        self.others.logprobs = Some(top);
        self
    }

    /// Sends the whole row of logits with each [`Token`](crate::Token) of a stream. That is slow, and meant for checks.
    pub fn logits(self, logits: bool) -> Self {
        Self { logits, ..self }
    }

    /// With `false`, the request neither reads nor fills the prefix cache. The output is the same.
    pub fn cache(self, cache: bool) -> Self {
        Self { cache, ..self }
    }

    pub(super) fn with_seed(self) -> Self {
        Self { seed: Some(self.seed.unwrap_or_else(|| RandomState::new().hash_one(()))), ..self }
    }

    pub(super) fn sampling(&self, model: SamplingDefaults) -> Sampling {
        let (own, others) = (self.chosen, self.others.clone());
        let model = if self.model_sampling { model } else { SamplingDefaults::default() };
        Sampling {
            temperature: own.temperature.or(model.temperature).unwrap_or(others.temperature),
            top_k: own.top_k.or(model.top_k).unwrap_or(others.top_k),
            top_p: own.top_p.or(model.top_p).unwrap_or(others.top_p),
            min_p: own.min_p.or(model.min_p).unwrap_or(others.min_p),
            repetition_penalty: own
                .repetition_penalty
                .or(model.repetition_penalty)
                .unwrap_or(others.repetition_penalty),
            seed: self.seed.unwrap_or(others.seed),
            ..others
        }
    }
}
