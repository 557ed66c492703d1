//! The Hugging Face cache, which `hf:` names are read from.
//!
//! ```no_run
//! let path = redraft::hub::pull("hf:HuggingFaceTB/SmolLM2-135M-Instruct", |_| {})?;
//! assert!(redraft::hub::list()?.iter().any(|model| model.path == path));
//! # Ok::<(), redraft::Error>(())
//! ```

use std::path::PathBuf;

use crate::weights::{self, Hub};
pub use crate::weights::{Cached, Removed};
use crate::{Progress, Result, quantized};

/// Downloads the newest copy of a model or a drafter, and gives its place in the cache.
///
/// `name` is a hub name, with or without `hf:`, or an address on the hub. What is cached already is checked against
/// the hub's hashes, and fetched again only if it differs. A model that cannot run is refused from its headers.
pub fn pull(name: &str, report: impl Fn(Progress)) -> Result<PathBuf> {
    weights::pull(name, &|file, done, total| report(Progress::of_download(file, done, total)))
}

/// The GGUF and safetensors models in the cache, whoever downloaded them. This makes no request.
pub fn list() -> Result<Vec<Cached>> {
    Ok(Hub::from_environment()?.list())
}

/// Takes one model out of the cache, with what was [kept](quantized) of it in quantised form. This makes no request.
///
/// `name` is one that [`list`] gives or [`pull`] takes. Other models and other commits of its repository stay whole.
pub fn remove(name: &str) -> Result<Removed> {
    let has_source = |kept: &quantized::Kept| kept.source.as_ref().is_some_and(|source| source.exists());
    let with_source: Vec<_> = quantized::list().into_iter().filter(has_source).collect();
    let mut removed = weights::remove(name)?;
    // One that cannot be removed now is stale, and goes at a later start.
    let orphans =
        with_source.iter().filter(|kept| !has_source(kept)).filter_map(|kept| quantized::remove(&kept.name).ok());
    removed.bytes += orphans.map(|kept| kept.bytes).sum::<u64>();
    Ok(removed)
}
