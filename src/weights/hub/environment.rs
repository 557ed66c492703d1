//! The variables that the hub's Python client reads, with its defaults.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use url::Url;

use crate::error::{Result, ensure, error};

const DEFAULT_TIMEOUT_SECONDS: u64 = 60;

pub(super) struct Environment {
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    /// The user has asked that no token be sent.
    pub is_anonymous: bool,
    pub offline: bool,
    /// How long the hub may stay silent.
    pub timeout: Duration,
    http_proxy: Option<String>,
    https_proxy: Option<String>,
    no_proxy: String,
}

impl Environment {
    pub fn read(variable: &dyn Fn(&str) -> Option<OsString>) -> Result<Self> {
        let raw = |name: &str| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let text = |name: &str| Some(raw(name)?.to_str()?.trim().to_string());
        let user = raw(if cfg!(windows) { "USERPROFILE" } else { "HOME" }).or_else(std::env::home_dir);
        let expand = |path: &str| {
            shellexpand::full_with_context_no_errors(path, || user.as_ref()?.to_str(), text).into_owned().into()
        };
        let path = |name: &str| raw(name).map(|path| path.to_str().map_or_else(|| path.clone(), expand));
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(user.as_ref()?.join(".cache")));
        let in_home = |name| Some(path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))?.join(name));

        let saved_token = || std::fs::read_to_string(path("HF_TOKEN_PATH").or(in_home("token"))?).ok();
        let is_on =
            |value: Option<String>| value.is_some_and(|it| ["1", "on", "yes", "true"].contains(&&*it.to_lowercase()));
        let is_anonymous = is_on(text("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        let token = text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token).filter(|_| !is_anonymous);
        let token = token.map(|token| token.trim_start_matches('\u{feff}').trim().to_string());
        // The HTTP client would quote a malformed token in its error.
        let well_formed = token.iter().flat_map(|token| token.bytes()).all(|byte| byte.is_ascii_graphic());
        ensure!(well_formed, Load, "the Hugging Face token has characters that no token has");

        let cache = path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).or(in_home("hub"));
        let timeout = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|it| it.parse::<u32>().ok()).filter(|&it| it > 0);
        let either_case = |name: &str| text(name).or(text(&name.to_uppercase()));
        Ok(Self {
            cache: cache.ok_or_else(|| error!(Load, "there is no home folder for the cache; set HF_HOME"))?,
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            token: token.filter(|token| !token.is_empty()),
            is_anonymous,
            offline: is_on(text("HF_HUB_OFFLINE").or(text("TRANSFORMERS_OFFLINE"))),
            timeout: Duration::from_secs(timeout.map_or(DEFAULT_TIMEOUT_SECONDS, u64::from)),
            http_proxy: either_case("http_proxy").or(either_case("all_proxy")),
            https_proxy: either_case("https_proxy").or(either_case("all_proxy")),
            no_proxy: either_case("no_proxy").unwrap_or_default().to_lowercase(),
        })
    }

    /// `NO_PROXY` lists hosts, with or without a port. Each stands for its subdomains too, and `*` for all.
    pub fn proxy_for(&self, url: &Url) -> Option<&str> {
        let host = url.host_str()?;
        let spellings = [host, host.trim_matches(['[', ']']), &format!("{host}:{}", url.port_or_known_default()?)]
            .map(|spelling| format!(".{spelling}"));
        let is_direct = self.no_proxy.split(',').map(str::trim).any(|entry| {
            let suffix = format!(".{}", entry.trim_start_matches(['*', '.']));
            entry == "*" || spellings.iter().any(|spelling| spelling.ends_with(&suffix))
        });
        let proxy = if url.scheme() == "https" { &self.https_proxy } else { &self.http_proxy };
        proxy.as_deref().filter(|_| !is_direct)
    }
}
