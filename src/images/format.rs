//! Tells a picture's format from its first bytes.

use crate::error::{Result, error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    Png,
    Jpeg,
    WebP,
    Gif,
}

impl Format {
    pub fn of(bytes: &[u8]) -> Result<Self> {
        let wanted = "PNG, JPEG, WebP or GIF";
        match bytes {
            [0x89, b'P', b'N', b'G', ..] => Ok(Self::Png),
            [0xff, 0xd8, 0xff, ..] => Ok(Self::Jpeg),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Ok(Self::WebP),
            [b'G', b'I', b'F', b'8', ..] => Ok(Self::Gif),
            [] => Err(error!(InvalidInput, "the image is empty")),
            _ => Err(match other_format(bytes) {
                Some(name) => error!(InvalidInput, "the image is {name}, which is not read; convert it to {wanted}"),
                None => error!(InvalidInput, "the image is not {wanted}"),
            }),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Png => "PNG",
            Self::Jpeg => "JPEG",
            Self::WebP => "WebP",
            Self::Gif => "GIF",
        }
    }
}

/// What else people take for a picture.
fn other_format(bytes: &[u8]) -> Option<&'static str> {
    let head = &bytes[..bytes.len().min(1024)];
    let has = |part: &[u8]| head.windows(part.len()).any(|window| window == part);
    Some(match head {
        [_, _, _, _, b'f', b't', b'y', b'p', ..] if has(b"avif") || has(b"avis") => "AVIF",
        [_, _, _, _, b'f', b't', b'y', b'p', ..] if has(b"heic") || has(b"heix") || has(b"mif1") => "HEIC",
        [_, _, _, _, b'f', b't', b'y', b'p', ..] | [0x1a, 0x45, 0xdf, 0xa3, ..] => "a video",
        [0xff, 0x0a, ..] | [_, _, _, _, b'J', b'X', b'L', b' ', ..] => "JPEG XL",
        [b'I', b'I', 42, 0, ..] | [b'M', b'M', 0, 42, ..] => "TIFF or a camera's raw file",
        [b'B', b'M', _, _, _, _, 0, 0, 0, 0, ..] => "BMP",
        [b'%', b'P', b'D', b'F', ..] => "PDF",
        _ if has(b"<html") || has(b"<!DOCTYPE html") => "a web page",
        _ if has(b"<svg") => "SVG",
        _ => return None,
    })
}
