//! From a builder's options to a running engine.

use std::collections::BTreeSet;

use super::blueprint::Blueprint;
use super::cache::{Disk, PrefixCache};
use super::drafter::{Candidate, DrafterChoice};
use super::plan::{self, Planned};
use super::sides::{self, Sides};
use super::vision::Vision;
use super::{Backend, DrafterType, Engine, EngineBuilder, Info, MemoryPlan, Progress};
use crate::Result;
use crate::backend::Devices;
use crate::draft::{Copier, Custom, DraftNetwork, Proposer, Successors};
use crate::error::{ensure, error};
use crate::model::Loader;
use crate::speculate::{Decoder, Proposers};
use crate::weights::{self, DownloadScope, IMAGE_TOKENS, Opened, TargetWeights, TowerSource};

/// Everything short of touching the weights.
struct PreparedModel {
    blueprint: Blueprint,
    devices: Devices,
    planned: Planned,
    /// Some weights have yet to be downloaded.
    is_outline: bool,
}

fn prepare(options: &EngineBuilder, reach: DownloadScope) -> Result<PreparedModel> {
    ensure!(options.draft_window != Some(0), InvalidInput, "the draft window must be at least 1 token");
    let (least, most) = IMAGE_TOKENS.into_inner();
    ensure!(IMAGE_TOKENS.contains(&options.image_tokens), InvalidInput, "image_tokens must be from {least} to {most}");
    let report = |file: &str, done, total| (options.progress)(Progress::of_download(file, done, total));
    let target = options.open_as_asked(reach)?;
    options.tower(&target).check_named()?;
    let (notes, target_is_outline) = (target.notes.clone(), target.is_outline());
    let named = options.drafter.open_named(&target, reach, &report)?;
    let target = options.quantized(target)?;
    let mut sides = sides::open(options, &target)?;
    let mut notes: Vec<_> = std::mem::take(&mut sides.notes).into_iter().chain(notes).collect();

    let mut plan_with = |drafter: Option<Opened>| Pairing::new(options, &target, drafter, &mut sides);
    let without_search = plan_with(named)?;
    let mut try_out = |candidate: &Candidate| {
        let mut pairing = plan_with(Some(candidate.weights()?))?;
        ensure!(
            pairing.planned.leaves_room_as(&without_search.planned),
            OutOfMemory,
            "it does not fit beside the model"
        );
        if pairing.is_outline && reach == DownloadScope::Weights {
            pairing = plan_with(Some(candidate.download(&target, &report)?))?;
        }
        Ok(pairing)
    };
    let found = options.drafter.first_taken((&options.model, &target), |candidate| {
        let tried = try_out(&candidate);
        notes.push(match &tried {
            Ok(_) => format!("drafting with {}", candidate.describe()),
            Err(cause) => format!("not drafting with {}: {cause}", candidate.describe()),
        });
        tried.ok()
    });
    if found.is_none() && matches!(options.drafter, DrafterChoice::Search { .. }) {
        notes.push("drafting with copy: no drafter and no small model is at hand".into());
    }
    let Pairing { blueprint, mut planned, is_outline } = found.unwrap_or(without_search);
    planned.plan.notes.splice(..0, notes);
    Ok(PreparedModel { blueprint, devices: sides.devices, planned, is_outline: is_outline || target_is_outline })
}

/// A target, perhaps with a drafter, and the plan for them.
struct Pairing {
    blueprint: Blueprint,
    planned: Planned,
    /// The drafter has yet to be downloaded.
    is_outline: bool,
}

impl Pairing {
    fn new(
        options: &EngineBuilder,
        target: &TargetWeights,
        drafter: Option<Opened>,
        sides: &mut Sides,
    ) -> Result<Self> {
        let dtype = match (options.drafter_type, &drafter) {
            (DrafterType::Q5_0, _) | (DrafterType::Auto, Some(Opened::Target(_))) => Some(weights::DType::Q5_0),
            (DrafterType::Q8_0 | DrafterType::Auto, _) => Some(weights::DType::Q8_0),
            (DrafterType::File, _) => None,
        };
        let is_outline = drafter.as_ref().is_some_and(Opened::is_outline);
        drafter.iter().try_for_each(|drafter| check_reach(drafter, target, sides))?;
        let (window, is_named) = (options.draft_window, !options.drafter.is_automatic());
        let drafter = drafter.map(|it| DraftNetwork::new(it, target, dtype, window, is_named)).transpose()?;
        let blueprint = Blueprint { target: target.clone(), placement: sides.placement.clone(), drafter };
        Ok(Self { planned: plan::plan(options, &blueprint, sides)?, blueprint, is_outline })
    }
}

