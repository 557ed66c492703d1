//! An adapter's folder, as a list of changes to a model's tensors.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use super::change::{Change, Floats, LowRank};
use super::config::AdapterConfig;
use crate::error::{Result, ensure, error};
use crate::weights::files::Folder;
use crate::weights::huggingface::shards;
use crate::weights::locate::ADAPTER;
use crate::weights::source::hub_name;
use crate::weights::target::{is_unused, name_in_trunk, unnested_name};
use crate::weights::tensors::Tensor;

const CONFIG: &str = ADAPTER[0];
const WEIGHTS: &str = ADAPTER[1];
const PREFIX: &str = "base_model.model.";

pub(super) struct Adapter {
    pub folder: PathBuf,
    pub config: AdapterConfig,
    /// Each with its tensor's [name in the trunk](name_in_trunk). Replacements come first, as in PEFT.
    pub changes: Vec<(String, Change)>,
    pub fingerprint: u128,
}

impl Adapter {
    /// `path` is the folder, or one of its two files.
    pub fn read(path: &Path) -> Result<Self> {
        ensure!(hub_name(path).is_none(), InvalidInput, "an adapter must be a folder on disk, not a hub name");
        ensure!(path.exists(), Load, "there is no such file or folder");
        let is_member = path.file_name().is_some_and(|name| ADAPTER.iter().any(|member| name == *member));
        ensure!(
            path.is_dir() || is_member,
            Unsupported,
            "it is not a PEFT adapter's folder, with {CONFIG} and {WEIGHTS}"
        );
        let place = if path.is_dir() { path.into() } else { path.with_file_name(".") };
        let folder = Folder::Disk(place.clone());
        let stated = folder.json(CONFIG)?.ok_or_else(|| error!(Load, "{CONFIG} is missing from the folder"))?;
        let config = AdapterConfig::read(&stated).map_err(|error| error.context(CONFIG))?;

        let mut hash = Xxh3::new();
        hash.update(stated.to_string().as_bytes());
        let tensors = folder.read(WEIGHTS, |file| {
            for start in (0..file.len()).step_by(1 << 24) {
                let part = file.slice(start..file.len().min(start + (1 << 24)));
                hash.update(&part);
                part.release();
            }
            shards::parse(&file)
        })?;
        let tensors = tensors.ok_or_else(|| match place.join(ADAPTER[2]).exists() {
            true => error!(Unsupported, "its weights are in {}, and only {WEIGHTS} is supported", ADAPTER[2]),
            false => error!(Load, "{WEIGHTS} is missing from the folder"),
        })?;
        let changes = changes(tensors, &config)?;
        ensure!(!changes.is_empty(), Load, "it changes no tensor of the text model");
        Ok(Self { folder: place.canonicalize().unwrap_or(place), config, changes, fingerprint: hash.digest128() })
    }
}

/// The name in the trunk of what PEFT calls `name`. A tower's tensor has none.
fn trunk_name(name: &str) -> Option<String> {
    let usual = unnested_name(name).unwrap_or(name.into());
    (!is_unused(&usual)).then(|| name_in_trunk(&usual).into())
}

fn changes(tensors: Vec<(String, Tensor)>, config: &AdapterConfig) -> Result<Vec<(String, Change)>> {
    let (mut changes, mut modules) = (Vec::new(), BTreeMap::<String, BTreeMap<String, Floats>>::new());
    for (saved, tensor) in tensors {
        let name = saved
            .strip_prefix(PREFIX)
            .ok_or_else(|| error!(Load, "its tensor {saved} does not start with {PREFIX}"))?;
        let Some(in_trunk) = trunk_name(&name.replace(".base_layer.", ".")) else { continue };
        let floats = Floats::checked(&saved, &tensor)?;
        match name.split_once(".lora_") {
            Some((module, part)) => _ = modules.entry(module.into()).or_default().insert(part.into(), floats),
            None => changes.push((in_trunk, Change::Replace(floats))),
        }
    }
    for (module, parts) in modules {
        for (part, update) in updates(&module, parts, config).map_err(|error| error.context(&module))? {
            changes.extend(trunk_name(&format!("{module}.{part}")).map(|name| (name, Change::Add(update))));
        }
    }
    Ok(changes)
}

/// What is added to a module's `weight`, and perhaps to its `bias`. `parts` are its tensors, by what follows `lora_`.
fn updates(
    module: &str,
    mut parts: BTreeMap<String, Floats>,
    config: &AdapterConfig,
) -> Result<Vec<(&'static str, LowRank)>> {
    let is_embedding = parts.contains_key("embedding_A");
    let mut factor = |letter: &str| {
        let part = if is_embedding { format!("embedding_{letter}") } else { format!("{letter}.weight") };
        let factor = parts.remove(&part).filter(|factor| factor.shape.len() == 2);
        factor.ok_or_else(|| error!(Load, "it has no matrix lora_{part}"))
    };
    let (down, up) = (factor("A")?, factor("B")?);
    let rank = down.shape[0];
    ensure!(up.shape[1] == rank, Load, "its factors have the shapes {:?} and {:?}", down.shape, up.shape);
    let scale = config.scale(module, rank)?;

    let magnitudes = parts.remove("magnitude_vector");
    ensure!(magnitudes.is_some() == config.uses_dora, Load, "its lora_magnitude_vector does not go with use_dora");
    ensure!(magnitudes.is_none() || !is_embedding, Unsupported, "DoRA on an embedding is not supported");
    let bias = parts.remove("B.bias");
    if let Some(part) = parts.keys().next() {
        return Err(error!(Unsupported, "the tensor lora_{part} is not supported"));
    }
    let mut all = vec![("weight", LowRank { down, up, scale, is_embedding, magnitudes })];
    all.extend(bias.map(|bias| ("bias", LowRank::of_bias(bias, scale))));
    Ok(all)
}
