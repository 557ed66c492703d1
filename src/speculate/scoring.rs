//! The log-probabilities of a prompt's own tokens.

use super::{Logprobs, Sequence};
use crate::backend::{Results, Ticket};
use crate::model::{Model, Query, TopKTicket};

/// What [`record`] reads back.
pub(super) struct Tickets {
    likeliest: TopKTicket,
    /// For each row, the logit of the prompt's next token.
    actual: Vec<Ticket>,
}

/// Records the ranking of the rows whose next token is in a prompt that is to be scored.
pub(super) fn record(model: &mut Model, sequences: &[Sequence]) -> Tickets {
    let (program, logits) = (&mut model.program, model.logits);
    let (mut queries, mut actual, mut first_row) = (Vec::new(), Vec::new(), 0);
    for sequence in sequences {
        let next_tokens = &sequence.tokens[sequence.state.position() + 1..][..sequence.scored_rows()];
        for (row, &token) in (first_row..).zip(next_tokens) {
            let token = sequence.state.images.token(token);
            queries.push(Query::greedy(row));
            actual.push(program.read(logits.buffer, 0, row * logits.vocabulary + token as usize, 1));
        }
        first_row += sequence.scored_rows() + sequence.logit_rows();
    }
    Tickets { likeliest: logits.rank_and_read(program, logits.leading, &queries), actual }
}

impl Tickets {
    pub fn hand_out(self, results: &Results, sequences: &mut [Sequence]) {
        let mut rows = self.likeliest.candidates(results).zip(self.actual);
        for sequence in sequences {
            let count = sequence.sampling.logprobs.unwrap_or(0);
            for (likeliest, actual) in rows.by_ref().take(sequence.scored_rows()) {
                sequence.prompt_logprobs.push(Logprobs::new(&likeliest, f32::from_bits(results[actual][0]), count));
            }
        }
    }
}
