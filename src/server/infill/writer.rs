//! From the engine's events to llama.cpp's own response, and the chunks of its stream.

use std::io::Write;

use serde_json::{Value, json};

use crate::server::call::{Context, Frames, Writer, unique_id};
use crate::server::error::ApiError;
use crate::server::timings::{Timings, final_timings};
use crate::{Event, FinishReason, Reply};

/// How the client wants its answer.
pub(super) struct Delivery {
    pub choices: usize,
    /// Whether the request is only there to fill the cache.
    pub only_prompt: bool,
    pub returns_tokens: bool,
    /// Whether every chunk has `timings`.
    pub has_timings: bool,
    /// The only fields to send, such as `timings/prompt_n`. Empty for all.
    pub paths: Vec<String>,
}

/// One choice, as far as it has been streamed.
#[derive(Default)]
struct Progress {
    prompt: usize,
    generated: usize,
    /// The tokens that go out with the next chunk.
    unsent: Vec<u32>,
    timings: Timings,
}

pub(super) struct InfillWriter {
    id: String,
    model: String,
    context: usize,
    delivery: Delivery,
    progress: Vec<Progress>,
}

impl InfillWriter {
    pub fn new(context: &Context, delivery: Delivery) -> Self {
        let progress = std::iter::repeat_with(Progress::default).take(delivery.choices).collect();
        let (id, model) = (unique_id("infill-"), context.model.clone());
        Self { id, model, context: context.engine.info().context, delivery, progress }
    }

    /// A choice's last object. `content` and `tokens` are what has not been sent of it.
    fn ending(&self, index: usize, reply: &Reply, content: &str, tokens: &[u32]) -> Value {
        let Delivery { only_prompt, paths, .. } = &self.delivery;
        let (prompt, generated) = (reply.prompt_ids.len(), if *only_prompt { 0 } else { reply.tokens.len() });
        let is_cut = *only_prompt || reply.finish_reason == FinishReason::Length;
        let stop = reply.stop.as_deref().filter(|_| !is_cut);
        let all = json!({
            "index": index,
            "content": if *only_prompt { "" } else { content },
            "tokens": if *only_prompt { &[] } else { tokens },
            "stop": true,
            "model": self.model,
            "tokens_predicted": generated,
            "tokens_evaluated": prompt,
            "tokens_cached": prompt + generated.saturating_sub(1),
            "has_new_line": !only_prompt && reply.text.contains('\n'),
            "truncated": is_cut && prompt + generated >= self.context,
            "stop_type": if is_cut { "limit" } else { stop.map_or("eos", |_| "word") },
            "stopping_word": stop.unwrap_or_default(),
            "timings": final_timings(reply),
        });
        if paths.is_empty() {
            return all;
        }
        paths.iter().filter_map(|path| Some((path.clone(), all.pointer(&format!("/{path}"))?.clone()))).collect()
    }
}

impl Writer for InfillWriter {
    fn id(&self) -> &str {
        &self.id
    }

    fn whole(&mut self, replies: &[Reply], out: &mut dyn Write) -> serde_json::Result<()> {
        let ending = |(index, reply): (usize, &Reply)| {
            self.ending(index, reply, &reply.text, if self.delivery.returns_tokens { &reply.tokens } else { &[] })
        };
        match &replies.iter().enumerate().map(ending).collect::<Vec<_>>()[..] {
            [only] => serde_json::to_writer(out, only),
            several => serde_json::to_writer(out, several),
        }
    }

    fn event(&mut self, index: usize, event: Event, out: &mut Frames) {
        let progress = &mut self.progress[index];
        match event {
            Event::Prefill { done, total, .. } => {
                progress.timings.prefill(done, total);
                progress.prompt = total;
            }
            Event::Token(token) => {
                progress.timings.token(token.origin);
                progress.unsent.push(token.id);
                progress.generated += 1;
            }
            Event::Text(text) if !self.delivery.only_prompt => {
                let mut chunk = json!({
                    "index": index,
                    "content": text,
                    "tokens": std::mem::take(&mut progress.unsent),
                    "stop": false,
                    "tokens_predicted": progress.generated,
                    "tokens_evaluated": progress.prompt,
                });
                if self.delivery.has_timings {
                    chunk["timings"] = progress.timings.so_far();
                }
                out.data(&chunk);
            }
            Event::Done(reply) => out.data(&self.ending(index, &reply, "", &self.progress[index].unsent)),
            _ => {}
        }
    }

    fn fail(&mut self, error: &ApiError, out: &mut Frames) {
        out.data(&error.json());
    }
}
