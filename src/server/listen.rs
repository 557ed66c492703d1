//! A server's life: connections, signals and the drain.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::socket::Socket;
use super::{ServerConfig, routes};
use crate::error::error;
use crate::{Engine, ErrorKind, Result};

/// How long a connection may wait for the head of its next request.
const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
const HEALTH_INTERVAL: Duration = Duration::from_millis(100);
/// How long a failed server goes on answering 503, so that health checks learn the cause.
const FAILURE_NOTICE: Duration = Duration::from_secs(2);
/// The least time that idle connections get to close.
const CLOSE_GRACE: Duration = Duration::from_secs(1);
/// How long clients get to read what is left once the engine has failed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves `engine` on `listener` until SIGTERM or Ctrl-C, or until the engine stops. It has its own runtime.
///
/// On a signal the engine is shut down: `/health` and new requests get 503, and open requests are served and read.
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
    let app = routes::new(engine.clone(), config, true);
    let (close, _) = watch::channel(());
    let accept = async {
        loop {
            // This `accept` waits out errors such as having no file descriptor left.
            let (socket, _) = Listener::accept(&mut listener).await;
            tokio::spawn(connection(socket, app.clone(), close.subscribe()));
        }
    };
    let began = tokio::select! {
        drained = supervise(&engine, &mut signals, drain_timeout) => drained?,
        never = accept => never,
    };
    drop(listener);
    close.send_replace(());
    let left = if failure(&engine).is_ok() { drain_timeout.saturating_sub(began.elapsed()) } else { CLOSE_TIMEOUT };
    let read = tokio::select! {
        () = close.closed() => Ok(()),
        () = signals.next() => Err(error!(ShutDown, "a second signal cut unread replies off")),
        () = sleep(left.max(CLOSE_GRACE)) => Err(error!(ShutDown, "unread replies were cut off after {drain_timeout:?}")),
    };
    failure(&engine).and(read)
}

fn failure(engine: &Engine) -> Result<()> {
    engine.health().or_else(|error| if error.kind() == ErrorKind::ShutDown { Ok(()) } else { Err(error) })
}

/// A worker that is lost may come back.
fn goes_on(engine: &Engine) -> bool {
    engine.health().err().is_none_or(|error| error.kind() == ErrorKind::Unreachable)
}

/// Returns once the engine has stopped and has ended every request that it took, with the time at which it stopped.
async fn supervise(engine: &Engine, signals: &mut Signals, drain_timeout: Duration) -> Result<Instant> {
    while goes_on(engine) {
        tokio::select! {
            () = signals.next() => break,
            () = sleep(HEALTH_INTERVAL) => {}
        }
    }
    engine.close();
    let (began, status, handle) = (Instant::now(), engine.status(), engine.clone());
    // With no request open, there is nothing to cut off while the device is freed.
    let limit = if status.active + status.queued > 0 { drain_timeout } else { drain_timeout.max(CLOSE_TIMEOUT) };
    tracing::info!(active = status.active, queued = status.queued, "draining");
    tokio::select! {
        _ = tokio::task::spawn_blocking(move || handle.shutdown()) => {}
        () = signals.next() => return Err(error!(ShutDown, "a second signal cut open requests off")),
        () = sleep(limit) => return Err(error!(ShutDown, "open requests were cut off after {drain_timeout:?}")),
    }
    if failure(engine).is_err() {
        sleep(FAILURE_NOTICE).await;
    }
    Ok(began)
}

/// `axum::serve` would wait for a request's head for ever.
async fn connection(socket: TcpStream, app: Router, mut close: watch::Receiver<()>) {
    let (socket, app, is_used) = (Socket::new(socket), TowerToHyperService::new(app), AtomicBool::new(false));
    let mut hung_up = std::pin::pin!(socket.hung_up());
    let service = service_fn(|request| {
        is_used.store(true, Relaxed);
        app.call(request)
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(socket), service));
    // A connection's errors are its client's affair.
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = hung_up.as_mut() => return,
        _ = close.changed() => connection.as_mut().graceful_shutdown(),
    }
    // One that has not asked for anything is owed nothing.
    if is_used.load(Relaxed) {
        tokio::select! {
            _ = connection => {}
            () = hung_up => {}
        }
    }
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
