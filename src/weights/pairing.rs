//! Whether a drafter fits a target.

use super::{MtpWeights, Opened, TargetWeights, drafter};
use crate::error::{Result, ensure, error};

/// Refuses a pair that cannot work together.
pub(super) fn check(drafter: &Opened, target: &TargetWeights) -> Result<()> {
    match drafter {
        Opened::Drafter(dflash) => drafter::check_pair(dflash, target),
        Opened::Mtp(head) => check_head(head, target),
        Opened::Assistant(assistant) => assistant.check(target),
        Opened::Target(model) => shares_vocabulary(model, target).map(drop),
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
pub(crate) fn shares_vocabulary(model: &TargetWeights, target: &TargetWeights) -> Result<bool> {
    let (own, wanted) = std::thread::scope(|scope| {
        let own = scope.spawn(|| model.text.build());
        let wanted = target.text.build().map_err(|error| error.context(&target.name));
        (own.join().unwrap_or_else(|_| Err(error!(Load, "the tokenizer could not be built"))), wanted)
    });
    let texts = [own?, wanted?];
    let differs = |id: u32| {
        let [own, wanted] = texts.each_ref().map(|text| text.token_bytes(id));
        // Releases of one family add special tokens in what was padding.
        let is_added = (own.is_empty() || wanted.is_empty()) && texts.iter().any(|text| text.is_special(id));
        own != wanted && !is_added
    };
    Ok(!(0..texts[0].size().max(texts[1].size()) as u32).any(differs))
}
