//! llama.cpp's `timings` and `prompt_progress`.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::call::joined;
use crate::{Origin, Reply};

/// One reply's figures while it runs.
#[derive(Default)]
pub(super) struct Timings {
    /// When the request got its slot, its prompt's tokens, and how many of them were cached.
    start: Option<(Instant, usize, usize)>,
    first_token: Option<Instant>,
    tokens: usize,
    origin: Option<Origin>,
}

impl Timings {
    /// Notes a part of the prompt, and returns the `prompt_progress`.
    pub fn prefill(&mut self, done: usize, total: usize) -> Value {
        let (start, _, cached) = *self.start.get_or_insert((Instant::now(), total, done));
        json!({"total": total, "cache": cached, "processed": done, "time_ms": start.elapsed().as_millis() as u64})
    }

    pub fn token(&mut self, origin: Origin) {
        self.first_token.get_or_insert_with(Instant::now);
        (self.tokens, self.origin) = (self.tokens + 1, Some(origin));
    }

    pub fn so_far(&self) -> Value {
        let Some(((start, prompt, cached), first_token)) = self.start.zip(self.first_token) else { return Value::Null };
        let timings = timings((prompt, cached, first_token - start), self.tokens, first_token.elapsed());
        joined(timings, json!({"origin": self.origin}))
    }
}

pub(super) fn final_timings(Reply { prompt_ids, tokens, stats, .. }: &Reply) -> Value {
    let drafts = json!({
        "draft_n": stats.drafted(),
        "draft_n_accepted": stats.accepted(),
        "acceptance_by_position": stats.acceptance_by_position(),
    });
    joined(
        timings((prompt_ids.len(), stats.cached_tokens, stats.prefill_time), tokens.len(), stats.decode_time),
        drafts,
    )
}

/// The first token belongs to the prefill.
fn timings((prompt, cached, prefill): (usize, usize, Duration), tokens: usize, decode: Duration) -> Value {
    let per_second = |count: usize, time: Duration| count as f64 / time.as_secs_f64().max(1e-6);
    let ms_each = |count: usize, time: Duration| time.as_secs_f64() * 1e3 / count.max(1) as f64;
    json!({
        "cache_n": cached,
        "prompt_n": prompt - cached,
        "prompt_ms": prefill.as_secs_f64() * 1e3,
        "prompt_per_token_ms": ms_each(prompt - cached, prefill),
        "prompt_per_second": per_second(prompt - cached, prefill),
        "predicted_n": tokens,
        "predicted_ms": decode.as_secs_f64() * 1e3,
        "predicted_per_token_ms": ms_each(tokens.saturating_sub(1), decode),
        "predicted_per_second": per_second(tokens.saturating_sub(1), decode),
    })
}
