//! From the drafter that a user names to the one that runs.

use std::path::{Path, PathBuf};

use crate::Result;
use crate::draft::Drafter;
use crate::error::error;
use crate::weights::{self, DownloadScope, Opened, Source, TargetWeights};

/// Where an engine's drafts come from. It cannot change the output.
///
/// ```
/// use redraft::{DraftSource, Engine};
///
/// let engine = Engine::demo().draft_source(DraftSource::Copy).build()?;
/// assert_eq!(engine.info().drafter.as_deref(), Some("copy"));
/// # Ok::<(), redraft::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DraftSource {
    /// Nowhere: every request decodes plain.
    None,
    /// A drafter beside the target's file, else its MTP head, else [`Copy`](Self::Copy).
    Auto,
    /// The target's own multi-token prediction head.
    Mtp,
    /// Earlier in the context.
    Copy,
    /// A DFlash drafter, an assistant, a smaller model or a separate MTP head, named as a model is. The name is never
    /// taken for a word.
    Model(PathBuf),
}

impl DraftSource {
    /// Reads a name as [`EngineBuilder::drafter`](crate::EngineBuilder::drafter) does: `auto`, `mtp`, `copy`, or a model.
    pub fn named(name: impl AsRef<Path>) -> Self {
        match name.as_ref().to_str() {
            Some("auto") => Self::Auto,
            Some("mtp") => Self::Mtp,
            Some("copy") => Self::Copy,
            _ => Self::Model(name.as_ref().into()),
        }
    }
}

pub(super) enum DrafterChoice {
    None,
    Auto,
    Mtp,
    Copy,
    Files(Source),
    /// With the name of its type.
    Custom(Box<dyn Drafter>, &'static str),
}

impl From<DraftSource> for DrafterChoice {
    fn from(source: DraftSource) -> Self {
        match source {
            DraftSource::None => Self::None,
            DraftSource::Auto => Self::Auto,
            DraftSource::Mtp => Self::Mtp,
            DraftSource::Copy => Self::Copy,
            DraftSource::Model(path) => Self::Files(Source::Path(path)),
        }
    }
}

impl DrafterChoice {
    /// The drafter's weights, if it has any, and for `Auto` a note on what it chose.
    pub fn open(
        &self,
        (source, target): (&Source, &TargetWeights),
        reach: DownloadScope,
        progress: &dyn Fn(&str, u64, u64),
    ) -> Result<(Option<Opened>, Option<String>)> {
        let mut chosen = None;
        let own_head = || target.mtp.clone().map(|head| head.map(Opened::Mtp));
        let mut opened = match self {
            Self::None | Self::Copy | Self::Custom(..) => Ok(None),
            Self::Files(files) => weights::open_drafter(&files.reaching(reach), target, progress).map(Some),
            Self::Mtp => match own_head() {
                Some(head) => head.map(Some).map_err(|error| error.context(format!("the MTP head of {}", target.name))),
                None => Err(error!(Load, "{} has no MTP head; if that is a separate file, name the file", target.name)),
            },
            Self::Auto => {
                let (weights, note) =
                    match weights::find_drafter(&source.reaching(reach), target, progress).ok_or_else(own_head) {
                        Ok(found) => {
                            let note = format!("drafting with {}, which lies beside the model", found.name());
                            (Some(found), note)
                        }
                        Err(Some(Ok(head))) => (Some(head), "drafting with the model's own MTP head".into()),
                        Err(Some(Err(error))) => {
                            (None, format!("drafting with copy: the MTP head does not load ({error})"))
                        }
                        Err(None) => {
                            (None, "drafting with copy: the model has no MTP head and no drafter beside it".into())
                        }
                    };
                chosen = Some(note);
                Ok(weights)
            }
        }?;
        if let Some(Opened::Drafter(drafter)) = &mut opened {
            drafter.drop_copies_of(target);
        }
        Ok((opened, chosen))
    }
}
