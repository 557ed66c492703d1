//! `redraft verify`.

use console::style;
use redraft::testing::{self, Comparison, Run};
use redraft::{DraftLen, Engine, Event, Request, SpeculativeConfig};
use serde_json::{Value, json};

use super::failure::{Failure, Outcome};
use super::meter::Meter;
use super::prompts;
use super::single_run::RunOptions;
use super::terminal::{self, figure, inline, remark, say};
use super::transcript::{LogitsFile, Transcript, decode_speed, legend, tokens_per_round};

/// Runs of a few dozen tokens have passed on engines that were wrong.
const DEFAULT_TOKENS: usize = 400;

#[derive(clap::Args)]
pub struct Args {
    /// What to ask; replies end at 400 tokens unless -n says otherwise [default: four built-in prompts]
    prompt: Vec<String>,
    #[command(flatten)]
    run: RunOptions,
}

struct Case {
    name: String,
    prompt: String,
    request: Request,
}

pub fn run(args: Args) -> Outcome {
    let speculation = args.run.reply.drafts.speculation();
    if !args.run.model.has_drafter() || speculation.draft_len.is_plain() {
        let message = "there is nothing to compare without drafts: leave out -d none and --draft 0";
        return Err(Failure::Usage(message.into()));
    }
    let cases = cases(&args)?;
    let mut comparisons = Vec::new();
    let (engine, mut logits) =
        args.run.load(None).map_err(|failure| failure.with_json(args.run.json, json!({ "equal": false })))?;
    let longest = SpeculativeConfig { draft_len: DraftLen::Fixed(engine.info().max_drafts), ..speculation };
    let outcome = cases.iter().enumerate().try_for_each(|(index, case)| {
        // Of the built-in prompts, the story is shown; the others would push it off the screen.
        let shown = args.run.reply.show_drafts && !args.run.json && (index == 0 || !args.prompt.is_empty());
        let is_auto = speculation.draft_len == DraftLen::Auto;
        // A dump holds each reply once, so there can be no second try.
        let first = if is_auto && logits.is_some() { longest } else { speculation };
        let mut comparison = compare(&engine, case, case.request.clone().speculation(first), shown, &mut logits)?;
        let rounds = &comparison.drafted.stats.rounds;
        let mostly_plain = 2 * rounds.iter().filter(|round| round.draft.is_empty()).count() > rounds.len();
        if first.draft_len == DraftLen::Auto && mostly_plain && comparison.difference.is_none() {
            remark(&format!("{}: `auto` seldom drafted, which proves little; comparing the longest drafts", case.name));
            comparison = compare(&engine, case, case.request.clone().speculation(longest), shown, &mut logits)?;
        }
        comparisons.push(comparison);
        Ok(())
    });
    let finished = outcome.is_ok();
    let verdict = outcome.and_then(|()| verdict(&cases, &comparisons));
    let printed = match (args.run.json, finished) {
        (true, _) => terminal::json(&report(&engine, &cases, &comparisons, &verdict)),
        (false, true) => table(&cases, &comparisons),
        (false, false) => Ok(()),
    };
    verdict.and(printed)?;
    if args.run.json { Ok(()) } else { conclusion(&engine, &comparisons) }
}

fn cases(args: &Args) -> Outcome<Vec<Case>> {
    let case = |name, prompt, request: Request| Case {
        name,
        prompt,
        request: args.run.reply.apply(request.max_tokens(DEFAULT_TOKENS)),
    };
    if let Some(request) = args.run.form.token_request() {
        return Ok(vec![case("token ids".into(), "(token ids)".into(), request)]);
    }
    let images = args.run.form.images()?;
    let from_text = |(name, prompt): (String, String)| {
        args.run.form.text_request(&images, &prompt).map(|request| case(name, prompt, request))
    };
    prompts::named(&args.prompt).into_iter().map(from_text).collect()
}

fn compare(
    engine: &Engine,
    case: &Case,
    request: Request,
    shown: bool,
    logits: &mut Option<LogitsFile>,
) -> Outcome<Comparison> {
    if shown {
        say!("{}", style(format!("> {}", inline(&case.prompt))).bold())?;
    }
    let (meter, mut transcript, mut tokens) = (Meter::new(), None, 0);
    let mut watch = |run: Run, event: &Event| -> Outcome {
        let label = if run == Run::Plain { "plain" } else { "drafted" };
        logits.iter_mut().filter(|_| run == Run::Drafted).try_for_each(|file| file.record(event))?;
        if !shown {
            match event {
                Event::Prefill { done, total, .. } => meter.prefill(*done, *total),
                Event::Token(_) => tokens += 1,
                Event::Done(_) => tokens = 0,
                _ => meter.running(&format!("{}, {label}: {tokens} tokens", case.name)),
            }
            return Ok(());
        }
        if transcript.is_none() {
            let explanation = if run == Run::Plain { "one token per pass of the model".into() } else { legend() };
            say!("\n{} {explanation}", style(format!("{label}:")).bold().cyan())?;
        }
        let current = transcript.get_or_insert_with(|| Transcript::new(run == Run::Drafted));
        current.show(event)?;
        if let Event::Done(reply) = event {
            current.finish()?;
            transcript = None;
            let (tokens, passes, speed) =
                (reply.tokens.len(), reply.stats.rounds.len() + 1, figure(decode_speed([&**reply])));
            let gap = if run == Run::Drafted { "\n" } else { "" };
            say!("{}{gap}", style(format!("{tokens} tokens in {passes} passes, {speed} tok/s")).cyan())?;
        }
        Ok(())
    };
    let mut watched = Ok(());
    let comparison = testing::compare(engine, request, |run, event| {
        if watched.is_ok() {
            watched = watch(run, event);
        }
    });
    let closed = transcript.map_or(Ok(()), |mut transcript| transcript.finish());
    let comparison = comparison?;
    watched.and(closed).map(|()| comparison)
}

