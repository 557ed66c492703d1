//! What opening a source gives, and what it tells on the way.

use super::{AssistantWeights, DrafterWeights, LayerWeights, MtpWeights, TargetWeights};
use crate::error::{Result, error};

#[derive(Clone)]
#[allow(clippy::large_enum_variant)]
pub(crate) enum Opened {
    /// A whole model, which may also draft for a larger one.
    Target(TargetWeights),
    /// A DFlash drafter.
    Drafter(DrafterWeights),
    Mtp(MtpWeights),
    Assistant(AssistantWeights),
}

/// Told of the file that is being downloaded or checked, and of its bytes done and bytes in all.
pub(super) type Progress<'a> = &'a dyn Fn(&str, u64, u64);

impl Opened {
    pub fn name(&self) -> &str {
        match self {
            Self::Target(weights) => &weights.name,
            Self::Drafter(weights) => &weights.name,
            Self::Mtp(weights) => &weights.name,
            Self::Assistant(weights) => &weights.name,
        }
    }

    pub fn layers_mut(&mut self) -> &mut [LayerWeights] {
        match self {
            Self::Target(weights) => &mut weights.layers,
            Self::Drafter(weights) => &mut weights.layers,
            Self::Mtp(weights) => std::slice::from_mut(&mut weights.layer),
            Self::Assistant(weights) => &mut weights.layers,
        }
    }

    pub(super) fn architecture(&self) -> &'static str {
        match self {
            Self::Target(weights) => weights.architecture,
            Self::Drafter(_) => "dflash",
            Self::Mtp(_) => "mtp",
            Self::Assistant(_) => super::assistant::ARCHITECTURE,
        }
    }

    /// Whether only its files' headers were read. It can then be described and planned, but not loaded.
    pub fn is_outline(&self) -> bool {
        match self {
            Self::Target(weights) => weights.is_outline(),
            Self::Drafter(weights) => !weights.fusion.data.is_at_hand(),
            Self::Mtp(weights) => !weights.fusion.data.is_at_hand(),
            Self::Assistant(weights) => !weights.fusion.data.is_at_hand(),
        }
    }

    /// Refuses a target whose tokenizer cannot be built, which loading it would find only at the end.
    #[cfg(feature = "hub")]
    pub(super) fn check_tokenizer(&self) -> Result<()> {
        match self {
            Self::Target(target) => target.text.build().map(drop),
            _ => Ok(()),
        }
    }

    pub(super) fn target(self) -> Result<TargetWeights> {
        match self {
            Self::Target(weights) => Ok(weights),
            Self::Drafter(_) | Self::Assistant(_) => {
                Err(error!(Load, "it is a drafter, not a model: give it as the drafter of its target"))
            }
            Self::Mtp(_) => Err(error!(
                Load,
                "it holds only a multi-token prediction block, not a whole model: give it as the drafter of its target"
            )),
        }
    }

    #[cfg(any(test, feature = "demo"))]
    pub(super) fn drafter(self) -> Result<DrafterWeights> {
        match self {
            Self::Drafter(weights) => Ok(weights),
            _ => Err(error!(Load, "it is not a DFlash drafter")),
        }
    }
}

impl TargetWeights {
    /// See [`Opened::is_outline`].
    pub fn is_outline(&self) -> bool {
        !self.embedding.data.is_at_hand()
    }

    /// Whether it is of a family that has a tower, whether or not its files have one.
    pub fn takes_images(&self) -> bool {
        self.layers.iter().filter_map(LayerWeights::attention).any(|attention| attention.shape.rope.sections.is_some())
    }

    /// The weights that one token is multiplied by, which is what a step costs.
    pub fn weights_per_token(&self) -> usize {
        let of_layer = |layer: &LayerWeights| {
            let chosen = layer.ffn.experts().map_or(1, |experts| experts.chosen);
            layer.stacks().iter().map(|stack| stack.len().min(chosen) * stack[0].rows * stack[0].cols).sum::<usize>()
        };
        self.embedding.rows * self.hidden + self.layers.iter().map(of_layer).sum::<usize>()
    }
}

/// Text from a file as one line that cannot act on a terminal.
pub(super) fn one_line(text: &str) -> String {
    crate::text::printable(&text.replace('\n', "\\n")).into_owned()
}
