//! The calls of a model whose template has no tools: Qwen3's, with no other syntax beside it.
//!
//! Such a model was not trained to stop after a call, and would repeat it. So a reply has only one.

use super::Dialect;
use super::minicpm::XML_FUNCTION;
use super::qwen3::{self, CALL};
use super::qwen35::FUNCTION;
use crate::error::Result;
use crate::text::format::{BegunCall, CallGrammar, Tool, Trigger};
use crate::text::template::takes_tools;

pub(super) const DIALECT: Dialect = Dialect {
    recognises: |clues| !takes_tools(clues.template),
    forced_calls: |grammar, tools, _| qwen3::forced_calls(grammar, tools, true),
    begun_call,
    bare_opener: None,
};

fn begun_call(grammar: &mut CallGrammar, tools: &[Tool]) -> Result<BegunCall> {
    Ok((qwen3::forced_calls(grammar, tools, true)?, [CALL, FUNCTION, XML_FUNCTION].map(Trigger::anywhere).into()))
}
