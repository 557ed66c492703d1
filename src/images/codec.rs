//! From a file's bytes to upright RGB of 8 bits, and back to PNG.

use std::io::Cursor;
use std::panic::{AssertUnwindSafe, catch_unwind};

use image::codecs::png::PngEncoder;
use image::metadata::Orientation;
use image::{
    DynamicImage, ExtendedColorType, ImageDecoder, ImageEncoder, ImageFormat, ImageReader, ImageResult, Limits,
    RgbImage,
};

use super::Format;
use crate::error::{Result, ensure, error};

/// What a decoder may allocate beside the pixels: for a colour profile, say, that inflates without end.
const MAX_EXTRA_BYTES: u64 = 16 << 20;

pub(super) fn upright_size(format: Format, bytes: &[u8]) -> Result<(u32, u32)> {
    guarded(format, || {
        let (decoder, orientation) = open(format, bytes, MAX_EXTRA_BYTES)?;
        let (width, height) = decoder.dimensions();
        use Orientation::*;
        let lies_on_side = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        Ok(if lies_on_side { (height, width) } else { (width, height) })
    })
}

/// Takes the size that the header has given.
pub(super) fn upright_rgb(format: Format, bytes: &[u8], (width, height): (u32, u32)) -> Result<Vec<u8>> {
    ensure!(format != Format::Jpeg || has_jpeg_end(bytes), InvalidInput, "the JPEG image is cut off");
    guarded(format, || {
        // A GIF's frame is decoded beside its canvas, with four bytes a pixel.
        let (decoder, orientation) = open(format, bytes, MAX_EXTRA_BYTES + 4 * u64::from(width) * u64::from(height))?;
        let mut picture = DynamicImage::ImageRgb8(over_white(DynamicImage::from_decoder(decoder)?));
        picture.apply_orientation(orientation);
        Ok(picture.into_bytes())
    })
}

pub(super) fn png((width, height): (u32, u32), rgb: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let written = PngEncoder::new(&mut bytes).write_image(rgb, width, height, ExtendedColorType::Rgb8);
    written.map_err(|error| error!(Internal, "the pixels cannot be kept as PNG: {error}"))?;
    Ok(bytes)
}

fn open(format: Format, bytes: &[u8], most_bytes: u64) -> ImageResult<(impl ImageDecoder, Orientation)> {
    let format = match format {
        Format::Png => ImageFormat::Png,
        Format::Jpeg => ImageFormat::Jpeg,
        Format::WebP => ImageFormat::WebP,
        Format::Gif => ImageFormat::Gif,
    };
    let (mut reader, mut limits) = (ImageReader::with_format(Cursor::new(bytes), format), Limits::no_limits());
    limits.max_alloc = Some(most_bytes);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    // Viewers show a picture whose EXIF is damaged as it is stored.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((decoder, orientation))
}

/// The decoder would paint what is missing grey. The end need not be the file's: phones append videos and depth maps.
fn has_jpeg_end(mut bytes: &[u8]) -> bool {
    loop {
        let skipped = match *bytes {
            [] => return false,
            [0xff, 0xd9, ..] => return true,
            // A segment with a length. It may hold a thumbnail, with an end of its own.
            [0xff, 0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => 2 + usize::from(u16::from_be_bytes([high, low])),
            _ => 1,
        };
        bytes = bytes.get(skipped..).unwrap_or_default();
    }
}

fn over_white(picture: DynamicImage) -> RgbImage {
    if !picture.color().has_alpha() {
        return picture.into_rgb8();
    }
    let picture = picture.into_rgba8();
    let mut rgb = RgbImage::new(picture.width(), picture.height());
    for (to, &[red, green, blue, alpha]) in rgb.as_chunks_mut().0.iter_mut().zip(picture.as_chunks().0) {
        let alpha = u32::from(alpha);
        *to = [red, green, blue].map(|value| ((u32::from(value) * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
    }
    rgb
}

/// The bytes are a stranger's, so even a decoder's panic is only a fault of the file.
fn guarded<T>(format: Format, read: impl FnOnce() -> ImageResult<T>) -> Result<T> {
    let cause = match catch_unwind(AssertUnwindSafe(read)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "its data is inconsistent".into(),
    };
    Err(error!(InvalidInput, "the {} image is damaged or cut off: {}", format.name(), cause.trim_end()))
}
