//! `redraft generate`.

use std::path::{Path, PathBuf};

use redraft::{Engine, Event, FinishReason, Reply, Request};
use serde_json::{Value, json};

use super::failure::{Failure, Outcome};
use super::input;
use super::options::{ModelOptions, PromptOptions, ReplyOptions};
use super::terminal::{self, milliseconds, note, remark};
use super::transcript::{LogitsFile, Transcript, legend, summary};

#[derive(clap::Args)]
pub struct Args {
    /// What to ask [default: what stdin holds]
    prompt: Option<String>,
    /// Put what stdin holds before the prompt, with an empty line between them
    #[arg(long, conflicts_with = "prompt_ids")]
    stdin: bool,
    /// Print one JSON object in place of the text, also after an error
    #[arg(long)]
    json: bool,
    /// Write each generated token's row of logits, as little-endian f32
    #[arg(long, value_name = "FILE")]
    dump_logits: Option<PathBuf>,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    form: PromptOptions,
    #[command(flatten)]
    reply: ReplyOptions,
    #[command(flatten)]
    constraint: ConstraintOptions,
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
        // No later request could use a prefix cache.
        let engine = engine.insert(args.model.load(args.model.source().prefix_cache_bytes(0))?);
        let logits = args.dump_logits.as_deref().map(LogitsFile::create).transpose()?;
        args.model.introduce_demo();
        args.reply.drafts.mention_limit(engine);
        stream(&args, engine, request.logits(logits.is_some()), logits, &mut reply)
    });
    // By now, even a slow writer has had its time.
    if outcome.is_ok() && args.prompt.is_some() && input::is_waiting() {
        let remedy = "--stdin puts it before the prompt";
        note!("{} the text on stdin was not read; {remedy}", console::style("warning:").yellow().for_stderr());
    }
    let error = outcome.as_ref().err().and_then(Failure::message);
    let printed = if args.json { terminal::json(&report(engine.as_ref(), &reply, error)) } else { Ok(()) };
    outcome.and(printed)?;
    remark(&summary(&reply));
    if let Some(engine) = engine.filter(|engine| reply.prompt_ids.len() + reply.tokens.len() >= engine.info().context) {
        remark(&format!("the context of {} tokens is full; see --context", engine.info().context));
    }
    Ok(())
}

fn request(args: &Args) -> Outcome<Request> {
    let request = match (args.form.token_request(), &args.prompt) {
        (Some(request), _) => request,
        (None, Some(prompt)) if prompt != "-" && !args.stdin => args.form.text_request(prompt)?,
        (None, Some(prompt)) if prompt != "-" => match input::read_prompt()?.trim_end_matches('\n') {
            "" => args.form.text_request(prompt)?,
            piped => args.form.text_request(&format!("{piped}\n\n{prompt}"))?,
        },
        (None, _) => args.form.text_request(&input::read_prompt()?)?,
    };
    args.constraint.apply(args.reply.apply(request))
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
    let mut transcript = Transcript::new(args.reply.show_drafts && !args.json);
    if args.reply.show_drafts && !args.json {
        note!("{}", legend());
    }
    let outcome = stream.try_for_each(|event| -> Outcome {
        let event = event?;
        logits.iter_mut().try_for_each(|file| file.record(&event))?;
        if !args.json || matches!(event, Event::Prefill { .. }) {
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
        "prefill_ms": milliseconds(stats.prefill_time),
        "decode_ms": milliseconds(stats.decode_time),
        "draft_ms": milliseconds(stats.draft_time),
        "verify_ms": milliseconds(stats.verify_time),
        "rollback_ms": milliseconds(stats.rollback_time),
        "mask_ms": milliseconds(stats.mask_time),
        "rounds": stats.rounds,
    })
}
