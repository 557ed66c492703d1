//! The speed of whole replies: by draft length, and several at once.

use std::time::Duration;

use redraft::{DraftLen, Event, Message, Reply, Request, SpeculativeConfig, Stream};
use serde_json::{Value, json};

use super::{Args, Bench, Part, advice, cells};
use crate::cli::failure::{Failure, Outcome};
use crate::cli::terminal::{figure, milliseconds, remark};
use crate::cli::transcript::{decode_speed, tokens_per_round};
use crate::cli::{options, prompts};

const PLAIN: DraftLen = DraftLen::Fixed(0);
/// About what a chat template adds to a question and its answer.
const TEMPLATE_TOKENS: usize = 10;

impl Bench {
    pub(super) fn replies(&mut self) -> Outcome {
        let history = self.history()?;
        let request = |(name, prompt): (String, String)| {
            let request = Request::chat(history.iter().cloned().chain([Message::user(prompt)]));
            (name, request.max_tokens(self.args.max_tokens).ignore_eos(self.args.ignore_eos))
        };
        let requests: Vec<(String, Request)> = prompts::named(&self.args.prompt).into_iter().map(request).collect();
        if self.args.runs(Part::Drafts) && self.args.model.has_drafter() {
            self.drafts(&requests)?;
        }
        match self.args.streams {
            Some(count) if self.args.runs(Part::Streams) => self.streams(&requests, count),
            _ => Ok(()),
        }
    }

    /// Earlier turns that fill `--depth`.
    fn history(&self) -> Outcome<Vec<Message>> {
        let (mut turns, mut tokens) = (Vec::new(), 0);
        while tokens < self.args.depth as usize {
            let (factor, top) = (2 + turns.len() * 3 % 11, 6 + turns.len() % 7);
            let question = format!("Write the {factor} times table up to {top}.");
            let answer =
                (1..=top).map(|by| format!("{factor} x {by} = {}", factor * by)).collect::<Vec<_>>().join("\n");
            tokens += self.engine.encode(&question)?.len() + self.engine.encode(&answer)?.len() + TEMPLATE_TOKENS;
            turns.extend([Message::user(question), Message::assistant(answer)]);
        }
        Ok(turns)
    }

    fn drafting(&self, request: &Request, draft_len: DraftLen) -> Request {
        request.clone().speculation(SpeculativeConfig { draft_len, rollback: self.args.rollback })
    }

    fn wait(&self, stream: Stream, task: &str) -> Outcome<Reply> {
        for event in stream {
            match event? {
                Event::Prefill { done, total, .. } => self.meter.prefill(done, total),
                Event::Done(reply) => return Ok(*reply),
                _ => self.meter.running(task),
            }
        }
        Err(Failure::Failed("the stream ended without a reply".into()))
    }

    fn drafts(&mut self, requests: &[(String, Request)]) -> Outcome {
        let mut lengths = vec![PLAIN];
        for &asked in &self.args.draft {
            let length = options::within_limits(asked, &self.engine);
            lengths.extend((!lengths.contains(&length)).then_some(length));
        }
        // By length, then by prompt. The lengths take turns, so that a busy moment does not favour one.
        let mut fastest: Vec<Vec<Reply>> = vec![Vec::new(); lengths.len()];
        for _ in 0..self.args.turns {
            for (index, (name, request)) in requests.iter().enumerate() {
                for (replies, &length) in fastest.iter_mut().zip(&lengths) {
                    let stream = self.engine.stream(self.drafting(request, length))?;
                    let reply = self.wait(stream, &format!("timing {name}, --draft {length}"))?;
                    match replies.get_mut(index) {
                        Some(best) if reply.stats.decode_time < best.stats.decode_time => *best = reply,
                        Some(_) => {}
                        None => replies.push(reply),
                    }
                }
            }
        }
        self.show_drafts(requests, &lengths, &fastest)?;
        self.report["advice"] = json!(advice::lines(&lengths, &fastest));
        let last = lengths[lengths.len() - 1];
        let (name, request) = (format!("one reply with --draft {last}"), self.drafting(&requests[0].1, last));
        self.profile(&name, |engine| engine.generate(request).map(drop))
    }

