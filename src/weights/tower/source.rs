//! Finds a model's tower: in its folder, in an `mmproj` file beside it, or in its repository on the hub.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::TowerWeights;
use super::read::{self, Shape};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::weights::files::{self, Folder, file_name, folder_of};
use crate::weights::gguf::{PartName, header};
#[cfg(feature = "hub")]
use crate::weights::hub::Hub;
use crate::weights::huggingface::shards::Shards;
use crate::weights::huggingface::{CONFIG, PREPROCESSOR_CONFIG, PROCESSOR_CONFIG};
use crate::weights::opened::Progress;
use crate::weights::scope::Format;
use crate::weights::source::{about, hub_name};
use crate::weights::tensors::Tensors;
use crate::weights::{Source, TargetWeights, locate, target};

/// The types of an `mmproj` file as its name has them, best first.
const PRECISIONS: [&str; 4] = ["bf16", "f16", "f32", "q8_0"];

/// Where to look once an image comes. Making it touches no file.
#[derive(Clone)]
pub(crate) struct TowerSource {
    model: String,
    /// The model's width, if its family has a tower.
    width: Option<usize>,
    /// A file of the model's weights. A built-in model has none.
    weights: Option<(PathBuf, Format)>,
    /// The model's name on the hub, from which what is missing may be fetched.
    repository: Option<String>,
    named: Option<PathBuf>,
}

impl TowerSource {
    /// `source` is where the model came from, if anything may be downloaded from there.
    pub fn of(model: &TargetWeights, source: Option<&Source>, named: Option<&Path>) -> Self {
        let weights = model.checkpoint.as_ref().and_then(|checkpoint| {
            Some((std::path::absolute(&checkpoint.files().first()?.path).ok()?, checkpoint.format()))
        });
        let repository = if let Some(Source::Path(path)) = source { hub_name(path).map(String::from) } else { None };
        let (width, named) = (model.takes_images().then_some(model.hidden), named.map(PathBuf::from));
        Self { model: model.name.clone(), width, weights, repository, named }
    }

    /// Refuses a tower that was named and cannot serve, by its header alone. One on the hub is not looked at yet.
    pub fn check_named(&self) -> Result<()> {
        let Some(path) = &self.named else { return Ok(()) };
        self.width()?;
        match self.folder() {
            Some(folder) => self.read_folder(folder).map(drop),
            None if hub_name(path).is_some() => Ok(()),
            None => self.read_mmproj(path).map(drop),
        }
    }

    /// Whether there is a tower to be had. Nothing large is read or downloaded.
    pub fn exists(&self) -> bool {
        let fits = |path: &PathBuf| hub_name(path).is_some() || self.read_mmproj(path).is_ok();
        self.width.is_some()
            && self.folder().map_or_else(|| self.candidates().iter().any(fits), |it| self.read_folder(it).is_ok())
    }

    pub fn open(&self, progress: Progress) -> Result<TowerWeights> {
        self.width()?;
        if let Some(place @ (folder, _)) = self.folder() {
            let (config, tensors) = self.read_folder(place)?;
            let assembled = self
                .processor(folder, progress)
                .and_then(|processor| read::assemble(self.fitting(Shape::of_json(&config, &processor)?)?, tensors));
            return assembled.map_err(|error| about(&Source::Path(folder.into()), error.context("its tower")));
        }
        let mut refusal = None;
        for candidate in self.candidates() {
            let opened = fetched(&candidate, progress).and_then(|path| self.read_mmproj(&path));
            match opened {
                Ok((shape, tensors)) => {
                    tracing::info!("the tower for images is {}", candidate.display());
                    return read::assemble(shape, tensors).map_err(|error| about(&Source::Path(candidate), error));
                }
                Err(error) if error.kind() == ErrorKind::Unsupported => _ = refusal.get_or_insert(error),
                // The next one may be another model's, or a far larger download.
                Err(error) => return Err(error),
            }
        }
        Err(refusal.unwrap_or_else(|| self.lack("no mmproj file of it lies beside it")))
    }

    /// The Hugging Face folder to read, if the tower is in one, and the file of it that the model was opened by.
    fn folder(&self) -> Option<(&Path, Option<&Path>)> {
        match (&self.named, &self.weights) {
            (Some(named), _) => named.is_dir().then_some((named, None)),
            (None, Some((file, Format::HuggingFace))) => Some((folder_of(file), Some(file))),
            _ => None,
        }
    }

    fn width(&self) -> Result<usize> {
        let model = &self.model;
        self.width.ok_or_else(|| error!(Unsupported, "{model} takes no images: only Qwen3.5 and its successors do"))
    }

    fn lack(&self, cause: &str) -> crate::Error {
        error!(Unsupported, "{} takes no images without its tower, and {cause}; name one with --mmproj", self.model)
    }

    fn fitting(&self, shape: Shape) -> Result<Shape> {
        let (output, width) = (shape.output, self.width()?);
        ensure!(
            output == width,
            Unsupported,
            "it is the tower of a model of width {output}, and {} has {width}",
            self.model
        );
        Ok(shape)
    }

    fn read_mmproj(&self, path: &Path) -> Result<(Shape, Tensors)> {
        let read = || {
            let file = files::map(path)?.ok_or_else(|| error!(Load, "there is no such file"))?;
            let mut tensors = Tensors::default();
            let shape = Shape::of_gguf(&header::parse(&file, &mut tensors)?)?;
            Ok((self.fitting(shape)?, tensors))
        };
        read().map_err(|error| about(&Source::Path(path.into()), error))
    }

