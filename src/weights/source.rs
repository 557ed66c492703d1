//! Where a model comes from, and opening it.

use std::fmt;
use std::path::{Path, PathBuf};

#[cfg(any(test, feature = "demo"))]
use super::demo;
use super::opened::{Opened, Progress, one_line};
use super::settings::shorten;
use super::{TargetWeights, files, limits, locate, pairing};
use crate::error::{Error, Result, error};

#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// A GGUF file, a Hugging Face folder or one of its files, or `hf:OWNER/REPO[/FILE]`.
    Path(PathBuf),
    /// The small trained pair that is built in.
    #[cfg(any(test, feature = "demo"))]
    Demo,
    /// That pair grown to a published model's shape: `0.8b`, `4b`, `9b` or `27b`. Each matrix is made when its data is
    /// first read, so opening costs next to nothing.
    #[cfg(any(test, feature = "demo"))]
    Grown { shape: String, vocabulary: Option<usize> },
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            #[cfg(any(test, feature = "demo"))]
            Self::Demo => f.write_str("demo"),
            #[cfg(any(test, feature = "demo"))]
            Self::Grown { shape, .. } => write!(f, "demo-{shape}"),
        }
    }
}

/// Opens whatever a source holds. A built-in pair gives its target.
pub(crate) fn open_any(source: &Source, progress: Progress) -> Result<Opened> {
    let opened = match source {
        Source::Path(path) => open_path(path, progress),
        #[cfg(any(test, feature = "demo"))]
        Source::Demo => demo::target().map(Opened::Target),
        #[cfg(any(test, feature = "demo"))]
        Source::Grown { shape, vocabulary } => demo::grown_target(shape, *vocabulary).map(Opened::Target),
    };
    opened.inspect(log).map_err(|error| about(source, error))
}

fn log(opened: &Opened) {
    let (architecture, layers) = match opened {
        Opened::Target(target) => (target.architecture, target.layers.len()),
        Opened::Drafter(drafter) => ("dflash", drafter.layers.len()),
        Opened::Mtp(_) => ("mtp", 1),
    };
    tracing::debug!(%architecture, layers, "opened {}", opened.name());
}

pub(crate) fn open_target(source: &Source, progress: Progress) -> Result<TargetWeights> {
    open_any(source, progress)?.target().map_err(|error| about(source, error))
}

/// Opens a drafter, and checks that it fits `target`.
pub(crate) fn open_drafter(source: &Source, target: &TargetWeights, progress: Progress) -> Result<Opened> {
    let opened = match source {
        Source::Path(path) => open_path(path, progress),
        #[cfg(any(test, feature = "demo"))]
        Source::Demo => demo::drafter().map(Opened::Drafter),
        #[cfg(any(test, feature = "demo"))]
        Source::Grown { shape, vocabulary } => demo::grown_drafter(shape, *vocabulary).map(Opened::Drafter),
    };
    (opened.inspect(log).and_then(|weights| pairing::check(&weights, target).map(|()| weights)))
        .map_err(|error| about(source, error))
}

/// A drafter that comes with the model at `source`, in files of its own.
pub(crate) fn find_drafter(source: &Source, target: &TargetWeights) -> Option<Opened> {
    match source {
        Source::Path(path) => path.exists().then(|| pairing::find_beside(path, target))?,
        #[cfg(any(test, feature = "demo"))]
        Source::Demo | Source::Grown { .. } => open_drafter(source, target, &|_, _, _| {}).ok(),
    }
}

/// A chat template in a file of its own.
pub(crate) fn read_chat_template(path: &Path) -> Result<String> {
    let bytes = files::map(path).and_then(|bytes| bytes.ok_or_else(|| error!(Load, "there is no such file")));
    let text = bytes.and_then(|bytes| files::text(&bytes, limits::CONFIG_BYTES));
    text.map_err(|error| about(&Source::Path(path.into()), error).context("the chat template"))
}

#[cfg_attr(not(feature = "hub"), allow(unused_variables))]
fn open_path(path: &Path, progress: Progress) -> Result<Opened> {
    match path.to_str().and_then(|path| path.strip_prefix("hf:")) {
        #[cfg(feature = "hub")]
        Some(name) => super::hub::Hub::new(&|variable| std::env::var_os(variable))?.open(name, progress),
        #[cfg(not(feature = "hub"))]
        Some(_) => Err(error!(Load, "hub names need redraft's `hub` feature")),
        None => locate::open(path),
    }
}

/// Every error leaves through here, so no message can carry a file's control characters, or pages of its text.
fn about(source: &Source, error: Error) -> Error {
    error!(Load, "{}", one_line(&shorten(format!("{source}: {error}"), 2000)))
}
