//! What a request asks of its reply.

use std::collections::HashSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use serde_json::Value;

use super::{Guide, TokenSet};
use crate::Result;
use crate::error::ensure;
use crate::text::{Binding, Section};

/// Whether the model must call a tool. See [`Request::tool_choice`](crate::Request::tool_choice).
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
#[serde(rename_all = "snake_case")]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The reply is one call or more.
    Required,
    /// The reply is one call of the tool with this name.
    Named(String),
    /// The model is shown the tools, so that the prompt is the same, and cannot call any.
    None,
}

/// The form of the answer.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "grammar"), allow(dead_code))]
pub(crate) enum Shape {
    JsonSchema(Value),
    Regex(String),
    Lark(String),
    Choice(Vec<String>),
}

type Narrow = dyn Fn(&[u32], &mut TokenSet) + Send + Sync;

/// A panic in it fails its request, so nothing sees what it left behind.
pub(crate) struct UserMask(pub AssertUnwindSafe<Arc<Narrow>>);

impl Clone for UserMask {
    fn clone(&self) -> Self {
        Self(AssertUnwindSafe(self.0.clone()))
    }
}

impl std::fmt::Debug for UserMask {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("UserMask")
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Rules {
    pub shape: Option<Shape>,
    pub tool_choice: ToolChoice,
    /// The names of the tools that may be called. `None` is all.
    pub allowed_tools: Option<Vec<String>>,
    pub one_call: bool,
    pub mask: Option<UserMask>,
}

impl Rules {
    pub fn forces_a_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// Whether the model may be shown tools that it cannot call.
    pub fn restricts_calls(&self) -> bool {
        self.tool_choice == ToolChoice::None || self.allowed_tools.is_some()
    }

    /// Those of the `offered` tools that may be called.
    pub fn callable(&self, offered: &[Value]) -> Result<Vec<Value>> {
        let names: HashSet<&str> = offered.iter().filter_map(name_of).collect();
        for name in self.allowed_tools.iter().flatten() {
            ensure!(
                names.contains(&**name),
                InvalidInput,
                "allowed_tools names {name:?}, which is not among the tools"
            );
        }
        let allowed = self.allowed_tools.as_ref().map(|names| names.iter().map(String::as_str).collect::<HashSet<_>>());
        let is_allowed = |tool: &&Value| {
            allowed.as_ref().is_none_or(|allowed| name_of(tool).is_some_and(|name| allowed.contains(name)))
        };
        Ok(offered.iter().filter(|_| self.tool_choice != ToolChoice::None).filter(is_allowed).cloned().collect())
    }

    pub fn needs_grammar(&self, setting: Setting) -> bool {
        self.shape.is_some() || self.forces_a_call() || setting.is_restricted || setting.tools.iter().any(is_strict)
    }
}

pub(super) fn name_of(tool: &Value) -> Option<&str> {
    tool.get("function").unwrap_or(tool)["name"].as_str()
}

pub(super) fn is_strict(tool: &Value) -> bool {
    tool.get("function").unwrap_or(tool)["strict"] == true
}

/// What the prompt says about the reply.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "grammar"), allow(dead_code))]
pub(crate) struct Setting<'a> {
    /// Those that may be called.
    pub tools: &'a [Value],
    /// Whether the grammar is to keep the model from calling anything else.
    pub is_restricted: bool,
    /// [`Section::Undecided`] if the model may open reasoning.
    pub start: Section,
}

pub(crate) struct Compiled {
    pub guide: Arc<dyn Guide>,
    pub binding: Binding,
}
