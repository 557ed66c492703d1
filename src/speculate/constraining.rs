//! Fits a round's drafts to each reply's constraint, and finds the allowed tokens for every row.

use std::time::Instant;

use super::{DraftLen, Sequence};
use crate::constraint::Matcher;
use crate::model::MAX_BLOCK;

/// The name, in a [`Round`](super::Round), of drafts that only the constraint made.
pub(super) const FORCED: &str = "forced";

/// The pass has room for `spare_rows` more.
pub(super) fn constrain(sequences: &mut [Sequence], mut spare_rows: usize) {
    for sequence in sequences {
        sequence.proposed = sequence.drafts().len();
        let (began, is_decoding) = (Instant::now(), sequence.is_decoding());
        let longest = match sequence.config.draft_len {
            _ if !is_decoding => 0,
            DraftLen::Fixed(length) => length.min(MAX_BLOCK - 1),
            _ => MAX_BLOCK - 1,
        };
        let most = longest.min(sequence.room()).min(sequence.proposed + spare_rows);
        let (offer, chooses) = (sequence.drafts().to_vec(), sequence.logit_rows() > 0);
        let Some(matcher) = sequence.matcher.as_mut().filter(|_| chooses) else { continue };
        let drafts = fit(matcher, &offer, most);
        if is_decoding {
            spare_rows = spare_rows + offer.len() - drafts.len();
            sequence.proposed = offer.iter().zip(&drafts).take_while(|(offered, draft)| offered == draft).count();
            sequence.source = sequence.source.filter(|_| sequence.proposed > 0);
            sequence.rows.splice(1.., drafts);
            sequence.stats.mask_time += began.elapsed();
        }
    }
}

/// The offer up to its first forbidden token, and then the tokens that are forced, which cannot fail.
fn fit(matcher: &mut Matcher, offer: &[u32], most: usize) -> Vec<u32> {
    let mut path = Vec::new();
    loop {
        let Ok(allowed) = matcher.explore(&path) else {
            // A row without its mask could give a token that plain decoding would not.
            path.pop();
            return path;
        };
        let offered = offer.get(path.len()).copied().filter(|_| offer.starts_with(&path));
        let next = match allowed {
            Some(allowed) => allowed.only().or(offered.filter(|&token| allowed.contains(token))),
            None => offered,
        };
        // An end token needs no row after it.
        match next.filter(|&token| path.len() < most && !matcher.is_end(token)) {
            Some(token) => path.push(token),
            None => return path,
        }
    }
}
