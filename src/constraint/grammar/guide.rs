//! Where in a reply its grammar applies. Reasoning is free, and so is the text around calls that are not forced.
//!
//! Free text is kept out of the grammar, so that it costs no walk over the vocabulary.

use std::collections::HashMap;
use std::iter::once;
use std::sync::Arc;

use parking_lot::Mutex;

use super::lexicon::Lexicon;
use super::parser::Parser;
use super::refusal::stuck;
use crate::Result;
use crate::constraint::{Guide, Interrupt, TokenSet};
use crate::text::format::Trigger;
use crate::text::{Section, Symbol};

/// One step of free text.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Unit {
    /// Stands before an answer's first character. A trigger that begins with it counts only there.
    AnswerStart,
    Byte(u8),
    /// A mark that only its token can stand for.
    Mark(u32),
}

#[derive(Clone)]
enum Phase {
    /// Before the answer: there may yet be so many newlines, and perhaps reasoning.
    Before {
        newlines: usize,
        may_reason: bool,
    },
    /// So many tokens into the opener of reasoning. Those may also be the start of the answer.
    Opening(usize),
    /// So many tokens into what must follow the closer of reasoning.
    Closing(usize),
    /// Until reasoning ends or a call begins.
    Free(Watch),
    Bound(Box<Parser>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Watch {
    in_reasoning: bool,
    /// The end of the text, as far as it may be the start of a trigger.
    tail: Vec<Unit>,
}

struct Shared {
    lexicon: Arc<Lexicon>,
    /// At the grammar's start.
    fresh: Mutex<Parser>,
    /// What starts the grammar, and is its first text. `None` if it is the whole answer.
    triggers: Option<Vec<Vec<Unit>>>,
    /// The spelling that ends reasoning, unless only the closer's token does.
    spelled_closer: Option<Vec<Unit>>,
    /// For each state of free text, the tokens that would end it with something that may not follow.
    forbidden: Mutex<HashMap<Watch, Vec<u32>>>,
}

/// A clone shares the parsers' lexers.
#[derive(Clone)]
pub(super) struct ReplyGuide {
    shared: Arc<Shared>,
    phase: Phase,
}

impl ReplyGuide {
    pub fn new(lexicon: Arc<Lexicon>, fresh: Parser, triggers: Option<Vec<Trigger>>, start: Section) -> Self {
        let (marks, markup) = (lexicon.text.marks(), lexicon.reasoning.as_ref());
        let units = |phrase: &str| {
            let units = |symbol| match symbol {
                Symbol::Mark(mark) => vec![Unit::Mark(mark.id)],
                Symbol::Char(c) => c.to_string().bytes().map(Unit::Byte).collect(),
            };
            marks.split(phrase).into_iter().flat_map(units).collect::<Vec<_>>()
        };
        let trigger =
            |it: Trigger| it.opens_answer.then_some(Unit::AnswerStart).into_iter().chain(units(&it.text)).collect();
        // Where the answer is free, a reader may take the spelling for the closer, and no call may escape there.
        let spelled = markup.filter(|it| it.closer_id.is_none_or(|id| triggers.is_some() && !marks.is_exclusive(id)));
        let spelled_closer = spelled.map(|it| units(it.closer));
        let triggers = triggers.map(|all| all.into_iter().map(trigger).collect());
        let may_reason = start == Section::Undecided;
        let (fresh, forbidden) = (Mutex::new(fresh), Mutex::default());
        let shared = Arc::new(Shared { lexicon, fresh, triggers, spelled_closer, forbidden });
        let phase = if start == Section::Reasoning { reasoning() } else { Phase::Before { newlines: 0, may_reason } };
        Self { shared, phase }
    }
}

fn reasoning() -> Phase {
    Phase::Free(Watch { in_reasoning: true, tail: Vec::new() })
}

impl Shared {
    fn bound(&self) -> Phase {
        Phase::Bound(Box::new(self.fresh.lock().clone()))
    }

    fn answer(&self) -> Phase {
        match self.triggers {
            Some(_) => Phase::Free(Watch { in_reasoning: false, tail: vec![Unit::AnswerStart] }),
            None => self.bound(),
        }
    }

    fn opener(&self) -> &[u32] {
        self.lexicon.reasoning.as_ref().map_or(&[], |it| &it.opener)
    }

    fn sequel(&self) -> &[u32] {
        self.lexicon.reasoning.as_ref().map_or(&[], |it| &it.sequel)
    }

    fn opening(&self, tokens: usize) -> Phase {
        if tokens < self.opener().len() { Phase::Opening(tokens) } else { reasoning() }
    }

    fn closing(&self, tokens: usize) -> Phase {
        if tokens < self.sequel().len() { Phase::Closing(tokens) } else { self.after_reasoning(0) }
    }

    fn after_reasoning(&self, newlines: usize) -> Phase {
        let gap = self.lexicon.reasoning.as_ref().map_or(0, |it| it.gap);
        Phase::Before { newlines: gap.saturating_sub(newlines), may_reason: false }
    }

    /// The phase if the opener's first tokens turn out to begin the answer. `None` if they cannot.
    fn answer_like_opener(&self, tokens: usize) -> Option<Phase> {
        self.opener()[..tokens].iter().try_fold(self.answer(), |phase, &id| self.follow(phase, &self.units(id)))
    }

    fn units(&self, token: u32) -> Vec<Unit> {
        let text = &self.lexicon.text;
        match token {
            _ if text.marks().is_exclusive(token) => vec![Unit::Mark(token)],
            _ if text.is_special(token) => Vec::new(),
            _ => text.token_bytes(token).iter().map(|&byte| Unit::Byte(byte)).collect(),
        }
    }

    /// The phase after free text has gone on with `units`. `None` if they may not follow.
    fn watch(&self, mut watch: Watch, units: &[Unit]) -> Option<Phase> {
        let triggers =
            self.triggers.as_deref().filter(|_| !watch.in_reasoning).unwrap_or(self.spelled_closer.as_slice());
        for (at, &unit) in units.iter().enumerate() {
            if watch.tail == [Unit::AnswerStart] && matches!(unit, Unit::Byte(byte) if byte.is_ascii_whitespace()) {
                continue;
            }
            watch.tail.push(unit);
            while !watch.tail.is_empty() && !triggers.iter().any(|trigger| trigger.starts_with(&watch.tail)) {
                watch.tail.remove(0);
            }
            if !triggers.contains(&watch.tail) {
                continue;
            }
            let rest = &units[at + 1..];
            if !watch.in_reasoning {
                return self.follow(self.bound(), &[&watch.tail, rest].concat());
            }
            return match rest.iter().take_while(|&&unit| unit == Unit::Byte(b'\n')).count() {
                gap if gap < rest.len() => self.follow(self.answer(), &rest[gap..]),
                gap => Some(self.after_reasoning(gap)),
            };
        }
        Some(Phase::Free(watch))
    }

    /// Goes on with text that need not be whole tokens.
    fn follow(&self, phase: Phase, units: &[Unit]) -> Option<Phase> {
        match phase {
            Phase::Free(watch) => self.watch(watch, units),
            Phase::Bound(mut parser) => {
                let byte = |unit: &Unit| if let Unit::Byte(byte) = unit { Some(*byte) } else { None };
                let tokens = |run: &[Unit]| match run {
                    &[Unit::Mark(id)] => vec![id],
                    _ => self.lexicon.spell(&run.iter().filter_map(byte).collect::<Vec<_>>()),
                };
                let mut tokens = units.chunk_by(|a, b| byte(a).and(byte(b)).is_some()).flat_map(tokens);
                tokens.all(|token| parser.try_advance(token)).then(|| self.after(parser))
            }
            _ => None,
        }
    }

    /// Text is free again after a whole call, unless the model knows no tools and would make up the result.
    fn after(&self, parser: Box<Parser>) -> Phase {
        let goes_on = self.triggers.is_some() && !self.lexicon.text.has_plain_tools();
        if goes_on && parser.is_done() { self.answer() } else { Phase::Bound(parser) }
    }

    /// What `phase` allows, and `others`.
    fn allowed_or(&self, phase: Option<Phase>, others: impl Iterator<Item = u32>) -> Result<Option<TokenSet>> {
        let mut allowed = match phase {
            Some(mut phase) => self.allowed(&mut phase)?,
            None => Some(TokenSet::none(self.lexicon.vocabulary)),
        };
        if let Some(allowed) = &mut allowed {
            others.filter(|&id| (id as usize) < self.lexicon.vocabulary).for_each(|id| allowed.insert(id));
        }
        Ok(allowed)
    }

    fn allowed(&self, phase: &mut Phase) -> Result<Option<TokenSet>> {
        let Lexicon { text, vocabulary, newlines, trigger_enders, .. } = &*self.lexicon;
        match phase {
            Phase::Bound(parser) => parser.allowed().map(Some),
            Phase::Before { newlines: left, may_reason } => {
                let gaps = newlines.iter().filter(|&&id| text.token_bytes(id).len() <= *left);
                self.allowed_or(Some(self.answer()), gaps.chain(self.opener().first().filter(|_| *may_reason)).copied())
            }
            &mut Phase::Opening(at) => self.allowed_or(self.answer_like_opener(at), once(self.opener()[at])),
            &mut Phase::Closing(at) => self.allowed_or(None, once(self.sequel()[at])),
            Phase::Free(watch) => {
                let mut known = self.forbidden.lock();
                let forbidden = known.entry(watch.clone()).or_insert_with(|| {
                    let fails = |&id: &u32| self.watch(watch.clone(), &self.units(id)).is_none();
                    // A reply that ended in its reasoning, or began a call there, would escape the constraint.
                    let marks = text.marks().exclusive().iter().map(|mark| mark.id).filter(|&id| !self.is_closer(id));
                    let escapes = text.end_ids().iter().copied().chain(marks).filter(|_| watch.in_reasoning);
                    trigger_enders.iter().copied().filter(fails).chain(escapes).collect()
                });
                Ok((!forbidden.is_empty()).then(|| {
                    let mut allowed = TokenSet::all(*vocabulary);
                    forbidden.iter().for_each(|&id| allowed.remove(id));
                    allowed
                }))
            }
        }
    }

    fn is_closer(&self, token: u32) -> bool {
        self.lexicon.reasoning.as_ref().is_some_and(|it| it.closer_id == Some(token))
    }

    fn advance(&self, phase: Phase, token: u32) -> Result<Phase> {
        let (length, misfit) = (self.lexicon.text.token_bytes(token).len(), || stuck("a token does not fit"));
        match phase {
            Phase::Before { may_reason: true, .. } if self.opener().first() == Some(&token) => Ok(self.opening(1)),
            Phase::Before { newlines, .. } if self.lexicon.newlines.contains(&token) && length <= newlines => {
                Ok(Phase::Before { newlines: newlines - length, may_reason: false })
            }
            Phase::Before { .. } => self.advance(self.answer(), token),
            Phase::Opening(at) if self.opener()[at] == token => Ok(self.opening(at + 1)),
            Phase::Opening(at) => self.advance(self.answer_like_opener(at).ok_or_else(misfit)?, token),
            Phase::Closing(at) => (self.sequel()[at] == token).then(|| self.closing(at + 1)).ok_or_else(misfit),
            Phase::Free(Watch { in_reasoning: true, .. }) if self.is_closer(token) => Ok(self.closing(0)),
            Phase::Free(watch) => self.watch(watch, &self.units(token)).ok_or_else(misfit),
            // Only end tokens follow, which a request may ignore.
            Phase::Bound(ref parser) if parser.is_done() => Ok(phase),
            Phase::Bound(mut parser) => parser.advance(token).map(|()| self.after(parser)),
        }
    }
}

impl Guide for ReplyGuide {
    fn allowed(&mut self) -> Result<Option<TokenSet>> {
        self.shared.allowed(&mut self.phase)
    }

    fn advance(&mut self, token: u32) -> Result<()> {
        let phase = std::mem::replace(&mut self.phase, reasoning());
        self.phase = self.shared.advance(phase, token)?;
        Ok(())
    }

    fn is_costly(&self) -> bool {
        matches!(&self.phase, Phase::Bound(parser) if parser.is_costly())
    }

    fn trim(&mut self) -> Result<()> {
        if let Phase::Bound(parser) = &mut self.phase {
            parser.trim()?;
        }
        self.shared.fresh.lock().trim()
    }

    fn fork(&self) -> Box<dyn Guide> {
        Box::new(self.clone())
    }

    fn isolate(&self, interrupt: &Arc<Interrupt>) -> Box<dyn Guide> {
        let Shared { lexicon, fresh, triggers, spelled_closer, forbidden } = &*self.shared;
        let (fresh, forbidden) = (Mutex::new(fresh.lock().restarted(interrupt)), Mutex::new(forbidden.lock().clone()));
        let (lexicon, triggers, spelled_closer) = (lexicon.clone(), triggers.clone(), spelled_closer.clone());
        let shared = Arc::new(Shared { lexicon, fresh, triggers, spelled_closer, forbidden });
        let phase = match &self.phase {
            Phase::Bound(parser) => Phase::Bound(Box::new(parser.isolated(interrupt))),
            free => free.clone(),
        };
        Box::new(Self { shared, phase })
    }
}
