//! `redraft worker`.

use std::net::TcpListener;
use std::path::PathBuf;

use clap::ValueHint;
use redraft::Engine;
use redraft::worker::{Worker, WorkerConfig};

use super::failure::{Failure, Outcome};
use super::meter::Meter;
use super::options::DeviceOptions;
use super::terminal::{inline, note};

#[derive(clap::Args)]
#[command(after_help = "Both ends read their key from REDRAFT_WORKER_KEY.")]
pub struct Args {
    /// This machine's copy of the model: a GGUF file, a Hugging Face folder or hf:OWNER/REPO [default: the built-in toy]
    #[arg(short, long, value_hint = ValueHint::AnyPath)]
    model: Option<PathBuf>,
    /// The PEFT adapter that the clients merge into the model
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    lora: Option<PathBuf>,
    /// The address to listen on; 0.0.0.0 is open to the network
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 50051)]
    port: u16,
    /// The most memory for all clients together, in MiB [default: all of the device's]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
    /// Serve over TLS, with the certificate chain in this PEM file
    #[arg(long, value_name = "FILE", requires = "tls_key", value_hint = ValueHint::FilePath)]
    tls_cert: Option<PathBuf>,
    /// The PEM file with that certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert", value_hint = ValueHint::FilePath)]
    tls_key: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceOptions,
}

pub fn run(args: Args) -> Outcome {
    let cannot_listen = |error| Failure::Failed(format!("cannot listen on {}:{}: {error}", args.host, args.port));
    let listener = TcpListener::bind((&*args.host, args.port)).map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?;

    let mut config = WorkerConfig::default();
    (config.memory_bytes, config.tls) = (args.memory.map(|mib| u64::from(mib) << 20), args.tls_cert.zip(args.tls_key));
    if config.tls.is_none() && !address.ip().is_loopback() {
        tracing::warn!("without --tls-cert, the key and the model's activations cross the network in the clear");
    }
    let meter = Meter::new();
    let (loading, source) = (meter.clone(), args.model.map_or_else(Engine::demo, Engine::builder));
    let source = args.lora.iter().fold(source, redraft::EngineBuilder::lora);
    let worker = Worker::new(args.device.apply(source)?.on_progress(move |progress| loading.loading(progress)), config);
    meter.clear();
    let worker = worker?;
    note!("listening on {address} with {} on {}", inline(worker.model()), inline(worker.device()));
    worker.serve(listener).map_err(|error| Failure::Failed(error.to_string()))
}
