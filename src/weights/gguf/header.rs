//! The GGUF container: metadata and the tensor table. Values stay in the file until they are asked for.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::error::{Result, ensure, error};
use crate::weights::files::ensure_complete;
use crate::weights::settings::Settings;
use crate::weights::tensors::{OtherType, Tensor, Tensors};
use crate::weights::{Bytes, DType, limits};

pub(in crate::weights) const STRING: u32 = 8;
pub(in crate::weights) const ARRAY: u32 = 9;

/// ggml's tensor types by id. The gaps are ids that were withdrawn, and ggml calls FP8 `F8_E4M3`.
pub(in crate::weights) const TYPE_NAMES: [&str; 44] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K",
    "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64",
    "F64", "IQ1_M", "BF16", "", "", "", "TQ1_0", "TQ2_0", "", "", "", "MXFP4", "NVFP4", "Q1_0", "Q2_0", "FP8",
];

/// Each key's value as it lies in the file, from its type on. All have been walked once, so they are whole.
#[derive(Clone, Default)]
pub(in crate::weights) struct Metadata(pub(super) BTreeMap<String, Bytes>);

impl Metadata {
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn values(&self) -> impl Iterator<Item = &Bytes> {
        self.0.values()
    }

    pub fn settings(&self, prefix: &str) -> Settings<'_> {
        Settings::new(prefix, |key| {
            let mut reader = Reader::new(self.0.get(key)?);
            reader.u32().and_then(|kind| reader.setting(kind)).ok()
        })
    }

    /// The length of an array.
    pub fn len_of(&self, key: &str) -> Option<usize> {
        Some(self.array(key).ok()??.2)
    }

    fn array(&self, key: &str) -> Result<Option<(Reader<'_>, u32, usize)>> {
        let Some(mut reader) = self.0.get(key).map(|bytes| Reader::new(bytes)) else { return Ok(None) };
        ensure!(reader.u32()? == ARRAY, Load, "the setting {key} is not a list");
        let (kind, len) = reader.array_start()?;
        Ok(Some((reader, kind, len)))
    }

    /// An array of any length, such as the vocabulary. `entry` reads one element.
    pub fn list<T>(&self, key: &str, entry: impl Fn(Value) -> Option<T>) -> Result<Option<Vec<T>>> {
        let Some((mut reader, kind, len)) = self.array(key)? else { return Ok(None) };
        let wrong = |index| error!(Load, "entry {index} of {key} has the wrong type");
        (0..len).map(|index| entry(reader.scalar(kind)?).ok_or_else(|| wrong(index))).collect::<Result<_>>().map(Some)
    }
}

/// The length of the header that `start` begins with, or `None` if more bytes are needed to tell.
/// A header that is refused ends with the bytes that show its fault.
#[cfg(feature = "hub")]
pub(in crate::weights) fn len(start: &[u8]) -> Option<usize> {
    let file = Bytes::from(start.to_vec());
    let mut reader = Reader::new(&file);
    let _ = read_tables(&file, &mut reader);
    (reader.position <= start.len()).then_some(reader.position)
}

/// The metadata, the alignment of tensors, and their table.
fn read_tables(file: &Bytes, reader: &mut Reader) -> Result<(Metadata, usize, Vec<Entry>)> {
    reader.signature()?;
    let tensor_count = reader.length("the tensor count", limits::TENSORS)?;
    let key_count = reader.length("the metadata count", limits::GGUF_KEYS)?;

    let mut metadata = Metadata(BTreeMap::new());
    for _ in 0..key_count {
        let key = reader.text("the length of a key", limits::GGUF_KEY)?;
        let start = reader.position;
        reader.u32().and_then(|kind| reader.skip(kind, 0)).map_err(|error| error.context(format!("in {key}")))?;
        ensure!(!metadata.0.contains_key(&key), Load, "the setting {key} appears twice");
        metadata.0.insert(key, file.slice(start..reader.position));
    }
    let alignment = metadata.settings("").integer("general.alignment", 1..=1 << 30)?.unwrap_or(32);
    ensure!(alignment.is_multiple_of(8), Load, "the alignment {alignment} is not a multiple of 8");

    let entries = (0..tensor_count).map(|_| reader.entry(alignment)).collect::<Result<_>>()?;
    Ok((metadata, alignment, entries))
}

