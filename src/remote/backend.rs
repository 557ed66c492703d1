//! A worker, as the engine sees it: one more backend.

use std::time::Duration;

use prost::Message;

use super::link::Link;
use super::protocol::{self, Digest, Frame, Operations, Request, Welcome};
use crate::backend::{
    Backend, Buffer, Capabilities, Counters, KernelTime, Pass, Results, WeightShape, Weights, cpu, vulkan,
};
use crate::error::{ensure, error};
use crate::text::printable;
use crate::weights::{Matrix, TargetWeights};
use crate::{Error, ErrorKind, Result};

/// These bound a worker that answers pings and does nothing else. Any other fault shows within seconds.
const WELCOME_TIMEOUT: Duration = Duration::from_secs(30);
const PASS_TIMEOUT: Duration = Duration::from_secs(600);
const LOAD_TIMEOUT: Duration = Duration::from_secs(3600);

pub(super) type Dial = Box<dyn Fn() -> Result<Box<dyn Link>> + Send>;

pub(super) struct RemoteBackend {
    address: String,
    dial: Dial,
    /// Or why there is none.
    link: Result<Box<dyn Link>>,
    /// The first, which every later one must match.
    welcome: Welcome,
    capabilities: Capabilities,
    /// All that was sent until the worker was prepared, to bring another there.
    journal: Vec<Frame>,
    is_prepared: bool,
    buffers: u32,
    weights: u32,
    counters: Counters,
}

fn answer(link: &mut dyn Link, timeout: Duration) -> Result<Frame> {
    link.receive(timeout)?.ok_or_else(|| error!(Unreachable, "it gave no answer in {} s", timeout.as_secs()))
}

/// Opens a link to a worker whose model has these layers.
fn call(dial: &Dial, layers: Option<&[Digest]>) -> Result<(Box<dyn Link>, Welcome)> {
    let mut link = dial()?;
    let welcome: Welcome = answer(link.as_mut(), WELCOME_TIMEOUT)?.head()?;
    if let Some(layers) = layers {
        let (model, theirs, ours) = (printable(&welcome.model), welcome.layers.len(), layers.len());
        ensure!(theirs == ours, Load, "it has different weights: its {model} has {theirs} layers, and not {ours}");
        if let Some(layer) = (0..ours).find(|&layer| welcome.layers[layer] != layers[layer]) {
            return Err(error!(Load, "it has different weights: layer {layer} of its {model} is not this model's"));
        }
    }
    Ok((link, welcome))
}

impl RemoteBackend {
    pub fn connect(address: &str, dial: Dial, target: &TargetWeights) -> Result<Self> {
        let layers = (!target.is_outline()).then(|| protocol::layer_digests(target));
        let (link, welcome) =
            call(&dial, layers.as_deref()).map_err(|error| error.context(format_args!("the worker at {address}")))?;
        let name = format!("{} at {address}", printable(&welcome.capabilities.name));
        Ok(Self {
            address: address.into(),
            dial,
            link: Ok(link),
            capabilities: Capabilities { name, ..welcome.capabilities },
            welcome,
            journal: Vec::new(),
            is_prepared: false,
            buffers: 0,
            weights: 0,
            counters: Counters::default(),
        })
    }

    /// Any failure ends the link. Once the engine runs, its remedy is always to call again.
    fn with_link<T>(&mut self, talk: impl FnOnce(&mut dyn Link) -> Result<T>) -> Result<T> {
        let outcome = talk(self.link.as_mut().map_err(|error| error.clone())?.as_mut());
        outcome.map_err(|error| self.lose(error))
    }

    fn lose(&mut self, error: Error) -> Error {
        let kind = if self.is_prepared { ErrorKind::Unreachable } else { error.kind() };
        let error = Error::new(kind, format!("the worker at {}: {error}", self.address));
        self.link = Err(error.clone());
        error
    }

    fn send(&mut self, request: Request, words: &[u32]) -> Result<()> {
        self.check_link()?;
        let frame = Frame::new(&request, words.into())?;
        self.counters.submissions += 1;
        self.counters.bytes_sent += frame.encoded_len() as u64;
        if !self.is_prepared {
            self.journal.push(frame.clone());
        }
        self.with_link(|link| {
            link.send(frame);
            Ok(())
        })
    }
}

impl Backend for RemoteBackend {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn weight_bytes(&self, shape: WeightShape) -> u64 {
        if self.welcome.is_vulkan { vulkan::weight_bytes(shape) } else { cpu::weight_bytes(shape) }
    }

    /// Only the worker's own backend can tell. It is small beside the tenth that a default plan leaves free.
    fn workspace_bytes(&self, _: &Pass) -> u64 {
        0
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
        self.with_link(|link| answer(link, LOAD_TIMEOUT))?;
        self.is_prepared = true;
        Ok(())
    }

    /// A pass that reads nothing is not waited for.
    fn execute(&mut self, pass: &Pass, results: &mut Results) -> Result<()> {
        *results = Results::default();
        self.send(Request::Execute(Operations::of(pass)), &pass.words)?;
        let wanted = protocol::answer_words(pass);
        if wanted > 0 {
            results.words = self.with_link(|link| {
                let Frame { words, .. } = answer(link, PASS_TIMEOUT)?;
                ensure!(words.len() == wanted, Unreachable, "it sent {} words, and not {wanted}", words.len());
                Ok(words)
            })?;
            self.counters.host_waits += 1;
            self.counters.bytes_read_back += 4 * wanted as u64;
        }
        Ok(())
    }

    fn check_link(&mut self) -> Result<()> {
        self.with_link(|link| {
            ensure!(link.receive(Duration::ZERO)?.is_none(), Unreachable, "it sent an answer that nobody asked for");
            Ok(())
        })
    }

    fn reconnect(&mut self) -> Result<()> {
        if self.check_link().is_ok() {
            return Ok(());
        }
        // All CPUs give the same bits.
        let kind = |welcome: &Welcome| {
            if welcome.is_vulkan { printable(&welcome.capabilities.name).into_owned() } else { "a CPU".into() }
        };
        let restored = call(&self.dial, Some(&self.welcome.layers)).and_then(|(mut link, welcome)| {
            let (now, before) = (kind(&welcome), kind(&self.welcome));
            ensure!(
                now == before,
                Unreachable,
                "it now runs on {now} in place of {before}, which would change the replies"
            );
            self.journal.iter().for_each(|frame| link.send(frame.clone()));
            answer(link.as_mut(), LOAD_TIMEOUT).map(|_| link)
        });
        self.link = Ok(restored.map_err(|error| self.lose(error))?);
        Ok(())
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
