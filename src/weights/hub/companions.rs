//! Files that a model needs only for some requests, and that are fetched when the first of those comes.

use std::path::{Path, PathBuf};

use super::Hub;
use super::cache::Snapshot;
use super::name::{Name, Pick, Selection};
use super::remote::Remote;
use crate::error::{Result, ensure, error};
use crate::weights::opened::Progress;

impl Hub {
    /// The hub's files of a snapshot's commit, as they were noted, or else as the hub lists them, or else those cached.
    pub(super) fn listing(&self, name: &Name, snapshot: Option<&Snapshot>) -> Vec<String> {
        let asked = || {
            let repository = self.repository(&name.repository);
            let list = || Remote::list(self, name, &repository, &|_, _, _| {}).ok();
            let remote = (!self.client.environment.offline).then(list)??;
            remote.snapshot.note_listing(&remote.files);
            Some(remote.files)
        };
        snapshot.and_then(Snapshot::listing).or_else(asked).or_else(|| Some(snapshot?.files())).unwrap_or_default()
    }

    /// What the repository of the model `name` has in this folder of a snapshot: paths for the cached files, and `hf:`
    /// names of the same commit for the others.
    pub(in crate::weights) fn files_in(&self, name: &str, folder: &Path) -> Vec<PathBuf> {
        let Ok(name) = Name::parse(name) else { return Vec::new() };
        let holds_folder = |it: &Snapshot| std::path::absolute(&it.folder).is_ok_and(|own| folder.starts_with(own));
        let Some(snapshot) = self.repository(&name.repository).snapshots().into_iter().find(holds_folder) else {
            return Vec::new();
        };
        let name = Name { revision: snapshot.commit.clone(), ..name };
        let place = |file: String| {
            let path =
                std::path::absolute(snapshot.folder.join(&file)).ok().filter(|it| it.parent() == Some(folder))?;
            Some(if path.exists() { path } else { Name { pick: Pick::Path(file), ..name.clone() }.to_string().into() })
        };
        self.listing(&name, Some(&snapshot)).into_iter().filter_map(place).collect()
    }

    /// The one file that `name` gives the path of. It is downloaded unless it is cached.
    pub(in crate::weights) fn file(&self, name: &str, progress: Progress) -> Result<PathBuf> {
        let name = Name::parse(name)?;
        let Pick::Path(file) = &name.pick else {
            return Err(error!(Load, "it names no file, as hf:OWNER/REPO/FILE does"));
        };
        let repository = self.repository(&name.repository);
        let cached = repository.snapshot(&name.revision).map(|snapshot| snapshot.folder.join(file));
        if let Some(path) = cached.filter(|path| path.exists()) {
            return Ok(path);
        }
        ensure!(!self.client.environment.offline, Load, "HF_HUB_OFFLINE is set, and it is not in the cache");
        let remote = self.client.retry(|| Remote::list(self, &name, &repository, progress))?;
        remote.fetch(&Selection::Gguf(file.clone()), false)?;
        Ok(remote.snapshot.folder.join(file))
    }
}
