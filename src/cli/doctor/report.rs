//! `redraft doctor --report`: a page of Markdown for a bug report. It names no file and no machine.
//!
//! Each line is printed as it is known, so that a crash in the driver still leaves what came before.

use std::env::consts::{ARCH, OS};
use std::time::Duration;

use indicatif::HumanBytes;
use redraft::diagnostics::{self, CandidateTime, RUNGS, SHADERS_HASH, TuningRecord};
use redraft::{Device, DraftLen, Engine, ErrorKind, SpeculativeConfig};

use super::checks::{self, Tally};
use crate::cli::devices::Survey;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::meter::Meter;
use crate::cli::options::DeviceOptions;
use crate::cli::prompts::STORY;
use crate::cli::terminal::{figure, inline, milliseconds, say};
use crate::cli::transcript::decode_speed;

/// The two limits keep the page within 80 lines.
const MOST_FAILURES: usize = 12;
const MOST_MATRICES: usize = 10;

/// The grown pair that is timed, and for how long.
struct Workload {
    shape: &'static str,
    vocabulary: Option<usize>,
    prefill: usize,
    repeats: usize,
    reply_tokens: usize,
}

const ON_A_GPU: Workload = Workload { shape: "4b", vocabulary: None, prefill: 512, repeats: 5, reply_tokens: 128 };
const ON_CORES: Workload =
    Workload { shape: "0.8b", vocabulary: Some(16_384), prefill: 16, repeats: 1, reply_tokens: 8 };

struct Page<'a> {
    options: &'a DeviceOptions,
    meter: Meter,
    /// Whether a part could not be measured, or gave a wrong result.
    has_faults: bool,
}

pub fn print(options: &DeviceOptions, commit: &str) -> Outcome {
    let survey = Survey::take(options)?;
    let mut page = Page { options, meter: Meter::new(), has_faults: false };
    page.line(&format!("## Redraft {} on {OS} {ARCH}\n", env!("CARGO_PKG_VERSION")))?;
    page.line(&format!("- Commit {commit}, shaders {}", SHADERS_HASH.trim()))?;
    page.line(&format!("- Device: {}", code(&survey.chosen.device)))?;
    let device = survey.chosen_vulkan_device();
    if let Some(device) = device {
        page.driver(device)?;
        page.part("Overheads", Page::overheads)?;
        page.part("Constructs, against answers from the host", Page::ladder)?;
    }
    page.part("Checks", Page::checks)?;
    let workload = if device.is_some_and(|device| device.kind != "software") { ON_A_GPU } else { ON_CORES };
    page.part(&format!("The built-in pair, grown to `{}`", workload.shape), |page| page.speed(&workload))?;
    if page.has_faults { Err(super::failure()) } else { Ok(()) }
}

/// Text from a driver or an error, as one span of code.
fn code(text: &str) -> String {
    format!("`{}`", inline(text).replace('`', "'"))
}

fn microseconds(time: Duration) -> String {
    format!("{} µs", figure(time.as_secs_f64() * 1e6))
}

