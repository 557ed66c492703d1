//! A worker, as the engine sees it: one more backend.

use std::time::{Duration, Instant};

use prost::Message;

use super::link::Link;
use super::protocol::{self, Digest, Frame, Operations, Request, Welcome};
use crate::backend::{Backend, Buffer, Capabilities, Counters, KernelTime, Pass, Results, WeightShape, Weights};
use crate::error::{ensure, error};
use crate::text::printable;
use crate::weights::{Matrix, TargetWeights};
use crate::{Error, ErrorKind, Result};

/// The timeouts bound a worker that answers pings and does nothing else. Any other fault shows within seconds.
const WELCOME_TIMEOUT: Duration = Duration::from_secs(30);
const PASS_TIMEOUT: Duration = Duration::from_secs(600);
const LOAD_TIMEOUT: Duration = Duration::from_secs(3600);
/// The passes that read nothing by which a client may be ahead: a rollback, or chunks of a prompt.
const MOST_AHEAD: usize = 2;
/// The pause after a worker has answered and then failed to load. It doubles each time, since loading is dear.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(super) type Dial = Box<dyn Fn() -> Result<Box<dyn Link>> + Send>;

pub(crate) struct RemoteBackend {
    address: String,
    dial: Dial,
    /// The link, or the error that ended it.
    connection: Result<Connection>,
    /// A new one, until it has caught up.
    successor: Option<Successor>,
    /// When to call again, and the pause after the next failure.
    retry: (Instant, Duration),
    /// The first, which every later one must match.
    welcome: Welcome,
    capabilities: Capabilities,
    /// All that was sent until the worker was prepared, to bring another there, and how much of it has answers.
    journal: (Vec<Frame>, usize),
    is_prepared: bool,
    buffers: u32,
    weights: u32,
    counters: Counters,
}

struct Connection {
    link: Box<dyn Link>,
    /// The answers that are still to come.
    owed: usize,
}

struct Successor {
    connection: Connection,
    is_welcomed: bool,
    deadline: Instant,
}

impl Connection {
    fn open(dial: &Dial) -> Result<Self> {
        Ok(Self { link: dial()?, owed: 1 })
    }

    fn next(&mut self, timeout: Duration) -> Result<Option<Frame>> {
        let frame = self.link.receive(timeout)?;
        ensure!(frame.is_none() || self.owed > 0, Unreachable, "it sent an answer that nobody asked for");
        self.owed -= usize::from(frame.is_some());
        Ok(frame)
    }

    /// Takes the answers that have come.
    fn poll(&mut self) -> Result<()> {
        while self.next(Duration::ZERO)?.is_some() {}
        Ok(())
    }

    /// Waits until at most `owed` answers are left, and returns the last that came.
    fn wait(&mut self, owed: usize, timeout: Duration) -> Result<Frame> {
        let mut last = Frame::default();
        while self.owed > owed {
            last = self
                .next(timeout)?
                .ok_or_else(|| error!(Unreachable, "it gave no answer in {} s", timeout.as_secs()))?;
        }
        Ok(last)
    }
}

fn check_layers(welcome: &Welcome, layers: &[Digest]) -> Result<()> {
    let (model, theirs, ours) = (printable(&welcome.model), welcome.layers.len(), layers.len());
    ensure!(theirs == ours, Load, "it has different weights: its {model} has {theirs} layers, and not {ours}");
    match (0..ours).find(|&layer| welcome.layers[layer] != layers[layer]) {
        Some(layer) => Err(error!(Load, "it has different weights: layer {layer} of its {model} is not this model's")),
        None => Ok(()),
    }
}

impl RemoteBackend {
    pub fn connect(address: &str, dial: Dial, target: &TargetWeights) -> Result<Self> {
        let greeted = Connection::open(&dial).and_then(|mut connection| {
            let welcome: Welcome = connection.wait(0, WELCOME_TIMEOUT)?.head()?;
            if !target.is_outline() {
                check_layers(&welcome, &protocol::layer_digests(target))?;
            }
            Ok((connection, welcome))
        });
        let (connection, welcome) = greeted.map_err(|error| error.context(format_args!("the worker at {address}")))?;
        let name = format!("{} at {address}", printable(&welcome.capabilities.name));
        Ok(Self {
            address: address.into(),
            dial,
            connection: Ok(connection),
            successor: None,
            retry: (Instant::now(), FIRST_PAUSE),
            capabilities: Capabilities { name, ..welcome.capabilities.clone() },
            welcome,
            journal: Default::default(),
            is_prepared: false,
            buffers: 0,
            weights: 0,
            counters: Counters::default(),
        })
    }

    /// Any failure ends the connection.
    fn with_connection<T>(&mut self, talk: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        let outcome = talk(self.connection.as_mut().map_err(|error| error.clone())?);
        outcome.map_err(|error| self.lose(error))
    }

    /// Once the engine runs, the remedy is always to call again.
    fn lose(&mut self, error: Error) -> Error {
        let kind = if self.is_prepared { ErrorKind::Unreachable } else { error.kind() };
        let error = Error::new(kind, format!("the worker at {}: {error}", self.address));
        self.connection = Err(error.clone());
        error
    }

