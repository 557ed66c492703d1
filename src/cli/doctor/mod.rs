//! `redraft doctor`.

mod checks;
mod report;

use std::env::consts::{ARCH, OS};
use std::time::Instant;

use console::style;

use self::checks::{Event, Tally};
use super::devices::Survey;
use super::failure::{Failure, Outcome};
use super::meter::Meter;
use super::options::DeviceOptions;
use super::terminal::{inline, say};

#[derive(clap::Args)]
pub struct Args {
    /// Also measure the device, and print a page of Markdown for a bug report; about two minutes on a GPU
    #[arg(long)]
    report: bool,
    #[command(flatten)]
    device: DeviceOptions,
}

pub fn run(args: Args, commit: &str) -> Outcome {
    if args.report {
        return report::print(&args.device, commit);
    }
    let (began, meter) = (Instant::now(), Meter::new());
    say!("redraft {} on {OS} {ARCH}", env!("CARGO_PKG_VERSION"))?;
    Survey::take(&args.device)?.print()?;
    let tally = checks::run(&args.device, &mut |event| {
        meter.clear();
        match event {
            Event::Section(title) => say!("\n{title}")?,
            Event::Passed(name) => say!("  {}    {name}", style("ok").green())?,
            Event::Failed { name, cause } => say!("  {}  {name}: {}", style("FAIL").red().bold(), inline(cause))?,
        }
        meter.announce("checking");
        Ok(())
    });
    meter.clear();
    let (Tally { checks, failures }, seconds) = (tally?, began.elapsed().as_secs_f64());
    if failures == 0 {
        return say!("\nAll {checks} checks passed, in {seconds:.1} s.");
    }
    say!("\n{failures} of {checks} checks failed, in {seconds:.1} s.")?;
    Err(failure())
}

fn failure() -> Failure {
    Failure::Failed(
        "some checks failed on this device; please send the page of `redraft doctor --report` with a bug report".into(),
    )
}
