//! Getting at a file's bytes or text, and telling what a file that is no model really is.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Bytes, limits};
use crate::error::{Result, ensure, error};

/// A model's folder, on disk, on the hub or built in.
pub(super) enum Folder<'a> {
    Disk(PathBuf),
    #[cfg_attr(not(feature = "hub"), expect(dead_code))]
    Remote(&'a dyn Fn(&str) -> Result<Option<Bytes>>),
    #[cfg(any(test, feature = "demo"))]
    Memory(Vec<(&'static str, Bytes)>),
}

impl Folder<'_> {
    /// Runs `parse` on a file, if it is there, and names the file in any error.
    pub fn read<T>(&self, name: &str, parse: impl FnOnce(Bytes) -> Result<T>) -> Result<Option<T>> {
        let bytes = match self {
            Self::Disk(folder) => map(&folder.join(name)),
            Self::Remote(fetch) => fetch(name),
            #[cfg(any(test, feature = "demo"))]
            Self::Memory(files) => Ok(files.iter().find(|file| file.0 == name).map(|file| file.1.clone())),
        };
        bytes.and_then(|bytes| bytes.map(parse).transpose()).map_err(|error| error.context(name))
    }

    /// A small JSON object.
    pub fn json(&self, name: &str) -> Result<Option<Value>> {
        self.read(name, |bytes| {
            let value: Value = parse_json(&text(&bytes, limits::CONFIG_BYTES)?)?;
            ensure!(value.is_object(), Load, "it is not a JSON object");
            Ok(value)
        })
    }
}

/// Maps a file, or gives `None` if there is none.
pub(super) fn map(path: &Path) -> Result<Option<Bytes>> {
    let unreadable = |cause: std::io::Error| error!(Load, "it cannot be read: {cause}").caused_by(cause);
    match fs::metadata(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            ensure!(!path.is_symlink(), Load, "it is a link to a file that does not exist");
            return Ok(None);
        }
        // Opening a pipe would wait for ever.
        found => {
            ensure!(found.map_err(unreadable)?.is_file(), Load, "it is not a regular file");
        }
    }
    let bytes = File::open(path).and_then(|file| Bytes::map(&file, path)).map_err(unreadable)?;
    refuse_impostor(&bytes)?;
    Ok(Some(bytes))
}

/// Recognises what failed downloads leave in place of a file.
fn refuse_impostor(bytes: &[u8]) -> Result<()> {
    let head = &bytes[..bytes.len().min(256)];
    let start = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start().to_ascii_lowercase();
    ensure!(!head.is_empty(), Load, "the file is empty; download it again");
    ensure!(head.iter().any(|&byte| byte != 0), Load, "it starts with zeros, like an unfinished download");
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        Load,
        "it is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"
    );
    ensure!(
        !start.starts_with(b"<!doctype html") && !start.starts_with(b"<html"),
        Load,
        "it is an HTML page, not the file itself; download it with the page's download link"
    );
    Ok(())
}

/// A text file as editors save them: UTF-8, or what its byte order mark says, with any line ends.
pub(super) fn text(bytes: &[u8], limit: usize) -> Result<String> {
    ensure!(bytes.len() <= limit, Load, "it has {} bytes, and the limit is {limit}", bytes.len());
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_damaged, Load, "it is not {} text", encoding.name());
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into_owned() })
}

pub(super) fn parse_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|cause| match cause.is_eof() {
        true => error!(Load, "the JSON stops short, like a partial download").caused_by(cause),
        false => error!(Load, "the JSON is not valid: {cause}").caused_by(cause),
    })
}

/// Refuses a file of `len` bytes that should have `needed`.
pub(super) fn ensure_complete(len: usize, needed: usize) -> Result<()> {
    ensure!(len >= needed, Load, "the file is truncated, like a partial download: it has {len} of {needed} bytes");
    Ok(())
}

/// Whether joining `name` to a folder gives an entry of that folder, on every system.
pub(super) fn is_plain_name(name: &str) -> bool {
    !name.trim_matches(['.', ' ']).is_empty() && !name.contains(['/', '\\', ':', '\0'])
}

pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub(super) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