/// An assistant runs beside the caches that it reads, and a worker has none of its weights.
fn check_reach(drafter: &Opened, target: &TargetWeights, sides: &Sides) -> Result<()> {
    let Opened::Assistant(assistant) = drafter else { return Ok(()) };
    let owners: BTreeSet<usize> = assistant.kv_owners(target).into_iter().collect();
    ensure!(
        owners.iter().all(|&owner| !sides.workers.contains(&sides.placement.layers[owner].mixer)),
        Unsupported,
        "the assistant {} reads the KV caches of the layers {owners:?}, so no worker may have those",
        assistant.name
    );
    Ok(())
}

impl EngineBuilder {
    fn tower(&self, target: &TargetWeights) -> TowerSource {
        TowerSource::of(target, Some(&self.model), self.mmproj.as_deref())
    }

    /// For a worker: the target as its files have it, and the threads to quantise it with.
    #[cfg(feature = "remote")]
    pub(crate) fn open_target(&self) -> Result<(TargetWeights, Option<usize>)> {
        ensure!(self.earlier_gpus.is_empty(), InvalidInput, "a worker has one device; start a worker for each");
        let report = |file: &str, done, total| (self.progress)(Progress::of_download(file, done, total));
        Ok((self.merged(weights::open_whole_target(&self.model, &report)?)?, self.threads))
    }

    /// For a worker: a new backend, and which kind it is.
    #[cfg(feature = "remote")]
    pub(crate) fn open_backend(&self) -> Result<(Box<dyn crate::backend::Backend>, Backend)> {
        super::devices::open(self).map(|started| (started.backend, started.kind))
    }

    /// What [`build`](Self::build) would allocate, without loading or downloading the weights. The plan need
    /// not fit.
    pub fn plan(&self) -> Result<MemoryPlan> {
        Ok(prepare(self, DownloadScope::Headers)?.planned.plan)
    }

    /// Loads the model. A plan that does not fit is refused first, with the numbers.
    pub fn build(self) -> Result<Engine> {
        build(self)
    }
}

/// Whatever can be refused is, before any weights are downloaded.
fn prepare_whole(options: &EngineBuilder) -> Result<PreparedModel> {
    let fitting = |reach| match prepare(options, reach)? {
        prepared if prepared.planned.plan.fits() => Ok(prepared),
        PreparedModel { planned, blueprint, .. } => Err(plan::refusal(&planned.plan, options, &blueprint)),
    };
    let cached = Some(fitting(DownloadScope::Headers)?).filter(|prepared| !prepared.is_outline);
    cached.map_or_else(|| fitting(DownloadScope::Weights), Ok)
}

fn build(mut options: EngineBuilder) -> Result<Engine> {
    options.cache_dir.iter().try_for_each(|path| Disk::check(path))?;
    let prepared = prepare_whole(&options)?;
    let found = prepared.blueprint.drafter.as_ref().filter(|_| options.drafter.is_automatic());
    let found = found.map(|drafter| drafter.name().to_owned());
    match (load(&mut options, prepared), found) {
        // A drafter that nobody has named must not fail a load that would work without it.
        (Err(cause), Some(name)) => {
            options.drafter = DrafterChoice::Copy;
            let mut prepared = prepare_whole(&options)?;
            prepared.planned.plan.notes.push(format!("drafting with copy: the load failed with {name} ({cause})"));
            load(&mut options, prepared)
        }
        (loaded, _) => loaded,
    }
}

