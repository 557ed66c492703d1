//! Writing a target as a GGUF file.
//!
//! The target is read once more with an open ledger, which gives GGUF's tensors, and `settings` and `text` give its
//! metadata. Before a byte is written, the reader opens that outline, and `comparison` holds it against the source.

mod comparison;
mod destination;
mod settings;
mod text;

use std::collections::HashMap;
use std::io::{self, Write};

pub(crate) use self::destination::Destination;
pub(super) use self::settings::Statement;
use super::checkpoint::{Checkpoint, Stated};
use super::gguf::header::Metadata;
use super::gguf::writer::{self, TensorInfo};
use super::gguf::{self, ROPE_DIVISORS};
use super::ledger::{Content, Entry, Ledger};
use super::parallel::threads_or_all;
use super::quantize::{choose_types, converted_slabs};
use super::scope::Format;
use super::tensors::{Tensor, Tensors};
use super::{Bytes, DType, Matrix, Recipe, TargetWeights};
use crate::error::Result;

/// What a multi-token head is stored in: the type that a drafter gets at load, whatever the target has.
const MTP_TYPE: DType = DType::Q8_0;

/// A file that is ready to be written. No matrix has been read yet.
pub(crate) struct Export {
    metadata: Metadata,
    tensors: Vec<(TensorInfo, Content)>,
    /// What a user should know about the file.
    pub notes: Vec<String>,
}

impl Export {
    /// Without a `recipe`, matrices keep their floats. A model that GGUF cannot hold is refused, also from its outline.
    pub fn new(target: &TargetWeights, recipe: Option<Recipe>) -> Result<Self> {
        // This refuses a model that is quantised already, under the names that its user knows.
        choose_types(&mut target.clone(), Recipe::Q8_0)?;
        Self::plan(target, recipe).map_err(|error| error.context(format!("{} cannot be written as GGUF", target.name)))
    }

    fn plan(target: &TargetWeights, recipe: Option<Recipe>) -> Result<Self> {
        let (checkpoint, ledger) = (target.checkpoint()?, Ledger::open());
        let mtp = target.reassembled(checkpoint.clone(), &ledger)?.mtp.transpose();
        let has_mtp = mtp.map_err(|error| error.context("its MTP head"))?.is_some();
        let (mut metadata, mut notes) = (Metadata::default(), Vec::new());
        let rope_divisors = match &checkpoint.stated {
            Stated::Folder { config, named_tokens } => {
                text::state_vocabulary(&mut metadata, target, config, named_tokens)?;
                settings::state_general(&mut metadata, target);
                settings::state_network(&mut metadata, &checkpoint.shape, config, has_mtp, &mut notes)?
            }
            Stated::Gguf(own) => {
                metadata = copied(own, checkpoint)?;
                checkpoint.shape.rope_divisors.clone()
            }
        };
        if target.takes_images() && checkpoint.tensors.iter().any(|(name, _)| name.contains("visual.")) {
            notes.push("the file has no tower; for images, give the model's folder to --mmproj".into());
        }
        text::state_templates(&mut metadata, &target.text);
        rope_divisors.iter().for_each(|divisors| ledger.values(ROPE_DIVISORS, &[divisors.len()], divisors));

        let mut entries = ledger.into_entries();
        if checkpoint.format() == Format::HuggingFace {
            entries.iter_mut().for_each(Entry::apply_order);
        }
        let mut written = gguf::assemble(target.name.clone(), &metadata, outline(&entries))?.target()?;
        comparison::ensure_same_network(target, &written)?;
        let types = types(&mut written, recipe)?;
        metadata.section("general").set("file_type", file_type(recipe, written.embedding.dtype));
        metadata.section("general").set("quantization_version", 2_u32);
        let tensor = |Entry { name, shape, content, .. }| {
            (TensorInfo { dtype: types.get(&name).copied().unwrap_or(DType::F32), name, shape }, content)
        };
        Ok(Self { metadata, tensors: entries.into_iter().map(tensor).collect(), notes })
    }

