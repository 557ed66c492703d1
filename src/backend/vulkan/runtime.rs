//! Loading, preparing and executing.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cache::Cache;
use super::context::Context;
use super::kernel::Variant;
use super::kind::DeviceKind;
use super::lower::{Lowered, Lowering};
use super::memory::Memory;
use super::options::{Limits, Options};
use super::pace::Pace;
use super::pipelines::Pipelines;
use super::queue::Queue;
use super::repack::Layout;
use super::schedule::{Schedule, Stamp, Transfer};
use super::store::{Split, Store};
use super::tuning::Tuning;
use super::workspace::{Area, Needs, Workspace};
use crate::Result;
use crate::backend::{Buffer, KernelTime, Pass, Results, WeightShape, Weights};
use crate::error::ensure;
use crate::weights::Matrix;

/// Descriptor sets for lists of buffers that no prepared pass had.
const SPARE_SETS: usize = 128;

pub struct Runtime {
    pub queue: Queue,
    pub store: Store,
    pub tuning: Tuning,
    pub pace: Pace,
    pub cache: Cache,
    /// The variants that have been compared with their reference, or did not compile.
    pub checked: HashSet<Variant>,
    pub halves_checked: bool,
    pub workspace: Workspace,
    /// Weights that wait in the staging area, so that small ones share a submission.
    uploads: Vec<Transfer>,
    prepared_sets: usize,
    passes: u32,
    profile: Option<BTreeMap<String, (u64, Duration)>>,
    pub memory: Arc<Memory>,
    pub context: Arc<Context>,
}

impl Runtime {
    pub fn new(options: &Options) -> Result<Self> {
        let (limits, least) = (options.limits, Limits::minimal());
        let enough = limits.invocations >= least.invocations && limits.shared_memory >= least.shared_memory;
        ensure!(enough && limits.workgroup_count > 0, InvalidInput, "no Vulkan device has limits as low as {limits:?}");
        let context = Context::new(options, false)?;
        let cache_folder = dirs::cache_dir().map(|folder| folder.join("redraft"));
        let cache = Cache::new(cache_folder.as_deref(), &context.adapter.properties);
        Ok(Self {
            queue: Queue::new(&context, Pipelines::new(&context, cache.clone())?)?,
            store: Store::default(),
            tuning: Tuning::new(&context, options.gpu_tiles),
            pace: Pace::new(context.adapter.device.kind),
            cache,
            checked: HashSet::new(),
            halves_checked: false,
            workspace: Workspace::default(),
            uploads: Vec::new(),
            prepared_sets: 0,
            passes: 0,
            profile: None,
            memory: Memory::new(&context)?,
            context,
        })
    }

    pub fn slab_words(&self) -> usize {
        self.context.limits.buffer_words()
    }

    pub fn alloc(&mut self, label: &str, parts: usize, part_words: usize) -> Result<Buffer> {
        let split = Split::new(&self.memory, label, parts.max(1), part_words, self.slab_words())?;
        Ok(Buffer(self.store.add(split)))
    }

    pub fn load(&mut self, stack: &[Matrix]) -> Result<Weights> {
        let shape = WeightShape::of(stack);
        let split = Split::for_weights(&self.memory, &stack[0].name, shape, self.slab_words())?;
        if let Err(error) = self.stage(stack, &split) {
            self.uploads.retain(|upload| split.slabs().all(|(slab, _)| slab.raw != upload.to.0));
            // After a timeout the device may still be copying, so the slabs have to stay.
            if self.context.check_alive().is_err() {
                self.store.add(split);
            }
            return Err(error);
        }
        Ok(Weights { id: self.store.add(split), shape })
    }

    fn stage(&mut self, stack: &[Matrix], split: &Split) -> Result<()> {
        let (layout, tile_words) = (Layout::new(stack[0].dtype, stack[0].cols), split.unit_words);
        self.reserve(Needs::for_upload(tile_words, self.slab_words()))?;
        for (slab, tiles) in split.slabs() {
            let mut tile = tiles.start;
            while tile < tiles.end {
                let staging = &mut self.workspace[Area::Staging];
                let start = self.uploads.last().map_or(0, |last| last.from.1 + last.len);
                let count = ((staging.words - start) / tile_words).min(tiles.end - tile);
                if count == 0 {
                    self.upload()?;
                    continue;
                }
                layout.repack(stack, tile, &mut staging.mapped()[start..][..count * tile_words]);
                let target = (slab.raw, (tile - tiles.start) * tile_words);
                self.uploads.push(Transfer::new((staging.raw, start), target, count * tile_words));
                tile += count;
            }
        }
        Ok(())
    }