/// Reads one file, and adds its tensors to `tensors`.
pub(in crate::weights) fn parse(file: &Bytes, tensors: &mut Tensors) -> Result<Metadata> {
    let mut reader = Reader::new(file);
    let (metadata, alignment, mut entries) = read_tables(file, &mut reader)?;
    entries.sort_by_key(|entry| (entry.offset, entry.bytes));
    // Tensors that shared bytes could make a small file ask for any amount of memory.
    let mut end = 0;
    for entry in &entries {
        ensure!(entry.offset >= end, Load, "the tensor {} overlaps the one before it", entry.name);
        end = entry.offset.saturating_add(entry.bytes);
    }
    let data = reader.position.next_multiple_of(alignment);
    if !entries.is_empty() {
        ensure_complete(file.len(), data.saturating_add(end))?;
    }
    for Entry { name, shape, dtype, offset, bytes } in entries {
        let data = file.slice(data + offset..data + offset + bytes);
        let content = dtype.map(|dtype| (dtype, data.clone())).map_err(|name| OtherType { name, data });
        tensors.insert(name, Tensor { shape, content })?;
    }
    Ok(metadata)
}

/// A row of the tensor table.
struct Entry {
    name: String,
    shape: Vec<usize>,
    dtype: Result<DType, String>,
    offset: usize,
    /// 0 when the type's size is not known.
    bytes: usize,
}

struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
    entries_left: usize,
}

