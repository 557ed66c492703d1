//! The gRPC service that runs parts of a model for other machines.

use std::convert::Infallible;
use std::net::TcpListener;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::sync::{Semaphore, mpsc};
use tonic::codegen::tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::{BoxFuture, Service, http};
use tonic::server::{Grpc, NamedService, StreamingService};
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Code, Request, Response, Status, Streaming};
use tonic_health::ServingStatus;

use super::door::{self, report_health};
use super::lobby::Lobby;
use super::session::{Budget, Session};
use crate::backend::Capabilities;
use crate::error::{ensure, error};
use crate::remote::protocol::{self, Frame, MAX_FRAME_BYTES, PING_INTERVAL, PING_TIMEOUT, WINDOW_BYTES, root_cause};
use crate::text::printable;
use crate::{Backend, EngineBuilder, ErrorKind, Result};

const MAX_CLIENTS: usize = 8;
/// On one connection. These bound what a caller without the key can make the worker hold.
const MAX_STREAMS: u32 = 4;
const MAX_HEALTH_BYTES: usize = 1024;

/// The settings of a [`Worker`]. The [module](super) has an example.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct WorkerConfig {
    /// What clients must show, in place of the key in `REDRAFT_WORKER_KEY`.
    pub key: Option<String>,
    /// The most memory for all clients together. The default is all of the device's.
    pub memory_bytes: Option<u64>,
    /// The PEM files of a certificate chain and of its private key, to serve over TLS.
    pub tls: Option<(PathBuf, PathBuf)>,
}

/// Leaves out the key.
impl std::fmt::Debug for WorkerConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WorkerConfig")
            .field("memory_bytes", &self.memory_bytes)
            .field("tls", &self.tls)
            .finish_non_exhaustive()
    }
}

/// Runs parts of one model for up to 8 engines on other machines. It loads only what each asks for, and frees that when
/// the engine leaves. The [module](super) has an example.
pub struct Worker {
    server: Server,
    service: WorkerService,
}

#[derive(Clone)]
struct WorkerService(Arc<Inner>);

struct Inner {
    /// Each client gets a backend and a view of the model of its own.
    options: Mutex<EngineBuilder>,
    budget: Arc<Budget>,
    model: String,
    device: String,
    key: String,
    places: Arc<Semaphore>,
    lobby: Lobby,
}

impl Worker {
    /// Opens the builder's model and tries its device. Of the other options, only the threads count.
    pub fn new(options: EngineBuilder, config: WorkerConfig) -> Result<Self> {
        let key = protocol::key(config.key.as_ref())?;
        let mut server = Server::builder()
            .max_concurrent_streams(MAX_STREAMS)
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .http2_keepalive_timeout(Some(PING_TIMEOUT))
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES);
        if let Some((chain, private_key)) = &config.tls {
            let identity = Identity::from_pem(protocol::read_pem(chain)?, protocol::read_pem(private_key)?);
            server = server.tls_config(ServerTlsConfig::new().identity(identity).timeout(PING_TIMEOUT)).map_err(
                |cause| error!(InvalidInput, "the TLS certificate or its key cannot be used: {}", root_cause(&cause)),
            )?;
        }
        let (model, (backend, kind)) = (options.open_target()?.0.name, options.open_backend()?);
        let Capabilities { name: device, memory_bytes, .. } = backend.capabilities().clone();
        let inner = Inner {
            options: Mutex::new(options.backend(kind)),
            budget: Arc::new(Budget {
                memory_bytes: memory_bytes.min(config.memory_bytes.unwrap_or(u64::MAX)),
                used_bytes: 0.into(),
            }),
            model,
            device,
            key,
            places: Arc::new(Semaphore::new(MAX_CLIENTS)),
            lobby: Lobby::default(),
        };
        Ok(Self { server, service: WorkerService(Arc::new(inner)) })
    }

    /// The model's name.
    pub fn model(&self) -> &str {
        &self.service.0.model
    }

    /// The device's name.
    pub fn device(&self) -> &str {
        &self.service.0.device
    }

    /// Serves until the process ends, with gRPC's health service beside its own. It must not be called from an
    /// asynchronous task.
    pub fn serve(mut self, listener: TcpListener) -> Result<()> {
        let failed =
            |cause: &(dyn std::error::Error + 'static)| error!(Internal, "the worker stopped: {}", root_cause(cause));
        ensure!(tokio::runtime::Handle::try_current().is_err(), InvalidInput, "a worker needs a thread of its own");
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(|cause| failed(&cause))?;
        runtime.block_on(async {
            let listener = listener.set_nonblocking(true).and_then(|()| tokio::net::TcpListener::from_std(listener));
            let (listener, service) = (listener.map_err(|cause| failed(&cause))?, self.service.clone());
            let (reporter, health) = tonic_health::server::health_reporter();
            report_health(&reporter, ServingStatus::Serving).await;
            let accept = async || {
                let connection = door::accept(|| listener.accept(), &service.0.lobby, &reporter).await;
                Some((Ok::<_, Infallible>(connection), ()))
            };
            let incoming = futures_util::stream::unfold((), |()| accept());
            let router =
                self.server.add_service(health.max_decoding_message_size(MAX_HEALTH_BYTES)).add_service(self.service);
            router.serve_with_incoming(incoming).await.map_err(|cause| failed(&cause))
        })
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Worker").field("model", &self.model()).field("device", &self.device()).finish()
    }
}

