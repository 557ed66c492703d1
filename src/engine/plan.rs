//! What a model will take of each device's memory.

use super::blueprint::Blueprint;
use super::drafter::DrafterChoice;
use super::sides::Sides;
use super::{Backend, EngineBuilder, KvType};
use crate::Result;
use crate::backend::{KvFormat, PAGE, Side};
use crate::error::{ensure, error};
use crate::model::{Capacity, Footprint, Loader, MAX_SLOTS, Owner, Requested, Tally, Use};
use crate::weights::FfnWeights;

const DEFAULT_CONTEXT: usize = 32768;
const LEAST_DEFAULT_CONTEXT: usize = 2048;
/// Positions are 32-bit on the device, and f32 holds them exactly up to here.
const MAX_CONTEXT: usize = 1 << 24;
const DEFAULT_CACHE_BYTES: u64 = 4 << 30;
const LEAST_DEFAULT_CACHE_BYTES: u64 = 64 << 20;

/// The memory that an engine needs. `Display` prints it as a table.
///
/// ```
/// let plan = redraft::Engine::demo().backend(redraft::Backend::Cpu).slots(2).context(4096).plan()?;
/// assert!(plan.fits() && plan.device_bytes() > 8_000_000 && plan.host_bytes() == 0);
/// println!("{plan}");
/// # Ok::<(), redraft::Error>(())
/// ```
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// [`Backend::Vulkan`] or [`Backend::Cpu`].
    pub backend: Backend,
    /// The name of the main device, which holds the head and the drafter.
    pub device: String,
    /// The device's total memory.
    pub device_memory: u64,
    /// The host's total memory, if some weights stay there beside a GPU.
    pub host_memory: Option<u64>,
    /// The main device, and then any others: workers, more GPUs, and the host beside a GPU.
    pub devices: Vec<DevicePlan>,
    /// The most tokens in one request.
    pub context: usize,
    /// The most requests at once.
    pub slots: usize,
    /// The most prefixes in the cache.
    pub checkpoints: usize,
    /// The memory by use.
    pub items: Vec<MemoryItem>,
    /// What [`Info::notes`](crate::Info::notes) would say.
    pub notes: Vec<String>,
}

/// One device's part in a [`MemoryPlan`].
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct DevicePlan {
    /// The device's name; a worker's includes its address.
    pub name: String,
    /// What runs there, in words.
    pub layers: String,
    /// All that the plan puts there.
    pub bytes: u64,
    /// The device's total memory.
    pub memory: u64,
}

/// One line of a [`MemoryPlan`].
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct MemoryItem {
    /// What it is for.
    pub label: &'static str,
    /// Whether it is in the host's memory beside a GPU.
    pub on_host: bool,
    /// Where it is, as an index into [`MemoryPlan::devices`].
    pub device: usize,
    /// The item's size.
    pub bytes: u64,
}

impl MemoryPlan {
    /// All that is on the main device.
    pub fn device_bytes(&self) -> u64 {
        self.items.iter().filter(|item| item.device == Side::MAIN.0).map(|item| item.bytes).sum()
    }

    /// All that is on the host beside a GPU.
    pub fn host_bytes(&self) -> u64 {
        self.items.iter().filter(|item| item.on_host).map(|item| item.bytes).sum()
    }

    /// Whether each device's total is within its memory.
    pub fn fits(&self) -> bool {
        self.devices.iter().all(|device| device.bytes <= device.memory)
    }
}

fn size(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mib if mib < 1024.0 => format!("{mib:.1} MiB"),
        mib => format!("{:.2} GiB", mib / 1024.0),
    }
}

impl std::fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "context {}, slots {}, cached prefixes {}", self.context, self.slots, self.checkpoints)?;
        let is_divided = self.devices.len() > 1 + usize::from(self.host_memory.is_some());
        for (index, DevicePlan { name, layers, bytes, memory }) in self.devices.iter().enumerate() {
            write!(f, "\non {name}: {} of {}", size(*bytes), size(*memory))?;
            if is_divided && !layers.is_empty() {
                write!(f, ", for {layers}")?;
            }
            for item in self.items.iter().filter(|item| item.device == index) {
                write!(f, "\n  {:<20}{:>12}", item.label, size(item.bytes))?;
            }
        }
        Ok(())
    }
}

