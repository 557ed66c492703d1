//! The Hugging Face cache, which `hf:` names are read from.
//!
//! ```no_run
//! let path = redraft::hub::pull("hf:HuggingFaceTB/SmolLM2-135M-Instruct", |_| {})?;
//! assert!(redraft::hub::list()?.iter().any(|model| model.path == path));
//! # Ok::<(), redraft::Error>(())
//! ```

use std::path::PathBuf;

pub use crate::weights::Cached;
use crate::weights::{self, Hub};
use crate::{Progress, Result};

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
