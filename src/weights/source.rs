//! Where a model comes from, and opening it.

use std::fmt;
use std::path::{Path, PathBuf};

#[cfg(any(test, feature = "demo"))]
use super::demo;
#[cfg(feature = "hub")]
use super::hub::{self, Hub};
use super::opened::{Opened, Progress, one_line};
use super::settings::shorten;
use super::{TargetWeights, files, limits, locate, pairing};
use crate::error::{Error, Result, error};

#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// A GGUF file, a Hugging Face folder or one of its files, or a hub name.
    Path(PathBuf),
    /// Such a path, where only the headers are read of weights that would have to be downloaded.
    Outline(PathBuf),
    /// The small trained pair that is built in.
    #[cfg(any(test, feature = "demo"))]
    Demo(demo::Pair),
    /// The built-in pair at a published model's shape, such as `4b`. Each matrix is made when its data is first read,
    /// so opening costs next to nothing.
    #[cfg(any(test, feature = "demo"))]
    Grown { pair: demo::Pair, shape: String, vocabulary: Option<usize> },
}

/// How much to download of a model that is not cached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DownloadScope {
    Headers,
    Weights,
}

impl Source {
    #[cfg(any(test, feature = "demo"))]
    pub const DEMO: Self = Self::Demo(demo::PAIR);

    #[cfg(any(test, feature = "demo"))]
    pub fn grown(shape: &str, vocabulary: Option<usize>) -> Self {
        Self::Grown { pair: demo::PAIR, shape: shape.into(), vocabulary }
    }

    pub fn reaching(&self, reach: DownloadScope) -> Self {
        match self {
            Self::Path(path) if reach == DownloadScope::Headers => Self::Outline(path.clone()),
            other => other.clone(),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) | Self::Outline(path) => path.display().fmt(f),
            #[cfg(any(test, feature = "demo"))]
            Self::Demo(_) => f.write_str("demo"),
            #[cfg(any(test, feature = "demo"))]
            Self::Grown { shape, .. } => write!(f, "demo-{shape}"),
        }
    }
}

/// Opens whatever a source holds. A built-in pair gives its target.
pub(crate) fn open_any(source: &Source, progress: Progress) -> Result<Opened> {
    let opened = match source {
        Source::Path(path) => open_path(path, DownloadScope::Weights, progress),
        Source::Outline(path) => open_path(path, DownloadScope::Headers, progress),
        #[cfg(any(test, feature = "demo"))]
        Source::Demo(pair) => (pair.target)().map(Opened::Target),
        #[cfg(any(test, feature = "demo"))]
        Source::Grown { pair, shape, vocabulary } => demo::grown_target(*pair, shape, *vocabulary).map(Opened::Target),
    };
    opened.inspect(log).map_err(|error| about(source, error))
}

fn log(opened: &Opened) {
    tracing::debug!(architecture = %opened.architecture(), "opened {}", opened.name());
}

pub(crate) fn open_target(source: &Source, progress: Progress) -> Result<TargetWeights> {
    open_any(source, progress)?.target().map_err(|error| about(source, error))
}

/// Opens a target with its weights. One that cannot run is refused from its headers, before they are fetched.
#[cfg(feature = "remote")]
pub(crate) fn open_whole_target(source: &Source, progress: Progress) -> Result<TargetWeights> {
    let cached = Some(open_target(&source.reaching(DownloadScope::Headers), progress)?).filter(|it| !it.is_outline());
    cached.map_or_else(|| open_target(source, progress), Ok)
}

/// Opens whatever a source holds. A built-in pair gives its drafter.
pub(super) fn open_any_drafter(source: &Source, progress: Progress) -> Result<Opened> {
    match source {
        Source::Path(_) | Source::Outline(_) => open_any(source, progress),
        #[cfg(any(test, feature = "demo"))]
        Source::Demo(pair) => (pair.drafter)().map(Opened::Drafter).inspect(log),
        #[cfg(any(test, feature = "demo"))]
        Source::Grown { pair, shape, vocabulary } => demo::grown_drafter(*pair, shape, *vocabulary)
            .map(Opened::Drafter)
            .inspect(log)
            .map_err(|it| about(source, it)),
    }
}

/// Opens a drafter, and checks that it fits `target`.
pub(crate) fn open_drafter(source: &Source, target: &TargetWeights, progress: Progress) -> Result<Opened> {
    let weights = open_any_drafter(source, progress)?;
    pairing::check(&weights, target).map_err(|error| about(source, error))?;
    Ok(weights)
}

/// A chat template in a file of its own.
pub(crate) fn read_chat_template(path: &Path) -> Result<String> {
    let bytes = files::map(path).and_then(|bytes| bytes.ok_or_else(|| error!(Load, "there is no such file")));
    let text = bytes.and_then(|bytes| files::text(&bytes, limits::CONFIG_BYTES));
    text.map_err(|error| about(&Source::Path(path.into()), error).context("the chat template"))
}

/// Fetches a model from the hub, and gives its place in the cache.
#[cfg(feature = "hub")]
pub(crate) fn pull(name: &str, progress: Progress) -> Result<PathBuf> {
    let pulled = Hub::from_environment().and_then(|hub| hub.pull(name, progress));
    pulled.map_err(|error| about(&Source::Path(name.into()), error))
}

/// Takes a model out of the hub's cache.
#[cfg(feature = "hub")]
pub(crate) fn remove(name: &str) -> Result<hub::Removed> {
    Hub::from_environment().and_then(|hub| hub.remove(name)).map_err(|error| about(&Source::Path(name.into()), error))
}

pub(super) fn hub_name(path: &Path) -> Option<&str> {
    path.to_str()?.strip_prefix("hf:")
}

#[cfg_attr(not(feature = "hub"), allow(unused_variables))]
fn open_path(path: &Path, reach: DownloadScope, progress: Progress) -> Result<Opened> {
    match hub_name(path) {
        #[cfg(feature = "hub")]
        Some(name) => Hub::from_environment()?.open(name, reach, progress),
        #[cfg(not(feature = "hub"))]
        Some(_) => Err(error!(Load, "hub names need redraft's `hub` feature")),
        None => {
            #[cfg(feature = "hub")]
            if let Some(name) = hub::suggest(path) {
                let advice = format!("for a model on the Hugging Face hub, write {name}");
                return Err(error!(Load, "there is no such file or folder; {advice}"));
            }
            locate::open(path)
        }
    }
}

/// Every error leaves through here, so no message can carry a file's control characters, or pages of its text.
pub(super) fn about(source: &Source, error: Error) -> Error {
    error.reworded(|message| one_line(&shorten(format!("{source}: {message}"), 2000)))
}