    /// Sends the waiting weights. After a failure they still wait.
    fn upload(&mut self) -> Result<()> {
        if self.uploads.is_empty() {
            return Ok(());
        }
        let mut schedule = self.schedule();
        self.uploads.iter().for_each(|&upload| schedule.copy(upload));
        self.workspace[Area::Staging].flush(usize::MAX)?;
        self.queue.run(&schedule)?;
        self.uploads.clear();
        Ok(())
    }

    fn reserve(&mut self, needs: Needs) -> Result<()> {
        if self.workspace.holds(needs) {
            return Ok(());
        }
        self.upload()?;
        self.queue.descriptors.forget();
        self.workspace.grow(&self.memory, needs)
    }

    fn schedule(&self) -> Schedule {
        Schedule::new(self.pace.submission_work(), self.context.limits.workgroup_count)
    }

    pub fn lower(&mut self, pass: &Pass) -> Result<Lowered> {
        self.lower_into(pass, self.schedule())
    }

    /// For a pass on which variants are timed.
    pub fn lower_timed(&mut self, pass: &Pass) -> Result<Lowered> {
        self.lower_into(pass, self.schedule().with_exact_marks())
    }

    fn lower_into(&mut self, pass: &Pass, mut schedule: Schedule) -> Result<Lowered> {
        self.upload()?;
        if !self.workspace.holds(Needs::for_pass(pass, self.slab_words(), false)) {
            self.reserve(Needs::for_pass(pass, self.slab_words(), true))?;
        }
        let timestamps = self.context.timestamp_bits > 0;
        schedule.profile = timestamps && self.profile.is_some();
        Ok(Lowering::new(pass, &self.store, &self.workspace, &self.tuning, schedule).finish(timestamps))
    }

    pub fn prepare(&mut self, pass: &Pass) -> Result<()> {
        self.reserve(Needs::for_pass(pass, self.slab_words(), true))?;
        self.check_halves()?;
        // A software device takes seconds to compile a variant.
        let timed = self.context.adapter.device.kind != DeviceKind::Software && self.context.timestamp_bits > 0;
        let mut warnings = if timed { self.time_variants(pass)? } else { Vec::new() };
        // The check runs every width up to those of this pass, which also makes their pipelines.
        warnings.extend(self.self_check(pass)?);
        match &warnings[..] {
            [] => {}
            [only] => tracing::warn!("{only}"),
            [first, rest @ ..] => {
                tracing::warn!("{first}. So are {} more, which `--verbose` names", rest.len());
                rest.iter().for_each(|warning| tracing::debug!("{warning}"));
            }
        }
        // The pass's tables may be placeholders, so a broken bound means nothing yet.
        let schedule = self.lower(pass)?.schedule;
        self.queue.pipelines.make_all(schedule.dispatches().map(|dispatch| dispatch.variant))?;
        self.queue.bind(&schedule)?;
        // A later `prepare` may have these sets forgotten, so there must be enough for all passes together.
        self.prepared_sets += schedule.dispatches().map(|dispatch| &dispatch.bindings).collect::<HashSet<_>>().len();
        self.queue.descriptors.reserve(self.prepared_sets + SPARE_SETS)?;
        self.queue.pipelines.save();
        if let Some(warning) = self.memory.over_budget() {
            tracing::warn!("{warning}");
        }
        Ok(())
    }

    pub fn execute(&mut self, pass: &Pass, results: &mut Results) -> Result<()> {
        let lowered = self.lower(pass)?;
        let (work, start) = (lowered.schedule.total_work, Instant::now());
        self.run(pass, lowered, results)?;
        self.pace.observe(work, start.elapsed());
        Ok(())
    }

    /// Runs a pass with `variant` wherever there is a choice.
    pub fn run_forced(&mut self, pass: &Pass, variant: Variant, results: &mut Results) -> Result<()> {
        self.tuning.forced = Some(variant);
        let lowered = self.lower(pass);
        self.tuning.forced = None;
        self.run(pass, lowered?, results)
    }