    /// The tower's config and tensors.
    fn read_folder(&self, (path, file): (&Path, Option<&Path>)) -> Result<(Value, Tensors)> {
        let folder = Folder::Disk(path.into());
        let tensors = Shards::find(&folder, file.map(file_name).as_deref()).and_then(|shards| shards.read(&folder));
        let mut tensors = tensors.map_err(|error| about(&Source::Path(path.into()), error))?;
        tensors.rename(target::unnested_name)?;
        let own_name = |name: &str| Some(name.trim_start_matches("model.").strip_prefix("visual.")?.to_owned());
        tensors.skip(|name| own_name(name).is_none_or(|name| name.ends_with(".inv_freq")));
        tensors.rename(own_name)?;
        let config = folder.json(CONFIG)?.map(|mut config| config["vision_config"].take());
        let config = config.filter(|config| config.is_object() && tensors.len() > 0);
        Ok((config.ok_or_else(|| self.lack(&format!("{} has none", path.display())))?, tensors))
    }

    /// The image processor's settings. A folder without any has those that are published.
    fn processor(&self, folder: &Path, progress: Progress) -> Result<Value> {
        let wanted = [PROCESSOR_CONFIG, PREPROCESSOR_CONFIG];
        let beside = self.files_in(folder).into_iter();
        for file in beside.filter(|file| hub_name(file).is_some() && wanted.contains(&&*file_name(file))) {
            fetched(&file, progress)?;
        }
        let folder = Folder::Disk(folder.into());
        let nested = folder.json(PROCESSOR_CONFIG)?.map(|mut config| config["image_processor"].take());
        Ok(nested.filter(Value::is_object).or(folder.json(PREPROCESSOR_CONFIG)?).unwrap_or_default())
    }

    /// The `mmproj` files that may be the model's, best first, each by its path or its hub name.
    fn candidates(&self) -> Vec<PathBuf> {
        let (None, Some((file, Format::Gguf))) = (&self.named, &self.weights) else {
            return self.named.iter().cloned().collect();
        };
        // Repositories keep the parts of a large model in a folder of their own, and its tower above that.
        let depth = if PartName::parse(&file_name(file)).is_some() { 2 } else { 1 };
        let in_folder = |folder: &Path| ranked(self.files_in(folder), &file_name(file), self.repository.is_some());
        file.ancestors().skip(1).take(depth).flat_map(in_folder).collect()
    }

    /// The files in a folder of the model's, and by their hub names those that its repository has there.
    fn files_in(&self, folder: &Path) -> Vec<PathBuf> {
        #[cfg(feature = "hub")]
        if let Some(name) = &self.repository {
            return Hub::from_environment().map(|hub| hub.files_in(name, folder)).unwrap_or_default();
        }
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect()
    }
}

/// The file on disk, downloaded if it has a hub name.
#[cfg_attr(not(feature = "hub"), allow(unused_variables))]
fn fetched(file: &Path, progress: Progress) -> Result<PathBuf> {
    let Some(name) = hub_name(file) else { return Ok(file.into()) };
    #[cfg(feature = "hub")]
    let path = Hub::from_environment().and_then(|hub| hub.file(name, progress));
    #[cfg(not(feature = "hub"))]
    let path = Err(error!(Load, "hub names need redraft's `hub` feature"));
    path.map_err(|error| about(&Source::Path(file.into()), error))
}

pub(in crate::weights) fn is_mmproj(file: &str) -> bool {
    let name = file_name(Path::new(file)).to_lowercase();
    name.ends_with(".gguf") && name.contains("mmproj") && !name.starts_with("._")
}

/// The towers among `files` that may be the `model`'s. Another model's tower of the same width would load and mislead,
/// so one that is named after another counts only where nothing else is there that it could belong to.
fn ranked(files: Vec<PathBuf>, model: &str, is_own_repository: bool) -> Vec<PathBuf> {
    let letters = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    let names: Vec<String> = files.iter().map(|file| file_name(file)).collect();
    let is_alone = is_own_repository || locate::gguf_models(names.iter().map(String::as_str)).len() <= 1;
    let rank = |file: PathBuf| {
        let name = Some(file_name(&file).to_lowercase()).filter(|name| is_mmproj(name))?;
        let precision = PRECISIONS.iter().position(|precision| name.contains(precision)).unwrap_or(PRECISIONS.len());
        let words = [".gguf", "mmproj", "model"].iter().chain(&PRECISIONS);
        let stem = letters(&words.fold(name, |name, word| name.replace(word, "")));
        let matched = letters(model).contains(&stem).then_some(stem.len());
        // One that is on disk comes before a better one that would have to be downloaded.
        (matched.is_some() || is_alone)
            .then(|| (std::cmp::Reverse(matched), hub_name(&file).is_some(), precision, file))
    };
    let mut towers: Vec<_> = files.into_iter().filter_map(rank).collect();
    towers.sort();
    towers.into_iter().map(|(.., file)| file).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tower_named_after_another_model_is_taken_only_where_that_is_absent() {
        let model = "Qwen3.6-27B-Q4_K_M.gguf";
        let choose = |files: &[&str]| -> Vec<String> {
            let files = files.iter().chain([&model]).map(PathBuf::from).collect();
            ranked(files, model, false).iter().map(|file| file_name(file)).collect()
        };
        let (own, other) = ("mmproj-Qwen3.6-27B-Q8_0.gguf", "Qwen3.5-27B.mmproj-f16.gguf");
        let all = ["mmproj-F32.gguf", other, "mmproj-model-f16.gguf", own, "._mmproj-F16.gguf", "Qwen3.5-27B.gguf"];
        assert_eq!(choose(&all), [own, "mmproj-model-f16.gguf", "mmproj-F32.gguf"]);
        assert_eq!(choose(&[other]), [other]);
    }
}
