//! The search for a drafter that nobody has named: beside the model, in the hub's cache, and on the hub.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use super::files::file_name;
use super::huggingface::CONFIG;
use super::opened::one_line;
use super::source::open_any_drafter;
use super::{DownloadScope, Opened, Source, TargetWeights, locate, pairing, published};

/// Only files and folders with one of these in their name are taken for trained drafters.
const NAME_PARTS: [&str; 6] = ["assistant", "dflash", "dspark", "draft", "mtp", "speculator"];
/// The largest share of the target's weights that a small model may have.
const LARGEST_SHARE: f64 = 1.0 / 7.5;
/// The share that pays best. A model with less than the least is a toy.
const BEST_SHARE: f64 = 1.0 / 16.0;
const LEAST_SHARE: f64 = 1.0 / 1000.0;
/// The most models that are compared, of those that open. Opening one takes up to a tenth of a second.
const MOST_OPENED: usize = 12;
/// A model with one of these in its name has a chat model's shape, and does not write.
const NO_WRITERS: [&str; 4] = ["embed", "guard", "rerank", "reward"];

/// A drafter that fits the target.
#[derive(Clone)]
pub(crate) struct Found {
    /// Only an outline, if it has yet to be downloaded.
    pub weights: Opened,
    pub source: Source,
    /// Where it is, in words that follow "which".
    pub place: &'static str,
}

/// A model's file or folder that is on disk.
pub(super) struct Stored {
    pub path: PathBuf,
    /// Its own name, after that of its repository if it has one.
    pub name: String,
    pub bytes: u64,
}

const BESIDE: &str = "lies beside the model";
const CACHED: &str = "is in the hub's cache";
const PUBLISHED: &str = "is published for the model";
const GENERAL: &str = "is a small general model from the hub";

pub(crate) struct Search<'a> {
    pub model: &'a Source,
    pub target: &'a TargetWeights,
    pub may_download: bool,
}

impl Search<'_> {
    /// The drafters that were trained for a model like the target, best first. Each is opened when it is reached.
    pub fn trained(&self) -> impl Iterator<Item = Found> {
        let is_drafter = |stored: &Stored| NAME_PARTS.iter().any(|part| stored.name.to_lowercase().contains(part));
        let ranked = |stored: Vec<Stored>, place| {
            let mut drafters: Vec<_> = stored.into_iter().filter(is_drafter).collect();
            drafters.sort_by_cached_key(|drafter| rank(&drafter.name, &self.target.name));
            drafters.into_iter().map(move |drafter| (Source::Path(drafter.path), place))
        };
        let mut cached = cached();
        // Models of one shape fit each other's drafters, and a cache may hold those of many.
        cached.retain(|drafter| is_named_after(&drafter.name, &self.target.name));
        let published = published::drafter_of(&self.target.name).filter(|_| self.may_download);
        (self.with_the_model().into_iter().map(|source| (source, BESIDE)))
            .chain(ranked(self.beside(), BESIDE))
            .chain(ranked(cached, CACHED))
            .chain(published.map(|name| (Source::Path(name.into()), PUBLISHED)))
            .filter_map(|(source, place)| open(source, place).inspect_err(warn_of_skipped).ok())
            .filter(|found| !matches!(found.weights, Opened::Target(_)))
            .filter(|found| pairing::check(&found.weights, self.target).is_ok())
    }

    /// The models that are small enough to draft, best first: those of the target's vocabulary, and then any other.
    pub fn small_models(&self) -> impl Iterator<Item = Found> {
        let on_disk = self.small_models_on_disk();
        // Building a tokenizer takes long, so it is done only as far as needed, and not where the sizes tell enough.
        let is_sibling = |found: &Found| {
            let (Opened::Target(model), rows) = (&found.weights, self.target.embedding.rows) else { return false };
            model.embedding.rows.abs_diff(rows) < rows / 8
                && pairing::shares_vocabulary(model, self.target).unwrap_or(false)
        };
        let (general, weights) = published::GENERAL_MODEL;
        let is_wanted = self.may_download && weights as f64 <= LARGEST_SHARE * self.target.weights_per_token() as f64;
        let general = is_wanted.then(|| Source::Path(general.into())).into_iter();
        (on_disk.clone().into_iter().filter(is_sibling))
            .chain(on_disk.into_iter().filter(move |found| !is_sibling(found)))
            .chain(general.filter_map(|source| open(source, GENERAL).inspect_err(warn_of_skipped).ok()))
            .filter(|found| pairing::check(&found.weights, self.target).is_ok())
    }

    /// First those that are tuned for chat if the target is, and among them the nearest to the best size.
    fn small_models_on_disk(&self) -> Vec<Found> {
        let weights = self.target.weights_per_token() as f64;
        let distance = |size: f64| (size / weights / BEST_SHARE).ln().abs();
        let candidates = |mut stored: Vec<Stored>, place| {
            // A file takes up to four bytes for a weight, and mostly one or two.
            stored.retain(|it| it.bytes as f64 <= 4.0 * LARGEST_SHARE * weights);
            stored.retain(|it| !NO_WRITERS.iter().any(|part| it.name.to_lowercase().contains(part)));
            stored.sort_by(|a, b| distance(a.bytes as f64).total_cmp(&distance(b.bytes as f64)));
            let opened = stored.into_iter().map(move |stored| open(Source::Path(stored.path), place));
            opened.filter_map(|found| found.inspect_err(|error| tracing::debug!("{error}")).ok()).take(MOST_OPENED)
        };
        let rank = |found: Found| {
            let Opened::Target(model) = &found.weights else { return None };
            let is_tuned_alike = model.text.chat_template.is_some() == self.target.text.chat_template.is_some();
            let size = model.weights_per_token() as f64;
            (LEAST_SHARE..=LARGEST_SHARE).contains(&(size / weights)).then(|| (!is_tuned_alike, distance(size), found))
        };
        let mut models: Vec<_> =
            candidates(self.beside(), BESIDE).chain(candidates(cached(), CACHED)).filter_map(rank).collect();
        models.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        models.into_iter().map(|(.., found)| found).collect()
    }

    /// The drafter of a built-in model, or those in the repository of one from the hub.
    fn with_the_model(&self) -> Vec<Source> {
        match self.model {
            #[cfg(feature = "hub")]
            Source::Path(path) if let Some(name) = super::source::hub_name(path) => {
                let hub = super::Hub::from_environment();
                let mut drafters = hub.map(|hub| hub.drafters_beside(name, self.may_download)).unwrap_or_default();
                drafters.sort_by_cached_key(|path| rank(&file_name(path), &self.target.name));
                drafters.into_iter().map(Source::Path).collect()
            }
            Source::Path(_) | Source::Outline(_) => Vec::new(),
            #[cfg(any(test, feature = "demo"))]
            built_in => vec![built_in.clone()],
        }
    }

    /// The other networks in the model's folder and, if it is a folder itself, beside that.
    fn beside(&self) -> Vec<Stored> {
        let Source::Path(path) = self.model else { return Vec::new() };
        let Some(path) = std::path::absolute(path).ok().filter(|path| path.exists()) else { return Vec::new() };
        let model = path.parent().filter(|_| locate::is_folder_member(&file_name(&path))).unwrap_or(&path);
        let folders = [Some(model), model.parent()].into_iter().flatten();
        let entries = folders.filter_map(|folder| folder.read_dir().ok()).flatten().flatten();
        let mut paths: Vec<_> = entries.map(|entry| entry.path()).filter(|path| path != model).collect();
        paths.sort();
        paths.into_iter().filter_map(stored).collect()
    }
}

