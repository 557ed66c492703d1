//! From a request's rules to a grammar, and from that to a parser.

use std::collections::HashSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use llguidance::{Logger, regex_to_lark};
use serde_json::{Value, json};

use super::calls::Calls;
use super::cost::{Costs, check_optional_runs, check_size};
use super::lexicon::Lexicon;
use super::loosen::Detail;
use super::parser::{Parser, max_states};
use super::pattern::{disambiguate, disambiguate_lark};
use super::refusal::{in_lark, refusal, without_place};
use super::schema::{simplify, unwrap, with_options};
use super::skeleton::SkeletonMasks;
use crate::Result;
use crate::constraint::rules::is_strict;
use crate::constraint::{Rules, Shape};
use crate::error::{ensure, error};
use crate::text::Text;
use crate::text::format::Trigger;

const MAX_COMPILED_BYTES: usize = 64 << 20;
/// As measured, for all that a parser keeps of a symbol, and for its copies of the patterns.
const SYMBOL_BYTES: usize = 500;
const PATTERN_COPIES: usize = 6;

pub(super) struct Built {
    pub parser: Parser,
    /// Where the parser takes over. `None` if it has the whole answer.
    pub triggers: Option<Vec<Trigger>>,
    /// See [`Binding`](crate::text::Binding).
    pub quoted: HashSet<(String, String)>,
    /// An estimate of the parser's memory.
    pub bytes: usize,
}

/// All that a grammar is made from.
pub(super) struct GrammarSource {
    pub rules: Rules,
    pub tools: Vec<Value>,
}

