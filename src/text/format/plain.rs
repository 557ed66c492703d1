//! The format of a reply that is not taken apart. It is all answer, and there are no tools.

use super::grammar::barring;
use super::{BegunCall, CallGrammar, ChatFormat, Markup, Tool};
use crate::error::{Result, error};
use crate::text::output::{Expected, Reader, Verbatim};

/// Model files often list only some of the tokens that end a reply. These end one in any format.
pub(in crate::text) const END_TOKENS: &[&str] =
    &["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<end_of_turn>"];
pub(in crate::text) const TURN_OPENERS: &[&str] =
    &["<|im_start|>", "<|start_header_id|>", "<|start_of_role|>", "<start_of_turn>"];

pub(in crate::text) struct Plain;

impl ChatFormat for Plain {
    fn markup(&self) -> Markup {
        Markup::default()
    }

    fn reader(&self, _: Expected) -> Box<dyn Reader> {
        Box::new(Verbatim::default())
    }

    fn forced_calls(&self, _: &mut CallGrammar, _: &[Tool], _: bool) -> Result<String> {
        Err(error!(Internal, "plain text has no calls"))
    }

    fn begun_call(&self, _: &mut CallGrammar, _: &[Tool]) -> Result<BegunCall> {
        Err(error!(Internal, "plain text has no calls"))
    }

    fn no_call(&self, _: &mut CallGrammar) -> BegunCall {
        barring([])
    }
}
