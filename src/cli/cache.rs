//! `redraft cache`, and the options that name a cache folder.

use std::path::PathBuf;
use std::time::SystemTime;

use clap::ValueHint;
use indicatif::{HumanBytes, HumanDuration};
use redraft::{CacheDir, CacheDirEntry, EngineBuilder};
use serde_json::{Value, json};

use super::failure::Outcome;
use super::options::positive;
use super::terminal::{self, inline, remark};

/// Enough of a scope's hash to tell it from the others.
const SHOWN_DIGITS: usize = 8;

#[derive(clap::Args)]
#[command(next_help_heading = "Cache on disk")]
pub struct CacheDirOptions {
    /// Keep prompts that have been read, and learnt drafts, in this folder for later runs
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub cache_dir: Option<PathBuf>,
    /// The most MiB in that folder [default: 10240]
    #[arg(long, value_name = "MIB", requires = "cache_dir", value_parser = positive())]
    cache_dir_mib: Option<usize>,
}

impl CacheDirOptions {
    pub fn apply(&self, builder: EngineBuilder) -> EngineBuilder {
        let builder = self.cache_dir.iter().fold(builder, EngineBuilder::cache_dir);
        self.cache_dir_mib.into_iter().fold(builder, |builder, mib| builder.cache_dir_bytes((mib as u64) << 20))
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// The folder that was given as --cache-dir
    #[arg(value_hint = ValueHint::DirPath)]
    dir: PathBuf,
    /// Delete all that has been saved there, and nothing else
    #[arg(long)]
    clear: bool,
    /// Print one JSON object in place of the list
    #[arg(long, conflicts_with = "clear")]
    json: bool,
}

pub fn run(args: Args) -> Outcome {
    let cache = CacheDir::new(&args.dir);
    if args.clear {
        remark(&format!("deleted {}", HumanBytes(cache.clear()?)));
        return Ok(());
    }
    let entries = cache.list()?;
    if args.json {
        return terminal::json(&json!({ "entries": entries.iter().map(as_json).collect::<Vec<_>>() }));
    }
    if entries.is_empty() {
        remark("Nothing is saved there; `serve`, `chat` and `generate` save with --cache-dir.");
        return Ok(());
    }
    let header = ["model", "scope", "holds", "size", "last used"].map(String::from).into();
    terminal::table(&[header].into_iter().chain(entries.iter().map(as_row)).collect::<Vec<_>>())
}

fn as_json(CacheDirEntry { model, scope, longest_prefix, lessons, bytes, last_used, .. }: &CacheDirEntry) -> Value {
    let last_used = last_used.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    json!({
        "model": model, "scope": scope, "longest_prefix": longest_prefix, "lessons": lessons, "bytes": bytes,
        "last_used": last_used,
    })
}

fn as_row(entry: &CacheDirEntry) -> Vec<String> {
    let holds = match entry.lessons {
        0 => format!("prompts of up to {} tokens", entry.longest_prefix),
        1 => "drafts from 1 reply".into(),
        lessons => format!("drafts from {lessons} replies"),
    };
    let scope = entry.scope.as_ref().map_or("default", |hash| &hash[..SHOWN_DIGITS]);
    let age = HumanDuration(entry.last_used.elapsed().unwrap_or_default());
    vec![inline(&entry.model), scope.into(), holds, HumanBytes(entry.bytes).to_string(), format!("{age} ago")]
}
