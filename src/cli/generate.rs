//! `redraft generate`.

use std::path::PathBuf;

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
    Ok(args.reply.apply(request))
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
    let rounds = stats.rounds.iter();
    let rounds =
        rounds.map(|round| json!({ "anchor": round.anchor, "draft": round.draft, "accepted": round.accepted, "drafter": round.drafter }));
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
        "rounds": rounds.collect::<Vec<_>>(),
    })
}
