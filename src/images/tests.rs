use std::io::Cursor;

use image::codecs::gif::GifEncoder;
use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use image::codecs::webp::WebPEncoder;
use image::{DynamicImage, ExtendedColorType as Color, Frame, ImageEncoder, ImageFormat, RgbImage, RgbaImage};

use super::*;
use crate::ErrorKind;

const FORMATS: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];

/// Squares of 8 pixels in greys, which even JPEG and GIF keep.
fn squares(greys: &[&[u8]]) -> RgbImage {
    let (width, height) = (8 * greys[0].len() as u32, 8 * greys.len() as u32);
    RgbImage::from_fn(width, height, |x, y| [greys[y as usize / 8][x as usize / 8]; 3].into())
}

fn noise(width: u32, height: u32) -> Vec<u8> {
    (0..3 * width * height).map(|at| (at.wrapping_mul(at).wrapping_mul(2_654_435_761) >> 24) as u8).collect()
}

fn file(picture: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    picture.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn with_exif(picture: &RgbImage, format: ImageFormat, exif: &[u8]) -> Vec<u8> {
    fn write(mut encoder: impl ImageEncoder, picture: &RgbImage, exif: &[u8]) {
        encoder.set_exif_metadata(exif.into()).unwrap();
        encoder.write_image(picture, picture.width(), picture.height(), Color::Rgb8).unwrap();
    }
    let mut bytes = Vec::new();
    match format {
        ImageFormat::Png => write(PngEncoder::new(&mut bytes), picture, exif),
        ImageFormat::Jpeg => write(JpegEncoder::new_with_quality(&mut bytes, 100), picture, exif),
        _ => write(WebPEncoder::new_lossless(&mut bytes), picture, exif),
    }
    bytes
}

fn pixels(bytes: Vec<u8>) -> Result<Vec<u8>> {
    let image = Image::from_bytes(bytes)?;
    image.resized_rgb(image.size().0, image.size().1)
}

fn refusal<T: std::fmt::Debug>(result: Result<T>) -> String {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    error.to_string()
}

/// A GIF whose header claims this size.
fn claiming(width: u16, height: u16) -> Vec<u8> {
    let mut bytes = file(squares(&[&[0]]), ImageFormat::Gif);
    bytes[6..10].copy_from_slice(&[width.to_le_bytes(), height.to_le_bytes()].concat());
    bytes
}

#[test]
fn every_format_gives_its_pixels() {
    let picture = squares(&[&[0, 80, 160], &[240, 40, 120]]);
    for format in FORMATS {
        let image = Image::from_bytes(file(picture.clone(), format)).unwrap();
        assert_eq!(image.size(), (24, 16));
        assert!(image.to_data_url().starts_with(&format!("data:{};base64,", format.to_mime_type())));
        assert_eq!(image.resized_rgb(24, 16).unwrap(), *picture, "{format:?}");
    }
}

#[test]
fn a_picture_is_turned_upright() {
    let stored = squares(&[&[10, 50, 90], &[130, 170, 210]]);
    let upright: [&[&[u8]]; 8] = [
        &[&[10, 50, 90], &[130, 170, 210]],
        &[&[90, 50, 10], &[210, 170, 130]],
        &[&[210, 170, 130], &[90, 50, 10]],
        &[&[130, 170, 210], &[10, 50, 90]],
        &[&[10, 130], &[50, 170], &[90, 210]],
        &[&[130, 10], &[170, 50], &[210, 90]],
        &[&[210, 90], &[170, 50], &[130, 10]],
        &[&[90, 210], &[50, 170], &[10, 130]],
    ];
    for format in [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP] {
        for (orientation, upright) in (1..).zip(upright.map(squares)) {
            let exif = [&b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0"[..], &[orientation], &[0; 7]].concat();
            let bytes = with_exif(&stored, format, &exif);
            assert_eq!(Image::from_bytes(&*bytes).unwrap().size(), upright.dimensions(), "{format:?} {orientation}");
            assert_eq!(pixels(bytes).unwrap(), *upright, "{format:?} {orientation}");
        }
        assert_eq!(pixels(with_exif(&stored, format, b"II*\0damaged")).unwrap(), *stored, "{format:?}");
    }
}

#[test]
fn transparency_grey_and_sixteen_bits_become_rgb() {
    let deep = |values: &[u16]| values.iter().flat_map(|value| value.to_ne_bytes()).collect::<Vec<u8>>();
    for (color, stored, expected) in [
        (Color::Rgba8, vec![10, 20, 30, 0, 0, 100, 200, 51], [255, 255, 255, 204, 224, 244]),
        (Color::L8, vec![7, 200], [7, 7, 7, 200, 200, 200]),
        (Color::La8, vec![7, 255, 0, 102], [7, 7, 7, 153, 153, 153]),
        (Color::L16, deep(&[0x1234, 0xffff]), [0x12, 0x12, 0x12, 255, 255, 255]),
        (Color::Rgb16, deep(&[0, 0x0101, 0x8080, 0xfe00, 0x00ff, 0x4000]), [0, 1, 128, 253, 1, 64]),
        (Color::Rgba16, deep(&[0, 0, 0, 0, 0x0101, 0x0202, 0x0303, 0xffff]), [255, 255, 255, 1, 2, 3]),
    ] {
        let mut bytes = Vec::new();
        PngEncoder::new(&mut bytes).write_image(&stored, 2, 1, color).unwrap();
        assert_eq!(pixels(bytes).unwrap(), expected, "{color:?}");
    }
}

#[test]
fn an_animation_is_its_first_frame() {
    let frame = |first: [u8; 4]| Frame::new(RgbaImage::from_raw(2, 1, [first, [0; 4]].concat()).unwrap());
    let mut bytes = Vec::new();
    GifEncoder::new(&mut bytes).encode_frames([frame([200, 0, 0, 255]), frame([0, 0, 200, 255])]).unwrap();
    assert_eq!(pixels(bytes).unwrap(), [200, 0, 0, 255, 255, 255]);
}

/// The hashes are those of `torch.nn.functional.interpolate(mode="bicubic", antialias=True)` on the same bytes, which
/// is what torchvision's `resize` calls.
#[test]
fn resizing_equals_torch_to_the_byte() {
    for ((width, height), to, expected) in [
        ((101, 67), (96, 64), "f81e4c17ac6e6cca"),
        ((33, 47), (128, 160), "51d5a154ee67135e"),
        ((300, 210), (64, 32), "738fba375607bcc4"),
        ((64, 90), (64, 96), "a454ac1c1eeb0c9a"),
        ((3, 1), (96, 32), "71e666bbe521f52a"),
    ] {
        let resized = Image::from_rgb(width, height, noise(width, height)).unwrap().resized_rgb(to.0, to.1).unwrap();
        assert_eq!(format!("{:x}", Sha256::digest(resized))[..16], *expected, "{to:?}");
    }
}

#[test]
fn other_formats_are_refused_by_name() {
    for (bytes, cause) in [
        (&b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"[..], "is HEIC"),
        (b"\0\0\0\x1cftypavif\0\0\0\0avifmif1", "is AVIF"),
        (b"\0\0\0\x14ftypqt  ", "is a video"),
        (b"<?xml version=\"1.0\"?>\n<svg>", "is SVG"),
        (b"<!DOCTYPE html><svg>", "is a web page"),
        (b"%PDF-1.7", "is PDF"),
        (b"BM\x36\0\0\0\0\0\0\0", "is BMP"),
        (b"II*\0", "is TIFF"),
        (b"Hello", "is not PNG, JPEG, WebP or GIF"),
        (b"", "is empty"),
    ] {
        assert!(refusal(Image::from_bytes(bytes)).contains(cause), "{cause}");
    }
}

#[test]
fn the_limits_are_checked_from_the_header() {
    for (width, height) in [(8160, 6144), (9248, 6936), (8192, 8192), (1600, 8), (8, 1600)] {
        assert_eq!(Image::from_bytes(claiming(width, height)).unwrap().size(), (width.into(), height.into()));
    }
    for (width, height, cause) in [(8193, 8192, "limit is 67108864"), (1601, 8, "200 times"), (8, 1601, "200 times")] {
        assert!(refusal(Image::from_bytes(claiming(width, height))).contains(cause), "{width} x {height}");
    }
    assert!(refusal(Image::from_rgb(0, 5, [])).contains("no pixels"));
    assert!(refusal(Image::from_rgb(u32::MAX, u32::MAX, [])).contains("limit"));
    assert!(refusal(Image::from_rgb(2, 2, [0; 16])).contains("12 bytes, not 16"));

    assert!(refusal(Image::from_bytes(vec![0; Image::MAX_BYTES + 1])).contains("64 MiB"));
    let large = tempfile::NamedTempFile::new().unwrap();
    large.as_file().set_len(Image::MAX_BYTES as u64 + 1).unwrap();
    assert!(refusal(Image::open(large.path())).contains("64 MiB"));
}

#[test]
fn a_frame_far_larger_than_its_canvas_is_not_allocated() {
    let bytes = b"GIF89a\x01\0\x01\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\xff\xff\xff\xff\0\x02\x02D\x01\0;";
    assert!(refusal(pixels(bytes.into())).contains("limit"));
}

#[test]
fn a_file_that_is_cut_off_is_an_error() {
    let picture = RgbImage::from_raw(32, 16, noise(32, 16)).unwrap();
    let has_thumbnail = with_exif(&picture, ImageFormat::Jpeg, &file(squares(&[&[0]]), ImageFormat::Jpeg));
    for bytes in FORMATS.map(|format| file(picture.clone(), format)).into_iter().chain([has_thumbnail]) {
        for end in (12..bytes.len() - 32).step_by(61) {
            assert!(refusal(pixels(bytes[..end].into())).contains("cut off"), "{end} of {}", bytes.len());
        }
        let with_trailer = [&bytes[..], b"a motion photo's video"].concat();
        assert_eq!(pixels(with_trailer).unwrap(), pixels(bytes).unwrap());
    }
}

#[test]
fn a_data_url_is_read_as_clients_write_it() {
    let mut bytes = file(squares(&[&[0]]), ImageFormat::Gif);
    bytes.resize(bytes.len().next_multiple_of(3) + 1, 0);
    let image = Image::from_bytes(bytes).unwrap();
    let url = image.to_data_url();
    let text = url.split_once(',').unwrap().1;
    assert!(text.ends_with('='));
    for url in [
        format!("data:image/jpg;base64,{text}"),
        format!(" DATA:;charset=utf-8;BASE64,{}", text.trim_end_matches('=')),
        format!("data:image/gif;base64,{}\r\n{}\n", &text[..9], &text[9..]),
    ] {
        assert_eq!(Image::from_data_url(&url).unwrap(), image, "{url}");
    }
    for (url, cause) in [
        ("https://example.com/a.png", "no URL is fetched"),
        ("a.png", "no file is opened"),
        ("data:image/svg+xml,<svg>", "must be in base64"),
        ("data:image/png;base64,b'AAAA'", "base64 is not valid"),
        ("data:image/png;base64,", "is empty"),
    ] {
        assert!(refusal(Image::from_data_url(url)).contains(cause), "{url}");
    }
    assert_eq!(serde_json::to_value(&image).unwrap(), url);
    assert_eq!(serde_json::from_value::<Image>(url.into()).unwrap(), image);
}

#[test]
fn a_file_is_known_by_its_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let (path, bytes) = (folder.path().join("photo.jpg"), file(squares(&[&[0]]), ImageFormat::Png));
    assert!(refusal(Image::open(&path)).contains("photo.jpg: the image cannot be read"));
    std::fs::write(&path, &bytes).unwrap();
    let image = Image::open(&path).unwrap();
    assert_eq!(image.digest()[..], Sha256::digest(&bytes)[..]);
    assert_eq!(format!("{image:?}"), format!("Image(PNG, 8 x 8, {} bytes)", bytes.len()));
    assert_ne!(image, Image::from_bytes(file(squares(&[&[1]]), ImageFormat::Png)).unwrap());
}
