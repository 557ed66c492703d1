//! A server's life: connections, signals and the drain.

use std::io;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::serve::Listener;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::sleep;

use super::error::ApiError;
use super::{ServerConfig, router};
use crate::error::error;
use crate::{Engine, ErrorKind, Result};

/// How long a connection may wait for the head of its next request.
const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
const HEALTH_INTERVAL: Duration = Duration::from_millis(100);
/// How long a failed server goes on answering 503, so that health checks learn the cause.
const FAILURE_NOTICE: Duration = Duration::from_secs(2);
/// How long clients get to read what is left once the engine has stopped.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves `engine` on `listener` until SIGTERM or Ctrl-C, or until the engine stops. It has its own runtime.
///
/// On a signal the engine is shut down: `/health` and new requests get 503, and open requests are served to their end.
/// A second signal or [`ServerConfig::drain_timeout`] cuts them off, which is an error. If the engine fails, open
/// requests get its error, `/health` reports it for two seconds, and then it is returned.
///
/// ```
/// use redraft::server::{ServerConfig, serve};
///
/// let engine = redraft::Engine::demo().build()?;
/// let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
/// let handle = engine.clone();
/// let server = std::thread::spawn(move || serve(engine, ServerConfig::default(), listener));
/// handle.shutdown();
/// server.join().unwrap()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn serve(engine: Engine, config: ServerConfig, listener: std::net::TcpListener) -> Result<()> {
    let not_started = |cause: io::Error| error!(Internal, "the server did not start: {cause}");
    // The cores belong to the engine; these threads only move text.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = runtime.map_err(not_started)?;
    let result = runtime.block_on(async {
        let signals = Signals::new().map_err(not_started)?;
        let listener = listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener));
        run(engine, config, listener.map_err(not_started)?, signals).await
    });
    runtime.shutdown_timeout(CLOSE_TIMEOUT);
    result
}

async fn run(engine: Engine, config: ServerConfig, mut listener: TcpListener, mut signals: Signals) -> Result<()> {
    let drain_timeout = config.drain_timeout;
    let app = router(engine.clone(), config)
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "unknown_url", "there is no such route"));
    let (close, _) = watch::channel(());
    let accept = async {
        loop {
            // This `accept` waits out errors such as having no file descriptor left.
            let (socket, _) = Listener::accept(&mut listener).await;
            tokio::spawn(connection(socket, app.clone(), close.subscribe()));
        }
    };
    tokio::select! {
        drained = supervise(&engine, &mut signals, drain_timeout) => drained?,
        never = accept => never,
    }
    drop(listener);
    close.send_replace(());
    if tokio::time::timeout(CLOSE_TIMEOUT, close.closed()).await.is_err() {
        tracing::warn!(connections = close.receiver_count(), "closing connections whose clients have stalled");
    }
    failure(&engine)
}

fn failure(engine: &Engine) -> Result<()> {
    engine.health().or_else(|error| if error.kind() == ErrorKind::ShutDown { Ok(()) } else { Err(error) })
}

/// Returns once the engine has stopped and has ended every request that it took.
async fn supervise(engine: &Engine, signals: &mut Signals, drain_timeout: Duration) -> Result<()> {
    while engine.health().is_ok() {
        tokio::select! {
            () = signals.next() => break,
            () = sleep(HEALTH_INTERVAL) => {}
        }
    }
    let (status, handle) = (engine.status(), engine.clone());
    tracing::info!(active = status.active, queued = status.queued, "draining");
    tokio::select! {
        _ = tokio::task::spawn_blocking(move || handle.shutdown()) => {}
        () = signals.next() => return Err(error!(ShutDown, "a second signal cut open requests off")),
        () = sleep(drain_timeout) => return Err(error!(ShutDown, "open requests were cut off after {drain_timeout:?}")),
    }
    if failure(engine).is_err() {
        sleep(FAILURE_NOTICE).await;
    }
    Ok(())
}

/// `axum::serve` would wait for a request's head for ever.
async fn connection(socket: TcpStream, app: Router, mut close: watch::Receiver<()>) {
    // Without this a stream is only slower.
    let _ = socket.set_nodelay(true);
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(socket), TowerToHyperService::new(app)));
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = close.changed() => connection.as_mut().graceful_shutdown(),
    }
    // A connection's errors are its client's affair.
    let _ = connection.await;
}

#[cfg(unix)]
struct Signals(tokio::signal::unix::Signal, tokio::signal::unix::Signal);
#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC, tokio::signal::windows::CtrlBreak);

impl Signals {
    #[cfg(unix)]
    fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?))
    }

    #[cfg(windows)]
    fn new() -> io::Result<Self> {
        Ok(Self(tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_break()?))
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}
