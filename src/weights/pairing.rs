//! Whether a drafter fits a target, and finding one that does.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use super::huggingface::CONFIG;
use super::opened::one_line;
use super::{MtpWeights, Opened, TargetWeights, drafter, locate};
use crate::error::{Error, Result, ensure, error};
use crate::text::Text;

/// Only files and folders with one of these in their name are opened in the search for a drafter.
const NAME_PARTS: [&str; 6] = ["assistant", "dflash", "dspark", "draft", "mtp", "speculator"];

/// Refuses a pair that cannot work together.
pub(super) fn check(drafter: &Opened, target: &TargetWeights) -> Result<()> {
    match drafter {
        Opened::Drafter(dflash) => drafter::check_pair(dflash, target),
        Opened::Mtp(head) => check_head(head, target),
        Opened::Assistant(assistant) => assistant.check(target),
        Opened::Target(model) => check_vocabularies(model, target),
    }
}

fn check_head(head: &MtpWeights, target: &TargetWeights) -> Result<()> {
    let describe = |(hidden, vocabulary, layers)| {
        format!("hidden size {hidden}, a vocabulary of {vocabulary} and {layers} layers")
    };
    let own = (head.fusion.rows, head.vocabulary, head.target_layers);
    let wanted = (target.hidden, target.embedding.rows, target.layers.len());
    ensure!(
        own == wanted,
        Load,
        "the MTP head does not fit {}: it is for a model with {}; the target has {}",
        target.name,
        describe(own),
        describe(wanted)
    );
    Ok(())
}

/// Compares the tokens' bytes, since the models of one family pad their embeddings to different sizes.
fn check_vocabularies(model: &TargetWeights, target: &TargetWeights) -> Result<()> {
    let (own, wanted) = std::thread::scope(|scope| {
        let own = scope.spawn(|| Text::new(model.text.clone()));
        let wanted = Text::new(target.text.clone()).map_err(|error| error.context(&target.name));
        (own.join().unwrap_or_else(|_| Err(error!(Load, "the tokenizer could not be built"))), wanted)
    });
    let texts = [own?, wanted?];
    let differs = |&id: &u32| {
        let [own, wanted] = texts.each_ref().map(|text| text.token_bytes(id));
        // Releases of one family add special tokens in what was padding.
        let is_added = (own.is_empty() || wanted.is_empty()) && texts.iter().any(|text| text.is_special(id));
        own != wanted && !is_added
    };
    let Some(id) = (0..texts[0].size().max(texts[1].size()) as u32).find(differs) else { return Ok(()) };
    let [own, wanted] = texts.each_ref().map(|text| match text.token_bytes(id) {
        [] => "missing".into(),
        bytes => format!("\"{}\"", bytes[..bytes.len().min(64)].escape_ascii()),
    });
    let name = &target.name;
    Err(error!(Load, "its vocabulary is not that of {name}: token {id} is {own} here, and {wanted} in the target"))
}

/// A trained drafter that lies beside the model at `path`, or in its folder, and fits it.
pub(super) fn find_beside(path: &Path, target: &TargetWeights) -> Option<Opened> {
    let path = std::path::absolute(path).ok()?;
    let is_member = path.file_name().and_then(|name| name.to_str()).is_some_and(locate::is_folder_member);
    let model = if is_member { path.parent()? } else { &path };
    let folders = [Some(model), model.parent()].into_iter().flatten();
    let entries = folders.filter_map(|folder| folder.read_dir().ok()).flatten().flatten();
    let is_candidate = |path: &PathBuf| path != model && NAME_PARTS.iter().any(|part| lower_name(path).contains(part));
    let mut candidates: Vec<PathBuf> = entries.map(|entry| entry.path()).filter(is_candidate).collect();

    candidates.sort_by_cached_key(|candidate| rank(candidate, model));
    let open = |path: &PathBuf| locate::open(path).inspect_err(|error| warn_of_skipped(path.display(), error)).ok();
    // A file such as `draft.txt` is nobody's drafter.
    let is_network = |path: &&PathBuf| path.join(CONFIG).exists() || lower_name(path).ends_with(".gguf");
    candidates.iter().filter(is_network).filter_map(open).find(|drafter| suits(drafter, target))
}

pub(super) fn warn_of_skipped(name: impl std::fmt::Display, error: &Error) {
    tracing::warn!("{}", one_line(&format!("{name} is left out of the search for a drafter: {error}")));
}

/// Whether a search may take this drafter. A whole model has to be named.
pub(super) fn suits(drafter: &Opened, target: &TargetWeights) -> bool {
    !matches!(drafter, Opened::Target(_)) && check(drafter, target).is_ok()
}

/// Models of one shape fit each other's drafters, so the name decides among those that fit. The least is the best.
pub(super) fn rank(candidate: &Path, model: &Path) -> impl Ord + use<> {
    let (name, own_name) = (lower_name(candidate), lower_name(model));
    let stem = name.trim_start_matches("mtp-").trim_start_matches("dflash-").trim_start_matches("dspark-");
    let shared = stem.bytes().zip(own_name.bytes()).take_while(|(a, b)| a == b).count();
    (name.starts_with("mtp-"), Reverse(shared), name)
}

fn lower_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}
