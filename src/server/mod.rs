//! OpenAI's and Anthropic's routes over an [`Engine`], with `/infill`, `/health` and Prometheus' `/metrics`.
//!
//! [`serve`] is a whole server. [`router`] gives the routes alone, to mount in a server of your own.

mod access;
mod anthropic;
mod backlog;
mod body;
mod call;
mod content;
mod error;
mod fields;
mod generation;
mod infill;
mod instructions;
mod listen;
mod metrics;
mod openai;
mod origin;
mod page;
mod responses;
mod routes;
mod settings;
mod shape;
mod sight;
mod socket;
mod timings;
mod tokens;

use std::time::Duration;

pub use listen::{Loading, serve};

use crate::{Engine, SpeculativeConfig};

/// The settings of [`router`] and [`serve`].
///
/// ```
/// let mut config = redraft::server::ServerConfig::default();
/// config.api_key = Some("sesame".into());
/// config.api_keys = vec!["sesame for Ada".into(), "sesame for Nora".into()];
/// assert!(!format!("{config:?}").contains("sesame"));
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub struct ServerConfig {
    /// The name in responses and in `/v1/models`. The default is the model's own.
    pub model_name: Option<String>,
    /// If set, every route but `/health` and the page needs `Authorization: Bearer KEY` or `x-api-key: KEY`.
    pub api_key: Option<String>,
    /// Keys that pass as `api_key` does, beside it or in its place. Requests under one key never hit what those under
    /// another have put into the prefix cache.
    pub api_keys: Vec<String>,
    /// The most bytes in a request's body: 32 MiB by default. All bodies that are arriving may have 64 times as many.
    pub body_limit: usize,
    /// How long a stream may be silent before it is sent a comment: 10 s by default.
    pub keep_alive: Duration,
    /// How long [`serve`] lets open requests run after it is told to stop: 5 minutes by default.
    pub drain_timeout: Duration,
    /// How requests draft. Their `draft` field overrides the length.
    pub speculation: SpeculativeConfig,
    /// The temperature of requests that give none, in place of the model's own.
    pub temperature: Option<f32>,
    /// The most tokens for requests that set no limit.
    pub max_tokens: Option<usize>,
    /// Asks a reasoning model to answer at once, unless a request asks for reasoning.
    pub no_thinking: bool,
    /// Applies [`Request::escape_special_tokens`](crate::Request::escape_special_tokens) to every chat and infill.
    /// On by default.
    pub escape_special_tokens: bool,
    /// The origins whose pages may call the server, such as `https://example.com`, or `*` for all. Pages of
    /// any other origin but the server's own get 403.
    pub cors_origins: Vec<String>,
    /// The names that a request's `Host` may have, such as `llm.example.com`, or `*` for all. Addresses, `localhost`
    /// and names without a dot always pass, and others get 403. If there are none, [`serve`] checks only on loopback.
    pub allowed_hosts: Vec<String>,
    /// The most bytes that wait for clients to read them, beyond 1 MiB for each: 128 MiB by default.
    pub unread_limit: usize,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            model_name: None,
            api_key: None,
            api_keys: Vec::new(),
            body_limit: 32 << 20,
            keep_alive: Duration::from_secs(10),
            drain_timeout: Duration::from_secs(300),
            speculation: SpeculativeConfig::default(),
            temperature: None,
            max_tokens: None,
            no_thinking: false,
            escape_special_tokens: true,
            cors_origins: Vec::new(),
            allowed_hosts: Vec::new(),
            unread_limit: 128 << 20,
        }
    }
}

impl std::fmt::Debug for ServerConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ServerConfig").field("model_name", &self.model_name).finish_non_exhaustive()
    }
}

/// The routes, with no fallback and nothing at `/`, so that they can be merged or nested. They need a Tokio runtime with timers.
/// Under a public name they need [`ServerConfig::allowed_hosts`].
///
/// ```
/// use axum::{Router, routing::get};
/// use redraft::server::{ServerConfig, router};
///
/// let engine = redraft::Engine::demo().slots(4).build()?;
/// let app = Router::new().route("/", get(async || "home")).nest("/llm", router(engine, ServerConfig::default()));
/// assert!(app.has_routes());
/// # Ok::<(), redraft::Error>(())
/// ```
pub fn router(engine: Engine, config: ServerConfig) -> axum::Router {
    routes::new(engine, config, false)
}
