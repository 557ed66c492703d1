//! The commands and their arguments.

mod bench;
mod cache;
mod chat;
mod conversation;
mod devices;
mod doctor;
mod failure;
mod foreign;
mod generate;
mod hub;
mod input;
mod inspect;
mod measure;
mod meter;
mod options;
mod prompts;
mod quantize;
mod serve;
mod single_run;
mod terminal;
mod transcript;
mod verify;
mod worker;

use std::ffi::OsString;

use clap::{ColorChoice, CommandFactory, Parser, Subcommand};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use failure::Outcome;

const AFTER_HELP: &str = "\
Drafts make a reply faster, and never change one bit of it. Without --model, commands
use a small built-in pair: try `redraft verify --show-drafts`.

Exit codes: 0 done, 1 failed, 2 bad usage.";

/// Exact speculative decoding for local language models, on Vulkan and the CPU.
#[derive(Parser)]
#[command(name = "redraft", bin_name = "redraft", version, term_width = 0, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// When to use colours
    #[arg(long, global = true, value_name = "WHEN", default_value_t, help_heading = "Display")]
    color: ColorChoice,
    /// Log what the engine does
    #[arg(short, long, global = true, help_heading = "Display")]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Answer one prompt: the text on stdout, figures on stderr
    Generate(generate::Args),
    /// Hold a conversation; Ctrl-C stops a reply, and Ctrl-D leaves
    Chat(chat::Args),
    /// Serve OpenAI's and Anthropic's routes over HTTP, and a chat page
    Serve(serve::Args),
    /// Run parts of a model for other machines, which name it with --remote
    Worker(worker::Args),
    /// Decode plain and drafted, and compare the bits of every logit
    Verify(verify::Args),
    /// Measure prefill, step time by width, memory bandwidth and drafted speed
    Bench(bench::Args),
    /// Show a model's or a drafter's shapes, and the memory plan
    Inspect(inspect::Args),
    /// Write a model as a quantised GGUF file, which llama.cpp runs too
    Quantize(quantize::Args),
    /// Download a model from the Hugging Face hub, or update or mend its cached copy
    Pull(hub::PullArgs),
    /// List the models in the Hugging Face cache, and what --quantize has kept
    List(hub::ListArgs),
    /// Remove what `list` shows
    Rm(hub::RmArgs),
    /// List or clear the prompts and drafts that --cache-dir has saved
    Cache(cache::Args),
    /// List the devices
    Devices(devices::Args),
    /// Check the kernels and exactness on this device, for a bug report
    Doctor(doctor::Args),
    /// One step of scripts/gpu-run
    #[command(hide = true)]
    Measure(measure::Args),
    /// Print a completion script for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// Runs a command line, whose first word is the program's name, and gives its exit code. A process may do so once.
///
/// The caller names the `commit` for bug reports, since the library would otherwise be compiled again after each.
pub fn run(arguments: Vec<OsString>, commit: &str) -> u8 {
    if let Err(failure) = foreign::refuse(&arguments) {
        return failure.report();
    }
    let Cli { command, color, verbose } = Cli::parse_from(arguments);
    if color != ColorChoice::Auto {
        console::set_colors_enabled(color == ColorChoice::Always);
        console::set_colors_enabled_stderr(color == ColorChoice::Always);
    }
    let serving = matches!(command, Command::Serve(_) | Command::Worker(_));
    let level = match (verbose, serving) {
        (true, _) => Level::DEBUG,
        (false, true) => Level::INFO,
        (false, false) => Level::WARN,
    };
    let logs = tracing_subscriber::fmt().with_max_level(level).with_target(false).with_writer(std::io::stderr);
    let logs = logs.log_internal_errors(false);
    // The libraries below would log every frame of a connection.
    let own = Targets::new().with_target("redraft", level).with_default(Level::WARN);
    if serving {
        logs.finish().with(own).init()
    } else {
        logs.without_time().finish().with(own).init()
    }

    let outcome = match command {
        Command::Generate(args) => generate::run(args),
        Command::Chat(args) => chat::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Worker(args) => worker::run(args),
        Command::Verify(args) => verify::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Quantize(args) => quantize::run(args),
        Command::Pull(args) => hub::pull(args),
        Command::List(args) => hub::list(args),
        Command::Rm(args) => hub::remove(args),
        Command::Cache(args) => cache::run(args),
        Command::Devices(args) => devices::run(args),
        Command::Doctor(args) => doctor::run(args, commit),
        Command::Measure(args) => measure::run(args),
        Command::Completions { shell } => completions(shell),
    };
    outcome.map_or_else(|failure| failure.report(), |()| 0)
}

fn completions(shell: clap_complete::Shell) -> Outcome {
    // The generator panics when a write fails, so it does not get stdout.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "redraft", &mut script);
    terminal::write(&String::from_utf8_lossy(&script))
}
