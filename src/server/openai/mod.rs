//! OpenAI's chat and completion routes.

mod logprobs;
mod request;
mod writer;

pub(super) use request::{chat, completion, conversation, tool, tool_choice};
pub(super) use writer::finish_reason;