    /// Holds one slab of one matrix in memory at a time. `progress` gets the bytes done and the bytes in all.
    pub(super) fn write(
        self,
        out: &mut impl Write,
        threads: Option<usize>,
        progress: &dyn Fn(u64, u64),
    ) -> io::Result<()> {
        let table: Vec<&TensorInfo> = self.tensors.iter().map(|(info, _)| info).collect();
        writer::header(out, &self.metadata, &table)?;
        let (mut done, total) = (0, table.iter().map(|info| info.bytes() as u64).sum());
        let threads = threads_or_all(threads);
        for (info, content) in self.tensors {
            let mut put = |bytes: Vec<u8>| {
                done += bytes.len() as u64;
                out.write_all(&bytes).inspect(|()| progress(done, total))
            };
            match content {
                Content::Values(values) => put(float_bytes(&values))?,
                Content::Matrices(stack) => {
                    stack.iter().flat_map(|matrix| converted_slabs(matrix, info.dtype, threads)).try_for_each(put)?
                }
            }
            writer::pad(out, info.bytes())?;
        }
        Ok(())
    }
}

/// A GGUF source's metadata, without what describes only its container.
fn copied(own: &Metadata, checkpoint: &Checkpoint) -> Result<Metadata> {
    let key = format!("{}.nextn_predict_layers", checkpoint.shape.family.name);
    own.settings("").only(&key, &[0.into(), 1.into()])?;
    let mut metadata = own.clone();
    metadata.remove(|key| key.starts_with("split.") || key == "general.alignment");
    Ok(metadata)
}

fn float_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// The tensors before any recipe, of which the matrices have no bytes. Those with scales beside them become F32.
fn outline(entries: &[Entry]) -> Tensors {
    let mut tensors = Tensors::default();
    for Entry { name, shape, content, .. } in entries {
        let content = match content {
            Content::Values(values) => (DType::F32, float_bytes(values).into()),
            Content::Matrices(stack) => {
                let dtype = if stack[0].scales.is_empty() { stack[0].dtype } else { DType::F32 };
                (dtype, Bytes::with_only(Vec::new(), dtype.row_bytes(shape.iter().product())))
            }
        };
        tensors.set(name, Tensor { shape: shape.clone(), content: Ok(content) });
    }
    tensors
}

/// The type of each matrix, by its name in `written`. Routers are not among them: llama.cpp has those in F32.
fn types(written: &mut TargetWeights, recipe: Option<Recipe>) -> Result<HashMap<String, DType>> {
    let mtp = written.mtp.take().transpose()?;
    let layers = written.layers.iter().chain(mtp.iter().map(|mtp| &mtp.layer));
    let routers: Vec<&Matrix> = layers.filter_map(|layer| layer.ffn.experts()).flat_map(|it| it.routers()).collect();
    let is_router = |matrix: &&Matrix| routers.iter().any(|router| router.name == matrix.name);
    let mut types = HashMap::new();
    for matrix in written.matrices().into_iter().filter(|matrix| !is_router(matrix)) {
        types.insert(matrix.name.clone(), matrix.dtype);
    }
    for matrix in mtp.iter().flat_map(|mtp| mtp.matrices()).filter(|matrix| !is_router(matrix)) {
        types.insert(matrix.name.clone(), if recipe.is_some() { MTP_TYPE } else { matrix.dtype });
    }
    if let Some(recipe) = recipe {
        types.extend(choose_types(written, recipe)?.into_iter().map(|(matrix, dtype)| (matrix.name.clone(), dtype)));
    }
    Ok(types)
}

/// llama.cpp's number for a file's mix of types.
fn file_type(recipe: Option<Recipe>, floats: DType) -> u32 {
    match (recipe, floats) {
        (Some(Recipe::Q4_K_M), _) => 15,
        (Some(Recipe::Q8_0), _) => 7,
        (None, DType::BF16) => 32,
        (None, DType::F16) => 1,
        (None, _) => 0,
    }
}
