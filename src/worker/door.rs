//! Takes connections, and keeps the health service true to whether they can be taken.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::lobby::{Connection, Lobby};
use crate::remote::protocol;

/// After a connection could not be taken.
const PAUSE: Duration = Duration::from_millis(100);

/// The empty name stands for the whole process.
pub(super) async fn report_health(reporter: &HealthReporter, status: ServingStatus) {
    for name in ["", protocol::SERVICE] {
        reporter.set_service_status(name, status).await;
    }
}

/// Waits out errors such as having no file descriptor left, and is not healthy meanwhile.
pub(super) async fn accept<F>(next: impl Fn() -> F, lobby: &Lobby, reporter: &HealthReporter) -> Connection
where
    F: Future<Output = io::Result<(TcpStream, SocketAddr)>>,
{
    // Connections that were just evicted close first.
    tokio::task::yield_now().await;
    let mut accepted = next().await;
    loop {
        match accepted {
            Ok((stream, peer)) => return lobby.enter(stream, peer),
            Err(cause) => tracing::warn!("no connection can be taken: {cause}"),
        }
        report_health(reporter, ServingStatus::NotServing).await;
        lobby.keep_at_most(0);
        // An attempt that waits for a caller has got past the error too.
        let attempt = loop {
            sleep(PAUSE).await;
            match timeout(Duration::ZERO, next()).await {
                Ok(Err(_)) => {}
                attempt => break attempt.ok(),
            }
        };
        report_health(reporter, ServingStatus::Serving).await;
        accepted = match attempt {
            Some(accepted) => accepted,
            None => next().await,
        };
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::StreamExt;
    use tokio::net::TcpListener;
    use tonic_health::pb::HealthCheckRequest;
    use tonic_health::pb::health_server::Health;
    use tonic_health::server::HealthService;

    use super::*;

    #[tokio::test]
    async fn health_is_not_serving_just_while_no_connection_can_be_taken() {
        let (listener, reporter) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), HealthReporter::new());
        let (is_full, lobby) = (Cell::new(true), Lobby::default());
        report_health(&reporter, ServingStatus::Serving).await;
        let request = tonic::Request::new(HealthCheckRequest { service: protocol::SERVICE.into() });
        let changes = HealthService::from_health_reporter(reporter.clone()).watch(request).await.unwrap();
        let mut changes = changes.into_inner().map(|change| change.unwrap().status().as_str_name());
        assert_eq!(changes.next().await, Some("SERVING"));

        let next =
            || async { if is_full.get() { Err(io::Error::other("too many files")) } else { listener.accept().await } };
        let caller = async {
            assert_eq!(changes.next().await, Some("NOT_SERVING"));
            is_full.set(false);
            assert_eq!(changes.next().await, Some("SERVING"), "before anyone calls");
            TcpStream::connect(listener.local_addr().unwrap()).await.unwrap()
        };
        let both = async { tokio::join!(accept(next, &lobby, &reporter), caller) };
        timeout(Duration::from_secs(120), both).await.unwrap();
    }
}