    fn send(&mut self, request: Request, words: &[u32]) -> Result<()> {
        let answers = usize::from(matches!(request, Request::Prepare(_) | Request::Execute(_)));
        let frame = Frame::new(&request, words.into())?;
        self.counters.submissions += 1;
        self.counters.bytes_sent += frame.encoded_len() as u64;
        if !self.is_prepared {
            self.journal.0.push(frame.clone());
            self.journal.1 += answers;
        }
        self.with_connection(|connection| {
            connection.poll()?;
            connection.link.send(frame);
            connection.owed += answers;
            Ok(())
        })
    }

    /// Takes a new connection as far as it can without waiting, and returns whether it is ready.
    fn advance(&self, Successor { connection, is_welcomed, deadline }: &mut Successor) -> Result<bool> {
        if !*is_welcomed && let Some(frame) = connection.next(Duration::ZERO)? {
            let welcome: Welcome = frame.head()?;
            check_layers(&welcome, &self.welcome.layers)?;
            // All CPUs give the same bits.
            let kind = |it: &Welcome| {
                if it.is_vulkan { printable(&it.capabilities.name).into_owned() } else { "a CPU".into() }
            };
            let (now, before) = (kind(&welcome), kind(&self.welcome));
            ensure!(
                now == before,
                Unreachable,
                "it now runs on {now} in place of {before}, which would change the replies"
            );
            self.journal.0.iter().for_each(|frame| connection.link.send(frame.clone()));
            (connection.owed, *is_welcomed, *deadline) = (self.journal.1, true, Instant::now() + LOAD_TIMEOUT);
        }
        if *is_welcomed {
            connection.poll()?;
        }
        ensure!(connection.owed == 0 || Instant::now() < *deadline, Unreachable, "it has not got ready in time");
        Ok(connection.owed == 0)
    }
}

impl Backend for RemoteBackend {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn weight_bytes(&self, shape: WeightShape) -> u64 {
        self.welcome.weight_bytes(shape)
    }

    fn workspace_bytes(&self, pass: &Pass) -> u64 {
        self.welcome.workspace_bytes(pass)
    }

    fn load(&mut self, stack: &[Matrix]) -> Result<Weights> {
        let (shape, digest) = (WeightShape::of(stack), protocol::stack_digest(stack));
        stack.iter().for_each(|matrix| matrix.data.release());
        self.send(Request::Load { name: stack[0].name.clone(), shape, digest }, &[])?;
        self.weights += 1;
        Ok(Weights { id: self.weights - 1, shape })
    }

    fn alloc(&mut self, _: &str, parts: usize, part_bytes: usize) -> Result<Buffer> {
        self.send(Request::Alloc { parts, part_bytes }, &[])?;
        self.buffers += 1;
        Ok(Buffer(self.buffers - 1))
    }

    fn prepare(&mut self, pass: &Pass) -> Result<()> {
        self.send(Request::Prepare(Operations::of(pass)), &pass.words)?;
        self.with_connection(|connection| connection.wait(0, LOAD_TIMEOUT))?;
        self.is_prepared = true;
        Ok(())
    }

    fn execute(&mut self, pass: &Pass, results: &mut Results) -> Result<()> {
        *results = Results::default();
        self.send(Request::Execute(Operations::of(pass)), &pass.words)?;
        let (wanted, timeout) =
            (protocol::answer_words(pass), if self.is_prepared { PASS_TIMEOUT } else { LOAD_TIMEOUT });
        results.words = self.with_connection(|connection| {
            let Frame { words, .. } = connection.wait(if wanted > 0 { 0 } else { MOST_AHEAD }, timeout)?;
            ensure!(words.len() == wanted, Unreachable, "it sent {} words, and not {wanted}", words.len());
            Ok(words)
        })?;
        self.counters.host_waits += u64::from(wanted > 0);
        self.counters.bytes_read_back += 4 * wanted as u64;
        Ok(())
    }

    fn check_link(&mut self) -> Result<()> {
        self.with_connection(Connection::poll)
    }

    fn reconnect(&mut self) -> Result<()> {
        if self.check_link().is_ok() || Instant::now() < self.retry.0 {
            return self.check_link();
        }
        let mut successor = match self.successor.take() {
            Some(successor) => successor,
            None => {
                let connection = Connection::open(&self.dial).map_err(|error| self.lose(error))?;
                Successor { connection, is_welcomed: false, deadline: Instant::now() + WELCOME_TIMEOUT }
            }
        };
        match self.advance(&mut successor) {
            Ok(true) => (self.connection, self.retry.1) = (Ok(successor.connection), FIRST_PAUSE),
            Ok(false) => self.successor = Some(successor),
            Err(error) => {
                if successor.is_welcomed {
                    self.retry = (Instant::now() + self.retry.1, LONGEST_PAUSE.min(2 * self.retry.1));
                }
                self.lose(error);
            }
        }
        self.check_link()
    }

    fn counters(&self) -> Counters {
        self.counters
    }

    fn profile(&mut self, _: bool) -> Vec<KernelTime> {
        Vec::new()
    }

    fn measure_bandwidth(&mut self) -> Result<f64> {
        Err(error!(InvalidInput, "a worker's bandwidth is measured on its own machine"))
    }
}
