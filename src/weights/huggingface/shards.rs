//! Safetensors files, and the index that joins them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};

use super::{INDEX, WEIGHTS};
use crate::error::{Result, ensure, error};
use crate::weights::files::{self, Folder, ensure_complete};
use crate::weights::tensors::{OtherType, Tensor, Tensors};
use crate::weights::{Bytes, DType, limits};

#[derive(serde::Deserialize)]
struct Index {
    weight_map: Entries<String>,
}

/// The files that hold a model's tensors.
pub(in crate::weights) struct Shards {
    pub files: BTreeSet<String>,
    /// Each tensor's file, where an index gives it.
    homes: BTreeMap<String, String>,
}

impl Shards {
    /// Follows the folder's index, unless it has none or `given` is a file outside it.
    pub fn find(folder: &Folder, given: Option<&str>) -> Result<Self> {
        let indexed = folder.read(INDEX, |bytes| Self::from_index(&bytes))?;
        if let Some(shards) = indexed.filter(|shards| given.is_none_or(|given| shards.files.contains(given))) {
            return Ok(shards);
        }
        let file = given.unwrap_or(WEIGHTS);
        let is_shard = file.contains("-of-") && !file.contains("-of-00001");
        ensure!(!is_shard, Load, "it is one of several shards, and no {INDEX} lists it");
        Ok(Self { files: [file.into()].into(), homes: BTreeMap::new() })
    }

    fn from_index(bytes: &[u8]) -> Result<Self> {
        let homes = files::parse_json::<Index>(&files::text(bytes, limits::TABLE_BYTES)?)?.weight_map.0;
        let files: BTreeSet<&String> = homes.values().collect();
        ensure!(files.len() <= limits::FILES, Load, "it names more than {} shards", limits::FILES);
        match files.iter().find(|file| !files::is_plain_name(file)) {
            Some(file) => Err(error!(Load, "it names the shard {file}, which is not in the model's folder")),
            None => Ok(Self { files: files.into_iter().cloned().collect(), homes }),
        }
    }

    pub fn read(&self, folder: &Folder) -> Result<Tensors> {
        let mut tensors = Tensors::default();
        for file in &self.files {
            let found = folder.read(file, |bytes| {
                // Where shards repeat a tensor, the index decides.
                (parse(&bytes)?.into_iter())
                    .filter(|(name, _)| self.homes.get(name).is_none_or(|home| home == file))
                    .try_for_each(|(name, tensor)| tensors.insert(name, tensor))
            })?;
            ensure!(found.is_some() || !self.homes.is_empty(), Load, "the folder has neither {file} nor {INDEX}");
            ensure!(found.is_some(), Load, "the shard {file} is missing");
        }
        tensors.ensure_checkpoint_scales()?;
        Ok(tensors)
    }
}

/// The length of the header that `start` begins with, or `None` if more bytes are needed to tell.
/// A header that is refused ends with the bytes that show its fault.
#[cfg(feature = "hub")]
pub(in crate::weights) fn header_len(start: &[u8]) -> Option<usize> {
    let len = u64::from_le_bytes(*start.first_chunk()?);
    let is_valid = *start.get(8)? == b'{' && (1..=limits::TABLE_BYTES as u64).contains(&len);
    Some(8 + if is_valid { len as usize } else { 1 })
}

/// The tensors of one file.
pub(in crate::weights) fn parse(file: &Bytes) -> Result<Vec<(String, Tensor)>> {
    ensure_complete(file.len(), 9)?;
    ensure!(file[8] == b'{', Load, "it is not a safetensors file");
    let (len, limit) = (u64::from_le_bytes(std::array::from_fn(|index| file[index])), limits::TABLE_BYTES);
    ensure!(len <= limit as u64, Load, "its header has {len} bytes, and the limit is {limit}");
    let start = 8 + len as usize;
    ensure_complete(file.len(), start)?;

    let damaged = |cause: &dyn fmt::Display| error!(Load, "its header is damaged: {cause}");
    let entries: Entries<TensorInfo> = serde_json::from_slice(&file[8..start]).map_err(|cause| damaged(&cause))?;
    let mut entries: Vec<_> = entries.0.into_iter().collect();
    entries.sort_by_key(|(_, info)| info.data_offsets);
    if let Some((name, info)) = entries.iter().find(|(_, info)| info.shape.len() > limits::DIMENSIONS) {
        return Err(error!(Load, "the tensor {name} has {} dimensions", info.shape.len()));
    }
    // The crate checks that the tensors have the sizes of their shapes, and lie without gap or overlap.
    let table = Metadata::new(None, entries.clone()).map_err(|cause| damaged(&cause))?;
    let end = start.saturating_add(table.data_len());
    ensure_complete(file.len(), end)?;
    ensure!(file.len() == end, Load, "it has {} bytes after its last tensor", file.len() - end);

    let tensor = |TensorInfo { dtype, shape, data_offsets: (from, to) }| {
        let dtype = match dtype {
            Dtype::F32 => Ok(DType::F32),
            Dtype::F16 => Ok(DType::F16),
            Dtype::BF16 => Ok(DType::BF16),
            Dtype::F8_E4M3 => Ok(DType::FP8),
            other => Err(other.to_string()),
        };
        let data = file.slice(start + from..start + to);
        Tensor { shape, content: dtype.map(|dtype| (dtype, data.clone())).map_err(|name| OtherType { name, data }) }
    };
    Ok(entries.into_iter().map(|(name, info)| (name, tensor(info))).collect())
}

/// A JSON object with an entry per tensor. Limits and repeated names are checked while it is read.
struct Entries<T>(BTreeMap<String, T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Entries<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(BTreeMap::new()))
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Entries<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object with an entry per tensor")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            let refuse = |fault: String| Err(de::Error::custom(fault));
            match self.0.len() {
                _ if name == "__metadata__" => _ = map.next_value::<de::IgnoredAny>()?,
                _ if name.len() > limits::TENSOR_NAME => {
                    return refuse(format!("a tensor's name has more than {} bytes", limits::TENSOR_NAME));
                }
                count @ limits::TENSORS => return refuse(format!("there are more than {count} tensors")),
                _ if self.0.contains_key(&name) => return refuse(format!("the tensor {name} appears twice")),
                _ => _ = self.0.insert(name, map.next_value()?),
            }
        }
        Ok(self)
    }
}
