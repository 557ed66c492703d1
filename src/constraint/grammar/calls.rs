//! Lark grammars for tool calls: this prepares the tools' schemas, and the model's chat format writes the rules.

use serde_json::{Value, json};

use super::cost::check_size;
use super::loosen::Detail;
use super::schema::{simplify, with_options};
use crate::Result;
use crate::constraint::rules::{is_strict, name_of};
use crate::constraint::{Rules, ToolChoice};
use crate::error::{ensure, error};
use crate::text::Text;
use crate::text::format::{CallGrammar, ChatFormat, Tool, Trigger, listed_properties};

pub(super) struct Calls<'a> {
    format: &'a dyn ChatFormat,
    /// For the tools that are not strict.
    detail: Detail,
    schema_bytes: usize,
    pub grammar: CallGrammar<'a>,
    /// Where the grammar takes over. `None` if it is the whole answer.
    pub triggers: Option<Vec<Trigger>>,
}

impl<'a> Calls<'a> {
    pub fn new(text: &'a Text, detail: Detail) -> Self {
        let grammar = CallGrammar::new(text, with_options);
        Self { format: &**text.format(), detail, schema_bytes: 0, grammar, triggers: None }
    }

    /// A reply that is nothing but calls.
    pub fn forced(&mut self, tools: &[Value], rules: &Rules) -> Result<String> {
        let calls = self.calls(tools, rules)?;
        Ok(self.grammar.source(&calls))
    }

    /// A reply that is nothing but calls, or else `opener` and an answer under `schema`.
    pub fn or_json(&mut self, tools: &[Value], rules: &Rules, opener: &str, schema: &Value) -> Result<String> {
        let (calls, answer) = (self.calls(tools, rules)?, self.grammar.rule(format!("%json {schema}"))?);
        Ok(self.grammar.source(&format!("{} {answer} | {calls}", self.grammar.phrase(opener))))
    }

    /// A call that the model has begun by itself. Parameters are enforced for strict tools, or else for all.
    pub fn once_begun(&mut self, tools: &[Value], binds_all: bool) -> Result<String> {
        let tools = tools.iter().map(|tool| self.read(tool, binds_all || is_strict(tool)));
        let (call, triggers) = match &tools.collect::<Result<Vec<_>>>()?[..] {
            [] => self.format.no_call(&mut self.grammar),
            tools => self.format.begun_call(&mut self.grammar, tools)?,
        };
        self.triggers = Some(triggers);
        Ok(self.grammar.source(&call))
    }

    fn read<'t>(&mut self, tool: &'t Value, is_enforced: bool) -> Result<Tool<'t>> {
        let function = tool.get("function").unwrap_or(tool);
        let name = name_of(tool).ok_or_else(|| error!(InvalidInput, "a tool has no name"))?;
        let mut parameters = match &function["parameters"] {
            _ if !is_enforced => json!({}),
            parameters @ Value::Object(_) => parameters.clone(),
            _ => json!({"properties": {}}),
        };
        let detail = if is_strict(tool) { Detail::Whole } else { self.detail };
        detail.reduce(&mut parameters)?;
        simplify(&mut parameters)?;
        parameters["type"] = "object".into();
        // No tool is waiting for parameters that it does not list.
        if listed_properties(&parameters).is_some() {
            parameters["additionalProperties"] = false.into();
        }
        self.schema_bytes += name.len() + parameters.to_string().len();
        check_size(self.schema_bytes)?;
        Ok(Tool { name, parameters, is_strict: is_strict(tool) })
    }

    fn calls(&mut self, tools: &[Value], rules: &Rules) -> Result<String> {
        ensure!(
            !tools.is_empty(),
            InvalidInput,
            "tool_choice asks for a call, but there are no tools that may be called"
        );
        let named = if let ToolChoice::Named(name) = &rules.tool_choice { Some(name) } else { None };
        let is_chosen = |tool: &&Value| named.is_none_or(|name| name_of(tool) == Some(name));
        let tools = tools.iter().filter(is_chosen).map(|tool| self.read(tool, true)).collect::<Result<Vec<_>>>()?;
        ensure!(
            !tools.is_empty(),
            InvalidInput,
            "tool_choice names a tool that is not among the tools that may be called"
        );
        self.format.forced_calls(&mut self.grammar, &tools, named.is_some() || rules.one_call)
    }
}
