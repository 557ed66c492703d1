//! Models held in a form that tests can change and write out again.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::fixture;
use crate::weights::gguf::header::{self, ARRAY, STRING, TYPE_NAMES};
use crate::weights::huggingface::{CONFIG, WEIGHTS, shards};
use crate::weights::tensors::{OtherType, Tensor, Tensors};
use crate::weights::{Bytes, DType};

pub const LLAMA_CPP: &str = "gguf/dflash.llamacpp.gguf";
pub const BEELLAMA: &str = "gguf/dflash.beellama-header.gguf";

/// beellama's drafter is stored without its tensors, since they are the same bytes as in llama.cpp's.
pub fn whole_file(name: &str) -> Vec<u8> {
    const LLAMA_CPP_HEADER_BYTES: usize = 2080;
    let mut bytes = fs::read(fixture(name)).unwrap();
    if name == BEELLAMA {
        bytes.extend(&whole_file(LLAMA_CPP)[LLAMA_CPP_HEADER_BYTES..]);
    }
    bytes
}

pub type Table = BTreeMap<String, Tensor>;

pub fn floats(shape: &[usize], value: f32) -> Tensor {
    let bytes = value.to_le_bytes().repeat(shape.iter().product());
    Tensor { shape: shape.into(), content: Ok((DType::F32, bytes.into())) }
}

pub fn integers(values: impl IntoIterator<Item = i64>) -> Tensor {
    let bytes: Vec<u8> = values.into_iter().flat_map(i64::to_le_bytes).collect();
    Tensor { shape: vec![bytes.len() / 8], content: Err(OtherType { name: "I64".into(), data: bytes.into() }) }
}

/// Takes tensors of one type out of a table, and gives their bytes one after the other in a new shape.
pub fn join(table: &mut Table, names: impl IntoIterator<Item = String>, shape: &[usize]) -> Tensor {
    let parts: Vec<_> = names.into_iter().map(|name| table.remove(&name).expect(&name).content.unwrap()).collect();
    let bytes: Vec<&[u8]> = parts.iter().map(|part| &part.1[..]).collect();
    Tensor { shape: shape.into(), content: Ok((parts[0].0, bytes.concat().into())) }
}

pub fn rename(table: Table, replacements: &[(&str, &str)]) -> Table {
    let rename = |name| replacements.iter().fold(name, |name: String, (old, new)| name.replace(old, new));
    table.into_iter().map(|(name, tensor)| (rename(name), tensor)).collect()
}

/// A file or folder that is deleted with this value.
pub struct Scratch {
    path: PathBuf,
    _folder: TempDir,
}

impl Scratch {
    pub fn folder() -> Self {
        let folder = TempDir::new().unwrap();
        Self { path: folder.path().into(), _folder: folder }
    }

    pub fn file(bytes: impl AsRef<[u8]>) -> Self {
        let folder = Self::folder();
        Self { path: folder.write("model.gguf", bytes), ..folder }
    }

    /// A copy of a folder of the fixtures.
    pub fn copy(name: &str) -> Self {
        let folder = Self::folder();
        folder.copy_into(name, "");
        folder
    }

    pub fn copy_into(&self, name: &str, inner: &str) -> PathBuf {
        for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            self.write(Path::new(inner).join(entry.file_name()), fs::read(entry.path()).unwrap());
        }
        self.join(inner)
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }

    pub fn write(&self, name: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    pub fn remove(self, name: &str) -> Self {
        fs::remove_file(self.join(name)).unwrap();
        self
    }

    /// Merges `patch` into `config.json`.
    pub fn config(self, patch: &Value) -> Self {
        let mut config = serde_json::from_slice(&fs::read(self.join(CONFIG)).unwrap()).unwrap();
        merge(&mut config, patch);
        self.write(CONFIG, config.to_string());
        self
    }

    pub fn table(&self) -> Table {
        shards::parse(&fs::read(self.join(WEIGHTS)).unwrap().into()).unwrap().into_iter().collect()
    }

    pub fn tensors(self, edit: impl FnOnce(&mut Table)) -> Self {
        let mut table = self.table();
        edit(&mut table);
        self.write(WEIGHTS, safetensors(&table));
        self
    }

    /// Deals the tensors out to shards, with an index.
    pub fn sharded(self, files: &[&str]) -> Self {
        let (mut tables, mut homes) = (vec![Table::new(); files.len()], Map::new());
        for (index, (name, tensor)) in self.table().into_iter().enumerate() {
            homes.insert(name.clone(), files[index % files.len()].into());
            tables[index % files.len()].insert(name, tensor);
        }
        for (file, table) in files.iter().zip(&tables) {
            self.write(file, safetensors(table));
        }
        self.write("model.safetensors.index.json", json!({"metadata": {}, "weight_map": homes}).to_string());
        self.remove(WEIGHTS)
    }
}

