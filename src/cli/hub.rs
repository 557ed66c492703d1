//! `redraft pull`, `redraft list` and `redraft rm`.

use std::path::Path;

use indicatif::HumanBytes;
use redraft::hub::{self, Cached};
use redraft::quantized::{self, Kept};
use serde_json::json;

use super::failure::Outcome;
use super::meter::Meter;
use super::terminal::{self, inline, remark, say};

#[derive(clap::Args)]
pub struct PullArgs {
    /// hf:OWNER/REPO[@REVISION][:QUANT|/FILE], with or without hf:, or an address on the hub
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// Print one JSON object in place of the list
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct RmArgs {
    /// A name that `list` shows, or one that `pull` takes
    #[arg(required_unless_present = "quantized", value_name = "NAME")]
    names: Vec<String>,
    /// Remove all that --quantize has kept
    #[arg(long)]
    quantized: bool,
}

pub fn pull(args: PullArgs) -> Outcome {
    let meter = Meter::new();
    args.names.iter().try_for_each(|name| {
        let path = hub::pull(name, |progress| meter.loading(progress));
        meter.clear();
        say!("{}", inline(&path?.to_string_lossy()))
    })
}

pub fn list(args: ListArgs) -> Outcome {
    let (models, kept) = (hub::list()?, quantized::list());
    if args.json {
        let entry = |Cached { name, path, bytes, architecture, problem, .. }: &Cached| {
            json!({
                "name": name, "path": path.to_string_lossy(), "bytes": bytes,
                "architecture": architecture, "problem": problem,
            })
        };
        let kept_entry = |Kept { name, path, bytes, source, lora, is_stale, .. }: &Kept| {
            json!({
                "name": name, "path": path.to_string_lossy(), "bytes": bytes, "stale": is_stale,
                "source": source.as_deref().map(Path::to_string_lossy),
                "lora": lora.as_deref().map(Path::to_string_lossy),
            })
        };
        let (models, kept): (Vec<_>, Vec<_>) =
            (models.iter().map(entry).collect(), kept.iter().map(kept_entry).collect());
        return terminal::json(&json!({ "models": models, "quantized": kept }));
    }
    list_models(&models)?;
    if !models.is_empty() && !kept.is_empty() {
        say!("")?;
    }
    list_kept(&kept)
}

fn list_models(models: &[Cached]) -> Outcome {
    if models.is_empty() {
        remark("The cache holds no model; `redraft pull hf:OWNER/REPO` fetches one.");
        return Ok(());
    }
    let row = |it: &Cached| {
        vec![it.name.clone(), it.architecture.unwrap_or("does not load").into(), HumanBytes(it.bytes).to_string()]
    };
    let header = ["name", "architecture", "size"].map(String::from).into();
    terminal::table(&[header].into_iter().chain(models.iter().map(row)).collect::<Vec<_>>())?;
    for (name, problem) in models.iter().filter_map(|it| Some((&it.name, it.problem.as_ref()?))) {
        say!("{name}: {problem}")?;
    }
    Ok(())
}

fn list_kept(kept: &[Kept]) -> Outcome {
    let Some(folder) = kept.first().and_then(|first| first.path.parent()) else { return Ok(()) };
    let row = |it: &Kept| {
        let adapter = it.lora.as_deref().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
        let state = if it.is_stale { "stale" } else { "ready" };
        vec![it.name.clone(), inline(&adapter).to_string(), state.into(), HumanBytes(it.bytes).to_string()]
    };
    let header = ["kept by --quantize", "adapter", "state", "size"].map(String::from).into();
    terminal::table(&[header].into_iter().chain(kept.iter().map(row)).collect::<Vec<_>>())?;
    remark(&format!("These are in {}.", inline(&folder.to_string_lossy())));
    Ok(())
}

pub fn remove(args: RmArgs) -> Outcome {
    // A closed pipe must not keep the later names from being removed, so this goes to stderr.
    let tell = |name: &str, bytes| remark(&format!("removed {}, which frees {}", inline(name), HumanBytes(bytes)));
    for name in &args.names {
        if name.starts_with("quantized:") {
            tell(name, quantized::remove(name)?.bytes);
            continue;
        }
        let removed = hub::remove(name)?;
        tell(
            &if removed.was_unfinished { format!("the unfinished download of {name}") } else { name.clone() },
            removed.bytes,
        );
        if !removed.shared_with.is_empty() {
            remark(&format!("Its weights stay until you remove {} too.", removed.shared_with.join(" and ")));
        }
    }
    if args.quantized {
        quantized::clear()?.iter().for_each(|kept| tell(&kept.name, kept.bytes));
    }
    Ok(())
}
