//! A file of quantised matrices.
//!
//! It has a signature, the length of a JSON [`Label`], that label, the matrices one after the other, and a checksum
//! for each. A checksum covers the label's key too, so no matrix can pass for one of another model or place.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::thread;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::weights::quantize::converted_slabs;
use crate::weights::stamp::Stamp;
use crate::weights::{Bytes, DType, FP8_BLOCK, Matrix, limits};

const SIGNATURE: &[u8; 8] = b"REDRAFTQ";
/// A checksum is a sum over runs of this many rows, so that slabs and threads can each add their own.
const RUN_ROWS: usize = FP8_BLOCK;
/// A thread is started for no fewer bytes than this, and memory has no bandwidth for more threads than that.
const THREAD_BYTES: usize = 1 << 20;
const MOST_THREADS: usize = 8;

#[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) struct Label {
    /// A hash of all that the matrices' bytes follow from.
    pub key: String,
    pub quantizer: u64,
    pub model: String,
    pub recipe: String,
    pub adapter: Option<String>,
    pub sources: Vec<(String, Stamp)>,
}

impl Label {
    pub fn read(path: &Path) -> Option<Self> {
        // Opening a pipe would wait for ever.
        let (mut file, mut start) = (path.is_file().then(|| File::open(path).ok())??, [0; 12]);
        file.read_exact(&mut start).ok()?;
        let len = u32::from_le_bytes(start.strip_prefix(SIGNATURE)?.try_into().ok()?);
        let mut json = Vec::new();
        file.take(u64::from(len).min(limits::CONFIG_BYTES as u64)).read_to_end(&mut json).ok()?;
        serde_json::from_slice(&json).ok()
    }

    fn header(&self) -> Vec<u8> {
        let json = serde_json::json!(self).to_string();
        [SIGNATURE, &(json.len() as u32).to_le_bytes()[..], json.as_bytes()].concat()
    }
}

/// What a file must hold.
pub(super) struct Contents {
    pub path: PathBuf,
    pub label: Label,
    /// Each matrix as it is in the model, and the type that it gets.
    pub matrices: Vec<(Matrix, DType)>,
    pub threads: usize,
}

/// Each matrix of a file, with the checksum that it should have.
pub(super) type Stored = Vec<(Bytes, u64)>;

impl Contents {
    fn lengths(&self) -> impl Iterator<Item = usize> {
        self.matrices.iter().map(|(matrix, dtype)| matrix.rows * dtype.row_bytes(matrix.cols))
    }

    pub fn file_bytes(&self) -> usize {
        self.label.header().len() + self.lengths().map(|len| len + size_of::<u64>()).sum::<usize>()
    }

    /// Maps a file, if it has this label and the right length. No matrix is read.
    pub fn open(&self, file: &File) -> Option<Stored> {
        let (bytes, header) = (Bytes::map(file, &self.path).ok()?, self.label.header());
        if bytes.len() != self.file_bytes() || !bytes.starts_with(&header) {
            return None;
        }
        let (mut end, checksums) = (header.len(), bytes[bytes.len() - 8 * self.matrices.len()..].as_chunks().0);
        let matrix = |(len, &checksum)| {
            end += len;
            (bytes.slice(end - len..end), u64::from_le_bytes(checksum))
        };
        Some(self.lengths().zip(checksums).map(matrix).collect())
    }

    /// Quantises a slab at a time. `progress` gets the bytes done and the bytes in all.
    pub fn write(&self, file: &File, progress: &dyn Fn(u64, u64)) -> io::Result<()> {
        let (mut out, mut checksums) = (BufWriter::new(file), Vec::new());
        let (mut done, total) = (0, self.lengths().sum::<usize>() as u64);
        out.write_all(&self.label.header())?;
        for (index, (matrix, dtype)) in self.matrices.iter().enumerate() {
            let (mut offset, mut checksum) = (0, 0_u64);
            for slab in converted_slabs(matrix, *dtype, self.threads) {
                out.write_all(&slab)?;
                checksum = checksum.wrapping_add(self.sum_of_runs(index, offset, &slab));
                offset += slab.len();
                done += slab.len() as u64;
                progress(done, total);
            }
            checksums.extend(checksum.to_le_bytes());
        }
        out.write_all(&checksums)?;
        out.flush()
    }

    /// The checksum of the matrix with this index, if it has these bytes.
    pub fn checksum(&self, index: usize, bytes: &[u8]) -> u64 {
        let threads = self.threads.min(bytes.len() / THREAD_BYTES).clamp(1, MOST_THREADS);
        let share = bytes.len().div_ceil(threads).next_multiple_of(self.run_bytes(index));
        let sum = |start: usize| self.sum_of_runs(index, start, &bytes[start..bytes.len().min(start + share)]);
        thread::scope(|scope| {
            let start_thread = |start| (start, thread::Builder::new().spawn_scoped(scope, move || sum(start)));
            let others: Vec<_> = (share..bytes.len()).step_by(share).map(start_thread).collect();
            others.into_iter().fold(sum(0), |total, (start, thread)| {
                total.wrapping_add(thread.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(|| sum(start)))
            })
        })
    }

    fn run_bytes(&self, index: usize) -> usize {
        let (matrix, dtype) = &self.matrices[index];
        RUN_ROWS * dtype.row_bytes(matrix.cols)
    }

    /// `bytes` lie at `offset` in their matrix, where a run begins.
    fn sum_of_runs(&self, index: usize, offset: usize, bytes: &[u8]) -> u64 {
        let (seed, run_bytes) = (xxh3_64_with_seed(self.label.key.as_bytes(), index as u64), self.run_bytes(index));
        let runs = bytes.chunks(run_bytes).zip((offset / run_bytes) as u64..);
        runs.fold(0, |sum, (run, place)| sum.wrapping_add(xxh3_64_with_seed(run, seed.wrapping_add(place))))
    }
}
