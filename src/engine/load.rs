//! From a builder's options to a running engine.

use super::blueprint::Blueprint;
use super::builder::DrafterChoice;
use super::diagnostics::Faulty;
use super::plan::{self, Planned};
use super::{Backend, DrafterType, Engine, EngineBuilder, Info, MemoryPlan, Progress, devices};
use crate::Result;
use crate::backend::Devices;
use crate::draft::{Copier, Custom, DraftNetwork, Proposer};
use crate::error::{ensure, error};
use crate::model::{Loader, Placement};
use crate::speculate::Decoder;
use crate::text::Text;
use crate::weights;

/// Everything short of touching the weights.
struct Prepared {
    blueprint: Blueprint,
    devices: Devices,
    planned: Planned,
}

fn prepare(options: &EngineBuilder) -> Result<Prepared> {
    ensure!(options.draft_window != Some(0), InvalidInput, "the draft window must be at least 1 token");
    let report = |file: &str, done, total| (options.progress)(Progress { download: Some(file), done, total });
    let target = weights::open_target(&options.model, &report)?;
    let drafter = match &options.drafter {
        DrafterChoice::Model(source) => Some(weights::open_drafter(source, &target, &report)?),
        DrafterChoice::None | DrafterChoice::Copy | DrafterChoice::Custom(_) => None,
    };

    let devices::Opened { mut backend, kind, note } = devices::open(options)?;
    let placement = match kind {
        Backend::Vulkan => Placement::on_gpu(&target, backend.as_ref(), options.gpu_layers, options.cpu_experts),
        _ => Placement::ALL_ON_DEVICE,
    };
    let mut notes = Vec::from_iter(note);
    let (layers, Placement { host_layers, host_expert_layers, .. }) = (target.layers.len(), placement);
    if kind == Backend::Cpu && (options.gpu_layers.is_some() || options.cpu_experts) {
        notes.push("everything runs on the CPU, so the options that divide the model have no effect".into());
    }
    if host_layers > 0 {
        notes.push(format!("{host_layers} of {layers} layers run on the CPU"));
    }
    if host_expert_layers > 0 {
        let reason = if options.cpu_experts { "" } else { ": the GPU has no room for them" };
        notes.push(format!("the experts of {host_expert_layers} of {layers} layers run on the CPU{reason}"));
    }
    if let Some(nth) = options.fail_at_pass {
        backend = Box::new(Faulty::new(backend, nth));
    }
    let host = placement.uses_host().then(|| devices::open_cpu(options)).transpose()?;
    let mut devices = Devices::new(backend, host);

    let (quantize, window) = (options.drafter_type == DrafterType::Q8_0, options.draft_window);
    let drafter = drafter.map(|weights| DraftNetwork { weights, quantize, window });
    let blueprint = Blueprint { target, placement, drafter };
    let mut planned = plan::plan(options, &blueprint, &mut devices, kind)?;
    planned.notes.splice(..0, notes);
    Ok(Prepared { blueprint, devices, planned })
}

impl EngineBuilder {
    /// What [`build`](Self::build) would allocate, without loading the weights. The plan need not fit.
    pub fn plan(&self) -> Result<MemoryPlan> {
        Ok(prepare(self)?.planned.plan)
    }

    /// Loads the model. A plan that does not fit is refused first, with the numbers.
    pub fn build(self) -> Result<Engine> {
        build(self)
    }
}

fn build(options: EngineBuilder) -> Result<Engine> {
    let Prepared { blueprint, mut devices, planned: Planned { plan, capacity, tally, notes } } = prepare(&options)?;
    if !plan.fits() {
        return Err(plan::refusal(&plan, &options, &blueprint));
    }
    let target = &blueprint.target;
    let (name, spec, sampling, vocabulary) =
        (target.name.clone(), target.text.clone(), target.sampling, target.embedding.rows);
    let token_drafter: Option<Box<dyn Proposer>> = match options.drafter {
        DrafterChoice::Copy => Some(Box::new(Copier { window: options.draft_window })),
        DrafterChoice::Custom(drafter) => Some(Box::new(Custom::new(drafter, options.draft_window))),
        _ => None,
    };
    let network_name = blueprint.drafter.as_ref().map(|drafter| drafter.weights.name.clone());
    let drafter_name = network_name.or(token_drafter.as_ref().map(|drafter| drafter.kind().into()));

    let total = Loader::weight_bytes(&tally);
    let report = |done| (options.progress)(Progress { download: None, done, total });
    // A large vocabulary takes a good part of a second to build, and the weights do not need it.
    let (text, networks) = std::thread::scope(|scope| {
        let text = scope.spawn(|| Text::new(spec));
        let networks = blueprint.load(&mut Loader::new(&mut devices, capacity, &report));
        (text.join().unwrap_or_else(|_| Err(error!(Load, "the tokenizer could not be built"))), networks)
    });
    let text = text.map_err(|error| error.context(&name))?;
    ensure!(
        text.size() <= vocabulary,
        Load,
        "{name}: the tokenizer has {} tokens, and the embedding only {vocabulary} rows",
        text.size()
    );
    let (model, network) = networks?;
    let decoder = Decoder::new(model, devices, network.or(token_drafter));
    let info = Info {
        model: name,
        drafter: drafter_name,
        max_drafts: decoder.max_drafts(),
        backend: plan.backend,
        device: plan.device.clone(),
        vocabulary,
        context: plan.context,
        slots: plan.slots,
        memory: plan,
        notes,
    };
    Engine::start(info, text, sampling, decoder, options.queue)
}
