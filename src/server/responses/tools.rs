//! This route's kinds of tool, as the functions that a chat template knows.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::server::error::ApiResult;
use crate::server::fields::Fields;
use crate::server::openai;

/// The one parameter of a `custom` tool, which takes free text.
pub(super) const INPUT: &str = "input";

/// What the client calls a function.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub namespace: Option<String>,
    pub name: String,
}

#[derive(Default)]
pub(super) struct Tools {
    /// By the name that the model sees, and with whether it takes free text.
    by_name: HashMap<String, (Address, bool)>,
    names: HashMap<Address, String>,
}

impl Tools {
    /// Adds the functions among `tools` to `functions`.
    pub fn read(&mut self, tools: Vec<Fields>, namespace: Option<&str>, functions: &mut Vec<Value>) -> ApiResult<()> {
        for mut fields in tools {
            let kind: String = fields.required("type")?;
            let mut tool = match &*kind {
                "function" | "custom" => openai::tool(&mut fields)?,
                "namespace" => {
                    let name: String = fields.required("name")?;
                    self.read(fields.objects("tools")?, Some(&name), functions)?;
                    continue;
                }
                // The others run on OpenAI's side. Codex CLI offers `web_search` unasked.
                _ => continue,
            };
            let function = &mut tool["function"];
            if kind == "custom" {
                let mut input = json!({"type": "string"});
                if let Some(grammar) = fields.value("format").as_ref().and_then(|it| it["definition"].as_str()) {
                    input["description"] = format!("Text in this grammar:\n{grammar}").into();
                }
                function["parameters"] = json!({"type": "object", "properties": {INPUT: input}, "required": [INPUT]});
            }
            let address =
                Address { namespace: namespace.map(Into::into), name: function["name"].as_str().unwrap_or("").into() };
            let name = match self.by_name.contains_key(&address.name) {
                true => format!("{}__{}", namespace.unwrap_or("functions"), address.name),
                false => address.name.clone(),
            };
            function["name"] = json!(name);
            self.names.insert(address.clone(), name.clone());
            self.by_name.insert(name, (address, kind == "custom"));
            functions.push(tool);
        }
        Ok(())
    }

    pub fn name_for_model(&self, address: Address) -> String {
        self.names.get(&address).cloned().unwrap_or(address.name)
    }

    /// Also whether the tool takes free text.
    pub fn address_for_client(&self, name: &str) -> (Address, bool) {
        self.by_name.get(name).cloned().unwrap_or((Address { namespace: None, name: name.into() }, false))
    }
}