/// Takes the drafter out of the options.
fn load(options: &mut EngineBuilder, prepared: PreparedModel) -> Result<Engine> {
    let began = std::time::Instant::now();
    let PreparedModel { blueprint, mut devices, planned: Planned { plan, capacity, tally, .. }, .. } = prepared;
    plan.to_string().lines().for_each(|line| tracing::debug!("{line}"));
    let target = &blueprint.target;
    let (name, spec, sampling, vocabulary) =
        (target.name.clone(), target.text.clone(), target.sampling, target.embedding.rows);
    let vision = Vision {
        target: options.tower(target),
        drafter: blueprint.drafter.as_ref().and_then(DraftNetwork::tower),
        most_tokens: options.image_tokens,
        open_device: super::devices::opener(options, plan.backend),
        progress: options.progress.clone(),
        turns: Default::default(),
        encoder: Default::default(),
    };
    let (window, choice) = (options.draft_window, std::mem::replace(&mut options.drafter, DrafterChoice::None));
    let (custom, drafter_name) = match (choice, &blueprint.drafter) {
        (DrafterChoice::None, _) => (None, None),
        (DrafterChoice::Custom(drafter, name), _) => (Some(Custom::new(drafter, name, window)), Some("custom".into())),
        (_, network) => (None, Some(network.as_ref().map_or("copy", DraftNetwork::name).into())),
    };
    let copy_is_drafter = drafter_name.is_some() && custom.is_none() && blueprint.drafter.is_none();
    let has_lookups = drafter_name.is_some() && options.copy_drafts;
    // The window binds only the main drafter.
    let copier = Copier::new(capacity.slots, window.filter(|_| copy_is_drafter));
    let lookups =
        [(has_lookups || copy_is_drafter, boxed(copier)), (has_lookups, boxed(Successors::new(capacity.slots)))];
    let lookups = lookups.into_iter().filter(|(is_wanted, _)| *is_wanted).map(|(_, lookup)| lookup).collect();

    let total = Loader::weight_bytes(&tally);
    let quantizing = options.quantization.is_some() && !options.keep_matrices(&blueprint.target);
    let report = |done| (options.progress)(Progress { download: None, quantizing, done, total });
    let mut loader = Loader::new(&mut devices, capacity, options.threads, &report);
    loader.fingerprint = options.cache_dir.as_ref().map(|_| Box::default());
    // A large vocabulary takes a good part of a second to build, and the weights do not need it.
    let (text, networks) = std::thread::scope(|scope| {
        let text = scope.spawn(|| spec.build());
        let networks = blueprint.load(&mut loader);
        (text.join().unwrap_or_else(|_| Err(error!(Load, "the tokenizer could not be built"))), networks)
    });
    let text = text.map_err(|error| error.context(&name))?;
    ensure!(
        text.needed_size() <= vocabulary,
        Load,
        "{name}: the tokenizer has {} tokens, and the embedding only {vocabulary} rows",
        text.size()
    );
    let (model, network) = networks?;
    let weights = loader.fingerprint.map(|fingerprint| fingerprint.digest128());
    let proposers = Proposers { lookups, drafter: network.or(custom.map(boxed)) };
    let mut decoder = Decoder::new(model, devices, proposers, plan.backend == Backend::Cpu, options.trees);
    let open = |(path, weights)| Disk::open((path, options.cache_dir_bytes), (&name, weights), &text, &mut decoder);
    let disk = options.cache_dir.as_deref().zip(weights).map(open).transpose()?;
    let cache = PrefixCache::new(capacity.checkpoints, text.checkpoint_ids(), disk);
    let info = Info {
        model: name,
        drafter: drafter_name,
        max_drafts: decoder.max_drafts(),
        max_tree_drafts: decoder.max_tree_drafts(),
        backend: plan.backend,
        device: plan.device.clone(),
        vocabulary,
        context: plan.context,
        slots: plan.slots,
        notes: plan.notes.clone(),
        memory: plan,
    };
    tracing::debug!(max_drafts = info.max_drafts, "loaded {total} bytes of weights in {:.2?}", began.elapsed());
    Engine::start(info, (text, vision), sampling, (decoder, cache), options.queue, options.recalls)
}

fn boxed(drafter: impl Proposer + 'static) -> Box<dyn Proposer> {
    Box::new(drafter)
}
