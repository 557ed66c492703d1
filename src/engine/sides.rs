//! Opens the backends that the options name, and divides the model over them.

use super::devices::{self, Started};
use super::{Backend, EngineBuilder};
use crate::Result;
use crate::backend::vulkan::{self, VulkanBackend};
use crate::backend::{Devices, Side};
use crate::error::ensure;
use crate::model::{LayerSides, Placement};
use crate::weights::TargetWeights;

const MAX_GPUS: usize = 16;

pub(super) struct Sides {
    pub devices: Devices,
    pub placement: Placement,
    /// The main side's kind of backend.
    pub kind: Backend,
    /// The CPU beside a GPU, if it holds anything.
    pub host: Option<Side>,
    /// The sides that are in other processes.
    pub workers: Vec<Side>,
    pub notes: Vec<String>,
}

pub(super) fn open(options: &EngineBuilder, target: &TargetWeights) -> Result<Sides> {
    check_split(options)?;
    let Started { backend, kind, note } = devices::open(options)?;
    #[cfg(feature = "fault-injection")]
    let backend = match options.fail_at_pass {
        Some(nth) => Box::new(super::diagnostics::Faulty::new(backend, nth)),
        None => backend,
    };
    let (devices, placement) = (Devices::new(backend), Placement::on_main(target.layers.len()));
    let mut sides = Sides { devices, placement, kind, host: None, workers: Vec::new(), notes: Vec::from_iter(note) };
    #[cfg(feature = "remote")]
    crate::remote::attach(&options.remotes, target, &mut sides.devices, &mut sides.placement)?;
    sides.workers = sides.devices.sides().skip(1).collect();
    if kind == Backend::Vulkan {
        sides.divide_over_gpus(options, target)?;
    } else if options.gpu_layers.is_some() || options.cpu_experts {
        sides.notes.push("everything runs on the CPU, so the options that divide the model have no effect".into());
    }
    sides.placement.join_kv_owners(target);
    let others: Vec<Side> = sides.devices.sides().skip(1).filter(|&side| Some(side) != sides.host).collect();
    for side in others {
        let (share, name) = (sides.placement.describe(side), &sides.devices.on(side).capabilities().name);
        sides.notes.push(format!("{} run on {name}", if share.is_empty() { "no layers" } else { &share }));
    }
    Ok(sides)
}

fn check_split(options: &EngineBuilder) -> Result<()> {
    let (gpus, split) = (options.earlier_gpus.len() + 1, &options.split);
    ensure!(gpus <= MAX_GPUS, InvalidInput, "a model can be divided over at most {MAX_GPUS} devices");
    ensure!(gpus == 1 || options.backend != Backend::Cpu, InvalidInput, "several devices need the Vulkan backend");
    let count = split.len();
    ensure!(count == 0 || count == gpus, InvalidInput, "the split has {count} shares for {gpus} devices");
    let are_sound =
        split.iter().all(|share| (0.0..=f32::MAX).contains(share)) && split.iter().any(|&share| share > 0.0);
    ensure!(count == 0 || are_sound, InvalidInput, "the shares of a split must be 0 or more, and not all 0");
    Ok(())
}

impl Sides {
    /// Of the layers that no worker has, the first may stay on the host, and the GPUs take the others in their order.
    fn divide_over_gpus(&mut self, options: &EngineBuilder, target: &TargetWeights) -> Result<()> {
        let mut gpus = Vec::new();
        for &index in &options.earlier_gpus {
            let gpu = VulkanBackend::new(&vulkan::Options { device: Some(index), ..options.vulkan.clone() })?;
            gpus.push(self.devices.add(Box::new(gpu)));
        }
        gpus.push(Side::MAIN);
        let memory: Vec<u64> = gpus.iter().map(|&gpu| self.devices.on(gpu).capabilities().memory_bytes).collect();
        let share = |at: usize| (gpus[at], options.split.get(at).map_or(memory[at] as f64, |&share| share.into()));
        let mut shares: Vec<_> = (0..gpus.len()).map(share).collect();
        shares.retain(|&(_, share)| share > 0.0);

        let (layers, workers) = (target.layers.len(), self.placement.layers.clone());
        let local: Vec<usize> = (0..layers).filter(|&layer| workers[layer].mixer == Side::MAIN).collect();
        let (on_host, on_gpus) =
            local.split_at(options.gpu_layers.map_or(0, |count| local.len().saturating_sub(count)));
        self.placement.divide(on_gpus, &shares);
        if !on_host.is_empty() {
            let host = self.host(options)?;
            on_host.iter().for_each(|&layer| self.placement.layers[layer] = LayerSides::both(host));
            self.notes.push(format!("{} of {layers} layers run on the CPU", on_host.len()));
        }
        let remote_ffns = self.placement.layers.iter_mut().zip(workers).filter(|(_, worker)| worker.ffn != Side::MAIN);
        remote_ffns.for_each(|(sides, worker)| sides.ffn = worker.ffn);

        let mut experts = Vec::new();
        for (gpu, memory) in gpus.into_iter().zip(memory) {
            // A fixed share is left for caches and a drafter, whether or not there is one.
            let room = if options.cpu_experts { 0 } else { memory / 6 * 5 };
            experts.extend(self.placement.experts_without_room(target, gpu, self.devices.on(gpu), room));
        }
        if !experts.is_empty() {
            let (host, reason) =
                (self.host(options)?, if options.cpu_experts { "" } else { ": the GPU has no room for them" });
            experts.iter().for_each(|&layer| self.placement.layers[layer].ffn = host);
            self.notes.push(format!("the experts of {} of {layers} layers run on the CPU{reason}", experts.len()));
        }
        // Looking a row up is exact on any side, and an untied table has no other use.
        if target.head.is_some() {
            self.placement.embedding = self.host(options)?;
        }
        if target.layer_inputs.is_some() {
            self.placement.layer_inputs = self.host(options)?;
        }
        Ok(())
    }

    fn host(&mut self, options: &EngineBuilder) -> Result<Side> {
        match self.host {
            Some(host) => Ok(host),
            None => Ok(*self.host.insert(self.devices.add(devices::open_cpu(options.threads)?))),
        }
    }
}
