//! Drafts from the tokens that the target has favoured after similar contexts.
//!
//! Every verified row shows the target's leading tokens after its context, whether or not the row is kept. Tables add
//! those up by the context's last few tokens, and a guess blends the records of longer contexts over shorter ones.

mod table;

use self::table::Table;
use super::tree::Options;
use super::{Ask, Brief, Lesson, MAX_TREE_DRAFTS, Proposer, Scope, Tree, WIDTH, choice, last};
use crate::Result;
use crate::backend::Devices;
use crate::model::Model;
use crate::sampling::Sampling;

/// The contexts by which a row is filed, vaguest first: how many tokens, how many later ones are passed over, and the
/// observations that the vaguer contexts together count for beside this one.
const CONTEXTS: [(usize, usize, f32); 5] = [(0, 0, 1.0), (2, 1, 3.0), (1, 0, 1.2), (2, 0, 1.5), (4, 0, 2.0)];
/// No context reaches back further.
const LONGEST_CONTEXT: usize = 4;
/// A record takes about 100 bytes. Each running request has a table, and all scopes share one more.
const OWN_RECORDS: usize = 28 << 10;
const SHARED_RECORDS: usize = 224 << 10;
/// What an observation counts for if it is of an earlier request, and if it is a token of the prompt.
const SHARED_WEIGHT: f32 = 0.3;
const PROMPT_WEIGHT: f32 = 0.3;
/// Only the end of a long prompt is filed, so that it delays no first token.
const PROMPT_TOKENS: usize = 1024;
/// A chain ends where it has less of a chance than this.
const LEAST_CHANCE: f32 = 0.05;

pub(crate) struct Successors {
    shared: Table,
    slots: Vec<Option<Learner>>,
}

/// What one request has learnt.
#[derive(Clone)]
struct Learner {
    scope: Option<Scope>,
    own: Table,
}

/// The key of each of the [`CONTEXTS`] that `tokens` is long enough for, with that context's index.
fn keys(scope: Scope, tokens: &[u32]) -> impl Iterator<Item = (usize, u64)> {
    CONTEXTS.iter().enumerate().filter_map(move |(index, &(length, gap, _))| {
        let start = tokens.len().checked_sub(length + gap)?;
        Some((index, scope.hash(&tokens[start..start + length]).wrapping_add(index as u64)))
    })
}

fn file(table: &mut Table, scope: Scope, context: &[u32], weight: f32, chances: &[(u32, f32)]) {
    keys(scope, context).for_each(|(_, key)| table.add(key, weight, chances));
}

/// The context that a row is filed by.
pub(super) fn end_of(tokens: &[u32], path: &[u32]) -> Vec<u32> {
    [last(tokens, Some(LONGEST_CONTEXT)), path].concat()
}

impl Successors {
    pub fn new(slots: usize) -> Self {
        Self { shared: Table::new(SHARED_RECORDS), slots: vec![None; slots] }
    }

    /// The likeliest tokens after `context`, best first.
    fn blend(&self, Learner { scope, own }: &Learner, context: &[u32]) -> Options {
        let mut blended = Options::new();
        let shared_keys = scope.map(|scope| keys(scope, context));
        let mut shared_records = shared_keys.into_iter().flatten().map(|(_, key)| self.shared.get(key));
        for (index, key) in keys(Scope::default(), context) {
            let (records, vaguer) = ([own.get(key), shared_records.next().flatten()], CONTEXTS[index].2);
            let total = vaguer + records.iter().flatten().map(|record| record.weight).sum::<f32>();
            blended.iter_mut().for_each(|(_, chance)| *chance *= vaguer / total);
            for (token, part) in records.into_iter().flatten().flat_map(|record| record.tokens) {
                match blended.iter_mut().find(|(known, _)| *known == token) {
                    Some((_, chance)) => *chance += part / total,
                    None => blended.extend((part > 0.0).then_some((token, part / total))),
                }
            }
        }
        blended.sort_by(|a, b| b.1.total_cmp(&a.1));
        blended
    }

    fn draft(&self, slot: usize, (tokens, sampling): (&[u32], &Sampling), depth: usize, branches: usize) -> Tree {
        let (mut tree, mut reached) = (Tree::default(), 1.0);
        let Some(learner) = &self.slots[slot] else { return tree };
        let options_after = |path: &[u32]| {
            let mut options = if path.len() < depth { self.blend(learner, &end_of(tokens, path)) } else { Vec::new() };
            choice::weigh_by_noise(&mut options, sampling, tokens.len() + path.len(), |&token| token);
            options.truncate(WIDTH);
            options
        };
        while reached >= LEAST_CHANCE
            && let Some(&(token, chance)) = options_after(&tree.tokens().collect::<Vec<_>>()).first()
        {
            tree.push(token, chance);
            reached *= chance;
        }
        tree.branch_out(branches, options_after);
        tree
    }
}

