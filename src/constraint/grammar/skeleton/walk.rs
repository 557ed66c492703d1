//! One mask's walk over the skeletons. The parser is asked once about each symbol at each place in the grammar.

use std::ops::RangeInclusive;

use llguidance::HashMap;
use llguidance::derivre::StateID;
use llguidance::earley::{BiasComputer, ParserRecognizer};
use llguidance::toktrie::{Recognizer, SimpleVob, TokTrie};

use super::{Node, SkeletonMasks, Symbol};

/// If skeletons leave more than one in this many tokens undecided, trying every token is quicker.
const UNDECIDED_RATIO: usize = 16;
/// So it is where most symbols lead to a new place.
const MAX_PLACES: usize = 2048;
/// The first bytes of characters beyond ASCII.
const LEAD_BYTES: RangeInclusive<u8> = 0xc2..=0xf4;

/// What the characters that a symbol stands for do at one place.
#[derive(Clone, Copy)]
enum Verdict {
    LeadTo(u16),
    Forbidden,
    Mixed,
}

/// A row of the parser, by our own count, and a state of the lexer.
type Place = (usize, StateID);

/// The methods that return an `Option` give up with `None`.
struct Walk<'a, 'b> {
    masks: &'a SkeletonMasks,
    recognizer: &'a mut ParserRecognizer<'b>,
    /// What the recognizer has taken.
    pushed: Vec<u8>,
    places: Vec<Place>,
    place_numbers: HashMap<Place, u16>,
    /// By place and symbol.
    verdicts: Vec<Option<Verdict>>,
}

/// `None` if skeletons are no help here.
pub(super) fn allowed(masks: &SkeletonMasks, recognizer: &mut ParserRecognizer) -> Option<SimpleVob> {
    recognizer.trie_started("skeletons");
    let (pushed, places, place_numbers, verdicts) = Default::default();
    let allowed = Walk { masks, recognizer, pushed, places, place_numbers, verdicts }.run();
    recognizer.trie_finished();
    allowed
}

impl Walk<'_, '_> {
    fn run(&mut self) -> Option<SimpleVob> {
        let (skeletons, vocabulary) = (&*self.masks.skeletons, self.masks.trie());
        let (mut allowed, mut undecided) = (vocabulary.alloc_token_set(), Vec::<u32>::new());
        // By depth: the symbols on the way to the node at hand, and the place before each.
        let (mut path, mut places) = (vec![0; vocabulary.max_token_len()], vec![0; vocabulary.max_token_len() + 1]);
        places[0] = self.number_of_this_place(0)?;
        let (mut at, mut allowed_from, end) = (0, 0, skeletons.nodes.len() - 1);
        while at < end {
            let Node { symbol, depth, after, .. } = skeletons.nodes[at];
            let (depth, after) = (usize::from(depth), after as usize);
            let entry = usize::from(places[depth]) * skeletons.symbols.len() + usize::from(symbol);
            let verdict = match self.verdicts[entry] {
                Some(known) => known,
                None => {
                    self.judge(&path[..depth], places[depth], symbol).inspect(|&it| self.verdicts[entry] = Some(it))?
                }
            };
            match verdict {
                Verdict::LeadTo(place) => {
                    (path[depth], places[depth + 1], at) = (symbol, place, at + 1);
                    continue;
                }
                Verdict::Forbidden => {}
                Verdict::Mixed => {
                    let tokens = skeletons.tokens_of(at..after);
                    if (undecided.len() + tokens.len()) * UNDECIDED_RATIO > skeletons.tokens.len() {
                        return None;
                    }
                    undecided.extend(tokens);
                }
            }
            skeletons.tokens_of(allowed_from..at).iter().for_each(|&token| allowed.allow_token(token));
            (at, allowed_from) = (after, after);
        }
        skeletons.tokens_of(allowed_from..end).iter().for_each(|&token| allowed.allow_token(token));
        undecided.into_iter().for_each(|token| allowed.set(token as usize, self.go_to(vocabulary.token(token))));
        Some(allowed)
    }

    /// Whether the grammar allows these bytes. The recognizer takes as many as it can.
    fn go_to(&mut self, bytes: &[u8]) -> bool {
        let shared = self.pushed.iter().zip(bytes).take_while(|(pushed, byte)| pushed == byte).count();
        self.recognizer.pop_bytes(self.pushed.len() - shared);
        self.pushed.truncate(shared);
        self.pushed.extend(bytes[shared..].iter().take_while(|&&byte| self.recognizer.try_push_byte(byte)));
        self.pushed.len() == bytes.len()
    }

    fn number_of_this_place(&mut self, row: usize) -> Option<u16> {
        let place = (row, self.recognizer.lexer_state());
        let number = *self.place_numbers.entry(place).or_insert_with(|| {
            self.places.push(place);
            self.verdicts.resize(self.places.len() * self.masks.skeletons.symbols.len(), None);
            self.places.len() as u16 - 1
        });
        (self.places.len() <= MAX_PLACES).then_some(number)
    }

    /// The lexer's state after one more byte. `None` if the lexeme ends before that byte or with it.
    fn within_lexeme(&mut self, state: StateID, byte: u8) -> Option<StateID> {
        let next = self.recognizer.lexer_mut().transition_start_state(state, Some(byte), &None);
        Some(next).filter(|next| !next.is_dead() && !next.has_lowest_match())
    }

    /// `path` leads to `place`.
    #[cold]
    fn judge(&mut self, path: &[u16], place: u16, symbol: u16) -> Option<Verdict> {
        let symbols = &self.masks.skeletons.symbols;
        let (symbol, (row, state)) = (&symbols[usize::from(symbol)], self.places[usize::from(place)]);
        let mut bytes = Vec::with_capacity(size_of::<char>() * (path.len() + 1));
        path.iter().for_each(|&earlier| bytes.extend_from_slice(symbols[usize::from(earlier)].example()));
        // The path fails only if the parser has run out of fuel, or was cancelled.
        if !self.go_to(&bytes) || self.recognizer.cancellation_requested() {
            return None;
        }
        // A lazy lexeme hands its last bytes on to the next, so there the place does not say all.
        if !state.is_dead() && !self.recognizer.lexer_mut().subsume_possible(state) {
            return None;
        }
        let may_differ = match symbol {
            Symbol::Ascii(kind) => Some(kind.clone()).filter(|kind| !self.treats_alike(state, kind.clone())),
            Symbol::Wide(_) => Some(LEAD_BYTES).filter(|_| !self.masks.keeps_wide_kinds),
            // The parser reads a special token's name again.
            &Symbol::Byte(byte) => Some(byte..=byte).filter(|_| byte == TokTrie::SPECIAL_TOKEN_MARKER),
        };
        if let Some(mut first_bytes) = may_differ {
            let allows_any = first_bytes.any(|byte| self.recognizer.byte_allowed(byte));
            return Some(if allows_any { Verdict::Mixed } else { Verdict::Forbidden });
        }
        bytes.extend(symbol.example());
        if !self.go_to(&bytes) {
            return Some(Verdict::Forbidden);
        }
        let ends_lexeme =
            symbol.example().iter().try_fold(state, |from, &byte| self.within_lexeme(from, byte)).is_none();
        self.number_of_this_place(if ends_lexeme { self.places.len() } else { row }).map(Verdict::LeadTo)
    }

    fn treats_alike(&mut self, state: StateID, mut kind: RangeInclusive<u8>) -> bool {
        let next = self.within_lexeme(state, *kind.start());
        next.is_some() && kind.all(|byte| self.within_lexeme(state, byte) == next)
    }
}
