//! What to generate.

use std::hash::{BuildHasher, RandomState};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use serde_json::Value;

use crate::constraint::{Rules, Shape, TokenSet, ToolChoice, UserMask};
use crate::sampling::Sampling;
use crate::speculate::SpeculativeConfig;
use crate::text::{Chat, Effort, Gap, Message, RelatedFile};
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
///
/// With `serde`, a request is an object whose fields have the names of the methods: one of `chat`, `text`, `tokens` and
/// `infill`, and any of the settings. `infill` has a `prefix` and a `suffix`, and each of `related_files` a `name` and
/// a `text`. `stop` is a string or a list, and `logit_bias` and `template_args` are maps. An unknown field is an error, at any
/// depth. So is writing a request that has a [`token_mask`](Self::token_mask): set that after reading.
///
/// ```
/// let json = r#"{"chat": [{"role": "user", "content": "Hello"}], "max_tokens": 9, "speculation": {"draft_len": 7}}"#;
/// assert!(serde_json::from_str::<redraft::Request>(json).is_ok());
/// assert!(serde_json::from_str::<redraft::Request>(r#"{"text": "Hello", "max_token": 9}"#).is_err());
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub(super) prompt: Prompt,
    pub(super) chat: Chat,
    pub(super) related_files: Vec<RelatedFile>,
    pub(super) max_tokens: usize,
    pub(super) min_tokens: usize,
    pub(super) reasoning_budget: Option<usize>,
    pub(super) stops: Vec<Arc<str>>,
    pub(super) stop_token_ids: Vec<u32>,
    pub(super) min_indent: usize,
    pub(super) ignore_eos: bool,
    pub(super) parse_reasoning: bool,
    pub(super) parse_tool_calls: bool,
    pub(super) logits: bool,
    pub(super) prompt_logprobs: bool,
    pub(super) rules: Rules,
    pub(super) cache: bool,
    pub(super) cache_salt: Option<Arc<str>>,
    pub(super) prediction: Option<Arc<str>>,
    pub(super) speculation: SpeculativeConfig,
    /// The settings that a model's files may also give.
    pub(super) chosen: SamplingDefaults,
    pub(super) model_sampling: bool,
    pub(super) seed: Option<u64>,
    pub(super) others: Sampling,
}

#[derive(Clone, Debug)]
pub(super) enum Prompt {
    Chat,
    Text(String),
    Tokens(Vec<u32>),
    Infill(Gap),
}

