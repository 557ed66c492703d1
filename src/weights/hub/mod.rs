//! `hf:OWNER/REPO[/FILE]`: models in the Hugging Face cache, downloaded when they are not there.

mod transfer;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use hf_hub::api::RepoInfo;
use hf_hub::api::sync::{ApiBuilder, ApiRepo};
use hf_hub::{Cache, Repo, RepoType};

use self::transfer::Transfer;
use super::files::{Folder, is_plain_name};
use super::gguf::PartName;
use super::huggingface::shards::Shards;
use super::huggingface::{CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, INDEX, TOKENIZER, TOKENIZER_CONFIG};
use super::locate::{self, Content};
use super::opened::{Opened, Progress, one_line};
use crate::error::{Result, ensure, error};

pub(super) struct Hub {
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
}

impl Hub {
    /// Reads the variables that the Python client reads, and has the same defaults.
    pub fn new(variable: &dyn Fn(&str) -> Option<OsString>) -> Result<Self> {
        let path = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let text = |name| Some(path(name)?.to_str()?.trim().to_string());
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let saved_token = || std::fs::read_to_string(path("HF_TOKEN_PATH").or(in_home("token"))?).ok();
        let cache = path("HF_HUB_CACHE").or(in_home("hub"));
        let token = text("HF_TOKEN").or_else(saved_token).map(|token| token.trim().to_string());
        // The HTTP client would quote a malformed token in its error.
        let well_formed = token.iter().flat_map(|token| token.bytes()).all(|byte| byte.is_ascii_graphic());
        ensure!(well_formed, Load, "the Hugging Face token has characters that no token has");
        Ok(Self {
            cache: cache.ok_or_else(|| error!(Load, "there is no home folder for the cache; set HF_HOME"))?,
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            token: token.filter(|token| !token.is_empty()),
            offline: text("HF_HUB_OFFLINE").is_some_and(|it| ["1", "on", "yes", "true"].contains(&&*it.to_lowercase())),
        })
    }

    /// Opens `OWNER/REPO[/FILE]`. Whatever loads from the cache causes no request.
    pub fn open(&self, name: &str, progress: Progress) -> Result<Opened> {
        let parts: Vec<&str> = name.trim_end_matches('/').splitn(3, '/').collect();
        let valid =
            parts.len() >= 2 && parts[..2].iter().all(|id| is_id(id)) && parts[2..].iter().all(|file| is_inside(file));
        ensure!(valid, Load, "a hub name has the form hf:OWNER/REPO or hf:OWNER/REPO/FILE");
        let (repo, file) = (Repo::model(parts[..2].join("/")), parts.get(2).copied());

        let folder = self.cache.join(repo.folder_name());
        let cached = locate::snapshot(&folder).map(|snapshot| locate::open(&snapshot.join(file.unwrap_or("."))));
        let cached = match cached {
            Some(Ok(opened)) => return Ok(opened),
            Some(Err(cause)) => format!("the cached copy does not load ({cause})"),
            None => "it is not in the cache".into(),
        };
        ensure!(!self.offline, Load, "HF_HUB_OFFLINE is set, and {cached}");
        let path = self.download(&repo, &folder, file, progress)?;
        locate::open(&path).map_err(|error| error.context(path.display()))
    }

    /// Fetches what the model needs and the cache lacks, and gives the path to open.
    fn download(&self, repo: &Repo, folder: &Path, file: Option<&str>, progress: Progress) -> Result<PathBuf> {
        let cache = Cache::new(self.cache.clone());
        let api = ApiBuilder::from_cache(cache.clone()).with_token(self.token.clone());
        let api = api.with_endpoint(self.endpoint.clone()).build().map_err(|cause| error!(Load, "{cause}"))?;
        let reply =
            api.repo(repo.clone()).info_request().timeout(transfer::TIMEOUT).call().map_err(transfer::explain)?;
        let listing = reply.into_string().ok().and_then(|text| serde_json::from_str::<RepoInfo>(&text).ok());
        let RepoInfo { siblings, sha: commit } =
            listing.filter(|it| is_id(&it.sha)).ok_or_else(|| error!(Load, "the hub's list of files is not valid"))?;
        let snapshot = Snapshot {
            hub: self,
            remote: api.repo(Repo::with_revision(repo.url(), RepoType::Model, commit.clone())),
            blobs: folder.join("blobs"),
            folder: folder.join("snapshots").join(&commit),
            names: siblings.into_iter().map(|sibling| sibling.rfilename).filter(|name| is_inside(name)).collect(),
            progress,
        };
        let path = match file {
            Some(file) if !locate::is_folder_member(file) && snapshot.lists(file) => snapshot.fetch_gguf(file),
            Some(file) if !locate::is_folder_member(file) => snapshot.fetch_folder(&format!("{file}/")),
            Some(file) => {
                let (prefix, name) = file.split_at(file.rfind('/').map_or(0, |slash| slash + 1));
                snapshot.fetch_safetensors(prefix, Some(name))
            }
            None => snapshot.fetch_folder(""),
        }?;
        cache.repo(repo.clone()).create_ref(&commit).map_err(transfer::unwritable)?;
        Ok(path)
    }
}