fn verdict(cases: &[Case], comparisons: &[Comparison]) -> Outcome {
    for (case, comparison) in cases.iter().zip(comparisons) {
        if let Some(difference) = &comparison.difference {
            return Err(Failure::Failed(format!(
                "{}: {difference}\n`redraft doctor` makes a report to send with this.",
                case.name
            )));
        }
    }
    if comparisons.iter().all(|comparison| comparison.drafted.stats.drafted() == 0) {
        return Err(Failure::Failed("nothing was drafted, so nothing was compared: try a longer reply".into()));
    }
    Ok(())
}

/// The figures of one comparison or of several together.
struct Figures {
    tokens: usize,
    plain_speed: f64,
    drafted_speed: f64,
    tokens_per_round: f64,
    acceptance: f64,
    rollbacks: usize,
    equal: bool,
}

impl Figures {
    fn of(comparisons: &[Comparison]) -> Self {
        let drafted = || comparisons.iter().map(|comparison| &comparison.drafted);
        let sum = |count: fn(&redraft::Stats) -> usize| drafted().map(|reply| count(&reply.stats)).sum::<usize>();
        Self {
            tokens: drafted().map(|reply| reply.tokens.len()).sum(),
            plain_speed: decode_speed(comparisons.iter().map(|comparison| &comparison.plain)),
            drafted_speed: decode_speed(drafted()),
            tokens_per_round: tokens_per_round(drafted()),
            acceptance: sum(redraft::Stats::accepted) as f64 / sum(redraft::Stats::drafted).max(1) as f64,
            rollbacks: sum(redraft::Stats::rollbacks),
            equal: comparisons.iter().all(|comparison| comparison.difference.is_none()),
        }
    }

    fn speedup(&self) -> f64 {
        self.drafted_speed / self.plain_speed.max(1e-9)
    }

    fn row(&self, name: &str) -> Vec<String> {
        vec![
            name.into(),
            self.tokens.to_string(),
            figure(self.plain_speed),
            figure(self.drafted_speed),
            format!("{:.2}x", self.speedup()),
            format!("{:.0}%", 100.0 * self.acceptance),
            format!("{:.1}", self.tokens_per_round),
            if self.equal { style("equal").green() } else { style("DIFFER").red().bold() }.to_string(),
        ]
    }

    fn json(&self) -> Value {
        json!({
            "equal": self.equal,
            "tokens": self.tokens,
            "plain_tok_s": self.plain_speed,
            "drafted_tok_s": self.drafted_speed,
            "speedup": self.speedup(),
            "acceptance": self.acceptance,
            "tokens_per_round": self.tokens_per_round,
            "rollbacks": self.rollbacks,
        })
    }
}

fn table(cases: &[Case], comparisons: &[Comparison]) -> Outcome {
    let header = ["", "tokens", "plain t/s", "drafted t/s", "speed-up", "accepted", "per round", "logits"];
    let mut rows = vec![header.map(String::from).into()];
    rows.extend(cases.iter().zip(comparisons.chunks(1)).map(|(case, one)| Figures::of(one).row(&case.name)));
    rows.extend((cases.len() > 1).then(|| Figures::of(comparisons).row("all")));
    terminal::table(&rows)
}

fn conclusion(engine: &Engine, comparisons: &[Comparison]) -> Outcome {
    let figures = Figures::of(comparisons);
    let (logits, speedup) =
        (indicatif::HumanCount((figures.tokens * engine.info().vocabulary) as u64), figures.speedup());
    let headline = style(format!("Drafted equals plain in every bit, at {speedup:.2}x the speed.")).green().bold();
    say!(
        "\n{headline}\nCompared: {logits} logits of {} tokens, across {} rollbacks.",
        figures.tokens,
        figures.rollbacks
    )?;
    if figures.rollbacks == 0 {
        remark("No draft was rejected, so rollback was not tested: try a longer or less predictable reply.");
    }
    if figures.acceptance == 0.0 {
        remark(
            "No draft was accepted, so only the first row of each pass was compared: try another drafter or prompt.",
        );
    }
    Ok(())
}

fn report(engine: &Engine, cases: &[Case], comparisons: &[Comparison], verdict: &Outcome) -> Value {
    let prompt = |(case, one): (&Case, &[Comparison])| {
        let mut entry = Figures::of(one).json();
        entry["prompt"] = json!(case.prompt);
        entry["text"] = json!(one[0].drafted.text);
        entry["acceptance_by_position"] = json!(one[0].drafted.stats.acceptance_by_position());
        entry["difference"] = json!(one[0].difference.as_ref().map(ToString::to_string));
        entry
    };
    let mut report = Figures::of(comparisons).json();
    report["equal"] = json!(verdict.is_ok());
    report["error"] = json!(verdict.as_ref().err().and_then(Failure::message));
    report["backend"] = json!(engine.info().backend.to_string());
    report["device"] = json!(engine.info().device);
    report["prompts"] = cases.iter().zip(comparisons.chunks(1)).map(prompt).collect();
    report
}
