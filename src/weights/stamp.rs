//! What the file system says of a file, which tells that it has changed without reading it.

use std::fs::File;
use std::io;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The tick of file times that are whole seconds, as on FAT, and a bound on that of finer ones.
const COARSE_TICK: Duration = Duration::from_secs(2);
const FINE_TICK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(super) struct Stamp {
    len: u64,
    modified: Duration,
    /// The time of the last change, which tools that keep a file's times do not set back. On FAT that of its creation.
    changed: Duration,
    inode: u64,
}

impl Stamp {
    pub fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        #[cfg(unix)]
        let (changed, inode) = {
            use std::os::unix::fs::MetadataExt;
            (Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32), metadata.ino())
        };
        #[cfg(windows)]
        let (changed, inode) = (since_epoch(change_time(file).or(metadata.created().ok())), 0);
        Ok(Self { len: metadata.len(), modified: since_epoch(metadata.modified().ok()), changed, inode })
    }

    /// Waits until any further write would give the file another stamp. One within the same tick would not.
    pub fn settle(&self) {
        let tick = if self.modified.subsec_nanos() == 0 { COARSE_TICK } else { FINE_TICK };
        let age = since_epoch(Some(SystemTime::now())).abs_diff(self.modified.max(self.changed));
        std::thread::sleep(tick.saturating_sub(age));
    }
}

#[cfg(windows)]
fn change_time(file: &File) -> Option<SystemTime> {
    use std::os::windows::io::AsRawHandle;
    use windows_sys::Win32::Storage::FileSystem::{FILE_BASIC_INFO, FileBasicInfo, GetFileInformationByHandleEx};

    /// Windows counts in ticks of 100 ns from 1601.
    const TICKS_TO_UNIX_EPOCH: u64 = 116_444_736_000_000_000;
    let (mut info, size) = (FILE_BASIC_INFO::default(), size_of::<FILE_BASIC_INFO>() as u32);
    // SAFETY: the handle is open, and the structure is writable and of the class and the size that the call is told.
    let is_read =
        unsafe { GetFileInformationByHandleEx(file.as_raw_handle(), FileBasicInfo, (&raw mut info).cast(), size) };
    let ticks = u64::try_from(info.ChangeTime).ok().filter(|_| is_read != 0)?.checked_sub(TICKS_TO_UNIX_EPOCH)?;
    UNIX_EPOCH.checked_add(Duration::from_nanos(ticks.checked_mul(100)?))
}

fn since_epoch(time: Option<SystemTime>) -> Duration {
    time.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default()
}
