//! Pictures as they arrive in files and requests, and their pixels.

#[cfg(feature = "images")]
mod codec;
mod data_url;
mod format;
#[cfg(feature = "images")]
mod resize;
#[cfg(all(test, feature = "images"))]
mod tests;

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest, Sha256};

use crate::error::{Result, ensure, error};
use format::Format;

/// A picture for a model that sees: PNG, JPEG, WebP or GIF. It goes into a [`Message`](crate::Message).
///
/// It holds the file's bytes, which its clones share. Making one reads only the header; the pixels are decoded when the
/// model first needs them, so damage further into the file fails the request. The model sees the picture upright by its
/// EXIF orientation, over white where it is transparent, and only the first frame of an animation.
///
/// Two images are equal if their bytes are. With serde, an image is a `data:` URL.
///
/// Every constructor fails with [`Unsupported`](crate::ErrorKind::Unsupported) without the Cargo feature `images`, and
/// with [`InvalidInput`](crate::ErrorKind::InvalidInput) for another format, a damaged header or a size past the limits.
///
/// ```
/// use redraft::Image;
///
/// let image = Image::from_rgb(2, 1, [255, 0, 0, 0, 0, 255])?;
/// assert_eq!(image.size(), (2, 1));
/// assert_eq!(Image::from_data_url(&image.to_data_url())?, image);
/// # Ok::<(), redraft::Error>(())
/// ```
#[derive(Clone)]
pub struct Image(Arc<File>);

struct File {
    bytes: Vec<u8>,
    format: Format,
    size: (u32, u32),
    digest: [u8; 32],
}

impl Image {
    /// The most bytes in an image's file.
    pub const MAX_BYTES: usize = 64 << 20;
    /// The most pixels. A photo of 64 megapixels has fewer.
    pub const MAX_PIXELS: u64 = 1 << 26;
    /// How many times its shorter side an image's longer side may be.
    pub const MAX_ASPECT_RATIO: u32 = 200;
    /// The most images in all messages of a request.
    pub const MAX_PER_REQUEST: usize = 256;

    /// From the bytes of a file, which alone decide its format.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        check_feature()?;
        let bytes = bytes.into();
        check_bytes(bytes.len() as u64)?;
        Self::new(bytes)
    }

    /// From a file, whatever its name ends in.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        check_feature()?;
        let path = path.as_ref();
        read(path).and_then(Self::from_bytes).map_err(|error| error.context(path.display()))
    }

    /// From a URL such as `data:image/png;base64,iVBOR...`. No other kind of URL is followed.
    pub fn from_data_url(url: &str) -> Result<Self> {
        check_feature()?;
        Self::from_base64(data_url::payload(url)?)
    }

    /// From a file's bytes in base64, which may have line breaks and need not be padded.
    pub fn from_base64(text: &str) -> Result<Self> {
        check_feature()?;
        Self::from_bytes(data_url::decode(text)?)
    }

    /// From rows of pixels, from the top left, with a byte each for red, green and blue. They are kept as a PNG file.
    pub fn from_rgb(width: u32, height: u32, pixels: impl AsRef<[u8]>) -> Result<Self> {
        check_feature()?;
        check_size((width, height))?;
        let (pixels, needed) = (pixels.as_ref(), 3 * width as usize * height as usize);
        let given = pixels.len();
        ensure!(given == needed, InvalidInput, "{width} x {height} pixels of RGB are {needed} bytes, not {given}");
        Self::new(codec::png((width, height), pixels)?)
    }

    fn new(bytes: Vec<u8>) -> Result<Self> {
        let format = Format::of(&bytes)?;
        let size = codec::upright_size(format, &bytes)?;
        check_size(size)?;
        Ok(Self(Arc::new(File { digest: Sha256::digest(&bytes).into(), bytes, format, size })))
    }

    /// The width and the height in pixels, when it is upright.
    pub fn size(&self) -> (u32, u32) {
        self.0.size
    }

    /// The file as a `data:` URL.
    pub fn to_data_url(&self) -> String {
        data_url::encode(self.0.format, &self.0.bytes)
    }

    /// The SHA-256 of the file.
    pub(crate) fn digest(&self) -> [u8; 32] {
        self.0.digest
    }

    /// Decodes the picture and resizes it, to upright rows of RGB.
    pub(crate) fn resized_rgb(&self, width: u32, height: u32) -> Result<Vec<u8>> {
        let File { bytes, format, size, .. } = &*self.0;
        resize::bicubic(codec::upright_rgb(*format, bytes, *size)?, *size, (width, height))
    }
}

fn check_feature() -> Result<()> {
    ensure!(cfg!(feature = "images"), Unsupported, "this build takes no images: it lacks the Cargo feature `images`");
    Ok(())
}

fn check_bytes(bytes: u64) -> Result<()> {
    let most = Image::MAX_BYTES;
    ensure!(bytes <= most as u64, InvalidInput, "the image is larger than the limit of {} MiB", most >> 20);
    Ok(())
}

fn check_size((width, height): (u32, u32)) -> Result<()> {
    let (short, long) = (u64::from(width.min(height)), u64::from(width.max(height)));
    let (most, ratio) = (Image::MAX_PIXELS, u64::from(Image::MAX_ASPECT_RATIO));
    ensure!(short > 0, InvalidInput, "the image has no pixels: it is {width} x {height}");
    ensure!(short * long <= most, InvalidInput, "the image has {width} x {height} pixels; the limit is {most} in all");
    ensure!(
        long <= short * ratio,
        InvalidInput,
        "the image has {width} x {height} pixels; one side may be at most {ratio} times the other"
    );
    Ok(())
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let unreadable = |error| error!(InvalidInput, "the image cannot be read: {error}").caused_by(error);
    let (file, mut bytes) = (std::fs::File::open(path).map_err(unreadable)?, Vec::new());
    check_bytes(file.metadata().map_err(unreadable)?.len())?;
    // A pipe has no length to check.
    file.take(Image::MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    Ok(bytes)
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.digest() == other.digest()
    }
}

impl Eq for Image {}

impl std::fmt::Debug for Image {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let File { bytes, format, size: (width, height), .. } = &*self.0;
        write!(f, "Image({}, {width} x {height}, {} bytes)", format.name(), bytes.len())
    }
}

impl Serialize for Image {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_data_url())
    }
}

impl<'de> Deserialize<'de> for Image {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_data_url(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

#[cfg(not(feature = "images"))]
use absent::{self as codec, self as resize};

/// Stands in for the decoders in a build without them, where no image can be made.
#[cfg(not(feature = "images"))]
mod absent {
    use super::{Format, Result, check_feature};

    pub fn upright_size(_: Format, _: &[u8]) -> Result<(u32, u32)> {
        check_feature().map(|()| (0, 0))
    }

    pub fn upright_rgb(_: Format, _: &[u8], _: (u32, u32)) -> Result<Vec<u8>> {
        check_feature().map(|()| Vec::new())
    }

    pub fn png(_: (u32, u32), _: &[u8]) -> Result<Vec<u8>> {
        check_feature().map(|()| Vec::new())
    }

    pub fn bicubic(_: Vec<u8>, _: (u32, u32), _: (u32, u32)) -> Result<Vec<u8>> {
        check_feature().map(|()| Vec::new())
    }
}
