//! A chat template that the user gives in place of the model's own.

use serde_json::Value;

use super::spec::{TOOL_USE, named_template};
use super::template::{Failure, Template};
use super::{Chat, Message, TextSpec, probe};
use crate::error::{Result, ensure, error};

/// Ollama's templates name their variables so.
const GO_VARIABLES: [&str; 4] = [" .Prompt", "{{.Prompt", " .Messages", " .System"];

impl TextSpec {
    /// `file` is Jinja, or JSON with a `chat_template`, as `tokenizer_config.json` is.
    pub fn replace_templates(&mut self, file: &str) -> Result<()> {
        self.built = Default::default();
        let is_json = file.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
        (self.chat_template, self.tool_template) = match serde_json::from_str::<Value>(file) {
            Ok(json) => {
                let setting = json.get("chat_template").unwrap_or(&json);
                (named_template(setting, "default"), named_template(setting, TOOL_USE))
            }
            Err(cause) if is_json && (file.contains("\"chat_template\"") || !file.contains("{{")) => {
                return Err(error!(Load, "the JSON is not valid: {cause}"));
            }
            Err(_) => (Some(file.into()), None),
        };
        ensure!(self.chat_template.is_some(), Load, "it is JSON with no `chat_template`, or with no default one");
        self.chat_template.iter().chain(&self.tool_template).try_for_each(|source| self.check_template(source))
    }

    fn check_template(&self, source: &str) -> Result<()> {
        let template = Template::compile(source, self.bos_token.clone(), self.eos_token.clone()).map_err(|error| {
            match GO_VARIABLES.iter().any(|variable| source.contains(variable)) {
                true => error!(Load, "it is a Go template, as Ollama's are, and not Jinja"),
                false => error,
            }
        })?;
        let chat = Chat { messages: vec![Message::user(probe::WORD)], ..Chat::default() };
        let with_tools =
            |failure| template.try_render(&Chat { tools: vec![probe::tool()], ..chat.clone() }).map_err(|_| failure);
        match template.try_render(&chat).or_else(with_tools) {
            Ok(prompt) if !prompt.contains(probe::WORD) => Err(error!(
                Load,
                "it leaves the user's message out; a template is Jinja that writes each of `messages`, \
                 and has no variable such as `prompt`"
            )),
            // A template may want a system message, or an argument.
            Ok(_) | Err(Failure::Refused(_)) => Ok(()),
            Err(Failure::Other(error)) => Err(error!(Load, "{error}")),
        }
    }
}
