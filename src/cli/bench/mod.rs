//! `redraft bench`.

mod advice;
mod passes;
mod replies;

use clap::ValueEnum;
use redraft::{DraftLen, Engine, Rollback, diagnostics};
use serde_json::{Value, json};

use super::failure::{Failure, Outcome};
use super::meter::Meter;
use super::options::{self, ModelOptions, positive};
use super::terminal::{self, remark, say};

/// Room for a built-in prompt, and for the last turn of `--depth`.
const PROMPT_ROOM: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    Prefill,
    Steps,
    Bandwidth,
    Drafts,
    Streams,
}

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object in place of the report
    #[arg(long)]
    json: bool,
    /// Grow the built-in pair to the shapes of this Qwen3.5 model; `35b-a3b` has 8 of its 40 layers
    #[arg(long, value_parser = ["0.8b", "4b", "9b", "27b", "35b-a3b", "35b-a3b-full"], conflicts_with = "model")]
    shape: Option<String>,
    /// The grown pair's vocabulary; 32768 suits a software device [default: 248320]
    #[arg(long, value_name = "N", requires = "shape", value_parser = positive())]
    vocab: Option<usize>,
    /// Run only these parts
    #[arg(long, value_name = "PARTS", value_delimiter = ',')]
    only: Vec<Part>,
    /// Also show the time in each kernel
    #[arg(long)]
    profile: bool,
    /// The tokens in the timed prefill
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = positive())]
    prefill: usize,
    /// The widths of the timed steps: at most 16, or with a drafter 64
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1,2,4,8,16", value_parser = positive())]
    rows: Vec<usize>,
    /// The steps of each width, of which the fastest counts
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = positive())]
    repeats: usize,
    /// Time the steps and the replies after this many tokens of context
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: u32,
    /// The draft lengths to time beside plain decoding
    #[arg(long, value_name = "auto|N|tree:N,..", value_delimiter = ',', default_value = "3,7,15,tree:15,auto")]
    draft: Vec<DraftLen>,
    /// How rejected drafts leave the recurrent state
    #[arg(long, value_name = "METHOD", default_value = "replay", value_parser = options::rollback())]
    rollback: Rollback,
    /// A prompt for the replies; may be repeated [default: four built-in prompts]
    #[arg(long, value_name = "TEXT")]
    prompt: Vec<String>,
    /// The most tokens in each reply
    #[arg(short = 'n', long, value_name = "N", default_value_t = 128, value_parser = positive())]
    max_tokens: usize,
    /// Generate end tokens like any other
    #[arg(long)]
    ignore_eos: bool,
    /// The runs of each reply, taken in turns, of which the fastest counts
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = positive())]
    turns: usize,
    /// Also time this many replies at once
    #[arg(long, value_name = "N", value_parser = positive())]
    streams: Option<usize>,
    #[command(flatten)]
    model: ModelOptions,
}

impl Args {
    fn runs(&self, part: Part) -> bool {
        self.only.is_empty() || self.only.contains(&part)
    }

    fn context(&self) -> usize {
        let steps = self.repeats.saturating_add(1).saturating_mul(self.rows.iter().sum());
        // The turns that fill the depth are counted without the chat template, so they may overshoot.
        let depth = self.depth as usize + self.depth as usize / 8;
        let longest_prompt = self.prompt.iter().map(String::len).max().unwrap_or(0);
        steps.max(self.max_tokens + longest_prompt).saturating_add(self.prefill.max(depth) + PROMPT_ROOM)
    }
}

struct Bench {
    args: Args,
    engine: Engine,
    meter: Meter,
    report: Value,
}

impl Bench {
    /// Shows a result as soon as it is known, unless the report is to be JSON.
    fn show(&self, title: &str, rows: &[Vec<String>]) -> Outcome {
        self.meter.clear();
        if self.args.json { Ok(()) } else { say!("\n{title}").and_then(|()| terminal::table(rows)) }
    }
}

pub fn run(args: Args) -> Outcome {
    if args.only.contains(&Part::Drafts) && !args.model.has_drafter() {
        return Err(Failure::Usage("--only drafts cannot go with -d none".into()));
    }
    if args.only.contains(&Part::Streams) && args.streams.is_none() {
        return Err(Failure::Usage("--only streams needs --streams N".into()));
    }
    let source = args.shape.as_ref().map_or_else(|| args.model.source(), |shape| diagnostics::grown(shape, args.vocab));
    let builder = diagnostics::forgetful(source).context(args.context()).slots(args.streams.unwrap_or(1));
    // At depth, the replies share their context through the prefix cache.
    let engine = args.model.load(if args.depth == 0 { builder.prefix_cache_bytes(0) } else { builder });
    let engine = engine.map_err(|failure| failure.with_json(args.json, json!({})))?;
    let info = engine.info();
    let mut report = json!({
        "model": info.model, "drafter": info.drafter,
        "backend": info.backend.to_string(), "device": info.device, "depth": args.depth,
    });
    if args.shape.as_deref() == Some("35b-a3b") {
        let note = "This is 8 of the model's 40 layers, so its head counts for more; --shape 35b-a3b-full takes 22 GB.";
        remark(note);
        report["note"] = note.into();
    }
    let mut bench = Bench { args, engine, meter: Meter::new(), report };
    let outcome = bench.passes().and_then(|()| bench.replies());
    bench.meter.clear();
    outcome.map_err(|failure| failure.with_json(bench.args.json, bench.report.clone()))?;
    if bench.args.json {
        return terminal::json(&bench.report);
    }
    let Some(advice) = bench.report["advice"].as_array() else { return Ok(()) };
    say!("\nAdvice")?;
    advice.iter().filter_map(Value::as_str).try_for_each(|line| say!("  {line}"))
}

fn cells<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(String::from).into()
}
