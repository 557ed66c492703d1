//! What the file system says of a file, which tells that it has changed without reading it.

use std::fs::Metadata;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The tick of file times that are whole seconds, as on FAT, and a bound on that of finer ones.
const COARSE_TICK: Duration = Duration::from_secs(2);
const FINE_TICK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(super) struct Stamp {
    len: u64,
    modified: Duration,
    /// On Unix the time of the inode's last change, which no tool can set back. Elsewhere that of its creation.
    changed: Duration,
    inode: u64,
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let (changed, inode) = {
            use std::os::unix::fs::MetadataExt;
            (Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32), metadata.ino())
        };
        #[cfg(not(unix))]
        let (changed, inode) = (since_epoch(metadata.created().ok()), 0);
        Self { len: metadata.len(), modified: since_epoch(metadata.modified().ok()), changed, inode }
    }

    /// Waits until any further write would give the file another stamp. One within the same tick would not.
    pub fn settle(&self) {
        let tick = if self.modified.subsec_nanos() == 0 { COARSE_TICK } else { FINE_TICK };
        let age = since_epoch(Some(SystemTime::now())).abs_diff(self.modified.max(self.changed));
        std::thread::sleep(tick.saturating_sub(age));
    }
}

fn since_epoch(time: Option<SystemTime>) -> Duration {
    time.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default()
}
