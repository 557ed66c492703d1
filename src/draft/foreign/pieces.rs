//! From the drafter's logits to the pieces of text that may come next, by the request's own sampling.
//!
//! The context ends where one of the target's tokens does, which may be inside one of the drafter's. So the first step
//! also has the row before the last few, the *open* tokens, kept to those that begin with their bytes and so may replace them.

use super::transcript::Texts;
use crate::constraint::TokenSet;
use crate::draft::{Ask, WIDTH, choice};
use crate::model::Candidates;
use crate::text::Text;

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

/// The most of the last `unsettled` tokens whose bytes begin a longer token.
pub(super) fn open_tokens(text: &Text, unsettled: &[u32], most: usize) -> usize {
    let begins_another = |&count: &usize| {
        let bytes = text.bytes_of(&unsettled[unsettled.len() - count..]);
        text.ids_starting_with(&bytes).last().is_some_and(|&longer| text.token_bytes(longer) != bytes)
    };
    (1..=most.min(unsettled.len())).rfind(begins_another).unwrap_or(0)
}

/// The tokens that may stand where the `open` ones begin.
pub(super) fn allowed_instead(text: &Text, open: &[u32], vocabulary: usize) -> TokenSet {
    let mut allowed = TokenSet::all(vocabulary);
    allowed.keep_only(text.ids_starting_with(&text.bytes_of(open)).iter().chain(open.first()).copied());
    allowed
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
