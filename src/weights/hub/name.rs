//! Hub names, and the files that they pick from a repository.

use std::fmt;

use crate::error::{Result, ensure, error};
use crate::weights::files::is_plain_name;
use crate::weights::gguf::PartName;
use crate::weights::locate::{self, Content};

pub(super) const MAIN: &str = "main";

/// `OWNER/REPO`, then `/FILE` or `:QUANT`, with `@REVISION` after the repository or at the end.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Name {
    pub repository: String,
    pub revision: String,
    pub pick: Pick,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Pick {
    /// The one model that is there.
    Only,
    /// A file or a folder.
    Path(String),
    Quantization(String),
}

/// The files of one model.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Selection {
    /// A file, or any one of its parts.
    Gguf(String),
    /// `prefix` is empty or ends in a slash. `given` is the member of that folder that was named.
    Safetensors { prefix: String, given: Option<String> },
}

impl Name {
    pub fn parse(text: &str) -> Result<Self> {
        let forms = "hf:OWNER/REPO, hf:OWNER/REPO:QUANT or hf:OWNER/REPO/FILE, with @REVISION after REPO if wanted";
        Self::split(text.trim_matches('/')).ok_or_else(|| error!(Load, "a hub name has the form {forms}"))
    }

    /// A name with or without `hf:`, or an address on the hub.
    pub fn typed(text: &str) -> Result<Self> {
        match text.strip_prefix("hf:") {
            Some(name) => Self::parse(name),
            None => Self::guess(text).map_or_else(|| Self::parse(text), Ok),
        }
    }

    fn split(text: &str) -> Option<Self> {
        let (owner, rest) = text.split_once('/')?;
        let (repository, rest) = rest.split_at(rest.find(['@', ':', '/']).unwrap_or(rest.len()));
        let (revision, rest) = match rest.strip_prefix('@') {
            Some(rest) => {
                let start = if rest.starts_with("refs/pr/") { "refs/pr/".len() } else { 0 };
                rest.split_at(rest[start..].find([':', '/']).map_or(rest.len(), |end| start + end))
            }
            None if is_file(rest) => (MAIN, rest),
            None => rest.rsplit_once('@').map_or((MAIN, rest), |(rest, revision)| (revision, rest)),
        };
        let pick = match rest.split_at_checked(1) {
            Some((":", quantization)) => is_id(quantization).then(|| Pick::Quantization(quantization.into()))?,
            Some((_, path)) => is_inside(path).then(|| Pick::Path(path.into()))?,
            None => Pick::Only,
        };
        let revision = revision.replace("%2F", "/");
        let is_valid = is_id(owner) && is_id(repository) && revision.split('/').all(is_id);
        is_valid.then(|| Self { repository: format!("{owner}/{repository}"), revision, pick })
    }

