//! OpenAI's Responses route, with nothing stored: each request brings its whole conversation.

mod call_item;
mod input;
mod native;
mod request;
mod tools;
mod writer;

pub(super) use request::create;
