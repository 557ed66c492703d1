//! Small templates in the formats whose marks are tokens, each with the special tokens of its models.

#[derive(Clone, Copy)]
pub struct Format<'a> {
    pub template: &'a str,
    pub tokens: &'a [&'a str],
}

pub const MISTRAL: Format = Format {
    template: include_str!("mistral.jinja"),
    tokens: &["[INST]", "[/INST]", "</s>", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
};
pub const MISTRAL_LIST: Format =
    Format { template: include_str!("mistral_list.jinja"), tokens: &["[INST]", "[/INST]", "</s>", "[TOOL_CALLS]"] };
pub const GEMMA4: Format = Format {
    template: include_str!("gemma4.jinja"),
    tokens: &[
        "<|turn>",
        "<turn|>",
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<|\"|>",
    ],
};
pub const HARMONY: Format = Format {
    template: include_str!("harmony.jinja"),
    tokens: &["<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>", "<|return|>"],
};
