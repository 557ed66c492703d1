//! One file of a cache folder: a header with a checksum, and a payload.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::ops::RangeInclusive;
use std::time::SystemTime;

use bytemuck::{Pod, Zeroable};
use xxhash_rust::xxh3::Xxh3;

use super::folder::Folder;
use super::names::{Content, FileName, Partition};

const MAGIC: [u8; 8] = *b"redraft1";
pub(super) const HEADER_BYTES: u64 = size_of::<Header>() as u64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    checksum: [u8; 16],
    /// The start of the model's name, with zeros after it.
    label: [u8; 96],
}

impl Header {
    /// The checksum covers the file's place too, so that a file that was renamed or moved counts as damaged.
    fn new(partition: Partition, name: FileName, label: [u8; 96], payload: &[u8]) -> Self {
        let mut hasher = Xxh3::new();
        [format!("{partition}/{name}").as_bytes(), &label, payload].into_iter().for_each(|bytes| hasher.update(bytes));
        Self { magic: MAGIC, checksum: hasher.digest128().to_le_bytes(), label }
    }

    fn read(file: &mut File) -> io::Result<Self> {
        let mut header = Self::zeroed();
        file.read_exact(bytemuck::bytes_of_mut(&mut header)).map(|()| header)
    }
}

impl Folder {
    /// Writes a file whole or not at all. It is not synced: after a power cut, the checksum tells what was lost.
    pub fn write(
        &self,
        partition: Partition,
        name: FileName,
        (model, payload): (&str, &[u8]),
        used: SystemTime,
    ) -> io::Result<()> {
        let mut label = [0; 96];
        let kept = model.floor_char_boundary(label.len());
        label[..kept].copy_from_slice(&model.as_bytes()[..kept]);
        let unfinished =
            FileName { digest: RandomState::new().hash_one(name).into(), content: Content::Unfinished, ..name };
        let mut file = tempfile::Builder::new()
            .prefix(&unfinished.to_string())
            .rand_bytes(0)
            .tempfile_in(self.prepare_partition(partition)?)?;
        file.as_file_mut().write_all(bytemuck::bytes_of(&Header::new(partition, name, label, payload)))?;
        file.as_file_mut().write_all(payload)?;
        file.as_file().set_modified(used)?;
        file.persist(self.path_of(partition, name)).map(drop).map_err(Into::into)
    }

    /// A payload of so many `bytes`. A file that is damaged or cannot be read is deleted, so that it is written again.
    pub fn read<T: Pod>(&self, partition: Partition, name: FileName, bytes: RangeInclusive<u64>) -> io::Result<Vec<T>> {
        self.read_checked(partition, name, bytes).inspect_err(|_| drop(self.remove(partition, name)))
    }

    /// A file that another process has just deleted is no cause for a warning.
    pub fn warn_of_damage(&self, partition: Partition, name: FileName, cause: &io::Error) {
        if cause.kind() != io::ErrorKind::NotFound {
            tracing::warn!("the cache does without {}: {cause}", self.path_of(partition, name).display());
        }
    }

    fn read_checked<T: Pod>(
        &self,
        partition: Partition,
        name: FileName,
        bytes: RangeInclusive<u64>,
    ) -> io::Result<Vec<T>> {
        let mut file = File::open(self.path_of(partition, name))?;
        if let Some(bytes) = file.metadata()?.len().checked_sub(HEADER_BYTES).filter(|length| bytes.contains(length)) {
            let (header, mut payload) =
                (Header::read(&mut file)?, bytemuck::zeroed_vec(bytes as usize / size_of::<T>()));
            file.read_exact(bytemuck::cast_slice_mut(&mut payload))?;
            let expected = Header::new(partition, name, header.label, bytemuck::cast_slice(&payload));
            if (header.magic, header.checksum) == (expected.magic, expected.checksum) {
                return Ok(payload);
            }
        }
        Err(io::Error::other("it is damaged"))
    }

    /// The name of the model that wrote a file.
    pub fn label(&self, partition: Partition, name: FileName) -> Option<String> {
        let header = Header::read(&mut File::open(self.path_of(partition, name)).ok()?).ok()?;
        (header.magic == MAGIC).then(|| String::from_utf8_lossy(&header.label).trim_end_matches('\0').into())
    }

    /// Notes that a file is in use.
    pub fn touch(&self, partition: Partition, name: FileName, used: SystemTime) -> io::Result<()> {
        File::options().write(true).open(self.path_of(partition, name))?.set_modified(used)
    }
}
