//! Fetching one file into the cache.
//!
//! `hf-hub`'s own transfer has no timeout, and looks for the ETag on a ranged GET, where mirrors leave it out. This one
//! asks with HEAD, as the Python client does, and keeps the same layout.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use ureq::{RedirectAuthHeaders, Response};

use crate::error::{Error, Result, ensure, error};

/// How long the hub may stay silent.
pub(super) const TIMEOUT: Duration = Duration::from_secs(120);
const REDIRECTS: u32 = 5;

pub(super) struct Transfer<'a> {
    pub endpoint: &'a str,
    pub token: Option<&'a str>,
    pub url: String,
}

impl Transfer<'_> {
    /// Makes sure that `blobs` has the file, and gives its name there. `progress` gets the bytes done and in all.
    pub fn run(&self, blobs: &Path, progress: &dyn Fn(u64, u64)) -> Result<String> {
        let (etag, size) = self.describe()?;
        let (blob, partial) = (blobs.join(&etag), blobs.join(format!("{etag}.partial")));
        if blob.exists() {
            return Ok(etag);
        }
        fs::create_dir_all(blobs).map_err(unwritable)?;
        let mut file = File::options().create(true).truncate(false).write(true).open(&partial).map_err(unwritable)?;
        // A file system without locks gives another error, and is used all the same.
        let busy = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        ensure!(!busy, Load, "another program is downloading it; try again when that is done");
        if !blob.exists() {
            self.complete(&mut file, size, progress)?;
            fs::rename(partial, blob).map_err(unwritable)?;
        }
        Ok(etag)
    }

    fn call(&self, method: &str, url: &str, redirects: u32, from: u64) -> Result<Response> {
        let client = ureq::builder().try_proxy_from_env(true).timeout_read(TIMEOUT).redirects(redirects);
        let client = client.redirect_auth_headers(RedirectAuthHeaders::SameHost).build();
        let mut request = client.request(method, url).set("Accept-Encoding", "identity");
        if let Some(token) = self.token {
            request = request.set("Authorization", &format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.set("Range", &format!("bytes={from}-"));
        }
        request.call().map_err(explain)
    }

    /// The file's hash and size. The hub gives them before it redirects to its storage, which does not know them.
    fn describe(&self) -> Result<(String, u64)> {
        let mut reply = self.call("HEAD", &self.url, 0, 0)?;
        for _ in 0..REDIRECTS {
            let Some(path) = reply.header("location").filter(|location| location.starts_with('/')) else { break };
            reply = self.call("HEAD", &format!("{}{path}", origin(self.endpoint)), 0, 0)?;
        }
        let own = |name| reply.header(name).filter(|_| reply.status() == 200);
        let etag =
            reply.header("x-linked-etag").or(own("etag")).map(|it| it.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|etag| super::is_id(etag));
        let size = reply.header("x-linked-size").or(own("content-length")).and_then(|size| size.parse().ok());
        etag.map(String::from).zip(size).ok_or_else(|| error!(Load, "the hub gave no valid ETag and size for it"))
    }

    /// Adds what `file` lacks of its `size` bytes.
    fn complete(&self, file: &mut File, size: u64, progress: &dyn Fn(u64, u64)) -> Result<()> {
        let mut done = file.seek(SeekFrom::End(0)).map_err(unwritable)?;
        if done == size {
            return Ok(());
        }
        let reply = self.call("GET", &self.url, REDIRECTS, if done < size { done } else { 0 })?;
        if reply.status() != 206 {
            done = 0;
            file.set_len(0).and_then(|()| file.rewind()).map_err(unwritable)?;
        }
        let (mut body, mut buffer) = (reply.into_reader(), vec![0; 1 << 20]);
        while done < size {
            progress(done, size);
            let wanted = (size - done).min(buffer.len() as u64) as usize;
            let len = body.read(&mut buffer[..wanted]).unwrap_or(0);
            ensure!(len > 0, Load, "the download stopped at {done} of {size} bytes; the next try will resume it");
            file.write_all(&buffer[..len]).map_err(unwritable)?;
            done += len as u64;
        }
        progress(size, size);
        Ok(())
    }
}

/// A URL without its path.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
}

/// Makes `pointer` lead to the blob at `relative`, or moves the blob there where links cannot be made.
pub(super) fn link(relative: &Path, pointer: &Path) -> Result<()> {
    let folder = pointer.with_file_name("");
    fs::create_dir_all(&folder).map_err(unwritable)?;
    // A link that leads nowhere may be in the way.
    let _ = fs::remove_file(pointer);
    #[cfg(unix)]
    if std::os::unix::fs::symlink(relative, pointer).is_ok() {
        return Ok(());
    }
    fs::rename(folder.join(relative), pointer).map_err(unwritable)
}

pub(super) fn unwritable(cause: io::Error) -> Error {
    error!(Load, "the cache cannot be written (HF_HOME sets its place): {cause}")
}

pub(super) fn explain(cause: ureq::Error) -> Error {
    const TOKEN: &str = "set HF_TOKEN to the token of an account with access";
    match cause {
        ureq::Error::Status(_, reply) if reply.header("x-error-code") == Some("GatedRepo") => {
            error!(Load, "the repository is gated: accept its terms on its page, and {TOKEN}")
        }
        ureq::Error::Status(status @ (401 | 403 | 404), _) => {
            error!(Load, "it does not exist, or is private (HTTP {status}): check the name, or {TOKEN}")
        }
        ureq::Error::Status(status, _) => error!(Load, "the hub answered HTTP {status}; try again later"),
        ureq::Error::Transport(cause) => {
            // The whole error could hold a signed URL.
            let detail = std::error::Error::source(&cause).map(|source| format!(": {source}")).unwrap_or_default();
            error!(Load, "the cache has no complete copy, and the hub cannot be reached: {}{detail}", cause.kind())
        }
    }
}
