//! From the drafter's logits to the pieces of text that may come next, by the request's own sampling.
//!
//! The context ends where one of the target's tokens does, which may be inside one of the drafter's. So the first step
//! also has the row before the last few, the *open* tokens, kept to those that begin with their bytes and so may replace them.

use super::transcript::Texts;
use crate::draft::{Ask, WIDTH, choice};
use crate::model::Candidates;

/// The most tokens at the end of a text that one longer token may replace.
pub(super) const MOST_OPEN: usize = 3;

/// A way to go on.
#[derive(Clone, Copy)]
pub(super) struct Piece<'a> {
    /// In the drafter's vocabulary.
    pub token: u32,
    /// Whether it takes the place of the open tokens, and does not follow them.
    pub replaces: bool,
    /// The text that it adds.
    pub bytes: &'a [u8],
    /// The target's token of the same bytes, or else a number that is none of its ids.
    target_id: u32,
}

/// Knows which of the drafter's tokens may replace the end of a text.
pub(super) struct Healer {
    /// For each of the drafter's tokens, whether the target has one of the same bytes.
    is_shared: Vec<bool>,
}

/// The open tokens: how many they are, and the longer tokens that may replace them.
#[derive(Default)]
pub(super) struct Open {
    pub count: usize,
    pub longer: Vec<u32>,
}

impl Healer {
    pub fn new(Texts { own, target }: Texts) -> Self {
        Self { is_shared: (0..own.size() as u32).map(|id| target.id_of_bytes(own.token_bytes(id)).is_some()).collect() }
    }

    /// The most of the last `unsettled` tokens that a longer one may replace, after the target has written `written`.
    pub fn open(&self, Texts { own, target }: Texts, unsettled: &[u32], written: &[u32]) -> Open {
        let open = |count: usize| {
            let bytes = own.bytes_of(&unsettled[unsettled.len() - count..]);
            // Where one of the target's tokens began at the same place, it has already declined all that it has itself.
            let began_there = (1..=written.len().min(MOST_OPEN))
                .any(|count| target.bytes_of(&written[written.len() - count..]) == bytes);
            let may_replace = |&id: &u32| own.token_bytes(id) != bytes && !(began_there && self.is_shared[id as usize]);
            Open { count, longer: own.ids_starting_with(&bytes).iter().copied().filter(may_replace).collect() }
        };
        (1..=MOST_OPEN.min(unsettled.len())).rev().map(open).find(|open| !open.longer.is_empty()).unwrap_or_default()
    }
}

/// The likeliest pieces after `drafts`, best first, with their chances. `instead` has the open tokens, and the candidates
/// for their place.
pub(super) fn rank<'a>(
    texts: Texts<'a>,
    (ask, drafts): (&Ask, &[u32]),
    instead: Option<(&[u32], Candidates)>,
    after: Candidates,
) -> Vec<(Piece<'a>, f32)> {
    let scale = ask.sampling.scale();
    let piece = |token: u32, known_bytes: usize| {
        let bytes = texts.own.token_bytes(token).get(known_bytes..).filter(|bytes| !bytes.is_empty())?;
        let target_id = texts.target.id_of_bytes(bytes).unwrap_or(!token);
        Some(Piece { token, replaces: known_bytes > 0, bytes, target_id })
    };
    let (mut pieces, mut stays) = (Vec::new(), 1.0);
    if let Some((open, Candidates { tokens, log_sum })) = instead {
        let chances = tokens.into_iter().map(|(token, logit)| (token, (logit * scale - log_sum).exp()));
        let known = texts.own.bytes_of(open);
        // The first of the open tokens stands for them all, and so does one token of the same bytes.
        let is_the_same = |token| token == open[0] || texts.own.token_bytes(token) == known;
        stays = chances.clone().filter(|&(token, _)| is_the_same(token)).map(|(_, chance)| chance).sum();
        pieces.extend(chances.filter_map(|(token, chance)| Some((piece(token, known.len())?, chance))));
    }
    for (token, logit) in after.tokens {
        let Some(piece) = piece(token, 0) else { continue };
        let logit = ask.penalties.apply(piece.target_id, logit, drafts);
        pieces.push((piece, stays * (logit * scale - after.log_sum).exp().min(1e9)));
    }
    pieces.retain(|(_, chance)| *chance > 0.0);
    // A bias may have raised the sum.
    let total = pieces.iter().map(|(_, chance)| chance).sum::<f32>().max(1.0);
    pieces.iter_mut().for_each(|(_, chance)| *chance /= total);
    pieces.sort_by(|a, b| b.1.total_cmp(&a.1));
    choice::weigh_by_noise(&mut pieces, ask.sampling, ask.tokens.len() + drafts.len(), |piece| piece.target_id);
    pieces.truncate(WIDTH);
    pieces
}
