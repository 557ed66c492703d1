//! From a path as people give it to the files that make up the model.

use std::fs;
use std::path::{Path, PathBuf};

use super::files::{self, Folder};
use super::gguf::{self, PartName};
use super::huggingface::{self, CONFIG, INDEX, WEIGHTS};
use super::opened::{Opened, one_line};
use crate::error::{Result, ensure, error};

pub(super) const ADAPTER: [&str; 3] = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"];

/// What a folder or a repository holds.
pub(super) enum Content<'a> {
    HuggingFace,
    Gguf(&'a str),
}

/// Finds the one model among a folder's file names.
pub(super) fn choose(names: &[String]) -> Result<Content<'_>> {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    let has_any = |ends: &[&str]| names.iter().any(|name| ends.iter().any(|end| name.ends_with(end)));
    let is_whole_folder = has(CONFIG) && (has(INDEX) || has(WEIGHTS));
    let models = gguf_models(names.iter().map(String::as_str));
    if is_whole_folder || models.is_empty() {
        refuse_adapter(None, has)?;
    }
    if is_whole_folder {
        return Ok(Content::HuggingFace);
    }
    match models[..] {
        [only] => Ok(Content::Gguf(only)),
        [] if has_any(&[".safetensors"]) => Ok(Content::HuggingFace),
        [] if has_any(&[".part", ".crdownload", ".incomplete"]) => Err(error!(Load, "its download is not finished")),
        [] if has_any(&[".bin", ".pt", ".pth"]) => {
            Err(error!(Unsupported, "it holds PyTorch weights, and only safetensors and GGUF files are supported"))
        }
        [] => Err(error!(Load, "it holds no GGUF file and no safetensors")),
        _ => Err(error!(Load, "it holds {} models, so name one of them: {}", models.len(), models.join(", "))),
    }
}

/// Refuses a folder that `has` a PEFT adapter, unless the `given` file holds other weights. transformers would apply
/// the adapter, so the weights beside it would answer as another model.
pub(super) fn refuse_adapter(given: Option<&str>, has: impl Fn(&str) -> bool) -> Result<()> {
    let names_other_weights = given.is_some_and(|file| file.ends_with(".safetensors") && !ADAPTER.contains(&file));
    let Some(file) = ADAPTER.into_iter().find(|file| has(file) && !names_other_weights) else { return Ok(()) };
    let without = match has(WEIGHTS) || has(INDEX) {
        true => ". To run the weights beside it as they are, name one of their .safetensors files",
        false => "",
    };
    Err(error!(
        Unsupported,
        "it holds a PEFT adapter ({file}), which is not supported as a model: \
         name its base model, and the adapter with --lora{without}"
    ))
}

/// One file of each GGUF model among `names`. Drafters count only where there is nothing else.
pub(super) fn gguf_models<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut networks: Vec<&str> = names.filter(|name| is_gguf_network(name)).collect();
    networks.sort_unstable();
    networks.dedup_by_key(|name| PartName::parse(name).and_then(|part| part.all().next()).unwrap_or(name.to_string()));
    let (drafters, targets): (Vec<_>, Vec<_>) = networks.into_iter().partition(|name| is_named_as_drafter(name));
    if targets.is_empty() { drafters } else { targets }
}

fn lower_file_name(name: &str) -> String {
    name.rsplit('/').next().unwrap_or(name).to_lowercase()
}

/// Vision projectors, importance matrices and macOS's hidden files are GGUF only in name.
pub(super) fn is_gguf_network(name: &str) -> bool {
    let name = lower_file_name(name);
    name.ends_with(".gguf")
        && !name.contains("mmproj")
        && !name.ends_with("imatrix.gguf")
        && !["imatrix", "._"].iter().any(|start| name.starts_with(start))
}

pub(super) fn is_named_as_drafter(name: &str) -> bool {
    let name = lower_file_name(name);
    // Whole models have `mtp` or `draft` in their names too, but not in front.
    ["dflash", "dspark", "eagle3", "speculator"].iter().any(|part| name.contains(part))
        || ["mtp-", "draft-"].iter().any(|start| name.starts_with(start))
        || name.contains("gemma") && name.contains("assistant")
}

/// The snapshot of the main branch, if `folder` is a repository in the hub's cache.
fn snapshot(folder: &Path) -> Option<PathBuf> {
    let snapshots = folder.join("snapshots");
    let Ok(Some(main)) = files::map(&folder.join("refs").join("main")) else {
        // A cache that was filled at one commit names no branch.
        let mut all = snapshots.read_dir().ok().filter(|_| file_name(folder).starts_with("models--"))?;
        return Some(all.next()?.ok()?.path()).filter(|_| all.next().is_none());
    };
    let commit = files::text(&main, 256).ok()?;
    files::is_plain_name(commit.trim()).then(|| snapshots.join(commit.trim()))
}

/// Whether a file stands for the Hugging Face folder that it lies in.
pub(super) fn is_folder_member(name: &str) -> bool {
    matches!(name.rsplit('/').next(), Some(CONFIG | INDEX)) || name.ends_with(".safetensors")
}

pub(super) fn open(path: &Path) -> Result<Opened> {
    if path.is_dir() {
        return open_folder(&snapshot(path).unwrap_or(path.into()));
    }
    // Links are not resolved: in the hub's cache they lead to nameless blobs, away from their siblings.
    match path.file_name().and_then(|name| name.to_str()).filter(|name| is_folder_member(name)) {
        Some(file) => {
            refuse_adapter(Some(file), |name| path.with_file_name(name).exists())?;
            ensure!(files::map(path)?.is_some(), Load, "there is no such file or folder");
            let folder = path.with_file_name(".");
            let (given, name) = (Some(file).filter(|file| file.ends_with(".safetensors")), folder_name(&folder));
            huggingface::open(&Folder::Disk(folder), given, name)
        }
        None => gguf::open(path, file_name(path)),
    }
}

fn open_folder(folder: &Path) -> Result<Opened> {
    let entries =
        fs::read_dir(folder).map_err(|cause| error!(Load, "the folder cannot be read: {cause}").caused_by(cause))?;
    let names: Vec<String> = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    match choose(&names)? {
        Content::HuggingFace => huggingface::open(&Folder::Disk(folder.into()), None, folder_name(folder)),
        Content::Gguf(file) => gguf::open(&folder.join(file), one_line(file)).map_err(|error| error.context(file)),
    }
}

fn file_name(path: &Path) -> String {
    one_line(&path.file_name().unwrap_or(path.as_os_str()).to_string_lossy())
}

/// A snapshot in the hub's cache is named by a hash, so it takes the name of its repository.
fn folder_name(folder: &Path) -> String {
    let folder = folder.canonicalize().unwrap_or(folder.into());
    let repository = folder.ancestors().nth(2).map(file_name).unwrap_or_default();
    repository.strip_prefix("models--").map_or_else(|| file_name(&folder), |name| name.replace("--", "/"))
}