    pub fn run(&mut self, pass: &Pass, lowered: Lowered, results: &mut Results) -> Result<()> {
        results.words.clear();
        results.marks.clear();
        let Lowered { mut schedule, written, table, read_words, fault } = lowered;
        fault.map_or(Ok(()), Err)?;
        // A wait may succeed on a lost device, and the last pass's results would pass for this one's. So each pass
        // ends by copying its number behind its results.
        self.passes = self.passes.wrapping_add(1);
        let (receipt, receipt_at) = ([self.passes], (self.workspace[Area::Readback].raw, read_words));
        let staging = &mut self.workspace[Area::Staging];
        let mut start = 0;
        for words in written.iter().map(|&span| pass.words(span)).chain([&table[..], &receipt]) {
            staging.mapped()[start..][..words.len()].copy_from_slice(words);
            start += words.len();
        }
        schedule.barrier();
        schedule.copy(Transfer::new((staging.raw, start - 1), receipt_at, 1));
        staging.flush(start)?;
        self.queue.run(&schedule)?;

        let readback = &mut self.workspace[Area::Readback];
        readback.invalidate(read_words + 1)?;
        if readback.mapped()[read_words] != self.passes {
            return Err(self.context.failure("running a pass", ash::vk::Result::ERROR_DEVICE_LOST));
        }
        results.words.extend_from_slice(&readback.mapped()[..read_words]);
        self.context.counters.lock().bytes_read_back += 4 * read_words as u64;
        if schedule.stamps.is_empty() {
            return Ok(());
        }
        let mut since_mark = Duration::ZERO;
        for (stamp, interval) in schedule.stamps[1..].iter().zip(self.queue.intervals(schedule.stamps.len())?) {
            since_mark += interval;
            match (stamp, &mut self.profile) {
                (Stamp::Mark, _) => results.marks.push(std::mem::take(&mut since_mark)),
                (Stamp::Kernel(variant), Some(profile)) => {
                    let (calls, time) = profile.entry(variant.to_string()).or_default();
                    (*calls, *time) = (*calls + 1, *time + interval);
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub fn profile(&mut self, on: bool) -> Vec<KernelTime> {
        let gathered = std::mem::replace(&mut self.profile, on.then(BTreeMap::new)).unwrap_or_default();
        gathered.into_iter().map(|(kernel, (calls, time))| KernelTime { kernel, calls, time }).collect()
    }

    /// Copies round a ring of buffers that is larger than any cache, and counts both the reads and the writes.
    pub fn measure_bandwidth(&mut self) -> Result<f64> {
        const RING: usize = 4;
        const COPIES: usize = 2 * RING;
        let free = {
            let heaps = self.memory.heaps.lock();
            heaps.device_bytes().saturating_sub(heaps.device_used())
        };
        let words = (free / 8 / RING as u64).min(32 << 20).min(self.slab_words() as u64) as usize;
        let ring = Split::new(&self.memory, "the bandwidth test", RING, words, words)?;
        let (mut warm, mut timed) = (self.schedule(), self.schedule());
        ring.slabs().for_each(|(slab, _)| warm.fill(slab.raw, slab.words, 1));
        for copy in 0..COPIES {
            let [from, to] = [2 * copy, 2 * copy + 1].map(|index| (ring.locate(index % RING).0.raw, 0));
            timed.copy(Transfer::new(from, to, words));
        }
        self.with_temporaries(|runtime| {
            runtime.store.add(ring);
            runtime.queue.run(&warm)?;
            let mut best = Duration::MAX;
            for _ in 0..3 {
                let start = Instant::now();
                runtime.queue.run(&timed)?;
                best = best.min(start.elapsed());
            }
            Ok((2 * COPIES * 4 * words) as f64 / best.as_secs_f64())
        })
    }

    /// Frees the buffers that `body` adds to the store, unless the device may still be using them.
    pub fn with_temporaries<T>(&mut self, body: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let kept = self.store.splits.len();
        let outcome = body(self);
        if self.context.check_alive().is_ok() {
            self.queue.descriptors.forget();
            self.store.splits.truncate(kept);
        }
        outcome
    }
}