    /// What someone means by a repository's address, or by its name without `hf:`.
    pub fn guess(text: &str) -> Option<Self> {
        let address = text.trim_start_matches("https://").trim_start_matches("http://").trim_start_matches("www.");
        let Some(path) = ["huggingface.co/", "hf.co/"].iter().find_map(|host| address.strip_prefix(host)) else {
            return Self::split(text).filter(|name| !is_file(&name.repository));
        };
        let path = percent_encoding::percent_decode_str(path.split(['?', '#']).next()?).decode_utf8().ok()?;
        match path.trim_end_matches('/').splitn(4, '/').collect::<Vec<_>>()[..] {
            [owner, repository, "blob" | "resolve" | "tree", rest] => {
                Self::split(&format!("{owner}/{repository}@{rest}"))
            }
            _ => Self::split(path.trim_end_matches('/')),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hf:{}", self.repository)?;
        if self.revision != MAIN {
            write!(f, "@{}", self.revision.replace('/', "%2F"))?;
        }
        match &self.pick {
            Pick::Only => Ok(()),
            Pick::Path(path) => write!(f, "/{path}"),
            Pick::Quantization(quantization) => write!(f, ":{quantization}"),
        }
    }
}

impl Pick {
    /// Finds the model among a repository's `files`.
    pub fn select(&self, files: &[String]) -> Result<Selection> {
        match self {
            Self::Only => only_model("", files),
            Self::Quantization(quantization) => quantized_model(quantization, files),
            Self::Path(path) if files.contains(path) && locate::is_folder_member(path) => {
                let (prefix, given) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
                locate::refuse_adapter(Some(given), |name| files.contains(&format!("{prefix}{name}")))?;
                Ok(Selection::Safetensors { prefix: prefix.into(), given: Some(given.into()) })
            }
            Self::Path(path) if files.contains(path) => {
                ensure!(is_weights(path), Load, "{path} is neither a GGUF file nor safetensors");
                Ok(Selection::Gguf(path.clone()))
            }
            Self::Path(path) => {
                let prefix = format!("{path}/");
                let inside: Vec<String> =
                    files.iter().filter_map(|it| Some(it.strip_prefix(&prefix)?.into())).collect();
                ensure!(!inside.is_empty(), Load, "the repository has no file {path}{}", on_offer(files));
                only_model(&prefix, &inside)
            }
        }
    }
}

impl Selection {
    /// The path to open, within the repository.
    pub fn path(&self) -> String {
        match self {
            Self::Gguf(file) => file.clone(),
            Self::Safetensors { prefix, given } => format!("{prefix}{}", given.as_deref().unwrap_or("")),
        }
    }
}

fn only_model(prefix: &str, names: &[String]) -> Result<Selection> {
    Ok(match locate::choose(names)? {
        Content::Gguf(file) => Selection::Gguf(format!("{prefix}{file}")),
        Content::HuggingFace => Selection::Safetensors { prefix: prefix.into(), given: None },
    })
}

fn quantized_model(quantization: &str, files: &[String]) -> Result<Selection> {
    let with = |word: &str| locate::gguf_models(files.iter().map(String::as_str).filter(|file| has_word(file, word)));
    let mut models = with(quantization);
    // Unsloth's UD-Q4_K_M is another file than its Q4_K_M.
    let dynamic = with(&format!("UD-{quantization}"));
    if models.len() > dynamic.len() {
        models.retain(|model| !dynamic.contains(model));
    }
    match models[..] {
        [only] => Ok(Selection::Gguf(only.into())),
        [] => Err(error!(Load, "the repository has no GGUF file in {quantization}{}", on_offer(files))),
        _ => Err(error!(
            Load,
            "{} models are in {quantization}, so name one of them: {}",
            models.len(),
            models.join(", ")
        )),
    }
}

/// `Q4_K` is no word of `x-Q4_K_M.gguf`, nor is `F16` one of `x-BF16.gguf`.
fn has_word(file: &str, word: &str) -> bool {
    let (file, word) = (file.to_lowercase(), word.to_lowercase());
    file.match_indices(&word).any(|(at, _)| {
        (at == 0 || file[..at].ends_with(['-', '.', '_', '/'])) && file[at + word.len()..].starts_with(['-', '.', '/'])
    })
}

fn on_offer(files: &[String]) -> String {
    let models = locate::gguf_models(files.iter().map(String::as_str));
    if models.is_empty() { String::new() } else { format!("; it has {}", models.join(", ")) }
}

/// A GGUF file's parts, or the file alone.
pub(super) fn parts(file: &str) -> Vec<String> {
    PartName::parse(file).map_or(vec![file.into()], |part| part.all().collect())
}

pub(super) fn is_weights(file: &str) -> bool {
    file.ends_with(".safetensors") || file.to_lowercase().ends_with(".gguf")
}

fn is_file(path: &str) -> bool {
    is_weights(path) || locate::is_folder_member(path)
}

/// Whether an owner, a repository or a hash is safe in a URL and as a file name.
pub(super) fn is_id(id: &str) -> bool {
    is_plain_name(id) && id.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

pub(super) fn is_inside(path: &str) -> bool {
    path.split('/').all(is_plain_name)
}
