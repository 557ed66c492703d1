//! `redraft serve`.

use std::net::TcpListener;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use redraft::server::{self, ServerConfig};

use super::failure::{Failure, Outcome};
use super::options::{CapacityOptions, DraftOptions, ModelOptions};
use super::terminal::note;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; 0.0.0.0 is open to the network
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Require `Authorization: Bearer KEY` on every route but /health
    #[arg(long, value_name = "KEY", env = "REDRAFT_API_KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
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
    #[command(flatten)]
    capacity: CapacityOptions,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    drafts: DraftOptions,
}

const DEFAULT_SLOTS: usize = 4;

pub fn run(args: Args) -> Outcome {
    // A port that is taken should not come to light only after a long load.
    let cannot_listen = |error| Failure::Failed(format!("cannot listen on {}:{}: {error}", args.host, args.port));
    let listener = TcpListener::bind((&*args.host, args.port)).map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?;

    let builder = args.queue.into_iter().fold(args.model.source(), redraft::EngineBuilder::queue);
    let engine = args.model.load(args.capacity.apply(builder.slots(DEFAULT_SLOTS)))?;
    args.model.introduce_demo();
    args.drafts.mention_limit(&engine);
    if args.api_key.is_none() && !address.ip().is_loopback() {
        tracing::warn!("the server is open to the network, and has no --api-key");
    }
    let mut config = ServerConfig::default();
    (config.api_key, config.model_name) = (args.api_key, args.model_name);
    (config.body_limit, config.drain_timeout) = (args.body_limit, Duration::from_secs(args.drain_timeout));
    config.speculation = args.drafts.speculation();
    note!("listening on http://{address} with {} slots of {} tokens", engine.info().slots, engine.info().context);
    // Whatever stops a running server is a failure, and not bad usage.
    server::serve(engine, config, listener).map_err(|error| Failure::Failed(error.to_string()))
}
