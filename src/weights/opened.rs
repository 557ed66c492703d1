//! What opening a source gives, and what it tells on the way.

use super::{DrafterWeights, TargetWeights};
use crate::error::{Result, error};

#[allow(clippy::large_enum_variant)]
pub(crate) enum Opened {
    Target(TargetWeights),
    Drafter(DrafterWeights),
}

/// Told of a download's file, bytes done and bytes in all.
pub(super) type Progress<'a> = &'a dyn Fn(&str, u64, u64);

impl Opened {
    pub(super) fn target(self) -> Result<TargetWeights> {
        match self {
            Self::Target(weights) => Ok(weights),
            Self::Drafter(_) => Err(error!(Load, "it is a drafter, not a model: give it as the drafter of its target")),
        }
    }

    pub(super) fn drafter(self) -> Result<DrafterWeights> {
        match self {
            Self::Drafter(weights) => Ok(weights),
            Self::Target(model) => Err(error!(Load, "it is a {} model, not a DFlash drafter", model.architecture)),
        }
    }
}

/// Text from a file as one line that cannot act on a terminal.
pub(super) fn one_line(text: &str) -> String {
    crate::text::printable(&text.replace('\n', "\\n")).into_owned()
}
