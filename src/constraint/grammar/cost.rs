//! Refuses what `llguidance` could not compile in bounded memory. That library checks its own limits only between steps, and for
//! these inputs a single step takes gigabytes.

use std::convert::Infallible;

use llguidance::derivre::raw::ExprSet;
use llguidance::derivre::{ExprRef, RegexBuilder};
use llguidance::regex_to_lark;
use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{Ast, ClassSetItem, Flag, Flags, Visitor, visit};
use serde_json::Value;

use super::lark::{self, Part};
use crate::Result;
use crate::error::ensure;

/// Of a schema, a pattern, a grammar, or the schemas of the tools that are enforced.
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// The work grows with the square of an object's properties, and with the digits of a divisor.
pub(super) const MAX_PROPERTIES: usize = 1000;
const MAX_DIVISOR_DIGITS: usize = 5;
/// In all of a grammar's patterns. Each class such as `\w` is a table of up to 800 ranges, and so is a wide range.
const MAX_UNICODE_CLASSES: usize = 4000;
const WIDE_RANGE: u32 = 4096;
/// Where case is ignored, each character of such a class is looked up, so the class counts as this many.
const CASELESS_WEIGHT: usize = 40;
/// A sequence is built again for each group around it. This bounds the bytes of all of a pattern's sequences.
const MAX_SEQUENCE_BYTES: usize = 8 * MAX_SOURCE_BYTES;
/// `llguidance`'s own bound on the steps that build a grammar's patterns.
const MAX_PATTERN_STEPS: u64 = 1_000_000;
/// See [`check_optional_runs`]. This allows a run of some 300 parts.
const MAX_SKIPPING_TERMS: usize = 200_000;

pub(super) fn check_size(bytes: usize) -> Result<()> {
    ensure!(bytes <= MAX_SOURCE_BYTES, InvalidInput, "{bytes} bytes are over the limit of {MAX_SOURCE_BYTES}");
    Ok(())
}

/// After a part that may be empty, the lexer holds all that can come next. So `n` such parts in a row take `n²/2` terms.
pub(super) fn check_optional_runs(patterns: &RegexBuilder) -> Result<()> {
    let mut sample = ExprSet::new(256);
    let [sequence, choice] = {
        let (any, literal) = (ExprRef::NON_EMPTY_BYTE_STRING, sample.mk_literal("ab"));
        [sample.mk_concat(any, any), sample.mk_or(&mut vec![any, literal])].map(|kind| sample.get_tag(kind))
    };
    let all = patterns.exprset();
    // An expression's number is higher than those of its parts, and none has the number 0.
    let (mut terms, mut total) = (vec![0_usize], 0_usize);
    for expression in (1..all.len() as u32).map(ExprRef::new) {
        let (kind, parts) = (all.get_tag(expression), all.get_args(expression));
        let sum = || parts.iter().fold(0_usize, |sum, part| sum.saturating_add(terms[part.as_usize()]));
        let skips = kind == sequence && all.is_nullable(parts[0]);
        let own = if skips || kind == choice { sum() } else { 1 };
        total = total.saturating_add(if skips { own } else { 0 });
        terms.push(own);
    }
    ensure!(total <= MAX_SKIPPING_TERMS, InvalidInput, "a pattern has too many optional parts in a row");
    Ok(())
}

/// Checks the parts of one grammar. Faults of syntax are left to the compiler, which says where they are.
#[derive(Default)]
pub(super) struct Costs {
    patterns: RegexBuilder,
    classes: usize,
}

impl Costs {
    /// Adds a pattern, and returns its expression if it compiles.
    pub fn add_pattern(&mut self, pattern: &str) -> Result<Option<ExprRef>> {
        let Ok(tree) = Parser::new().parse(pattern) else { return Ok(None) };
        let Ok(PatternSize { classes, sequence_bytes, is_caseless }) = visit(&tree, PatternSize::default());
        self.classes += classes * if is_caseless { CASELESS_WEIGHT } else { 1 };
        ensure!(self.classes <= MAX_UNICODE_CLASSES, InvalidInput, "there are too many Unicode classes such as `\\w`");
        ensure!(sequence_bytes <= MAX_SEQUENCE_BYTES, InvalidInput, "a pattern is nested too deeply for its length");
        let expression = self.patterns.mk_regex_for_serach(pattern).ok();
        ensure!(self.patterns.exprset().cost() <= MAX_PATTERN_STEPS, InvalidInput, "the patterns are too large");
        Ok(expression)
    }