type Answers = ReceiverStream<Result<Frame, Status>>;

impl WorkerService {
    fn open_session(self, request: Request<Streaming<Frame>>, client: String) -> Result<Answers, Status> {
        let key = request.metadata().get_bin(protocol::KEY_HEADER).and_then(|key| key.to_bytes().ok());
        if !bool::from(key.unwrap_or_default().ct_eq(self.0.key.as_bytes())) {
            return Err(Status::unauthenticated("it has another key; both ends need the same REDRAFT_WORKER_KEY"));
        }
        request.remote_addr().into_iter().for_each(|peer| self.0.lobby.admit(peer));
        let version = request.metadata().get(protocol::VERSION_HEADER).and_then(|version| version.to_str().ok());
        let (own, theirs) = (protocol::VERSION, version.unwrap_or("none"));
        if own != theirs {
            return Err(Status::failed_precondition(format!(
                "it is build {own}, and the client is {theirs}; both ends need the same release and kernels"
            )));
        }
        let place = self.0.places.clone().try_acquire_owned();
        let place = place.map_err(|_| Status::unavailable(format!("it has {MAX_CLIENTS} clients already")))?;

        let ((forward, requests), (answer, answers)) = (mpsc::channel(1), mpsc::channel(1));
        let mut frames = request.into_inner();
        tokio::spawn(async move {
            while let Some(frame) = frames.message().await.transpose() {
                let is_last = frame.is_err();
                if forward.send(frame).await.is_err() || is_last {
                    break;
                }
            }
        });
        // A pass may take minutes, and pings must be answered meanwhile.
        let run = move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| self.run_session(requests, &answer, &client)));
            drop(place);
            if let Err(status) = outcome.unwrap_or_else(|_| Err(Status::internal("its backend panicked"))) {
                tracing::warn!("{client} is cut off: {}", printable(status.message()));
                let _ = answer.blocking_send(Err(status));
            }
        };
        std::thread::Builder::new().name("redraft-client".into()).spawn(run)?;
        Ok(ReceiverStream::new(answers))
    }

    fn run_session(
        &self,
        mut requests: mpsc::Receiver<Result<Frame, Status>>,
        answers: &mpsc::Sender<Result<Frame, Status>>,
        client: &str,
    ) -> Result<(), Status> {
        let options = self.0.options.lock();
        let (target, (backend, kind)) =
            (options.open_target().map_err(status)?, options.open_backend().map_err(status)?);
        drop(options);
        let mut session = Session::new(self.0.budget.clone(), backend, kind == Backend::Vulkan, target);
        tracing::info!("{client} has connected");
        let mut answer = Some(Frame::new(&session.welcome, Vec::new()).map_err(status)?);
        while answer.is_none_or(|frame| answers.blocking_send(Ok(frame)).is_ok()) {
            answer = match requests.blocking_recv() {
                Some(Ok(frame)) if !answers.is_closed() => session.handle(frame).map_err(status)?,
                // A message was past the limit. Any other status means that the client has gone.
                Some(Err(status)) if status.code() == Code::OutOfRange => return Err(status),
                _ => break,
            };
        }
        let bytes = session.bytes();
        drop(session);
        tracing::info!("{client} has left, which frees {bytes} bytes");
        Ok(())
    }
}

fn status(error: crate::Error) -> Status {
    let code = match error.kind() {
        ErrorKind::Load => Code::FailedPrecondition,
        ErrorKind::OutOfMemory => Code::ResourceExhausted,
        ErrorKind::InvalidInput => Code::InvalidArgument,
        _ => Code::Internal,
    };
    Status::new(code, error.to_string())
}

impl NamedService for WorkerService {
    const NAME: &str = protocol::SERVICE;
}

impl StreamingService<Frame> for WorkerService {
    type Response = Frame;
    type ResponseStream = Answers;
    type Future = std::future::Ready<Result<Response<Answers>, Status>>;

    fn call(&mut self, request: Request<Streaming<Frame>>) -> Self::Future {
        let client = request.remote_addr().map_or("a client".into(), |address| format!("the client at {address}"));
        let opened = self.clone().open_session(request, client.clone());
        let log = |status: &Status| tracing::warn!("{client} is refused: {}", printable(status.message()));
        std::future::ready(opened.inspect_err(log).map(Response::new))
    }
}

/// What `protoc`'s code would be, for one method.
impl Service<http::Request<tonic::body::Body>> for WorkerService {
    type Response = http::Response<tonic::body::Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<tonic::body::Body>) -> Self::Future {
        let (service, grpc) = (self.clone(), Grpc::new(tonic_prost::ProstCodec::default()));
        Box::pin(async move {
            Ok(match request.uri().path() {
                protocol::METHOD => grpc.max_decoding_message_size(MAX_FRAME_BYTES).streaming(service, request).await,
                _ => Status::unimplemented("a worker has no such method").into_http(),
            })
        })
    }
}
