//! Making GGUF metadata, with the type that llama.cpp insists on for each value.

use super::header::{ARRAY, Metadata, STRING};
use crate::weights::settings::Settings;

pub(in crate::weights) trait Field {
    /// The type's id in GGUF.
    const KIND: u32;

    fn put(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($type:ty = $kind:literal),+) => {$(
        impl Field for $type {
            const KIND: u32 = $kind;

            fn put(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )+};
}
numbers!(u32 = 4, i32 = 5, f32 = 6, u64 = 10);

/// Sizes and counts have 32 bits, which the reader's limits keep them within.
impl Field for usize {
    const KIND: u32 = u32::KIND;

    fn put(&self, out: &mut Vec<u8>) {
        u32::try_from(*self).unwrap_or(u32::MAX).put(out);
    }
}

impl Field for bool {
    const KIND: u32 = 7;

    fn put(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Field for &str {
    const KIND: u32 = STRING;

    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u64).put(out);
        out.extend_from_slice(self.as_bytes());
    }
}

impl Field for String {
    const KIND: u32 = STRING;

    fn put(&self, out: &mut Vec<u8>) {
        self.as_str().put(out);
    }
}

impl<T: Field> Field for &[T] {
    const KIND: u32 = ARRAY;

    fn put(&self, out: &mut Vec<u8>) {
        T::KIND.put(out);
        (self.len() as u64).put(out);
        self.iter().for_each(|entry| entry.put(out));
    }
}

/// The keys with one prefix.
pub(in crate::weights) struct Section<'a> {
    metadata: &'a mut Metadata,
    prefix: String,
}

impl Metadata {
    pub fn section(&mut self, prefix: &str) -> Section<'_> {
        Section { metadata: self, prefix: format!("{prefix}.") }
    }

    pub fn remove(&mut self, is_unwanted: impl Fn(&str) -> bool) {
        self.0.retain(|key, _| !is_unwanted(key));
    }
}

impl Section<'_> {
    pub fn set<T: Field>(&mut self, key: &str, value: T) {
        let mut bytes = T::KIND.to_le_bytes().to_vec();
        value.put(&mut bytes);
        self.metadata.0.insert(format!("{}{key}", self.prefix), bytes.into());
    }

    pub fn set_some<T: Field>(&mut self, key: &str, value: Option<T>) {
        value.into_iter().for_each(|value| self.set(key, value));
    }

    /// One number where all layers have the same, and otherwise a list.
    pub fn set_by_layer(&mut self, key: &str, sizes: impl Iterator<Item = usize>) {
        let sizes: Vec<i32> = sizes.map(|size| size as i32).collect();
        match sizes.first().filter(|&first| sizes.iter().all(|size| size == first)) {
            Some(&size) => self.set(key, size as u32),
            None => self.set(key, &sizes[..]),
        }
    }

    pub fn settings(&self) -> Settings<'_> {
        self.metadata.settings(&self.prefix)
    }
}
