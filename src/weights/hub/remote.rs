//! A repository as the hub has it at one commit: reading a model's headers, and fetching its files.

use serde::Deserialize;

use super::Hub;
use super::cache::{Repository, Snapshot};
use super::checksum::Checksum;
use super::client::Fault;
use super::name::{self, Name, Selection, is_id, is_inside, is_weights};
use super::transfer::Transfer;
use crate::error::{Result, ensure, error};
use crate::weights::files::{self, Folder};
use crate::weights::huggingface::shards::{self, Shards};
use crate::weights::huggingface::{self, SMALL_FILES};
use crate::weights::opened::{Opened, Progress, one_line};
use crate::weights::{Bytes, gguf, limits};

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

pub(super) struct Remote<'a> {
    hub: &'a Hub,
    name: &'a Name,
    pub snapshot: Snapshot,
    pub files: Vec<String>,
    progress: Progress<'a>,
}

impl<'a> Remote<'a> {
    /// One attempt to learn the revision's commit and files.
    pub fn list(hub: &'a Hub, name: &'a Name, cached: &Repository, progress: Progress<'a>) -> Result<Self, Fault> {
        let path = ["api", "models"].into_iter().chain(name.repository.split('/')).chain(["revision", &name.revision]);
        let text = hub.client.get(&hub.client.url(path)?, None)?.into_string();
        let text = text.map_err(|cause| {
            Fault::Passing(error!(Network, "the list of files broke off: {cause}").caused_by(cause), None)
        })?;
        let Listing { sha, siblings } = (serde_json::from_str(&text).ok().filter(|it: &Listing| is_id(&it.sha)))
            .ok_or_else(|| error!(Network, "the hub's list of files is not valid; check HF_ENDPOINT and any proxy"))?;
        let files = siblings.into_iter().map(|sibling| sibling.rfilename).filter(|file| is_inside(file)).collect();
        Ok(Self { hub, name, snapshot: cached.at(&sha), files, progress })
    }

    /// The model with its shapes and tokenizer but no weights, so that one that cannot run is refused at once.
    pub fn outline(&self, selection: &Selection) -> Result<Opened> {
        let path = selection.path();
        let (prefix, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        let read = |name: &str| self.header_or_whole(&format!("{prefix}{name}"));
        let opened = match selection {
            Selection::Gguf(file) => {
                let header = self.header_or_whole(file)?.ok_or_else(|| error!(Load, "there is no file {file}"))?;
                gguf::open_among(&header, Some(name), &Folder::Remote(&read), one_line(name))
            }
            Selection::Safetensors { given, .. } => {
                let given = given.as_deref().filter(|given| is_weights(given));
                huggingface::open(&Folder::Remote(&read), given, self.name.repository.clone())
            }
        }?;
        opened.check_tokenizer()?;
        Ok(opened)
    }

    fn header_or_whole(&self, file: &str) -> Result<Option<Bytes>> {
        if !self.lists(file) {
            return Ok(None);
        }
        if !is_weights(file) {
            self.fetch_file(file, false)?;
            return files::map(&self.snapshot.folder.join(file));
        }
        let header_len = if file.ends_with(".safetensors") { shards::header_len } else { gguf::header::len };
        self.transfer(file, |transfer| transfer.header(header_len)).map(Some)
    }

    /// Fetches what the cache lacks of a model. With `recheck`, files that were checked before are read again.
    pub fn fetch(&self, selection: &Selection, recheck: bool) -> Result<()> {
        let fetch = |file: String| self.fetch_file(&file, recheck).map_err(|error| error.context(&file));
        match selection {
            Selection::Gguf(file) => name::parts(file).into_iter().try_for_each(fetch)?,
            Selection::Safetensors { prefix, given } => {
                let full = |name: &str| format!("{prefix}{name}");
                // The weights come last, so that a copy that loads has its optional files too.
                SMALL_FILES.map(full).into_iter().filter(|file| self.lists(file)).try_for_each(fetch)?;
                let given = given.as_deref().filter(|given| is_weights(given));
                let shards = Shards::find(&Folder::Disk(self.snapshot.folder.join(prefix)), given)?;
                shards.files.iter().map(|shard| full(shard)).try_for_each(fetch)?;
            }
        }
        self.snapshot.note_listing(&self.files);
        self.snapshot.set_ref(&self.name.revision)
    }

    fn lists(&self, file: &str) -> bool {
        self.files.iter().any(|name| name == file)
    }

    fn transfer<T>(&self, file: &str, work: impl FnOnce(&Transfer) -> Result<T>) -> Result<T> {
        let path = self.name.repository.split('/').chain(["resolve", &self.snapshot.commit]).chain(file.split('/'));
        let (client, shown) = (&self.hub.client, one_line(file));
        work(&Transfer {
            client,
            url: client.url(path)?,
            progress: &|done, total| (self.progress)(&shown, done, total),
        })
    }

    fn fetch_file(&self, file: &str, recheck: bool) -> Result<()> {
        ensure!(self.lists(file), Load, "the repository has no such file");
        let (snapshot, repository) = (&self.snapshot, &self.snapshot.repository);
        self.transfer(file, |transfer| {
            let blob = transfer.describe()?;
            let is_small = is_weights(file) || blob.size <= limits::TABLE_BYTES as u64;
            ensure!(is_small, Load, "it has {} bytes, and the limit is {}", blob.size, limits::TABLE_BYTES);
            let _lock = transfer.lock(repository, &blob)?;
            let (pointer, whole) = (snapshot.folder.join(file), repository.blob(&blob.hash));
            let has_size = |path: &std::path::Path| path.metadata().is_ok_and(|it| it.len() == blob.size);
            if has_size(&pointer)
                && (!recheck && snapshot.is_checked(file, &blob.hash)
                    || snapshot.check(file, &blob.hash, transfer.progress))
            {
                return Ok(());
            }
            if pointer.exists() {
                tracing::warn!("the cached {} differs from the hub's, and is fetched again", one_line(file));
            }
            // Another commit may have the same file.
            if pointer.exists() || !has_size(&whole) || !Checksum::holds_for(&whole, &blob.hash, transfer.progress) {
                transfer.download(&blob, &repository.partial_blob(&blob.hash), &whole)?;
            }
            snapshot.link(file, &blob.hash, self.hub.links)?;
            snapshot.note_checked(file, &blob.hash);
            Ok(())
        })
    }
}