/// A plan, with what the loader needs to carry it out.
pub(super) struct Planned {
    pub plan: MemoryPlan,
    pub capacity: Capacity,
    pub tally: Tally,
    /// Whether it leaves the margin that defaults leave.
    is_roomy: bool,
}

impl Planned {
    /// Whether this plan, which adds a drafter to `other`, costs the requests nothing but some of the prefix cache.
    pub fn leaves_room_as(&self, other: &Self) -> bool {
        let (own, others) = (self.capacity, other.capacity);
        self.is_roomy
            && own.context == others.context
            && own.holds_full_slots() >= others.holds_full_slots()
            && own.checkpoints.min(own.slots) >= others.checkpoints.min(own.slots)
    }
}

/// Plans the options as given. Only defaults give way: first the prefix cache, then wide trees, then the context.
pub(super) fn plan(options: &EngineBuilder, blueprint: &Blueprint, sides: &mut Sides) -> Result<Planned> {
    let EngineBuilder { slots, prefill_chunk, .. } = *options;
    let trained = blueprint.target.max_context;
    let context = options.context.unwrap_or(trained.clamp(2, DEFAULT_CONTEXT));
    ensure!((1..=MAX_SLOTS).contains(&slots), InvalidInput, "slots must be from 1 to {MAX_SLOTS}");
    ensure!((2..=MAX_CONTEXT).contains(&context), InvalidInput, "the context must be from 2 to {MAX_CONTEXT} tokens");
    ensure!(prefill_chunk > 0, InvalidInput, "the prefill chunk must be at least 1");
    let kv_format = match options.kv_type {
        KvType::F16 => KvFormat::F16,
        KvType::Q8_0 => KvFormat::Q8_0,
    };
    let memory = sides.devices.on(Side::MAIN).capabilities().memory_bytes;
    let cache_bytes = options.cache_bytes.unwrap_or((memory / 8).min(DEFAULT_CACHE_BYTES));
    let trees = options.trees && !matches!(options.drafter, DrafterChoice::None);
    let saves_pages = options.cache_dir.is_some();
    ensure!(
        !saves_pages || options.cache_bytes != Some(0),
        InvalidInput,
        "a cache folder needs the prefix cache, which is turned off"
    );
    let mut requested = Requested { slots, context, prefill_chunk, kv_format, cache_bytes, trees, saves_pages };
    let footprint = blueprint.footprint(&mut sides.devices, kv_format)?;
    loop {
        let planned = dry_run(blueprint, &footprint, requested, sides);
        let short_of_memory = planned.as_ref().is_ok_and(|planned| !planned.is_roomy);
        let short_of_pages = !planned.as_ref().is_ok_and(|planned| planned.capacity.holds_full_slots());
        if short_of_memory && options.cache_bytes.is_none() && requested.cache_bytes > 0 {
            let half = requested.cache_bytes / 2;
            requested.cache_bytes = if half < LEAST_DEFAULT_CACHE_BYTES { 0 } else { half };
        } else if short_of_memory && requested.trees {
            requested = Requested { trees: false, cache_bytes, ..requested };
        } else if (short_of_memory || short_of_pages)
            && options.context.is_none()
            && requested.context > LEAST_DEFAULT_CONTEXT
        {
            requested = Requested { context: requested.context / 2, cache_bytes, trees, ..requested };
        } else {
            let mut planned = planned?;
            let Capacity { pages, checkpoints, .. } = planned.capacity;
            let notes = [
                (
                    requested.context < context,
                    format!("the context is {} tokens, since {context} do not fit", requested.context),
                ),
                (
                    requested.cache_bytes < cache_bytes,
                    format!("the prefix cache has room for only {checkpoints} prefixes"),
                ),
                (saves_pages && checkpoints == 0, "the cache folder is unused, since no prefix fits in memory".into()),
                (trees && !requested.trees, "trees have at most 15 drafts, since wider passes do not fit".into()),
                (short_of_pages, format!("requests wait if together they could exceed {} tokens", (pages - 1) * PAGE)),
                (
                    requested.context > trained,
                    format!("the context is longer than the {trained} tokens that the model was made for"),
                ),
            ];
            planned.plan.notes.extend(notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note));
            return Ok(planned);
        }
    }
}

