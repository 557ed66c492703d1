//! `hf:OWNER/REPO[/FILE]`: models in the Hugging Face cache, downloaded when they are not there.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, Repo};

use super::files::{Folder, is_plain_name};
use super::gguf::PartName;
use super::huggingface::shards::Shards;
use super::huggingface::{CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, INDEX, TOKENIZER, TOKENIZER_CONFIG};
use super::locate::{self, Content};
use super::source::{Opened, Progress, printable};
use crate::error::{Error, Result, ensure, error};

pub(super) struct Hub {
    cache: PathBuf,
    endpoint: Option<String>,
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
            endpoint: text("HF_ENDPOINT").map(|url| url.trim_end_matches('/').into()),
            token: token.filter(|token| !token.is_empty()),
            offline: text("HF_HUB_OFFLINE").is_some_and(|it| ["1", "on", "yes", "true"].contains(&&*it.to_lowercase())),
        })
    }

    /// Opens `OWNER/REPO[/FILE]`. Whatever loads from the cache causes no request.
    pub fn open(&self, name: &str, progress: Progress) -> Result<Opened> {
        let parts: Vec<&str> = name.trim_end_matches('/').splitn(3, '/').collect();
        let is_id = |id: &&str| is_plain_name(id) && id.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let valid = parts.len() >= 2 && parts[..2].iter().all(is_id) && parts[2..].iter().all(|file| is_inside(file));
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
        let path = self.download(repo, &folder, file, progress)?;
        locate::open(&path).map_err(|error| error.context(path.display()))
    }

    /// Fetches what the model needs and the cache lacks, and gives the path to open.
    fn download(&self, repo: Repo, folder: &Path, file: Option<&str>, progress: Progress) -> Result<PathBuf> {
        let mut builder = ApiBuilder::from_cache(Cache::new(self.cache.clone())).with_token(self.token.clone());
        if let Some(endpoint) = &self.endpoint {
            builder = builder.with_endpoint(endpoint.clone());
        }
        let remote = builder.build().map_err(explain)?.repo(repo);
        let info = remote.info().map_err(explain)?;
        ensure!(is_plain_name(&info.sha), Load, "the hub gave the commit {}, which is not valid", info.sha);
        let names: Vec<String> = info.siblings.into_iter().map(|it| it.rfilename).filter(|it| is_inside(it)).collect();
        let snapshot = Snapshot { remote, folder: folder.join("snapshots").join(&info.sha), names, progress };

        match file {
            Some(file) if !locate::is_folder_member(file) && snapshot.lists(file) => snapshot.fetch_gguf(file),
            Some(file) if !locate::is_folder_member(file) => snapshot.fetch_folder(&format!("{file}/")),
            Some(file) => snapshot.fetch_safetensors("", Some(file)),
            None => snapshot.fetch_folder(""),
        }
    }
}

fn is_inside(path: &str) -> bool {
    path.split('/').all(is_plain_name)
}

/// A repository's current commit, and its place in the cache.
struct Snapshot<'a> {
    remote: ApiRepo,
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
        if !self.folder.join(file).exists() {
            let report = Report { progress: self.progress, file: printable(file), done: 0, total: 0 };
            self.remote.download_with_progress(file, report).map_err(|cause| explain(cause).context(file))?;
        }
        Ok(())
    }

    /// Fetches the one model whose files' names start with `prefix`.
    fn fetch_folder(&self, prefix: &str) -> Result<PathBuf> {
        let names: Vec<String> = self.names.iter().filter_map(|name| Some(name.strip_prefix(prefix)?.into())).collect();
        ensure!(!names.is_empty(), Load, "the repository has no file {}", prefix.trim_end_matches('/'));
        match locate::choose(&names)? {
            Content::Gguf(file) => self.fetch_gguf(&format!("{prefix}{file}")),
            Content::HuggingFace => self.fetch_safetensors(prefix, None),
        }
    }

    fn fetch_gguf(&self, file: &str) -> Result<PathBuf> {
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

struct Report<'a> {
    progress: Progress<'a>,
    file: String,
    done: u64,
    total: u64,
}

impl hf_hub::api::Progress for Report<'_> {
    fn init(&mut self, size: usize, _: &str) {
        (self.done, self.total) = (0, size as u64);
    }

    fn update(&mut self, size: usize) {
        self.done += size as u64;
        (self.progress)(&self.file, self.done, self.total);
    }

    fn finish(&mut self) {}
}

fn explain(cause: ApiError) -> Error {
    const TOKEN: &str = "set HF_TOKEN to the token of an account with access";
    match cause {
        ApiError::RequestError(cause) => match *cause {
            ureq::Error::Status(_, reply) if reply.header("x-error-code") == Some("GatedRepo") => {
                error!(Load, "the repository is gated: accept its terms on its page, and {TOKEN}")
            }
            ureq::Error::Status(status @ (401 | 403 | 404), _) => {
                error!(Load, "it does not exist, or is private (HTTP {status}): check the name, or {TOKEN}")
            }
            ureq::Error::Status(status, _) => error!(Load, "the hub answered HTTP {status}; try again later"),
            ureq::Error::Transport(cause) => {
                error!(Load, "the cache has no complete copy, and the hub cannot be reached: {}", cause.kind())
            }
        },
        ApiError::LockAcquisition(_) => error!(Load, "another program is downloading it; try again when that is done"),
        ApiError::IoError(cause) => error!(Load, "the download stopped, and the next try will resume it: {cause}"),
        other => error!(Load, "the download failed: {other}"),
    }
}
