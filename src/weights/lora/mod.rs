//! Merging a PEFT adapter into a target's weights, as PEFT's `merge_and_unload` does.

mod adapter;
mod change;
mod config;

use std::collections::HashMap;
use std::path::Path;

use self::adapter::Adapter;
use self::change::{Change, Floats};
use super::checkpoint::{Checkpoint, Merged};
use super::ledger::{Ledger, Order};
use super::parallel::threads_or_all;
use super::scope::{EMBEDDING, Format, HEAD};
use super::source::about;
use super::target::{name_in_trunk, trunk_prefix};
use super::{Source, TargetWeights};
use crate::error::{Result, ensure, error};

const TEMPLATE: &str = "chat_template.jinja";

/// Returns at once: the rows of a merged matrix are made when they are read, on `threads` threads, whose number changes
/// no byte. An outline is only checked against the adapter.
pub(crate) fn merge_adapter(target: TargetWeights, path: &Path, threads: Option<usize>) -> Result<TargetWeights> {
    let merged = Adapter::read(path).and_then(|adapter| merge(target, adapter, threads_or_all(threads)));
    merged.map_err(|error| about(&Source::Path(path.into()), error).context("the adapter"))
}

/// Where the tensors are that an adapter can change, by their names in the trunk.
type Places = HashMap<String, (String, Option<Order>)>;

fn places(target: &TargetWeights, checkpoint: &Checkpoint) -> Result<Places> {
    if checkpoint.format() == Format::HuggingFace {
        let is_own = |name: &&String| name.starts_with(trunk_prefix(&checkpoint.tensors));
        let names = checkpoint.tensors.iter().map(|(name, _)| name).filter(is_own);
        return Ok(names.map(|name| (name_in_trunk(name).into(), (name.clone(), None))).collect());
    }
    let ledger = Ledger::open();
    target.reassembled(target.checkpoint()?.clone(), &ledger)?;
    // A matrix that the file has fused with others has no tensor of its own.
    let whole = ledger.into_entries().into_iter().filter(|entry| checkpoint.tensors.contains(&entry.name));
    Ok(whole.filter_map(|entry| Some((entry.name_in_trunk?, (entry.name, entry.order)))).collect())
}

/// Whether a tensor is the embedding or the head.
fn is_end(name_in_trunk: &str) -> bool {
    [EMBEDDING[0], HEAD[0]].contains(&name_in_trunk)
}

/// Whether the head is still the embedding after the merge. PEFT's copy of either parts the two, and any other change
/// goes into the matrix that they share.
fn stays_tied(target: &mut TargetWeights, Adapter { config, changes, .. }: &Adapter) -> Result<bool> {
    let is_copied = |module: &String| is_end(&format!("{}.weight", module.rsplit('.').next().unwrap_or_default()));
    let is_tied = target.head.is_none() && (config.keeps_ties || !config.copied.iter().any(is_copied));
    if is_tied && changes.iter().any(|(name, change)| is_end(name) && matches!(change, Change::Add(_))) {
        ensure!(!config.keeps_ties, Unsupported, "LoRA on a tied embedding with ensure_weight_tying is not supported");
        let note = "the head is tied to the embedding, so, as in PEFT, the adapter's change to one goes into both";
        target.notes.push(note.into());
    }
    Ok(is_tied)
}

fn merge(mut target: TargetWeights, adapter: Adapter, threads: usize) -> Result<TargetWeights> {
    let mut checkpoint = Checkpoint::clone(target.checkpoint()?);
    let (mut places, mut tensors) = (places(&target, &checkpoint)?, checkpoint.tensors.clone());
    let (embedding, head) = (places.get(EMBEDDING[0]).cloned().unwrap_or_default(), checkpoint.format().pick(HEAD));
    let is_tied = stays_tied(&mut target, &adapter)?;
    if is_tied {
        // A stored copy of the embedding would miss the embedding's changes.
        tensors.skip(|name| name == head);
    } else if let Some(copy) = tensors.get(&embedding.0).filter(|_| target.head.is_none()).cloned() {
        tensors.set(head, copy);
    }
    checkpoint.shape.tied_head = is_tied;
    places.insert(HEAD[0].into(), if is_tied { embedding } else { (head.into(), None) });

    let Adapter { folder, changes, fingerprint, .. } = adapter;
    let template = std::fs::read_to_string(folder.join(TEMPLATE)).ok();
    if template.is_some_and(|own| Some(own.trim()) != target.text.chat_template.as_deref().map(str::trim)) {
        target
            .notes
            .push(format!("the adapter has another {TEMPLATE} than the model, which --chat-template-file would use"));
    }
    for (name, change) in changes {
        let place = places.get(&name).and_then(|(own, order)| Some((own, tensors.get(own)?, order.clone())));
        let (own, tensor, order) = place.ok_or_else(|| match checkpoint.format() {
            Format::HuggingFace => error!(Load, "it changes {name}, which {} does not have", target.name),
            Format::Gguf => error!(
                Unsupported,
                "it changes {name}, which is no matrix of its own in this GGUF file; use the model's safetensors"
            ),
        })?;
        let base = Floats::of(tensor).ok_or_else(|| {
            let model = &target.name;
            error!(InvalidInput, "it can only be merged into unquantised weights, and {own} of {model} is quantised")
        })?;
        tensors.set(own, change.applied(base, order, threads).map_err(|error| error.context(&name))?);
    }
    if target.is_outline() {
        return Ok(target);
    }
    checkpoint.merged = Some(Merged { tensors, folder, fingerprint });
    target.reassembled(checkpoint.into(), &Ledger::default())
}
