//! `redraft serve`.

use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use redraft::server::{Loading, ServerConfig};

use super::cache::CacheDirOptions;
use super::failure::{Failure, Outcome};
use super::options::{CapacityOptions, DraftOptions, EscapeOption, ModelOptions};
use super::terminal::note;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; 0.0.0.0 is open to the network
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Require `Authorization: Bearer KEY` or `x-api-key: KEY` on every route but /health and the page; may be
    /// repeated, and each key has its own cache
    #[arg(long, value_name = "KEY", env = "REDRAFT_API_KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    api_key: Vec<String>,
    /// Several such keys, with commas between them
    #[arg(long, value_name = "KEY,..", env = "REDRAFT_API_KEYS", hide_env_values = true)]
    #[arg(value_delimiter = ',', value_parser = listed_key)]
    api_keys: Vec<String>,
    /// The model's name in responses [default: its own]
    #[arg(long, value_name = "NAME")]
    model_name: Option<String>,
    /// How many requests may wait for a slot [default: 64]
    #[arg(long, value_name = "N")]
    queue: Option<usize>,
    /// The most bytes in a request's body
    #[arg(long, value_name = "BYTES", default_value_t = ServerConfig::default().body_limit)]
    body_limit: usize,
    /// How long open requests may run after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = ServerConfig::default().drain_timeout.as_secs())]
    drain_timeout: u64,
    /// Let web pages from this origin, such as https://example.com, call the server; * is any; may be repeated
    #[arg(long, value_name = "ORIGIN", value_parser = origin)]
    cors_origin: Vec<String>,
    /// Answer to this name too, such as a proxy's llm.example.com; * is any; may be repeated
    #[arg(long, value_name = "NAME", value_parser = host_name)]
    allowed_host: Vec<String>,
    #[command(flatten)]
    escape: EscapeOption,
    /// The temperature of requests that give none [default: the model's own, or 0]
    #[arg(long, value_name = "T", value_parser = temperature, allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// The most tokens for requests that set no limit
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,
    /// Ask a reasoning model to answer at once, unless a request asks for reasoning
    #[arg(long)]
    no_thinking: bool,
    #[command(flatten)]
    capacity: CapacityOptions,
    #[command(flatten)]
    cache: CacheDirOptions,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    drafts: DraftOptions,
}

const DEFAULT_SLOTS: usize = 4;

fn listed_key(text: &str) -> Result<String, &'static str> {
    Some(text.trim()).filter(|key| !key.is_empty()).map(String::from).ok_or("a key cannot be empty")
}

fn origin(text: &str) -> Result<String, &'static str> {
    let host = text.trim_end_matches('/').split_once("://").map(|(_, host)| host);
    let is_origin = text == "*" || host.is_some_and(|host| !host.is_empty() && !host.contains(['/', '*', ' ', ',']));
    is_origin.then(|| text.into()).ok_or("an origin is a scheme and a host, such as http://localhost:3000")
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let is_name = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c));
    (is_name || text == "*").then(|| text.into()).ok_or("a host is a name with no scheme, such as llm.example.com")
}

/// Out of range, it would fail every request.
fn temperature(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value| (0.0..=100.0).contains(value)).ok_or("it must be a number from 0 to 100")
}

/// glibc sets 64 MiB of addresses aside for each thread, and each constrained reply has a thread. Under `ulimit -v` a
/// few dozen would leave none for anything else. Threads that share an arena wait for each other, so only there do they.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn spare_a_limited_address_space() {
    const ARENAS: libc::c_int = 4;
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the first call writes only to the local, and the second only tunes the allocator.
    unsafe {
        libc::getrlimit(libc::RLIMIT_AS, &mut limit);
        if limit.rlim_cur != libc::RLIM_INFINITY {
            libc::mallopt(libc::M_ARENA_MAX, ARENAS);
        }
    }
}

pub fn run(args: Args) -> Outcome {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    spare_a_limited_address_space();
    // A port that is taken should not come to light only after a long load.
    let cannot_listen = |error| Failure::Failed(format!("cannot listen on {}:{}: {error}", args.host, args.port));
    let listener = TcpListener::bind((&*args.host, args.port)).map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?;
    let loading = Loading::new(listener)?;

    let builder = args.queue.into_iter().fold(args.model.source_for(&args.drafts), redraft::EngineBuilder::queue);
    let engine = args.model.load(args.cache.apply(args.capacity.apply(builder.slots(DEFAULT_SLOTS))))?;
    args.model.introduce_demo();
    args.drafts.mention_limit(&engine);
    let api_keys = [args.api_key, args.api_keys].concat();
    if api_keys.is_empty() && !address.ip().is_loopback() {
        tracing::warn!("the server is open to the network, and has no --api-key");
    }
    let mut config = ServerConfig::default();
    (config.api_keys, config.model_name) = (api_keys, args.model_name);
    (config.body_limit, config.drain_timeout) = (args.body_limit, Duration::from_secs(args.drain_timeout));
    (config.temperature, config.max_tokens) = (args.temperature, args.max_tokens.map(NonZeroUsize::get));
    (config.no_thinking, config.escape_special_tokens) = (args.no_thinking, args.escape.escape_special_tokens);
    (config.cors_origins, config.allowed_hosts) = (args.cors_origin, args.allowed_host);
    config.speculation = args.drafts.speculation();
    let (slots, context) = (engine.info().slots, engine.info().context);
    let announce = || note!("listening on http://{address} with {slots} slots of {context} tokens");
    // Whatever stops a running server is a failure, and not bad usage.
    loading.serve(engine, config, announce).map_err(|error| Failure::Failed(error.to_string()))
}