/// A file such as `draft.txt` is no network.
fn stored(path: PathBuf) -> Option<Stored> {
    let size = |path: &Path| Some(path.metadata().ok().filter(|it| it.is_file())?.len());
    let name = file_name(&path);
    let bytes = if locate::is_gguf_network(&name) {
        size(&path)?
    } else {
        size(&path.join(CONFIG))?;
        let files = path.read_dir().ok()?.flatten().map(|entry| entry.path());
        files.filter(|file| file.extension().is_some_and(|it| it == "safetensors")).filter_map(|file| size(&file)).sum()
    };
    Some(Stored { path, name, bytes })
}

fn cached() -> Vec<Stored> {
    #[cfg(feature = "hub")]
    return super::Hub::from_environment().map(|hub| hub.stored()).unwrap_or_default();
    #[cfg(not(feature = "hub"))]
    Vec::new()
}

fn open(source: Source, place: &'static str) -> crate::Result<Found> {
    Ok(Found { weights: open_any_drafter(&source.reaching(DownloadScope::Headers), &|_, _, _| {})?, source, place })
}

fn warn_of_skipped(error: &crate::Error) {
    tracing::warn!("{}", one_line(&format!("left out of the search for a drafter: {error}")));
}

/// The name decides among drafters that fit. The least is the best.
fn rank(drafter: &str, model: &str) -> impl Ord + use<> {
    let [name, own_name] = [drafter, model].map(|name| name.rsplit('/').next().unwrap_or(name).to_lowercase());
    let stem = name.trim_start_matches("mtp-").trim_start_matches("dflash-").trim_start_matches("dspark-");
    let shared = stem.bytes().zip(own_name.bytes()).take_while(|(a, b)| a == b).count();
    (name.starts_with("mtp-"), Reverse(shared), name)
}

/// Whether the drafter's repository, such as `z-lab/Qwen3-8B-DFlash-b16`, begins with a name that the model's holds.
fn is_named_after(drafter: &str, model: &str) -> bool {
    let repository = drafter.split('/').nth(1).unwrap_or_default().to_lowercase();
    let end = NAME_PARTS.iter().chain(&["gguf"]).filter_map(|part| repository.find(part)).min();
    end.is_some_and(|end| published::holds_name(model, &repository[..end]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cached_drafter_must_be_named_after_the_model() {
        assert!(is_named_after("z-lab/Qwen3.6-27B-DFlash", "Qwen3.6-27B-Q4_K_M.gguf"));
        assert!(is_named_after("unsloth/Qwen3.6-27B-GGUF/mtp-Q8_0.gguf", "Qwen/Qwen3.6-27B"));
        assert!(is_named_after("google/gemma-4-E4B-it-assistant", "gemma-4-E4B-it-Q8_0.gguf"));
        assert!(!is_named_after("z-lab/Qwen3.5-27B-DFlash", "Qwen3.6-27B-Q4_K_M.gguf"));
        assert!(!is_named_after("me/dflash", "Qwen3.6-27B-Q4_K_M.gguf"));
    }
}