/// Whether an owner, a repository or a hash is safe in a URL and as a file name.
fn is_id(id: &str) -> bool {
    is_plain_name(id) && id.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_inside(path: &str) -> bool {
    path.split('/').all(is_plain_name)
}

/// A repository's current commit, and its place in the cache.
struct Snapshot<'a> {
    hub: &'a Hub,
    remote: ApiRepo,
    blobs: PathBuf,
    folder: PathBuf,
    names: Vec<String>,
    progress: Progress<'a>,
}

impl Snapshot<'_> {
    fn lists(&self, file: &str) -> bool {
        self.names.iter().any(|name| name == file)
    }

    fn fetch(&self, file: &str) -> Result<()> {
        ensure!(self.lists(file), Load, "the repository has no file {file}");
        let pointer = self.folder.join(file);
        if pointer.exists() {
            return Ok(());
        }
        let url = self.remote.url(&file.replace('%', "%25").replace('#', "%23").replace('?', "%3F"));
        let (transfer, shown) =
            (Transfer { endpoint: &self.hub.endpoint, token: self.hub.token.as_deref(), url }, one_line(file));
        let blob = transfer.run(&self.blobs, &|done, total| (self.progress)(&shown, done, total));
        let up: PathBuf = file.split('/').map(|_| "..").chain(["..", "blobs"]).collect();
        blob.and_then(|blob| transfer::link(&up.join(blob), &pointer)).map_err(|error| error.context(file))
    }

    /// Fetches the one model whose files' names start with `prefix`.
    fn fetch_folder(&self, prefix: &str) -> Result<PathBuf> {
        let names: Vec<String> = self.names.iter().filter_map(|name| Some(name.strip_prefix(prefix)?.into())).collect();
        ensure!(
            prefix.is_empty() || !names.is_empty(),
            Load,
            "the repository has no file {}",
            prefix.trim_end_matches('/')
        );
        match locate::choose(&names)? {
            Content::Gguf(file) => self.fetch_gguf(&format!("{prefix}{file}")),
            Content::HuggingFace => self.fetch_safetensors(prefix, None),
        }
    }

    fn fetch_gguf(&self, file: &str) -> Result<PathBuf> {
        ensure!(file.to_lowercase().ends_with(".gguf"), Load, "{file} is neither a GGUF file nor safetensors");
        match PartName::parse(file) {
            Some(part) => part.all().try_for_each(|name| self.fetch(&name))?,
            None => self.fetch(file)?,
        }
        Ok(self.folder.join(file))
    }

    fn fetch_safetensors(&self, prefix: &str, given: Option<&str>) -> Result<PathBuf> {
        let (folder, full) = (self.folder.join(prefix), |name: &str| format!("{prefix}{name}"));
        self.fetch(&full(CONFIG))?;
        // A model that is not supported is refused before gigabytes are fetched.
        super::huggingface::shape(&Folder::Disk(folder.clone()))?;
        // The weights come last, so that a copy that loads has its optional files too.
        for name in [TOKENIZER, TOKENIZER_CONFIG, GENERATION_CONFIG, CHAT_TEMPLATE, INDEX].map(full) {
            if self.lists(&name) {
                self.fetch(&name)?;
            }
        }
        let weights = given.filter(|name| name.ends_with(".safetensors"));
        for shard in &Shards::find(&Folder::Disk(folder.clone()), weights)?.files {
            self.fetch(&full(shard))?;
        }
        Ok(given.map_or(folder.clone(), |file| folder.join(file)))
    }
}