    fn show_drafts(&mut self, requests: &[(String, Request)], lengths: &[DraftLen], replies: &[Vec<Reply>]) -> Outcome {
        let names = || requests.iter().map(|(name, _)| name.clone());
        let mut rows = vec![[cells(["--draft"]), names().collect(), cells(["all", "speed-up", "per round"])].concat()];
        let plain = decode_speed(&replies[0]);
        for (&length, replies) in lengths.iter().zip(replies) {
            let (speed, per_round) = (decode_speed(replies), tokens_per_round(replies));
            let (speeds, speedup) = (replies.iter().map(|reply| decode_speed([reply])), speed / plain.max(1e-9));
            let total = |time: fn(&Reply) -> Duration| milliseconds(replies.iter().map(time).sum());
            self.report["drafts"][length.to_string()] = json!({
                "tok_s": speed, "speedup": speedup, "tokens_per_round": per_round,
                "by_prompt": names().zip(speeds.clone()).collect::<Value>(),
                "draft_ms": total(|reply| reply.stats.draft_time),
                "verify_ms": total(|reply| reply.stats.verify_time),
                "rollback_ms": total(|reply| reply.stats.rollback_time),
            });
            let totals = vec![figure(speed), format!("{speedup:.2}x"), format!("{per_round:.1}")];
            rows.push([vec![length.to_string()], speeds.map(figure).collect(), totals].concat());
        }
        let prompt_tokens = replies[0].iter().map(|reply| reply.prompt_ids.len()).sum::<usize>() / requests.len();
        self.report["mean_prompt_tokens"] = json!(prompt_tokens);
        self.show(&format!("Tokens per second by draft length, after prompts of about {prompt_tokens} tokens"), &rows)?;
        let Args { model, shape, depth, .. } = &self.args;
        if model.model.is_none() && model.drafter.is_none() {
            remark(match (shape, depth) {
                (None, 256..) => "The toy's drafter knows only 256 positions; that of --shape has a window, and lasts.",
                _ => "The built-in drafter is right more often than published ones (4 to 6.5 tokens a round).",
            });
        }
        Ok(())
    }

    fn streams(&mut self, requests: &[(String, Request)], count: usize) -> Outcome {
        let mut setups = vec![("one_plain", 1, PLAIN), ("plain", count, PLAIN)];
        setups.extend(self.args.model.has_drafter().then_some(("auto", count, DraftLen::Auto)));
        let mut speeds = vec![0.0_f64; setups.len()];
        for _ in 0..self.args.turns {
            for (best, &(_, count, length)) in speeds.iter_mut().zip(&setups) {
                *best = best.max(self.throughput(requests, count, length)?);
            }
        }
        let mut rows = vec![cells(["streams", "--draft", "tok/s", "speed-up"])];
        self.report["streams"]["count"] = json!(count);
        for ((name, count, length), speed) in setups.into_iter().zip(&speeds) {
            self.report["streams"][format!("{name}_tok_s")] = json!(speed);
            rows.push(vec![
                count.to_string(),
                length.to_string(),
                figure(*speed),
                format!("{:.2}x", speed / speeds[0].max(1e-9)),
            ]);
        }
        self.show("Tokens per second over all streams", &rows)
    }

    /// Replies of equal length, from the first token of the slowest to its last.
    fn throughput(&self, requests: &[(String, Request)], count: usize, length: DraftLen) -> Outcome<f64> {
        let start =
            |(_, request): &(String, Request)| self.engine.stream(self.drafting(request, length).ignore_eos(true));
        let streams = requests.iter().cycle().take(count).map(start).collect::<Result<Vec<_>, _>>()?;
        let task = format!("timing {count} at once, --draft {length}");
        let replies = streams.into_iter().map(|stream| self.wait(stream, &task)).collect::<Outcome<Vec<_>>>()?;
        let slowest = replies.iter().map(|reply| reply.stats.decode_time).max().unwrap_or_default();
        Ok(replies.iter().map(|reply| reply.tokens.len() - 1).sum::<usize>() as f64 / slowest.as_secs_f64().max(1e-9))
    }
}
