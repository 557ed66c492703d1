//! What comes back.

use serde::{Deserialize, Serialize};

use crate::speculate::{Logprobs, Stats, Token};
use crate::text::ToolCall;

/// A whole reply.
///
/// ```
/// use redraft::{Engine, FinishReason, Message, Request};
///
/// let engine = Engine::demo().build()?;
/// let reply = engine.generate(Request::chat([Message::user("Write the 7 times table up to 9.")]).max_tokens(5))?;
/// assert_eq!((reply.tokens.len(), reply.finish_reason), (5, FinishReason::Length));
/// # Ok::<(), redraft::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Reply {
    /// The answer, without reasoning, tool calls, a stop string or the token that ended it.
    pub text: String,
    /// What a chat model wrote as its reasoning.
    pub reasoning: String,
    /// The tools that it called.
    pub tool_calls: Vec<ToolCall>,
    /// The prompt as the model saw it.
    pub prompt_ids: Vec<u32>,
    /// Every generated token, up to and including the one that ended the reply.
    pub tokens: Vec<u32>,
    /// One per token, if they were asked for.
    pub logprobs: Vec<Logprobs>,
    /// One per token of the prompt but the first, if they were [asked for](crate::Request::prompt_logprobs).
    pub prompt_logprobs: Vec<Logprobs>,
    /// How many of `tokens` were reasoning, its tags included.
    pub reasoning_tokens: usize,
    /// The stop string that ended it, if one did.
    pub stop: Option<String>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// Rounds, acceptance and times. `serde` also writes what its methods give, under their names.
    #[serde(serialize_with = "super::forms::with_figures")]
    pub stats: Stats,
}

/// Why a [`Reply`] ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// At an end token, a stop token, a stop string, or a line with too little indentation.
    Stop,
    /// At the token limit or the end of the context.
    Length,
    /// The reply did not finish. Only a stream's [`partial_reply`](crate::Stream::partial_reply) has this.
    #[default]
    Error,
    /// A [`Canceller`](crate::Canceller) ended it.
    Cancelled,
}

/// One item of a [`Stream`](crate::Stream).
///
/// ```
/// use redraft::{Engine, Event, Message, Request};
///
/// let engine = Engine::demo().build()?;
/// let (mut text, mut tokens) = (String::new(), Vec::new());
/// for event in engine.stream(Request::chat([Message::user("Write the 7 times table up to 9.")]))? {
///     match event? {
///         Event::Token(token) => tokens.push(token.id),
///         Event::Text(piece) => text += &piece,
///         Event::Done(reply) => assert_eq!((&reply.text, &reply.tokens), (&text, &tokens)),
///         _ => {}
///     }
/// }
/// # Ok::<(), redraft::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// The request has a slot, or another part of its prompt is in. The first count is what the prefix cache held.
    #[non_exhaustive]
    Prefill {
        /// Prompt tokens so far.
        done: usize,
        /// Prompt tokens in all.
        total: usize,
    },
    /// The reply's [`prompt_logprobs`](Reply::prompt_logprobs), before its first token.
    PromptLogprobs(Vec<Logprobs>),
    /// A token. The text that it completes, if any, follows.
    Token(Token),
    /// More of the answer.
    Text(String),
    /// More of the reasoning.
    Reasoning(String),
    /// A whole tool call. Every call of the reply has this event, whether or not it was begun before.
    ToolCall(ToolCall),
    /// A long call is being written. Its arguments follow, and then the whole call or word that it was abandoned.
    #[non_exhaustive]
    ToolCallBegun {
        /// The function's name.
        name: String,
    },
    /// More of the call that was begun. The pieces join to its [`arguments_json`](ToolCall::arguments_json).
    ToolCallArguments(String),
    /// The call that was begun was cut short, or went on in a way that undoes its start. It must not be run. What the
    /// model wrote follows, as text or as another call.
    ToolCallAbandoned,
    /// The last event of a reply that finished.
    Done(Box<Reply>),
}