    pub fn add_schema(&mut self, schema: &Value) -> Result<()> {
        self.add_values(schema)?;
        check_optional_runs(&self.patterns)?;
        super::expansion::check(schema)
    }

    /// A `$ref` may point anywhere, so every value is taken for a schema.
    fn add_values(&mut self, schema: &Value) -> Result<()> {
        let count = property_count(schema);
        ensure!(
            count <= MAX_PROPERTIES,
            InvalidInput,
            "an object has {count} `properties`; the limit is {MAX_PROPERTIES}"
        );
        let divisor = schema["multipleOf"].as_f64().map_or(String::new(), |it| it.to_string().replace('.', ""));
        let digits = divisor.trim_start_matches('0').len();
        ensure!(
            digits <= MAX_DIVISOR_DIGITS,
            InvalidInput,
            "`multipleOf` may have at most {MAX_DIVISOR_DIGITS} digits"
        );
        let of_names = schema["patternProperties"].as_object().into_iter().flatten().map(|(pattern, _)| &**pattern);
        for pattern in of_names.chain(schema["pattern"].as_str()) {
            self.add_pattern(&as_in_schemas(pattern))?;
        }
        match schema {
            Value::Array(items) => items.iter().try_for_each(|item| self.add_values(item)),
            Value::Object(fields) => fields.values().try_for_each(|field| self.add_values(field)),
            _ => Ok(()),
        }
    }

    /// Adds the patterns and the schemas within a Lark grammar.
    pub fn add_lark(&mut self, source: &str) -> Result<()> {
        lark::parts(source).into_iter().try_for_each(|part| match part {
            Part::Pattern { place, flags: "" } => self.add_pattern(&source[place]).map(drop),
            Part::Pattern { place, flags } => self.add_pattern(&format!("(?{flags}){}", &source[place])).map(drop),
            Part::Json(schema) => self.add_schema(&schema),
        })
    }

    /// The patterns that were added, if they are safe to match with.
    pub fn finish(self) -> Result<RegexBuilder> {
        check_optional_runs(&self.patterns).map(|()| self.patterns)
    }
}

/// In a schema, `\d` and `\w` are ASCII.
pub(super) fn as_in_schemas(pattern: &str) -> String {
    regex_to_lark(pattern, "dw")
}

pub(super) fn property_count(schema: &Value) -> usize {
    let listed = schema["properties"].as_object().map_or(0, |properties| properties.len());
    listed.max(schema["required"].as_array().map_or(0, Vec::len))
}

#[derive(Default)]
struct PatternSize {
    classes: usize,
    sequence_bytes: usize,
    is_caseless: bool,
}

fn ignores_case(flags: &Flags) -> bool {
    flags.flag_state(Flag::CaseInsensitive) == Some(true)
}

impl Visitor for PatternSize {
    type Output = Self;
    type Err = Infallible;

    fn visit_pre(&mut self, node: &Ast) -> Result<(), Infallible> {
        match node {
            Ast::ClassPerl(_) | Ast::ClassUnicode(_) => self.classes += 1,
            Ast::Flags(set) => self.is_caseless |= ignores_case(&set.flags),
            Ast::Group(group) => self.is_caseless |= group.flags().is_some_and(ignores_case),
            Ast::Concat(sequence) => self.sequence_bytes += sequence.span.end.offset - sequence.span.start.offset,
            _ => {}
        }
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), Infallible> {
        self.classes += usize::from(match item {
            ClassSetItem::Range(range) => u32::from(range.end.c).abs_diff(range.start.c.into()) >= WIDE_RANGE,
            item => matches!(item, ClassSetItem::Perl(_) | ClassSetItem::Unicode(_)),
        });
        Ok(())
    }

    fn finish(self) -> Result<Self, Infallible> {
        Ok(self)
    }
}
