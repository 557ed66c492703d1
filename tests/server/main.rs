//! The server as its clients see it, over loopback.

mod agents;
mod answers;
mod child;
#[cfg(target_os = "linux")]
mod crowding;
mod extras;
mod faults;
#[path = "../../fixtures/mod.rs"]
mod fixtures;
mod formats;
mod http;
mod images;
mod infill;
mod origins;
// The tests of processes need signals, and HAProxy.
#[cfg(target_os = "linux")]
mod processes;
mod refusals;
mod restarts;
mod scopes;
mod scripted;
mod slots;
#[path = "../templates/mod.rs"]
mod templates;
mod tool_use;
mod vendors;
#[cfg(target_os = "linux")]
mod workers;

use std::net::TcpListener;

use redraft::server::{ServerConfig, router};
use redraft::{Backend, Engine, EngineBuilder};
use serde_json::{Value, json};

use http::Client;

const STORY: &str = "Tell a story about Ada the fox in the forest.";
/// What the scripted model says after a full stop.
const ANSWER: &str = "Cold 🥶 in 東京 today.";

/// The routes, mounted as a user would mount them. Dropping it stops the server.
struct Server {
    client: Client,
    engine: Engine,
    _runtime: tokio::runtime::Runtime,
}

impl Server {
    fn start(engine: Engine, configure: impl FnOnce(&mut ServerConfig)) -> Self {
        let mut config = ServerConfig::default();
        configure(&mut config);
        let (listener, client) = listen();
        listener.set_nonblocking(true).unwrap();
        let app = router(engine.clone(), config);
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        runtime.spawn(async { axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), app).await });
        Self { client, engine, _runtime: runtime }
    }

    fn demo() -> Self {
        Self::start(build(Engine::demo().slots(4).context(1024)), |_| {})
    }

    fn scripted() -> Self {
        Self::start(scripted_engine(|builder| builder.context(4096)), |_| {})
    }
}

fn listen() -> (TcpListener, Client) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = Client(listener.local_addr().unwrap());
    (listener, client)
}

fn build(builder: EngineBuilder) -> Engine {
    builder.backend(Backend::Cpu).threads(1).build().unwrap()
}

fn scripted_engine(options: impl FnOnce(EngineBuilder) -> EngineBuilder) -> Engine {
    let folder = scripted::model(json!({}));
    build(options(Engine::builder(folder.path()).context(scripted::CONTEXT)))
}

/// Runs a script of this folder against a server whose key is `sesame`.
fn run_python(script: &str, url: &str) {
    run_python_tests(script, url, &[]);
}

/// The same, for only these of its tests.
fn run_python_tests(script: &str, url: &str, tests: &[&str]) {
    let python = std::env::var("REDRAFT_TEST_PYTHON").unwrap_or("python3".into());
    let output = std::process::Command::new(&python)
        .args([&format!("{}/tests/server/{script}", env!("CARGO_MANIFEST_DIR")), url, "sesame"])
        .args(tests)
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .output()
        .unwrap_or_else(|error| panic!("cannot run {python}; set REDRAFT_TEST_PYTHON: {error}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn with(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

/// A chat of one question.
fn ask(question: &str, fields: Value) -> Value {
    with(json!({"model": "any", "messages": [{"role": "user", "content": question}]}), fields)
}

fn content(reply: &Value) -> &str {
    reply["choices"][0]["message"]["content"].as_str().unwrap()
}
