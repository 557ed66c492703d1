//! GGUF files, whole or split.

pub(super) mod fields;
pub(super) mod header;
mod shape;
mod text;
pub(super) mod writer;

use std::path::Path;

use self::header::Metadata;
pub(super) use self::shape::ROPE_DIVISORS;
use super::checkpoint::{Checkpoint, Stated};
use super::family::{self, Family};
use super::files::{self, Folder};
use super::ledger::Ledger;
use super::scope::Format;
use super::settings::refuse_rotated_weights;
use super::shape::Dialect;
use super::tensors::Tensors;
use super::{Bytes, Opened, assistant, drafter, limits, mtp, target};
use crate::error::{Result, ensure, error};

/// A name of the form `STEM-00001-of-00003.gguf`.
pub(super) struct PartName<'a> {
    stem: &'a str,
    count: usize,
}

impl<'a> PartName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let five_digits = |text: &str| text.parse().ok().filter(|_| text.len() == 5);
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let (number, count) = (five_digits(number)?, five_digits(count)?);
        ((1..=count).contains(&number) && count <= limits::FILES).then_some(Self { stem, count })
    }

    /// The names of all parts, in order.
    pub fn all(&self) -> impl Iterator<Item = String> {
        (1..=self.count).map(|number| format!("{}-{number:05}-of-{:05}.gguf", self.stem, self.count))
    }
}

/// Opens a GGUF file, or a split one by any of its parts.
pub(super) fn open(path: &Path, name: String) -> Result<Opened> {
    let file = files::map(path)?.ok_or_else(|| error!(Load, "there is no such file or folder"))?;
    open_among(&file, path.file_name().and_then(|name| name.to_str()), &Folder::Disk(path.with_file_name("")), name)
}

/// `folder` has the other parts of `file`, if it is one.
pub(super) fn open_among(file: &Bytes, file_name: Option<&str>, folder: &Folder, name: String) -> Result<Opened> {
    let mut tensors = Tensors::default();
    let metadata = header::parse(file, &mut tensors)?;
    match metadata.settings("").integer("split.count", 0..=limits::FILES)? {
        Some(count @ 2..) => {
            read_parts(folder, file_name, count).and_then(|(metadata, tensors)| assemble(name, &metadata, tensors))
        }
        _ => assemble(name, &metadata, tensors),
    }
}

fn read_parts(folder: &Folder, file_name: Option<&str>, count: usize) -> Result<(Metadata, Tensors)> {
    let given = file_name.and_then(PartName::parse).filter(|part| part.count == count).ok_or_else(|| {
        error!(Load, "it is one of {count} parts, so its name must end like -00001-of-{count:05}.gguf")
    })?;
    let (mut tensors, mut parts) = (Tensors::default(), Vec::new());
    for (index, name) in given.all().enumerate() {
        let part = folder.read(&name, |file| header::parse(&file, &mut tensors))?;
        let part = part.ok_or_else(|| error!(Load, "its part {name} is missing"))?;
        let claims = ["split.no", "split.count"].map(|key| part.settings("").get(key));
        let in_place = claims == [Some(index.into()), Some(count.into())];
        ensure!(in_place, Load, "{name} is not part {} of {count}, whatever its name says", index + 1);
        parts.push(part);
    }
    let metadata = parts.swap_remove(0);
    let (found, expected) = (tensors.len(), metadata.settings("").count("split.tensors.count", limits::TENSORS)?);
    ensure!(found == expected, Load, "its parts hold {found} tensors, not {expected}: they are of different models");
    Ok((metadata, tensors))
}

pub(super) fn assemble(name: String, metadata: &Metadata, mut tensors: Tensors) -> Result<Opened> {
    let general = metadata.settings("general.");
    general.only("type", &["model".into()])?;
    // Another version could lay blocks out differently under the same type names.
    general.only("quantization_version", &[2.into()])?;
    refuse_rotated_weights(metadata.keys())?;
    // These serve a KV cache in FP8.
    tensors.skip(|name| name.ends_with(".attn_k.k_scale") || name.ends_with(".attn_v.v_scale"));
    let declared = general.text("architecture")?.ok_or_else(|| general.missing("architecture"))?;
    if let Some(family) = Family::named(&declared) {
        let (shape, head) = shape::target(metadata, family, &mut tensors)?;
        if head.len() > 0 && !shape::has_trunk(&tensors) {
            // The file's other tensors are copies of the target's, unless the output matrix is a reduced one.
            ensure!(
                !tensors.contains("d2t"),
                Unsupported,
                "an MTP head with a reduced vocabulary (d2t) is not supported"
            );
            return mtp::assemble(name, &shape, Format::Gguf, head, &Ledger::default()).map(Opened::Mtp);
        }
        let (text, sampling) = (text::spec(metadata, shape.vocabulary)?, text::sampling(metadata));
        let checkpoint =
            Checkpoint { shape, stated: Stated::Gguf(metadata.clone()), tensors, mtp_tensors: head, merged: None };
        return target::assemble(name, checkpoint.into(), text, sampling, &Ledger::default()).map(Opened::Target);
    }
    if declared == assistant::ARCHITECTURE {
        let shape = shape::assistant(metadata, &mut tensors)?;
        return assistant::assemble(name, shape, Format::Gguf, tensors).map(Opened::Assistant);
    }
    let dialect = match declared.as_str() {
        "dflash" => Dialect::LlamaCpp,
        "dflash-draft" => Dialect::Beellama,
        "qwen35-dflash-draft" => {
            return Err(error!(Unsupported, "lucebox's drafter dialect ({declared}) is not supported"));
        }
        _ => {
            return Err(error!(
                Unsupported,
                "the architecture {declared} is not supported: targets are {}; drafters are dflash, dflash-draft and {}",
                family::list(|family| family.name),
                assistant::ARCHITECTURE
            ));
        }
    };
    drafter::assemble(name, shape::drafter(metadata, &declared, dialect, &mut tensors)?, tensors).map(Opened::Drafter)
}
