//! `hf:` names: models in the Hugging Face cache, downloaded when they are not there.

mod cache;
mod checksum;
mod client;
mod companions;
mod environment;
mod inventory;
mod name;
mod remote;
mod removal;
mod shared_blobs;
mod transfer;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use inventory::Cached;
pub use removal::Removed;

pub(super) use self::cache::Link;
use self::cache::{Found, Repository, Snapshot};
use self::client::{Client, Fault};
use self::environment::Environment;
use self::name::{MAIN, Name, Pick, Selection};
use self::remote::Remote;
use super::opened::{Opened, Progress};
use super::tower::is_mmproj;
use super::{DownloadScope, locate};
use crate::error::{Error, Result, ensure, error};

pub(crate) struct Hub {
    client: Client,
    pub(super) links: &'static [Link],
}

impl Hub {
    pub fn from_environment() -> Result<Self> {
        Self::new(&|variable| std::env::var_os(variable), Box::new(std::thread::sleep))
    }

    /// `pause` waits between attempts.
    pub(super) fn new(variable: &dyn Fn(&str) -> Option<OsString>, pause: Box<dyn Fn(Duration)>) -> Result<Self> {
        Ok(Self { client: Client::new(Environment::read(variable)?, pause), links: &[Link::Symbolic, Link::Hard] })
    }

    fn repository(&self, name: &str) -> Repository {
        Repository::new(&self.client.environment.cache, name)
    }

    /// Opens a name without its `hf:`. A cached copy that loads is used, and is never updated.
    pub(super) fn open(&self, name: &str, reach: DownloadScope, progress: Progress) -> Result<Opened> {
        self.open_name(&Name::parse(name)?, reach, progress)
    }

    fn open_name(&self, name: &Name, reach: DownloadScope, progress: Progress) -> Result<Opened> {
        let repository = self.repository(&name.repository);
        let current = repository.snapshot(&name.revision);
        let (cached, lack) = match current.as_ref().map(|snapshot| snapshot.open(&name.pick, progress)) {
            Some(Ok(found)) if found.is_certain => return Ok(found.opened),
            Some(Ok(found)) => (Some(found), None),
            Some(Err(cause)) => (None, Some(format!("the cached copy does not load ({cause})"))),
            None => (None, None),
        };
        // Fetching another file may have moved the branch on, and a cache filled at one commit names no branch.
        let others = repository.snapshots().into_iter().filter(|_| cached.is_none() && name.revision == MAIN);
        let mut others = others.filter(|other| current.as_ref().is_none_or(|current| current.commit != other.commit));
        let other = others.find_map(|other| Some((other.open(&name.pick, progress).ok()?, other.commit)));

        let remote = match self.client.environment.offline {
            true => {
                Err(error!(Load, "HF_HUB_OFFLINE is set, and {}", lack.as_deref().unwrap_or("it is not in the cache")))
            }
            false if cached.is_some() || other.is_some() => {
                Remote::list(self, name, &repository, progress).map_err(Fault::into_error)
            }
            false => (self.client.retry(|| Remote::list(self, name, &repository, progress)))
                .map_err(|error| lack.iter().fold(error, Error::context)),
        };
        let remote = match (remote, &cached, other) {
            (Ok(remote), ..) => remote,
            (Err(cause), Some(found), _) => {
                if !self.client.environment.offline {
                    tracing::warn!("using the one cached model for {name}, whose repository may have others: {cause}");
                }
                return Ok(found.opened.clone());
            }
            (Err(cause), None, Some((found, commit))) => {
                tracing::warn!("using {name} as cached at commit {commit}: {cause}");
                return Ok(found.opened);
            }
            (Err(cause), ..) => return Err(cause),
        };
        let selection = name.pick.select(&remote.files)?;
        match (cached.zip(current), reach) {
            (Some((Found { opened, selection: held, .. }, snapshot)), _) if held == selection => {
                snapshot.note_listing(&remote.files);
                Ok(opened)
            }
            (_, DownloadScope::Headers) => remote.outline(&selection),
            (_, DownloadScope::Weights) => fetch(&remote, &selection, false).map(|(_, opened)| opened),
        }
    }

    /// Fetches the newest copy of a model, or mends the cached one, and gives its path.
    pub(super) fn pull(&self, name: &str, progress: Progress) -> Result<PathBuf> {
        let name = Name::typed(name)?;
        ensure!(!self.client.environment.offline, Load, "HF_HUB_OFFLINE is set; unset it to download");
        let repository = self.repository(&name.repository);
        let remote = self.client.retry(|| Remote::list(self, &name, &repository, progress))?;
        let selection = name.pick.select(&remote.files)?;
        if is_mmproj(&selection.path()) {
            return remote.fetch(&selection, true).map(|()| remote.snapshot.folder.join(selection.path()));
        }
        remote.outline(&selection)?;
        fetch(&remote, &selection, true).map(|(path, _)| path)
    }

    /// The GGUF files that are named as drafters in the repository of the model `name`: by their `hf:` names if they
    /// may be downloaded, and otherwise by the paths of those in the cache.
    pub(super) fn drafters_beside(&self, name: &str, may_download: bool) -> Vec<PathBuf> {
        let Ok(name) = Name::parse(name) else { return Vec::new() };
        let repository = self.repository(&name.repository);
        let snapshot = repository.snapshot(&name.revision);
        let is_drafter = |file: &String| locate::is_gguf_network(file) && locate::is_named_as_drafter(file);
        if !may_download {
            let paths =
                |it: &Snapshot| it.files().into_iter().filter(is_drafter).map(|file| it.folder.join(file)).collect();
            return snapshot.as_ref().map(paths).unwrap_or_default();
        }
        let hub_name = |file| Name { pick: Pick::Path(file), ..name.clone() }.to_string().into();
        self.listing(&name, snapshot.as_ref()).into_iter().filter(is_drafter).map(hub_name).collect()
    }
}

fn fetch(remote: &Remote, selection: &Selection, recheck: bool) -> Result<(PathBuf, Opened)> {
    remote.fetch(selection, recheck)?;
    let path: PathBuf = remote.snapshot.folder.join(selection.path()).components().collect();
    let opened = remote.snapshot.load(selection).map_err(|error| error.context(path.display()))?;
    Ok((path, opened))
}

/// The hub name that someone may mean by a path that does not exist.
pub(super) fn suggest(path: &Path) -> Option<String> {
    let starts_here = path.iter().next().is_some_and(|first| Path::new(first).exists());
    Name::guess(path.to_str().filter(|_| !starts_here)?).map(|name| name.to_string())
}
