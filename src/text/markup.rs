//! The tags that models put around reasoning and tool calls.

pub(crate) const THINK: &str = "<think>";
pub(crate) const END_THINK: &str = "</think>";
pub(crate) const CALL: &str = "<tool_call>";
pub(crate) const END_CALL: &str = "</tool_call>";
pub(crate) const FUNCTION: &str = "<function=";
pub(crate) const END_FUNCTION: &str = "</function>";
pub(crate) const PARAMETER: &str = "<parameter=";
pub(crate) const END_PARAMETER: &str = "</parameter>";

/// How a chat template shows tool calls to its model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum CallFormat {
    /// Qwen3's: JSON in `<tool_call>`.
    #[default]
    Json,
    /// Qwen3.5's: a tag for the function and for each parameter.
    Tags,
    /// Llama 3's: JSON and nothing else.
    Bare,
}

impl CallFormat {
    pub(super) fn of_template(source: &str) -> Self {
        match (source.contains(PARAMETER), source.contains(CALL), source.contains("\"parameters\": ")) {
            (true, ..) => Self::Tags,
            (_, false, true) => Self::Bare,
            _ => Self::Json,
        }
    }
}