impl<'a> Reader<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0, entries_left: limits::GGUF_ENTRIES }
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let (start, end) = (self.position, self.position.saturating_add(len));
        ensure!(end <= limits::GGUF_HEADER, Load, "the header has more than {} bytes", limits::GGUF_HEADER);
        self.position = end;
        ensure!(end <= self.bytes.len(), Load, "the file is truncated, like a partial download: it ends in its header");
        Ok(&self.bytes[start..end])
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let bytes = self.take(N)?;
        Ok(std::array::from_fn(|index| bytes[index]))
    }

    fn u32(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn length(&mut self, what: &str, limit: usize) -> Result<usize> {
        let length = u64::from_le_bytes(self.fixed()?);
        ensure!(length <= limit as u64, Load, "{what} is {length}, and the limit is {limit}");
        Ok(length as usize)
    }

    fn text(&mut self, what: &str, limit: usize) -> Result<String> {
        let len = self.length(what, limit)?;
        Ok(String::from_utf8_lossy(self.take(len)?).into_owned())
    }

    fn signature(&mut self) -> Result<()> {
        let other = match &self.fixed()? {
            b"GGUF" => None,
            b"lmgg" | b"fmgg" | b"tjgg" => {
                Some(error!(Unsupported, "it is in the old GGML format; convert it to GGUF"))
            }
            b"PK\x03\x04" => Some(error!(Unsupported, "it is a ZIP archive or a PyTorch checkpoint, not a GGUF file")),
            _ => Some(error!(Load, "it is neither a GGUF file nor part of a Hugging Face model folder")),
        };
        if let Some(error) = other {
            return Err(error);
        }
        let version = self.u32()?;
        ensure!(!matches!(version.swap_bytes(), 1..=3), Unsupported, "big-endian GGUF files are not supported");
        ensure!(matches!(version, 2 | 3), Unsupported, "GGUF version {version} is not supported, only 2 and 3");
        Ok(())
    }

    fn array_start(&mut self) -> Result<(u32, usize)> {
        let (kind, len) = (self.u32()?, self.length("the length of a list", limits::GGUF_ENTRIES)?);
        ensure!(len <= self.entries_left, Load, "the lists have more than {} entries", limits::GGUF_ENTRIES);
        self.entries_left -= len;
        Ok((kind, len))
    }

    fn skip(&mut self, kind: u32, depth: usize) -> Result<()> {
        match kind {
            STRING => {
                self.length("the length of a string", limits::GGUF_STRING).and_then(|len| self.take(len)).map(drop)
            }
            ARRAY => {
                ensure!(depth < limits::GGUF_NESTING, Load, "lists are nested more than {depth} deep");
                let (kind, len) = self.array_start()?;
                (0..len).try_for_each(|_| self.skip(kind, depth + 1))
            }
            _ => self.scalar(kind).map(drop),
        }
    }

    fn scalar(&mut self, kind: u32) -> Result<Value> {
        // JSON has no such numbers, and a null would read as an absent setting.
        let float = |value: f64| if value.is_finite() { value.into() } else { value.to_string().into() };
        Ok(match kind {
            0 => u8::from_le_bytes(self.fixed()?).into(),
            1 => i8::from_le_bytes(self.fixed()?).into(),
            2 => u16::from_le_bytes(self.fixed()?).into(),
            3 => i16::from_le_bytes(self.fixed()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.fixed()?).into(),
            6 => float(f32::from_le_bytes(self.fixed()?).into()),
            7 => {
                let [byte] = self.fixed()?;
                ensure!(byte <= 1, Load, "a truth value is {byte}, not 0 or 1");
                (byte == 1).into()
            }
            STRING => self.text("the length of a string", limits::CONFIG_BYTES)?.into(),
            10 => u64::from_le_bytes(self.fixed()?).into(),
            11 => i64::from_le_bytes(self.fixed()?).into(),
            12 => float(f64::from_le_bytes(self.fixed()?)),
            _ => return Err(error!(Load, "a value has the unexpected type {kind}")),
        })
    }

    /// A scalar or a short, flat list. Anything else becomes a value that no setting accepts.
    fn setting(&mut self, kind: u32) -> Result<Value> {
        let value = if kind == ARRAY {
            let (kind, len) = self.array_start()?;
            (len <= limits::LAYERS).then(|| (0..len).map(|_| self.scalar(kind).ok()).collect()).flatten()
        } else {
            self.scalar(kind).ok()
        };
        Ok(value.unwrap_or_else(|| serde_json::json!({ "too large": true })))
    }

    fn entry(&mut self, alignment: usize) -> Result<Entry> {
        let name = self.text("the length of a tensor's name", limits::TENSOR_NAME)?;
        let dimensions = self.u32()? as usize;
        ensure!(dimensions <= limits::DIMENSIONS, Load, "the tensor {name} has {dimensions} dimensions");
        let mut shape =
            (0..dimensions).map(|_| self.length("a dimension", i32::MAX as usize)).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let (dtype, offset) = (tensor_type(self.u32()?), self.length("an offset", isize::MAX as usize)?);
        ensure!(offset.is_multiple_of(alignment), Load, "the tensor {name} is not aligned to {alignment} bytes");

        let (block, block_bytes) = dtype
            .as_ref()
            .map_or_else(|other| (1, OtherType::integer_bytes(other).unwrap_or(0)), |dtype| dtype.block());
        let cols = shape.last().copied().unwrap_or(1);
        ensure!(cols.is_multiple_of(block), Load, "the tensor {name} has rows of {cols}, not a multiple of {block}");
        let bytes = (shape.iter().try_fold(1, |product: usize, &size| product.checked_mul(size)))
            .and_then(|elements| (elements / block).checked_mul(block_bytes))
            .ok_or_else(|| error!(Load, "the tensor {name} has the impossible shape {shape:?}"))?;
        Ok(Entry { name, shape, dtype, offset, bytes })
    }
}

fn tensor_type(id: u32) -> Result<DType, String> {
    let name = TYPE_NAMES.get(id as usize).filter(|name| !name.is_empty()).ok_or_else(|| format!("number {id}"))?;
    DType::ALL.into_iter().find(|dtype| dtype.name() == *name).ok_or_else(|| name.to_string())
}