impl GrammarSource {
    /// What the user knows it as.
    pub fn name(&self) -> &'static str {
        match &self.rules.shape {
            _ if self.rules.forces_a_call() => "the tools' parameters",
            None => "the tools' parameters",
            Some(Shape::JsonSchema(_)) if self.tools.is_empty() => "the JSON schema",
            Some(Shape::JsonSchema(_)) => "the JSON schema or a tool",
            Some(Shape::Regex(_)) => "the regular expression",
            Some(Shape::Lark(_)) => "the grammar",
            Some(Shape::Choice(_)) => "the choice",
        }
    }

    pub fn refusal(&self, cause: impl std::fmt::Display) -> crate::Error {
        refusal(&format!("{} cannot be enforced", self.name()), cause)
    }

    /// This recurses deeply.
    pub fn compile(&self, lexicon: &Lexicon) -> Result<Built> {
        let has_schema = matches!(self.rules.shape, Some(Shape::JsonSchema(_)));
        let has_plain_calls = self.rules.shape.is_none() && lexicon.text.has_plain_tools();
        let binds_all_tools = self.rules.forces_a_call() || has_schema || has_plain_calls;
        let may_loosen = binds_all_tools && !self.tools.iter().all(is_strict);
        let mut compiled = self.compile_in(Detail::ALL[0], lexicon);
        for &detail in Detail::ALL[1..].iter().filter(|_| may_loosen) {
            compiled = compiled.or_else(|_| self.compile_in(detail, lexicon));
        }
        compiled.map_err(|cause| self.refusal(cause))
    }

    fn compile_in(&self, detail: Detail, lexicon: &Lexicon) -> Result<Built> {
        let mut calls = Calls::new(&lexicon.text, detail);
        let grammar = self.grammar(&mut calls, &lexicon.text)?;
        let mut costs = Costs::default();
        for part in &grammar.grammars {
            part.json_schema.iter().try_for_each(|schema| costs.add_schema(schema))?;
            part.lark_grammar.iter().try_for_each(|source| costs.add_lark(source))?;
        }
        costs.finish()?;

        let explain = |message: String| match &self.rules.shape {
            Some(Shape::Lark(source)) => error!(InvalidInput, "{}", in_lark(source, &message)),
            _ => error!(InvalidInput, "{}", without_place(&message)),
        };
        let factory = &lexicon.factory;
        let masks = SkeletonMasks::new(lexicon.skeletons.clone(), factory.slicer(), &json!(grammar).to_string());
        let (tokens, limits) = (Some(factory.tok_env().clone()), factory.limits().clone());
        let parts = catch_unwind(AssertUnwindSafe(|| GrammarInit::Serialized(grammar).to_internal(tokens, limits)));
        let (rules, lexemes) = parts.map_err(|cause| explain(format!("{cause:#}")))?;
        // Lark's terminals can be built of one another.
        check_optional_runs(&lexemes.regex_builder)?;
        let bytes = rules.num_symbols() * SYMBOL_BYTES + lexemes.regex_builder.exprset().num_bytes() * PATTERN_COPIES;
        let limits = ParserLimits { max_lexer_states: max_states(&lexemes), ..factory.limits().clone() };
        let grammar = GrammarInit::Internal(rules, lexemes);
        let parser = factory.create_parser_from_init_ext(grammar, Logger::new(0, 0), Default::default(), limits);
        let mut parser = parser.map_err(|cause| explain(format!("{cause:#}")))?;
        parser.bias_computer = Arc::new(masks);
        let parser = Parser::new(parser);
        // A grammar that is too costly, or that nothing can satisfy, mostly shows it at its first token.
        parser.clone().allowed()?;
        let bytes = bytes + parser.lexer_bytes();
        ensure!(bytes <= MAX_COMPILED_BYTES, InvalidInput, "it compiles to over {} MiB", MAX_COMPILED_BYTES >> 20);
        Ok(Built { parser, triggers: calls.triggers, quoted: calls.grammar.quoted, bytes })
    }

    fn grammar(&self, calls: &mut Calls, text: &Text) -> Result<TopLevelGrammar> {
        let Self { rules, tools } = self;
        // This stands before an answer, but not before calls.
        let opener = text.format().markup().answer_opener;
        let mut answer = match &rules.shape {
            Some(Shape::Regex(_) | Shape::Lark(_) | Shape::Choice(_)) if self.rules.forces_a_call() => {
                return Err(error!(
                    InvalidInput,
                    "a reply cannot both follow a pattern, a grammar or a choice and be a call"
                ));
            }
            _ if self.rules.forces_a_call() => return calls.forced(tools, rules).map(TopLevelGrammar::from_lark),
            None => return calls.once_begun(tools, text.has_plain_tools()).map(TopLevelGrammar::from_lark),
            Some(Shape::JsonSchema(schema)) => {
                check_size(schema.to_string().len())?;
                let mut schema = with_options(unwrap(schema)?.clone(), false);
                simplify(&mut schema)?;
                if !tools.is_empty() {
                    return calls.or_json(tools, rules, opener, &schema).map(TopLevelGrammar::from_lark);
                }
                TopLevelGrammar::from_json_schema(schema)
            }
            Some(Shape::Regex(pattern)) => {
                check_size(pattern.len())?;
                matching(&disambiguate(pattern))
            }
            Some(Shape::Choice(answers)) => {
                ensure!(!answers.is_empty(), InvalidInput, "it has nothing to choose from");
                let pattern = answers.iter().map(|answer| regex_syntax::escape(answer)).collect::<Vec<_>>().join("|");
                check_size(pattern.len())?;
                matching(&pattern)
            }
            Some(Shape::Lark(source)) => {
                check_size(source.len())?;
                TopLevelGrammar::from_lark(disambiguate_lark(source))
            }
        };
        if !opener.is_empty() {
            answer.grammars[0].name = Some("answer".into());
            let whole = TopLevelGrammar::from_lark(format!("start: {} @answer", calls.grammar.phrase(opener)));
            answer.grammars.splice(..0, whole.grammars);
        }
        Ok(answer)
    }
}

fn matching(pattern: &str) -> TopLevelGrammar {
    TopLevelGrammar::from_lark(format!("start: /{}/", regex_to_lark(pattern, "")))
}
