//! Runs layers and FFNs for engines on other machines.
//!
//! A [`Worker`] opens its own copy of a model, and an engine names it with a [`Remote`](crate::remote::Remote).
//!
//! ```
//! use redraft::remote::Remote;
//! use redraft::worker::{Worker, WorkerConfig};
//! use redraft::{Backend, Engine, Request};
//!
//! let demo = || Engine::demo().backend(Backend::Cpu);
//! let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
//! let address = listener.local_addr().unwrap();
//! let mut config = WorkerConfig::default();
//! config.key = Some("sesame".into());
//! let worker = Worker::new(demo(), config)?;
//! std::thread::spawn(|| worker.serve(listener));
//!
//! let divided = demo().remote(Remote::layers(0..=3, address.to_string()).key("sesame")).build()?;
//! let request = Request::text("Ada the fox").max_tokens(8);
//! assert_eq!(divided.generate(request.clone())?.text, demo().build()?.generate(request)?.text);
//! # Ok::<(), redraft::Error>(())
//! ```

mod admission;
mod door;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod lobby;
mod service;
mod session;
#[cfg(test)]
mod tests;

pub use service::{Worker, WorkerConfig};
