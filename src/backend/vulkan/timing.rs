//! Where several variants can run a task, times them once on this device, and keeps the choice for later starts.

use std::collections::BTreeMap;
use std::time::Duration;

use super::fusion::Products;
use super::kernel::Variant;
use super::runtime::Runtime;
use super::timed_passes::can_be_timed;
use super::tuning::attention::AttentionSize;
use super::tuning::{Product, Task};
use crate::backend::{CandidateTime, Op, Pass, Results};
use crate::{ErrorKind, Result};

/// The candidates take turns, so that a GPU that is still speeding up favours none. Each one's best time counts.
const TURNS: usize = 3;

/// The fastest variant's constants for each task, as saved.
type Choices = BTreeMap<String, String>;

/// A task, short of its rows.
fn work(task: Task) -> String {
    match task {
        Task::Product(Product { shape, fusion, routed, .. }) => {
            let experts = if routed { format!(", {} experts", shape.experts) } else { String::new() };
            format!("{:?} {}x{}{}{experts}", shape.dtype, shape.rows, shape.cols, fusion.suffix())
        }
        Task::Attention(AttentionSize { format, head_dim, ratio, .. }) => {
            format!("{format:?} attention {ratio}x{head_dim}")
        }
    }
}

pub fn key(task: Task) -> String {
    format!("{} at {} rows", work(task), task.rows())
}

fn name(variant: &Variant) -> String {
    format!("{variant} {:?}", variant.constants)
}

impl Runtime {
    /// Returns a warning for each candidate that failed its check, and so did not take part.
    pub fn time_variants(&mut self, pass: &Pass) -> Result<Vec<String>> {
        let lists = Task::all_of(pass, &self.store);
        let all = lists.iter().flat_map(|list| list.iter().map(|&task| (task, task.is_timed(list[0]))));
        let (timed, others): (Vec<_>, Vec<_>) = all.partition(|&(_, is_timed)| is_timed);
        let warnings = self.time_tasks(pass, timed.into_iter().map(|(task, _)| task).collect())?;
        for (task, _) in others {
            if !self.tuning.fastest.contains_key(&task) {
                self.tuning.follow_wider(task);
            }
        }
        Ok(warnings)
    }

    fn time_tasks(&mut self, pass: &Pass, mut tasks: Vec<Task>) -> Result<Vec<String>> {
        let saved = self.cache.read_choices().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let (mut choices, mut due): (Choices, _) = (saved.unwrap_or_default(), Vec::new());
        tasks.retain(|&task| can_be_timed(pass, task));
        for task in tasks {
            let candidates = self.tuning.candidates(task);
            let saved = candidates.iter().find(|&variant| choices.get(&key(task)) == Some(&name(variant)));
            if let Some(&variant) = saved.filter(|_| !self.context.options.retime) {
                self.tuning.fastest.insert(task, variant);
            } else if candidates.len() > 1 && due.iter().all(|(other, _)| *other != task) {
                due.push((task, candidates));
            }
        }
        let mut warnings = Vec::new();
        if due.is_empty() {
            return Ok(warnings);
        }
        tracing::info!("timing the kernels for this model on {}, once", self.context.adapter.device.name);
        self.compile_ahead(due.iter().flat_map(|(_, candidates)| candidates.iter().copied()).collect())?;
        // A first start that is cut short need not compile them again.
        self.queue.pipelines.save();
        // All candidates are checked first, since one task's timed pass may run another's kernels.
        for (task, candidates) in &due {
            warnings.extend(self.turn_off_differing(*task, candidates.iter().copied().collect())?);
        }
        for (task, mut candidates) in due {
            candidates.retain(|variant| self.tuning.is_usable(variant));
            let fastest = match self.with_temporaries(|runtime| runtime.fastest(pass, task, &candidates)) {
                Ok(Some(fastest)) => fastest,
                Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                // The likeliest candidate serves, and the next start tries again.
                _ => continue,
            };
            self.tuning.fastest.insert(task, fastest);
            choices.insert(key(task), name(&fastest));
        }
        self.cache.write_choices(&serde_json::to_vec_pretty(&choices).unwrap_or_default());
        Ok(warnings)
    }

    /// `None` if the device told no time.
    fn fastest(&mut self, pass: &Pass, task: Task, candidates: &[Variant]) -> Result<Option<Variant>> {
        let (timed, mut results) = (self.timed_pass(pass, task)?, Results::default());
        let mut times = vec![Duration::MAX; candidates.len()];
        for _ in 0..TURNS {
            for (&variant, best) in candidates.iter().zip(&mut times) {
                self.tuning.fastest.insert(task, variant);
                let lowered = self.lower_into(&timed, self.schedule().with_exact_marks());
                self.tuning.fastest.remove(&task);
                self.run(lowered?, &mut results)?;
                let [_, time] = results.marks[..] else { return Ok(None) };
                *best = time.min(*best);
            }
        }
        let ops = &timed.ops[timed.ops.iter().position(|op| matches!(op, Op::Mark)).unwrap_or(0)..];
        let layers = ops.iter().filter(|op| matches!(op, Op::ExpertMatMul(_) | Op::Attention(_)));
        let repeats = (layers.count() + Products::all_of(ops, &self.store).len()) as u32;
        let ran = candidates.iter().copied().zip(times);
        let fastest = ran.clone().min_by_key(|&(_, time)| time).map(|(variant, _)| variant);
        ran.for_each(|(variant, time)| self.note_time(task, variant, time / repeats, Some(variant) == fastest));
        Ok(fastest)
    }

    fn note_time(&mut self, task: Task, variant: Variant, time: Duration, won: bool) {
        tracing::debug!("{}: {time:?} with {}", key(task), name(&variant));
        let bytes = match task {
            Task::Product(Product { shape, routed: false, .. }) => Some(shape.rows * shape.dtype.row_bytes(shape.cols)),
            _ => None,
        };
        let (work, rows, statistics) = (work(task), task.rows(), self.queue.pipelines.statistics(variant));
        self.record.times.push(CandidateTime { work, rows, variant: name(&variant), time, bytes, won, statistics });
    }
}
