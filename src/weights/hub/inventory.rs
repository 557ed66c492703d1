//! The models in the cache.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::rc::Rc;

use super::Hub;
use super::cache::{Repository, Snapshot};
use super::name::{self, MAIN, Name, Pick, Selection};
use crate::weights::locate;
use crate::weights::opened::one_line;
use crate::weights::search::Stored;
use crate::weights::tower::is_mmproj;

/// A model or a drafter in the cache. See [`list`](crate::hub::list).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cached {
    /// What [`Engine::builder`](crate::Engine::builder) takes, such as `hf:OWNER/REPO/FILE`.
    pub name: String,
    /// The model's file or folder.
    pub path: PathBuf,
    /// The size of its weights.
    pub bytes: u64,
    /// The model's architecture, if it opens: a family's name in GGUF, `dflash`, `gemma4-assistant`, `mtp` or `mmproj`.
    pub architecture: Option<&'static str>,
    /// Why it does not open, if it does not.
    pub problem: Option<String>,
}

impl Hub {
    pub fn list(&self) -> Vec<Cached> {
        self.repository_names().iter().flat_map(|name| models(name, &self.repository(name))).collect()
    }

    /// All models in the cache, none of them opened.
    pub(in crate::weights) fn stored(&self) -> Vec<Stored> {
        let held = self.repository_names().into_iter().flat_map(|name| held(&name, &self.repository(&name)));
        held.filter(|(.., selection)| !is_mmproj(&selection.path())).map(|(stored, ..)| stored).collect()
    }

    fn repository_names(&self) -> BTreeSet<String> {
        Repository::names(&self.client.environment.cache).collect()
    }
}

fn full_name(repository: &str, revision: &str, pick: Pick) -> String {
    one_line(&Name { repository: repository.into(), revision: revision.into(), pick }.to_string())
}

/// Each model of a repository, with what opens it. Commits that share their weights count once.
pub(super) fn held(repository_name: &str, repository: &Repository) -> Vec<(Stored, Rc<Snapshot>, Selection)> {
    let main = repository.snapshot(MAIN).map(|snapshot| (MAIN.into(), snapshot));
    let others = repository.snapshots().into_iter().map(|snapshot| (snapshot.commit.clone(), snapshot));
    let (mut all, mut seen) = (Vec::new(), HashSet::new());
    for (revision, snapshot) in main.into_iter().chain(others) {
        let snapshot = Rc::new(snapshot);
        for selection in selections(&snapshot) {
            let weights = snapshot.weights(&selection).into_iter();
            let weights: Vec<_> = weights.filter_map(|file| snapshot.folder.join(file).canonicalize().ok()).collect();
            let bytes = weights.iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum();
            if seen.insert(weights) {
                let inner = selection.path().trim_end_matches('/').to_owned();
                let path = snapshot.folder.join(&inner);
                let name = full_name(
                    repository_name,
                    &revision,
                    if inner.is_empty() { Pick::Only } else { Pick::Path(inner) },
                );
                all.push((Stored { path, name, bytes }, snapshot.clone(), selection));
            }
        }
    }
    all
}

fn models(repository_name: &str, repository: &Repository) -> Vec<Cached> {
    let open = |(Stored { path, name, bytes }, snapshot, selection): (Stored, Rc<Snapshot>, Selection)| {
        let opened = match is_mmproj(&selection.path()) {
            true => Ok("mmproj"),
            false => snapshot.load(&selection).map(|opened| opened.architecture()),
        };
        let architecture = opened.as_ref().ok().copied();
        Cached { name, path, bytes, architecture, problem: opened.err().map(|error| one_line(&error.to_string())) }
    };
    let mut all: Vec<_> = held(repository_name, repository).into_iter().map(open).collect();
    if let bytes @ 1.. = repository.unfinished_bytes() {
        let (path, problem) =
            (repository.blob(""), Some("a download is not finished; pull the model to resume it".into()));
        all.push(Cached {
            name: full_name(repository_name, MAIN, Pick::Only),
            path,
            bytes,
            architecture: None,
            problem,
        });
    }
    all
}

/// Each GGUF network or tower, and each folder with safetensors.
fn selections(snapshot: &Snapshot) -> Vec<Selection> {
    let selection = |file: String| match file.rfind('/').map_or(0, |slash| slash + 1) {
        end if file.ends_with(".safetensors") => {
            Some(Selection::Safetensors { prefix: file[..end].into(), given: None })
        }
        _ => (locate::is_gguf_network(&file) || is_mmproj(&file))
            .then(|| Selection::Gguf(name::parts(&file).swap_remove(0))),
    };
    let mut all: Vec<Selection> = snapshot.files().into_iter().filter_map(selection).collect();
    all.dedup();
    all
}
