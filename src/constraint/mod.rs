//! Which tokens may come next: by a JSON schema, a regular expression, a grammar, a choice of tools, a budget for
//! reasoning, a least length or a user's mask.
//!
//! The allowed tokens, and any failure to find them, depend on the reply so far and on nothing else. So a constrained
//! reply too is the same with drafts and without. `explorer.rs` says how.

mod explorer;
#[cfg(feature = "grammar")]
mod grammar;
mod interrupt;
mod matcher;
mod priority;
mod rules;
mod token_set;

pub(crate) use explorer::{Constraint, Explorer, Guide, Mask};
#[cfg(feature = "grammar")]
pub(crate) use grammar::Compiler;
pub(crate) use interrupt::Interrupt;
pub(crate) use matcher::{Matcher, Patience, Progress, Task};
pub use rules::ToolChoice;
pub(crate) use rules::{Compiled, Rules, Setting, Shape, UserMask};
pub use token_set::TokenSet;

/// Stands in for the compiler where the feature is off.
#[cfg(not(feature = "grammar"))]
pub(crate) struct Compiler;

#[cfg(not(feature = "grammar"))]
impl Compiler {
    pub fn new(_: std::sync::Arc<crate::text::Text>, _: usize) -> Self {
        Self
    }

    pub fn compile(&self, _: &Rules, _: Setting) -> crate::Result<Compiled> {
        Err(crate::error::error!(
            InvalidInput,
            "schemas, grammars, and tools that are forced, restricted, strict or not in the template need the feature \
             `grammar`"
        ))
    }
}
