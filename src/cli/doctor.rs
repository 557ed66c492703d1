//! `redraft doctor`.

use std::env::consts::{ARCH, OS};
use std::time::Instant;

use console::style;
use redraft::DraftLen::{Fixed, Tree};
use redraft::{DraftLen, Engine, Event, Message, Request, Rollback, SpeculativeConfig, Stream, diagnostics, testing};

use super::devices::Survey;
use super::failure::{Failure, Outcome};
use super::meter::Meter;
use super::options::DeviceOptions;
use super::prompts::{BUILT_IN, STORY, STORY_OPENING};
use super::terminal::{inline, say};

const TOKENS: usize = 48;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceOptions,
}

/// Prints each result as it comes, so that a crash in the driver still leaves a report.
struct Report {
    meter: Meter,
    failures: usize,
    checks: usize,
}

impl Report {
    fn add(&mut self, name: &str, result: Outcome) -> Outcome {
        self.meter.clear();
        self.checks += 1;
        match result {
            Err(Failure::Failed(cause) | Failure::Usage(cause)) => {
                self.failures += 1;
                say!("  {}  {name}: {}", style("FAIL").red().bold(), inline(&cause))?;
            }
            result => result.and_then(|()| say!("  {}    {name}", style("ok").green()))?,
        }
        self.meter.announce("checking");
        Ok(())
    }

    fn section(&self, title: &str) -> Outcome {
        self.meter.clear();
        say!("\n{title}")
    }
}

pub fn run(args: Args) -> Outcome {
    let began = Instant::now();
    say!("redraft {} on {OS} {ARCH}", env!("CARGO_PKG_VERSION"))?;
    Survey::take(&args.device)?.print()?;
    let builder = || args.device.apply(Engine::demo().context(256));

    let mut report = Report { meter: Meter::new(), failures: 0, checks: 0 };
    report.section("Kernels, against plain references and across batch sizes")?;
    let mut printed = Ok(());
    diagnostics::check_kernels(&builder()?, |name, result| {
        if printed.is_ok() {
            printed = report.add(name, result.map_err(Failure::from));
        }
    })?;
    printed?;

    report.section("The built-in model, in the bits of its logits")?;
    let engine = builder()?.slots(BUILT_IN.len()).prefill_chunk(16).build()?;
    report.add("it tells the story that it knows", knows_its_story(&engine))?;
    report.add("drafted equals plain, with replay", drafted_equals_plain(&engine, Fixed(15), Rollback::Replay, 0.0))?;
    report
        .add("drafted equals plain, with redecode", drafted_equals_plain(&engine, Fixed(6), Rollback::Redecode, 0.0))?;
    report
        .add("drafted equals plain, when sampling", drafted_equals_plain(&engine, Fixed(3), Rollback::Replay, 2.0))?;
    report.add("drafted equals plain, with trees", drafted_equals_plain(&engine, Tree(20), Rollback::Replay, 2.0))?;
    report.add("requests together equal each alone", together_equals_alone(&engine))?;

    let Report { failures, checks, .. } = report;
    let seconds = began.elapsed().as_secs_f64();
    if failures == 0 {
        return report.section(&format!("All {checks} checks passed, in {seconds:.1} s."));
    }
    report.section(&format!("{failures} of {checks} checks failed, in {seconds:.1} s."))?;
    Err(Failure::Failed(
        "some kernels compute wrong results on this device; please send the report above with a bug report".into(),
    ))
}

fn ask(prompt: &str) -> Request {
    Request::chat([Message::user(prompt)]).max_tokens(TOKENS)
}

/// Plain and drafted decoding could be wrong alike.
fn knows_its_story(engine: &Engine) -> Outcome {
    let text = engine.generate(ask(STORY).max_tokens(16))?.text;
    if text.starts_with(STORY_OPENING) { Ok(()) } else { Err(Failure::Failed(format!("it began {text:?}"))) }
}

fn drafted_equals_plain(engine: &Engine, draft_len: DraftLen, rollback: Rollback, temperature: f32) -> Outcome {
    let speculation = SpeculativeConfig { draft_len, rollback };
    let request = ask(STORY).speculation(speculation).temperature(temperature).seed(1);
    Ok(testing::compare(engine, request, |_, _| {})?.check()?)
}

/// Sharing the passes also cuts the prompts into other chunks.
fn together_equals_alone(engine: &Engine) -> Outcome {
    let speculation = SpeculativeConfig { draft_len: Fixed(4), ..Default::default() };
    let start =
        |prompt| engine.stream(ask(prompt).max_tokens(TOKENS / 3).speculation(speculation).logits(true).cache(false));
    let streams = BUILT_IN.iter().map(|(_, prompt)| start(prompt)).collect::<Result<Vec<_>, _>>()?;
    let together = streams.into_iter().map(logit_bits).collect::<Outcome<Vec<_>>>()?;
    for ((name, prompt), together) in BUILT_IN.iter().zip(together) {
        if logit_bits(start(prompt)?)? != together {
            return Err(Failure::Failed(format!("the {name} differs")));
        }
    }
    Ok(())
}

fn logit_bits(stream: Stream) -> Outcome<Vec<u32>> {
    let mut bits = Vec::new();
    for event in stream {
        if let Event::Token(token) = event? {
            bits.extend(token.logits.into_iter().flatten().map(f32::to_bits));
        }
    }
    Ok(bits)
}
