//! The quantised matrices that [`keep_quantized`](crate::EngineBuilder::keep_quantized) keeps between starts.
//!
//! They lie in `redraft/quantized` in the user's cache folder, or in the folder that `REDRAFT_QUANTIZED_DIR` names.
//!
//! ```no_run
//! for kept in redraft::quantized::list().iter().filter(|kept| kept.bytes > 1 << 30) {
//!     redraft::quantized::remove(&kept.name)?;
//! }
//! # Ok::<(), redraft::Error>(())
//! ```

use crate::Result;
use crate::error::error;
pub use crate::weights::Kept;
use crate::weights::Store;

/// All that is kept, by name.
pub fn list() -> Vec<Kept> {
    Store::from_environment().map_or_else(Vec::new, |store| store.list())
}

/// Removes the file with this [`name`](Kept::name). Its model is quantised again at its next start.
pub fn remove(name: &str) -> Result<Kept> {
    Store::from_environment().ok_or_else(|| error!(Load, "nothing is kept, as there is no home folder"))?.remove(name)
}

/// Removes all that is kept, and the parts of files that killed processes have left.
pub fn clear() -> Result<Vec<Kept>> {
    let Some(store) = Store::from_environment() else { return Ok(Vec::new()) };
    store.sweep_unfinished();
    store.list().iter().map(|kept| store.remove(&kept.name)).collect()
}
