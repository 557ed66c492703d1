//! From the drafter that a user names, or does not, to the one that runs.

use std::path::{Path, PathBuf};

use crate::Result;
use crate::draft::Drafter;
use crate::error::error;
use crate::weights::{self, DownloadScope, Found, Opened, Search, Source, TargetWeights};

/// Where an engine's drafts come from. It cannot change the output.
///
/// [`Builtin`](Self::Builtin), [`OnDisk`](Self::OnDisk) and [`Auto`](Self::Auto) take the first drafter that opens and
/// fits beside the target and its context, and otherwise [`Copy`](Self::Copy). A [note](crate::Info::notes) says which.
///
/// ```
/// use redraft::{DraftSource, Engine};
///
/// let engine = Engine::demo().draft_source(DraftSource::Copy).build()?;
/// assert_eq!(engine.info().drafter.as_deref(), Some("copy"));
/// # Ok::<(), redraft::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DraftSource {
    /// Nowhere: every request decodes plain.
    None,
    /// What needs no other file: the target's MTP head.
    #[default]
    Builtin,
    /// The best that is in the model's folder or in the hub's cache: a trained drafter, the MTP head, or a model of up
    /// to about an eighth of the target's size, of the same vocabulary or else of any.
    OnDisk,
    /// The same, but it may download the published drafter of a known target, or else a small general model.
    Auto,
    /// The target's own multi-token prediction head.
    Mtp,
    /// Look-ups alone: copies of earlier text, and the tokens that the target has favoured after similar text.
    Copy,
    /// A DFlash drafter, an assistant, a smaller model of any vocabulary or a separate MTP head, named as a model is.
    /// The name is never taken for a word.
    Model(PathBuf),
}

impl DraftSource {
    /// Reads a name as [`EngineBuilder::drafter`](crate::EngineBuilder::drafter) does: `auto`, `mtp`, `copy`, `none`, or
    /// a model.
    pub fn named(name: impl AsRef<Path>) -> Self {
        match name.as_ref().to_str() {
            Some("auto") => Self::Auto,
            Some("mtp") => Self::Mtp,
            Some("copy") => Self::Copy,
            Some("none") => Self::None,
            _ => Self::Model(name.as_ref().into()),
        }
    }
}

pub(super) enum DrafterChoice {
    None,
    Builtin,
    Search {
        may_download: bool,
    },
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
            DraftSource::Builtin => Self::Builtin,
            DraftSource::OnDisk => Self::Search { may_download: false },
            DraftSource::Auto => Self::Search { may_download: true },
            DraftSource::Mtp => Self::Mtp,
            DraftSource::Copy => Self::Copy,
            DraftSource::Model(path) => Self::Files(Source::Path(path)),
        }
    }
}

/// A drafter that nobody has named.
pub(super) enum Candidate {
    OwnHead(Result<Opened>),
    Found(Found),
}

type Progress<'a> = &'a dyn Fn(&str, u64, u64);

fn own_head(target: &TargetWeights) -> Option<Result<Opened>> {
    target.mtp.clone().map(|head| head.map(Opened::Mtp))
}

impl DrafterChoice {
    /// The weights of a drafter that the user has named, if it has any.
    pub fn open_named(
        &self,
        target: &TargetWeights,
        reach: DownloadScope,
        progress: Progress,
    ) -> Result<Option<Opened>> {
        match self {
            Self::Files(files) => weights::open_drafter(&files.reaching(reach), target, progress).map(Some),
            Self::Mtp => match own_head(target) {
                Some(head) => head.map(Some).map_err(|error| error.context(format!("the MTP head of {}", target.name))),
                None => Err(error!(Load, "{} has no MTP head; if that is a separate file, name the file", target.name)),
            },
            _ => Ok(None),
        }
    }

    pub fn is_automatic(&self) -> bool {
        matches!(self, Self::Builtin | Self::Search { .. })
    }

    /// Offers the candidates to `take`, best first, until it takes one. A later kind is not even looked for.
    pub fn first_taken<T>(
        &self,
        (model, target): (&Source, &TargetWeights),
        mut take: impl FnMut(Candidate) -> Option<T>,
    ) -> Option<T> {
        let own_head = || own_head(target).filter(|_| self.is_automatic()).map(Candidate::OwnHead);
        let &Self::Search { may_download } = self else { return own_head().and_then(take) };
        let search = Search { model, target, may_download };
        (search.trained().map(Candidate::Found).chain(own_head()).find_map(&mut take))
            .or_else(|| search.small_models().map(Candidate::Found).find_map(take))
    }
}

impl Candidate {
    /// For a note.
    pub fn describe(&self) -> String {
        match self {
            Self::OwnHead(_) => "the model's own MTP head".into(),
            Self::Found(found) => format!("{}, which {}", found.weights.name(), found.place),
        }
    }

    /// Only an outline, if it has yet to be downloaded.
    pub fn weights(&self) -> Result<Opened> {
        match self {
            Self::OwnHead(head) => head.clone(),
            Self::Found(found) => Ok(found.weights.clone()),
        }
    }

    pub fn download(&self, target: &TargetWeights, progress: Progress) -> Result<Opened> {
        match self {
            Self::OwnHead(head) => head.clone(),
            Self::Found(found) => weights::open_drafter(&found.source, target, progress),
        }
    }
}