impl Proposer for Successors {
    fn kind(&self) -> &'static str {
        "successors"
    }

    fn max_depth(&self) -> usize {
        MAX_TREE_DRAFTS
    }

    fn propose(&mut self, _: &mut Model, _: &mut Devices, asks: &mut [Ask]) -> Result<Vec<Tree>> {
        let draft = |ask: &Ask| self.draft(ask.state.slot(), (ask.tokens, ask.sampling), ask.depth, ask.branches);
        Ok(asks.iter().map(draft).collect())
    }

    fn begin(&mut self, slot: usize, prompt: &[u32], brief: &Brief) {
        let mut own = Table::new(OWN_RECORDS);
        for at in prompt.len().saturating_sub(PROMPT_TOKENS)..prompt.len() {
            file(&mut own, Scope::default(), &prompt[..at], PROMPT_WEIGHT, &[(prompt[at], 1.0)]);
        }
        self.slots[slot] = Some(Learner { scope: brief.learning_scope(), own });
    }

    fn learns(&self) -> bool {
        true
    }

    fn learn(&mut self, slot: usize, tokens: &[u32], path: &[u32], leading: &[(u32, f32)]) {
        let Some(Learner { scope, own }) = &mut self.slots[slot] else { return };
        let context = end_of(tokens, path);
        file(own, Scope::default(), &context, 1.0, leading);
        if let Some(scope) = *scope {
            file(&mut self.shared, scope, &context, SHARED_WEIGHT, leading);
        }
    }

    fn study(&mut self, scope: Scope, lesson: &Lesson) {
        lesson.rows.iter().for_each(|row| file(&mut self.shared, scope, &row.context, SHARED_WEIGHT, &row.leading));
    }

    fn end(&mut self, slot: usize, _: &[u32], _: usize) {
        self.slots[slot] = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_scope(salt: &str) -> Brief {
        Brief { scope: Some(Scope::of(Some(salt))), recalls: true, ..Brief::default() }
    }

    fn first_choices(successors: &Successors, tokens: &[u32]) -> Vec<u32> {
        let tree = successors.draft(0, (tokens, &Sampling::default()), 1, 1);
        tree.tokens().collect()
    }

    #[test]
    fn a_rejected_row_teaches_and_a_longer_context_wins() {
        let mut successors = Successors::new(1);
        successors.begin(0, &[1], &Brief::default());
        successors.learn(0, &[1, 2, 3], &[4], &[(5, 0.6), (6, 0.3)]);
        successors.learn(0, &[1, 2, 3], &[9, 4], &[(7, 0.6), (8, 0.3)]);
        assert_eq!(first_choices(&successors, &[2, 3, 4])[0], 5);
        assert_eq!(first_choices(&successors, &[3, 9, 4])[0], 7);
        assert_eq!(first_choices(&successors, &[2, 3, 0])[0], 5, "what follows a sibling may follow this token too");
    }

    #[test]
    fn what_is_learnt_stays_in_its_scope() {
        let is_known = |first: Brief, second: Brief| {
            let mut successors = Successors::new(1);
            successors.begin(0, &[1], &first);
            successors.learn(0, &[1, 2], &[], &[(5, 0.9)]);
            successors.end(0, &[], 0);
            successors.begin(0, &[1], &second);
            first_choices(&successors, &[1, 2]).contains(&5)
        };
        assert!(is_known(in_scope("a"), in_scope("a")));
        assert!(!is_known(in_scope("a"), in_scope("b")));
        assert!(!is_known(Brief::default(), Brief::default()));
        assert!(!is_known(in_scope("a"), Brief { recalls: false, ..in_scope("a") }));
    }

    #[test]
    fn the_first_choice_is_drawn_with_the_targets_noise() {
        let leading = [(5, 0.5), (6, 0.3), (7, 0.2)];
        let hits = (0..200).filter(|&seed| {
            let (mut successors, sampling) =
                (Successors::new(1), Sampling { temperature: 1.0, seed, ..Sampling::default() });
            successors.begin(0, &[], &Brief::default());
            successors.learn(0, &[1, 2], &[], &leading);
            let drawn = sampling.draw_among(&leading.map(|(id, chance)| (id, chance.ln())), 2).unwrap().0;
            successors.draft(0, (&[1, 2], &sampling), 1, 0).tokens().eq([drawn])
        });
        assert_eq!(hits.count(), 200);
    }
}
