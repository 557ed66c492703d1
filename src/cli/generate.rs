//! `redraft generate`.

use std::path::Path;

use redraft::{Engine, Event, FinishReason, Reply, Request};
use serde_json::{Value, json};

use super::cache::CacheDirOptions;
use super::failure::{Failure, Outcome};
use super::input;
use super::single_run::RunOptions;
use super::terminal::{self, milliseconds, note, remark};
use super::transcript::{LogitsFile, Transcript, legend, summary};

#[derive(clap::Args)]
pub struct Args {
    /// What to ask [default: what stdin holds]
    prompt: Option<String>,
    /// Put what stdin holds before the prompt, with an empty line between them
    #[arg(long, conflicts_with = "prompt_ids")]
    stdin: bool,
    #[command(flatten)]
    run: RunOptions,
    #[command(flatten)]
    constraint: ConstraintOptions,
    #[command(flatten)]
    cache: CacheDirOptions,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Constraint")]
#[group(multiple = false)]
struct ConstraintOptions {
    /// Answer with JSON that fits this schema, given as JSON or as a file
    #[arg(long, value_name = "JSON|FILE")]
    json_schema: Option<String>,
    /// Answer with text that this regular expression matches whole
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true)]
    regex: Option<String>,
    /// Answer in this Lark grammar, given as text or as a file
    #[arg(long, value_name = "LARK|FILE")]
    grammar: Option<String>,
}

impl ConstraintOptions {
    fn apply(&self, mut request: Request) -> Outcome<Request> {
        if let Some(schema) = &self.json_schema {
            let schema = serde_json::from_str(&text_or_file(schema, '{')?);
            request = request
                .json_schema(schema.map_err(|error| Failure::Usage(format!("the schema is not JSON: {error}")))?);
        }
        if let Some(grammar) = &self.grammar {
            request = request.lark(text_or_file(grammar, ':')?);
        }
        Ok(self.regex.iter().fold(request, Request::regex))
    }
}

/// Any text of the kind wanted has `sign` in it, so without that it is the name of a file, even of a missing one.
fn text_or_file(value: &str, sign: char) -> Outcome<String> {
    let path = Path::new(value);
    if value.contains(sign) && !path.exists() { Ok(value.into()) } else { input::read_file(path) }
}

pub fn run(args: Args) -> Outcome {
    let (mut engine, mut reply) = (None, Reply::default());
    let outcome = request(&args).and_then(|request| {
        let (loaded, logits) = args.run.load(Some(&args.cache).filter(|it| it.cache_dir.is_some()))?;
        stream(&args, engine.insert(loaded), request.logits(logits.is_some()), logits, &mut reply)
    });
    let is_unread = !args.stdin && args.prompt.as_ref().is_some_and(|prompt| prompt != "-");
    if outcome.is_ok() && is_unread && input::is_redirected_by_hand() {
        let remedy = "--stdin puts its text before the prompt";
        note!("{} stdin was not read; {remedy}", console::style("warning:").yellow().for_stderr());
    }
    let error = outcome.as_ref().err().and_then(Failure::message);
    let printed = if args.run.json { terminal::json(&report(engine.as_ref(), &reply, error)) } else { Ok(()) };
    outcome.and(printed)?;
    remark(&summary(&reply));
    if let Some(engine) = engine.filter(|engine| reply.prompt_ids.len() + reply.tokens.len() >= engine.info().context) {
        remark(&format!("the context of {} tokens is full; see --context", engine.info().context));
    }
    Ok(())
}

fn request(args: &Args) -> Outcome<Request> {
    let (form, images) = (&args.run.form, args.run.form.images()?);
    let request = match (form.token_request(), &args.prompt) {
        (Some(request), _) => request,
        (None, Some(prompt)) if prompt != "-" && !args.stdin => form.text_request(&images, prompt)?,
        (None, Some(prompt)) if prompt != "-" => match input::read_prompt()?.trim_end_matches('\n') {
            "" => form.text_request(&images, prompt)?,
            piped => form.text_request(&images, &format!("{piped}\n\n{prompt}"))?,
        },
        (None, _) => form.text_request(&images, &input::read_prompt()?)?,
    };
    args.constraint.apply(args.run.reply.apply(request))
}

/// Leaves in `reply` as much as was generated.
fn stream(
    args: &Args,
    engine: &Engine,
    request: Request,
    mut logits: Option<LogitsFile>,
    reply: &mut Reply,
) -> Outcome {
    let mut stream = engine.stream(request)?;
    reply.prompt_ids = stream.prompt_ids().into();
    let mut transcript = Transcript::new(args.run.reply.show_drafts && !args.run.json);
    if args.run.reply.show_drafts && !args.run.json {
        note!("{}", legend());
    }
    let outcome = stream.try_for_each(|event| -> Outcome {
        let event = event?;
        logits.iter_mut().try_for_each(|file| file.record(&event))?;
        if !args.run.json || matches!(event, Event::Prefill { .. }) {
            transcript.show(&event)?;
        }
        match event {
            Event::Token(token) => reply.tokens.push(token.id),
            Event::Text(text) => reply.text += &text,
            Event::Done(whole) => *reply = *whole,
            _ => {}
        }
        Ok(())
    });
    if let Some(partial) = stream.partial_reply() {
        *reply = partial;
    }
    outcome.and(transcript.finish())
}

fn report(engine: Option<&Engine>, reply: &Reply, error: Option<&str>) -> Value {
    let (info, stats) = (engine.map(Engine::info), &reply.stats);
    json!({
        "text": reply.text,
        "prompt_ids": reply.prompt_ids,
        "tokens": reply.tokens,
        "finish_reason": match (error, reply.finish_reason) {
            (None, FinishReason::Stop) => "stop",
            (None, FinishReason::Length) => "length",
            _ => "error",
        },
        "error": error,
        "backend": info.map(|info| info.backend.to_string()),
        "device": info.map(|info| &info.device),
        "cached_tokens": stats.cached_tokens,
        "encoded_images": stats.encoded_images,
        "image_ms": milliseconds(stats.image_time),
        "prefill_ms": milliseconds(stats.prefill_time),
        "decode_ms": milliseconds(stats.decode_time),
        "draft_ms": milliseconds(stats.draft_time),
        "verify_ms": milliseconds(stats.verify_time),
        "rollback_ms": milliseconds(stats.rollback_time),
        "mask_ms": milliseconds(stats.mask_time),
        "rounds": stats.rounds,
    })
}
