//! Where several variants can run a task, times them once on this device, and keeps the choice for later starts.

use std::collections::BTreeMap;
use std::time::Duration;

use super::kernel::Variant;
use super::runtime::Runtime;
use super::tuning::attention::AttentionSize;
use super::tuning::{Product, Recurrence, Task};
use crate::backend::{Op, Pass, Results};
use crate::{ErrorKind, Result};

/// The candidates take turns, so that a GPU that is still speeding up favours none. Each one's best time counts.
const TURNS: usize = 3;

/// The fastest variant's constants for each task, as saved.
type Choices = BTreeMap<String, String>;

pub fn key(task: Task) -> String {
    match task {
        Task::Product(Product { shape, rows, gated, routed }) => {
            let gated = if gated { ", gated" } else { "" };
            let experts = if routed { format!(", {} experts", shape.experts) } else { String::new() };
            format!("{:?} {}x{} at {rows} rows{gated}{experts}", shape.dtype, shape.rows, shape.cols)
        }
        Task::Attention(AttentionSize { format, head_dim, ratio, prefill_queries: Some(queries), .. }) => {
            format!("{format:?} attention {ratio}x{head_dim} in a prefill of {queries} queries")
        }
        Task::Attention(AttentionSize { format, head_dim, ratio, block_rows, head_chunks, .. }) => {
            format!("{format:?} attention {ratio}x{head_dim} over {head_chunks} chunks at {block_rows} rows")
        }
        Task::Delta(Recurrence { shape, rows }) => {
            format!("delta net {}x{} at {rows} rows", shape.value_heads, shape.head_dim)
        }
    }
}

fn name(variant: &Variant) -> String {
    format!("{} {:?}", variant.kernel.name(), variant.constants)
}

impl Runtime {
    /// Returns a warning for each candidate that failed its check, and so did not take part.
    pub fn time_variants(&mut self, pass: &Pass) -> Result<Vec<String>> {
        let saved = self.cache.read_choices().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let (mut choices, mut due): (Choices, _) = (saved.unwrap_or_default(), Vec::new());
        let mut tasks = Task::all_of(pass).concat();
        tasks.retain(|&task| self.can_be_timed(pass, task));
        for task in tasks {
            let candidates = self.tuning.candidates(task);
            let saved = candidates.iter().find(|&variant| choices.get(&key(task)) == Some(&name(variant)));
            if let Some(&variant) = saved {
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
        // These are all checked first, since one task's timed pass may run another's kernels.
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
                let lowered = self.lower_timed(&timed);
                self.tuning.fastest.remove(&task);
                let lowered = lowered?;
                // Attention gives way to chunks where its pages overflow the workspace, or its contexts a submission.
                if lowered.schedule.dispatches().all(|dispatch| dispatch.variant != variant) {
                    continue;
                }
                self.run(&timed, lowered, &mut results)?;
                let [_, time] = results.marks[..] else { return Ok(None) };
                *best = time.min(*best);
            }
        }
        let is_timed =
            |op: &&Op| matches!(op, Op::MatMul(_) | Op::ExpertMatMul(_) | Op::Attention(_) | Op::DeltaNet(_));
        let repeats = timed.ops.iter().skip_while(|op| !matches!(op, Op::Mark)).filter(is_timed).count() as u32;
        let ran = candidates.iter().zip(times).filter(|&(_, time)| time < Duration::MAX);
        for (variant, time) in ran.clone() {
            tracing::debug!("{}: {:?} with {}", key(task), time / repeats, name(variant));
        }
        Ok(ran.min_by_key(|&(_, time)| time).map(|(&variant, _)| variant))
    }
}