impl Page<'_> {
    fn line(&self, text: &str) -> Outcome {
        self.meter.clear();
        say!("{text}")?;
        self.meter.announce("measuring");
        Ok(())
    }

    /// A part that fails says why, and the next ones still run.
    fn part(&mut self, title: &str, body: impl FnOnce(&mut Self) -> Outcome) -> Outcome {
        self.line(&format!("\n### {title}\n"))?;
        let outcome = match body(self) {
            Err(Failure::Failed(cause) | Failure::Usage(cause)) => {
                self.has_faults = true;
                self.line(&format!("- **Stopped**: {}", code(&cause)))
            }
            outcome => outcome,
        };
        self.meter.clear();
        outcome
    }

    fn driver(&self, device: &Device) -> Outcome {
        let Device { kind, api_version, subgroup_size, .. } = device;
        let (driver, memory) = (code(&device.driver), HumanBytes(device.memory_bytes));
        let dots = if device.integer_dot { "with" } else { "without" };
        self.line(&format!(
            "- Driver: {driver}; {kind}, {memory}; Vulkan {api_version}; subgroups of {subgroup_size}; {dots} 8-bit dot products"
        ))
    }

    fn overheads(&mut self) -> Outcome {
        let measured = diagnostics::overheads(&self.options.apply(Engine::demo())?)?;
        let ([alone, shader_barrier, full_barrier], [sleeping, polling]) =
            (measured.dispatch.map(microseconds), measured.wait.map(microseconds));
        let matrices = if measured.matrices.is_empty() { "none".into() } else { measured.matrices.join(", ") };
        self.line(&format!(
            "- Reading memory: {} GB/s\n\
             - An empty dispatch: {alone}; with a barrier for kernels {shader_barrier}; for copies too {full_barrier}\n\
             - An empty submission and its wait: asleep {sleeping}; polling {polling}\n\
             - Cooperative matrices: {matrices}",
            figure(measured.bytes_per_second / 1e9)
        ))
    }

    /// A rung that may reset the GPU is no thing to run on a user's desktop.
    fn ladder(&mut self) -> Outcome {
        let builder = self.options.apply(Engine::demo())?;
        for rung in RUNGS.into_iter().filter(|rung| !rung.may_fault()) {
            let outcome = diagnostics::climb(&builder, rung);
            self.has_faults |= rung.is_needed && outcome.is_err();
            let (construct, need) = (rung.construct, if rung.is_needed { "" } else { " (not used)" });
            self.line(&match outcome {
                Ok(true) => format!("- Right: {construct}{need}"),
                Ok(false) => format!("- Not offered: {construct}{need}"),
                Err(error) => {
                    let verdict = if error.kind() == ErrorKind::Mismatch { "Wrong" } else { "Stopped" };
                    format!("- **{verdict}**: {construct}{need}: {}", code(&error.to_string()))
                }
            })?;
        }
        Ok(())
    }

    fn checks(&mut self) -> Outcome {
        let mut shown = 0;
        let Tally { checks, failures } = checks::run(self.options, &mut |event| match event {
            checks::Event::Failed { name, cause } if shown < MOST_FAILURES => {
                shown += 1;
                self.line(&format!("- **Failed**: {name}: {}", code(cause)))
            }
            _ => Ok(()),
        })?;
        self.has_faults |= failures > 0;
        self.line(&format!("- {} of {checks} passed", checks - failures))
    }

    fn speed(&mut self, workload: &Workload) -> Outcome {
        let &Workload { shape, vocabulary, prefill, repeats, reply_tokens } = workload;
        let grown = diagnostics::grown(shape, vocabulary).context(2048).prefill_chunk(prefill).prefix_cache_bytes(0);
        let engine = diagnostics::retimed(self.options.apply(grown)?).build()?;
        let TuningRecord { times: candidates, faults } = diagnostics::tuning_record(&engine)?;
        self.has_faults |= !faults.is_empty();
        for fault in faults.iter().take(MOST_FAILURES) {
            self.line(&format!("- **Turned off**: {}", code(fault)))?;
        }

        let widths = [1, 8, 16];
        // A GPU that has been idle is slow at first.
        diagnostics::time_passes(&engine, prefill, &[], 0, false)?;
        let times = diagnostics::time_passes(&engine, prefill, &widths, repeats, false)?;
        let steps = Vec::from_iter(times.steps.iter().map(|&time| figure(milliseconds(time))));
        self.line(&format!("- A pass of {widths:?} rows: {} ms", steps.join(", ")))?;
        self.line(&format!(
            "- A prefill of {prefill}: {} tok/s",
            figure(prefill as f64 / times.prefill.as_secs_f64())
        ))?;

        let reply = |drafts| {
            let speculation = SpeculativeConfig { draft_len: DraftLen::Fixed(drafts), ..Default::default() };
            engine.generate(checks::ask(STORY).max_tokens(reply_tokens).speculation(speculation))
        };
        let (plain, drafted) = (reply(0)?, reply(15)?);
        let [plain_speed, drafted_speed] = [&plain, &drafted].map(|reply| figure(decode_speed([reply])));
        let verdict = if plain.tokens == drafted.tokens { "the same tokens" } else { "**other tokens**" };
        self.has_faults |= plain.tokens != drafted.tokens;
        self.line(&format!(
            "- A reply: {plain_speed} tok/s plain; {drafted_speed} with 15 drafts, at {:.1} tokens a round, and {verdict}",
            drafted.stats.tokens_per_round()
        ))?;
        winners(candidates).iter().try_for_each(|line| self.line(line))
    }
}

/// A table of the fastest variants for the largest matrices. Empty where nothing was timed.
fn winners(mut times: Vec<CandidateTime>) -> Vec<String> {
    times.retain(|time| time.won && time.bytes.is_some());
    times.sort_by_key(|time| (std::cmp::Reverse(time.bytes), time.work.clone(), time.rows));
    let cell = |time: &CandidateTime| {
        let speed = figure(time.bytes.unwrap_or(0) as f64 / 1e9 / time.time.as_secs_f64());
        format!("{}: **{speed}** {}", time.rows, code(&time.variant))
    };
    let row = |times: &[CandidateTime]| {
        format!("| {} | {} |", times[0].work, Vec::from_iter(times.iter().map(cell)).join("<br>"))
    };
    let head = (!times.is_empty()).then(|| "\n| Matrix | Rows: GB/s of the fastest variant |\n|---|---|".to_string());
    head.into_iter().chain(times.chunk_by(|a, b| a.work == b.work).take(MOST_MATRICES).map(row)).collect()
}