impl AsRef<Path> for Scratch {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

fn merge(value: &mut Value, patch: &Value) {
    match patch.as_object().filter(|_| value.is_object()) {
        Some(patch) => patch.iter().for_each(|(key, patch)| merge(&mut value[key], patch)),
        None => *value = patch.clone(),
    }
}

fn type_and_bytes(content: &Result<(DType, Bytes), OtherType>) -> (&str, &Bytes) {
    content.as_ref().map_or_else(|other| (&*other.name, &other.data), |(dtype, bytes)| (dtype.name(), bytes))
}

/// The header is not padded, so the data is usually unaligned.
pub fn safetensors(table: &Table) -> Vec<u8> {
    let (mut header, mut data) = (json!({"__metadata__": {"format": "pt"}}), Vec::new());
    for (name, Tensor { shape, content }) in table {
        let (dtype, bytes) = type_and_bytes(content);
        let dtype = if dtype == DType::FP8.name() { "F8_E4M3" } else { dtype };
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()]});
        data.extend_from_slice(bytes);
    }
    [gguf_string(&header.to_string()), data].concat()
}

pub fn gguf_string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

#[derive(Clone, Default)]
pub struct Gguf {
    pub metadata: Map<String, Value>,
    pub tensors: Table,
}

impl Gguf {
    pub fn read(name: &str) -> Self {
        let mut tensors = Tensors::default();
        let parsed = header::parse(&whole_file(name).into(), &mut tensors).unwrap();
        let value = |key| parsed.list(key, Some).map_or_else(|_| parsed.settings("").get(key).unwrap(), Value::from);
        Self { metadata: parsed.keys().map(|key| (key.into(), value(key))).collect(), tensors: tensors.into_map() }
    }

    /// Sets keys, or removes them with a null. A leading dot stands for the architecture.
    pub fn set(mut self, patch: &Value) -> Self {
        for (key, value) in patch.as_object().unwrap() {
            let architecture = self.metadata.get("general.architecture").and_then(Value::as_str);
            let key = format!("{}{key}", architecture.filter(|_| key.starts_with('.')).unwrap_or(""));
            self.metadata.insert(key, value.clone());
        }
        self.metadata.retain(|_, value| !value.is_null());
        self
    }

    pub fn tensors(mut self, edit: impl FnOnce(&mut Table)) -> Self {
        edit(&mut self.tensors);
        self
    }

    pub fn with(self, name: &str, tensor: Tensor) -> Self {
        self.tensors(|table| drop(table.insert(name.into(), tensor)))
    }

    pub fn file(&self) -> Scratch {
        Scratch::file(self.bytes())
    }

    pub fn bytes(&self) -> Vec<u8> {
        let alignment = self.metadata.get("general.alignment").and_then(Value::as_u64).unwrap_or(32) as usize;
        let (mut out, mut data) = (gguf_start(self.tensors.len() as u64, self.metadata.len() as u64), Vec::new());
        for (key, value) in &self.metadata {
            let (kind, bytes) = encode(value);
            out.extend([gguf_string(key), kind.to_le_bytes().into(), bytes].concat());
        }
        for (name, Tensor { shape, content }) in &self.tensors {
            let (kind, bytes) = type_and_bytes(content);
            let id = TYPE_NAMES.iter().position(|known| *known == kind).unwrap_or(1000);
            let dimensions: Vec<u64> = shape.iter().rev().map(|&size| size as u64).collect();
            data.resize(data.len().next_multiple_of(alignment), 0);
            out.extend(gguf_entry(name, &dimensions, id as u32, data.len() as u64));
            data.extend_from_slice(bytes);
        }
        if !data.is_empty() {
            out.resize(out.len().next_multiple_of(alignment), 0);
        }
        [out, data].concat()
    }
}

pub fn gguf_start(tensors: u64, keys: u64) -> Vec<u8> {
    [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &keys.to_le_bytes()].concat()
}

pub fn gguf_entry(name: &str, dimensions: &[u64], kind: u32, offset: u64) -> Vec<u8> {
    let sizes: Vec<u8> = dimensions.iter().flat_map(|size| size.to_le_bytes()).collect();
    let count = (dimensions.len() as u32).to_le_bytes();
    [&gguf_string(name)[..], &count, &sizes, &kind.to_le_bytes(), &offset.to_le_bytes()].concat()
}

fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (STRING, gguf_string(text)),
        Value::Array(list) => {
            let kind = list.first().map_or(0, |first| encode(first).0);
            let mut bytes = [&kind.to_le_bytes()[..], &(list.len() as u64).to_le_bytes()].concat();
            bytes.extend(list.iter().flat_map(|entry| encode(entry).1));
            (ARRAY, bytes)
        }
        _ => match value.as_i64() {
            Some(number) => (11, number.to_le_bytes().into()),
            None => (12, value.as_f64().unwrap().to_le_bytes().into()),
        },
    }
}