fn dry_run(blueprint: &Blueprint, footprint: &Footprint, requested: Requested, sides: &mut Sides) -> Result<Planned> {
    let capabilities: Vec<_> =
        sides.devices.sides().map(|side| sides.devices.on(side).capabilities().clone()).collect();
    let max_part_bytes = capabilities.iter().map(|device| device.max_part_bytes).fold(usize::MAX, usize::min);
    let capacity = Capacity::fit(footprint, requested, max_part_bytes)?;
    let mut loader = Loader::dry(&mut sides.devices, capacity);
    blueprint.clone().load(&mut loader)?;
    let (tally, is_host) = (loader.tally, |device| sides.host == Some(Side(device)));
    let items = tally.iter().enumerate().flat_map(|(device, uses)| {
        let on_host = is_host(device);
        uses.iter().map(move |(&(purpose, owner), &bytes)| MemoryItem {
            label: label(purpose, owner),
            on_host,
            device,
            bytes,
        })
    });
    let device_plan = |device: usize| DevicePlan {
        name: if is_host(device) { "the host".into() } else { capabilities[device].name.clone() },
        layers: blueprint.placement.describe(Side(device)),
        bytes: tally[device].values().sum(),
        memory: capabilities[device].memory_bytes,
    };
    let plan = MemoryPlan {
        backend: sides.kind,
        device: capabilities[Side::MAIN.0].name.clone(),
        device_memory: capabilities[Side::MAIN.0].memory_bytes,
        host_memory: sides.host.map(|host| capabilities[host.0].memory_bytes),
        devices: (0..tally.len()).map(device_plan).collect(),
        context: capacity.context,
        slots: capacity.slots,
        checkpoints: capacity.checkpoints,
        items: items.collect(),
        notes: Vec::new(),
    };
    // Defaults leave a tenth to the driver and the desktop.
    let has_room = |(side, device): (usize, &DevicePlan)| {
        device.bytes <= if is_host(side) { device.memory } else { device.memory / 10 * 9 }
    };
    Ok(Planned { is_roomy: plan.devices.iter().enumerate().all(has_room), plan, capacity, tally })
}

fn label(purpose: Use, owner: Owner) -> &'static str {
    match (purpose, owner) {
        (Use::Weights, Owner::Target) => "target weights",
        (Use::Weights, Owner::Drafter) => "drafter weights",
        (Use::KvCache, Owner::Target) => "target KV cache",
        (Use::KvCache, Owner::Drafter) => "drafter KV cache",
        (Use::State, Owner::Drafter) => "drafter states",
        _ => purpose.label(),
    }
}

/// The error for a plan that does not fit, with the options that would help.
pub(super) fn refusal(plan: &MemoryPlan, options: &EngineBuilder, blueprint: &Blueprint) -> crate::Error {
    let on_gpu = plan.backend == Backend::Vulkan;
    let has_experts = blueprint.target.layers.iter().any(|layer| matches!(layer.ffn, FfnWeights::Experts(_)));
    let remedies = [
        (plan.context > LEAST_DEFAULT_CONTEXT, "a shorter context"),
        (plan.slots > 1, "fewer slots"),
        (options.kv_type == KvType::F16, "the q8_0 KV type"),
        (plan.checkpoints > 0, "a smaller prefix cache"),
        (on_gpu && has_experts && !options.cpu_experts, "experts on the CPU"),
        (on_gpu, "fewer layers on the GPU"),
        (plan.devices.len() > 1 + usize::from(plan.host_memory.is_some()), "another split of the layers"),
        (blueprint.drafter.is_some(), "the copy drafter"),
        (true, "a smaller quantisation of the model"),
    ];
    let remedies: Vec<&str> = remedies.into_iter().filter(|(helps, _)| *helps).map(|(_, remedy)| remedy).collect();
    error!(OutOfMemory, "the model does not fit: {plan}\nwhat would help: {}", remedies.join(", "))
}
