//! From a builder's options to a running engine.

use super::builder::DrafterChoice;
use super::plan::{self, Planned};
use super::{Backend, DrafterType, Engine, EngineBuilder, Info, MemoryPlan, Progress, devices};
use crate::Result;
use crate::backend::{Faulty, Split};
use crate::error::{ensure, error};
use crate::model::{Blueprint, Loader, Model, Placement};
use crate::speculate::Decoder;
use crate::text::Text;
use crate::weights;

/// Everything short of touching the weights.
struct Prepared {
    blueprint: Blueprint,
    split: Split,
    planned: Planned,
}

fn prepare(options: &EngineBuilder) -> Result<Prepared> {
    let report = |file: &str, done, total| (options.progress)(Progress { download: Some(file), done, total });
    let target = weights::open_target(&options.model, &report)?;
    let drafter = match &options.drafter {
        DrafterChoice::Model(source) => Some(weights::open_drafter(source, &target, &report)?),
        DrafterChoice::None | DrafterChoice::Tokens(..) => None,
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
    let mut split = Split::new(backend, host);

    let blueprint =
        Blueprint { target, drafter, quantize_drafter: options.drafter_type == DrafterType::Q8_0, placement };
    let mut planned = plan::plan(options, &blueprint, &mut split, kind)?;
    planned.notes.splice(..0, notes);
    Ok(Prepared { blueprint, split, planned })
}

pub(super) fn plan(options: &EngineBuilder) -> Result<MemoryPlan> {
    Ok(prepare(options)?.planned.plan)
}

pub(super) fn build(options: EngineBuilder) -> Result<Engine> {
    let Prepared { blueprint, mut split, planned: Planned { plan, capacity, tally, notes } } = prepare(&options)?;
    if !plan.fits() {
        return Err(plan::refusal(&plan, &options, &blueprint));
    }
    let target = &blueprint.target;
    let (name, spec, sampling, vocabulary) =
        (target.name.clone(), target.text.clone(), target.sampling, target.embedding.rows);
    let (drafter_name, drafter) = match options.drafter {
        DrafterChoice::Tokens(name, drafter) => (Some(name.to_owned()), Some(drafter)),
        _ => (blueprint.drafter.as_ref().map(|drafter| drafter.name.clone()), None),
    };

    let total = Loader::weight_bytes(&tally);
    let report = |done| (options.progress)(Progress { download: None, done, total });
    // A large vocabulary takes a good part of a second to build, and the weights do not need it.
    let (text, model) = std::thread::scope(|scope| {
        let text = scope.spawn(|| Text::new(spec));
        let model = Model::load(blueprint, capacity, &mut Loader::new(&mut split, &report));
        (text.join().unwrap_or_else(|_| Err(error!(Load, "the tokenizer could not be built"))), model)
    });
    let text = text.map_err(|error| error.context(&name))?;
    ensure!(
        text.size() <= vocabulary,
        Load,
        "{name}: the tokenizer has {} tokens, and the embedding only {vocabulary} rows",
        text.size()
    );
    let decoder = Decoder::new(model?, split, drafter);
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