impl Request {
    fn new(prompt: Prompt, chat: Chat) -> Self {
        Self {
            prompt,
            chat,
            related_files: Vec::new(),
            max_tokens: usize::MAX,
            min_tokens: 0,
            reasoning_budget: None,
            stops: Vec::new(),
            stop_token_ids: Vec::new(),
            min_indent: 0,
            ignore_eos: false,
            parse_reasoning: true,
            parse_tool_calls: true,
            logits: false,
            prompt_logprobs: false,
            rules: Rules::default(),
            cache: true,
            cache_salt: None,
            prediction: None,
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

    /// The text between `prefix` and `suffix`. The model's vocabulary needs tokens for fill-in-the-middle.
    pub fn infill(prefix: impl Into<String>, suffix: impl Into<String>) -> Self {
        Self::new(Prompt::Infill(Gap { prefix: prefix.into(), suffix: suffix.into() }), Chat::default())
    }

    /// Adds a file that the model reads before an [`infill`](Self::infill). Where the context has no room for all such
    /// files and the reply, the first are left out.
    pub fn related_file(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.related_files.push(RelatedFile { name: name.into(), text: text.into() });
        self
    }

    /// The most tokens to generate, at least 1. The end of the context ends a reply too.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// None of the first so many tokens ends the reply: end tokens cannot be chosen, and a stop string that ends there
    /// is text. Only a constraint that allows nothing else ends it sooner.
    pub fn min_tokens(self, min_tokens: usize) -> Self {
        Self { min_tokens, ..self }
    }

    /// Closes a chat's reasoning once it has so many tokens between its tags. The answer then follows.
    pub fn reasoning_budget(self, tokens: usize) -> Self {
        Self { reasoning_budget: Some(tokens), ..self }
    }

    /// Sets tokens that end the reply and are left out of its text, even with [`ignore_eos`](Self::ignore_eos).
    pub fn stop_token_ids(self, ids: impl IntoIterator<Item = u32>) -> Self {
        Self { stop_token_ids: ids.into_iter().collect(), ..self }
    }

    /// Ends the reply at a line, after its first, that starts with fewer spaces and tabs than this. That keeps a
    /// completion of code within its block.
    pub fn min_indent(self, min_indent: usize) -> Self {
        Self { min_indent, ..self }
    }

    /// Adds a string that ends the reply and is left out of it.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stops.push(text.into().into());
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

    /// Gives the text that the reply is expected to resemble, such as a file before an edit. Drafts are copied from it,
    /// and it cannot change the output.
    ///
    /// ```
    /// # use redraft::{Engine, Message, Request};
    /// let engine = Engine::demo().drafter("copy").build()?;
    /// let request = Request::chat([Message::user("Tell a story about Ada the fox in the forest.")]).cache(false);
    /// let first = engine.generate(request.clone())?;
    /// let second = engine.generate(request.prediction(&first.text))?;
    /// assert!(second.text == first.text && second.stats.rounds.len() < first.stats.rounds.len());
    /// # Ok::<(), redraft::Error>(())
    /// ```
    pub fn prediction(self, text: impl Into<String>) -> Self {
        Self { prediction: Some(text.into().into()), ..self }
    }

    /// Offers tools to a chat, as OpenAI's `{"type": "function", "function": {...}}` objects. A function with
    /// `"strict": true` can be called only with arguments that fit its schema.
    pub fn tools(mut self, tools: impl IntoIterator<Item = Value>) -> Self {
        self.chat.tools = tools.into_iter().collect();
        self
    }

    /// Makes the model call a tool, with its required parameters and their types, or keeps it from calling any.
    /// Reasoning stays free, and the prompt stays the same.
    pub fn tool_choice(mut self, choice: ToolChoice) -> Self {
        self.rules.tool_choice = choice;
        self
    }

    /// Lets the model call only the tools with these names. It is still shown all, so the prompt stays the same.
    pub fn allowed_tools(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.rules.allowed_tools = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// With `false`, a reply has at most one call.
    pub fn parallel_tool_calls(mut self, parallel: bool) -> Self {
        self.rules.one_call = !parallel;
        self
    }

    /// Makes the answer JSON that fits `schema`, unless it calls a tool. Reasoning stays free. A keyword that cannot
    /// be enforced is refused by name. OpenAI's wrapper, `{"name": ..., "schema": ...}`, is taken off. This takes
    /// the place of a regular expression, a grammar or a choice.
    ///
    /// ```
    /// # use redraft::{Engine, Message, Request};
    /// let schema = serde_json::json!({"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2});
    /// let reply = Engine::demo().build()?.generate(Request::chat([Message::user("Yes or no?")]).json_schema(schema))?;
    /// assert!(serde_json::from_str::<[bool; 2]>(&reply.text).is_ok());
    /// # Ok::<(), redraft::Error>(())
    /// ```
    pub fn json_schema(self, schema: Value) -> Self {
        self.shape(Shape::JsonSchema(schema))
    }

    /// Makes the whole answer match `pattern`, in the syntax of the `regex` crate.
    pub fn regex(self, pattern: impl Into<String>) -> Self {
        self.shape(Shape::Regex(pattern.into()))
    }

    /// Makes the answer follow a grammar, in `llguidance`'s dialect of Lark.
    pub fn lark(self, grammar: impl Into<String>) -> Self {
        self.shape(Shape::Lark(grammar.into()))
    }

    /// Makes the answer exactly one of these texts.
    ///
    /// ```
    /// # use redraft::{Engine, Message, Request};
    /// let request = Request::chat([Message::user("Is it cold in Oslo?")]).choice(["Yes.", "No."]);
    /// assert!(matches!(&*Engine::demo().build()?.generate(request)?.text, "Yes." | "No."));
    /// # Ok::<(), redraft::Error>(())
    /// ```
    pub fn choice(self, answers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.shape(Shape::Choice(answers.into_iter().map(Into::into).collect()))
    }

    fn shape(mut self, shape: Shape) -> Self {
        self.rules.shape = Some(shape);
        self
    }

    /// Lets `mask` narrow the tokens that may follow the reply so far, reasoning included.
    ///
    /// The mask runs on a thread of the reply's own, for drafts too and more than once for a token, so it must depend
    /// on its arguments alone. If it leaves one token, that is drafted; if it leaves none or panics, the request fails.
    ///
    /// ```
    /// # use redraft::{Engine, Request};
    /// let never_twice = Request::text("Ada").max_tokens(3).token_mask(|reply, allowed| {
    ///     allowed.keep_only([70, 71, 72]);
    ///     reply.iter().for_each(|&id| allowed.remove(id));
    /// });
    /// assert_eq!(Engine::demo().build()?.generate(never_twice)?.tokens.iter().sum::<u32>(), 70 + 71 + 72);
    /// # Ok::<(), redraft::Error>(())
    /// ```
    pub fn token_mask(mut self, mask: impl Fn(&[u32], &mut TokenSet) + Send + Sync + 'static) -> Self {
        self.rules.mask = Some(UserMask(AssertUnwindSafe(Arc::new(mask))));
        self
    }

    /// Sets the template's `reasoning_effort` to this level, or to the nearest that it knows. [`Effort::None`] sets
    /// `enable_thinking` to false. A [`template_arg`](Self::template_arg) of either name wins.
    pub fn reasoning_effort(mut self, effort: Effort) -> Self {
        self.chat.effort = Some(effort);
        self
    }

    /// With `true`, the reply is the rest of the chat's last message, which must be the assistant's.
    pub fn continue_final_message(mut self, continues: bool) -> Self {
        self.chat.continues = continues;
        self
    }

    /// By default, a special token's name in a chat's messages or tools, or in an infill's text, is ordinary text, and
    /// cannot pose as a turn. With `false` it is that token, as in transformers.
    pub fn escape_special_tokens(mut self, escapes: bool) -> Self {
        self.chat.reads_special_tokens = !escapes;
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

    /// Makes the three penalties count only the last so many tokens of the prompt and the reply. 0 turns them off.
    pub fn repeat_last_n(mut self, tokens: usize) -> Self {
        self.others.repeat_last_n = Some(tokens);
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

    /// Reports the log-probabilities of the prompt's tokens too, with as many alternatives as
    /// [`logprobs`](Self::logprobs) asks for. Such a prompt goes past the prefix cache.
    pub fn prompt_logprobs(self, prompt_logprobs: bool) -> Self {
        Self { prompt_logprobs, ..self }
    }

    /// Sends the whole row of logits with each [`Token`](crate::Token) of a stream. That is slow, and meant for checks.
    pub fn logits(self, logits: bool) -> Self {
        Self { logits, ..self }
    }

    /// With `false`, the request neither reads nor fills the prefix cache, nor what drafts are learnt from. The output is
    /// the same.
    pub fn cache(self, cache: bool) -> Self {
        Self { cache, ..self }
    }

    /// Shares the prefix cache and learnt drafts only with requests that have the same salt, so that no figure or timing
    /// tells one user what another has sent. Requests without a salt share among themselves.
    pub fn cache_salt(self, salt: impl Into<String>) -> Self {
        Self { cache_salt: Some(salt.into().into()), ..self }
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
