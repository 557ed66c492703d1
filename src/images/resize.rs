//! Resizes as transformers' image processors do, through torchvision: bicubic and antialiased, in 8 bits.

use fast_image_resize::images::TypedImage;
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};

use crate::error::{Result, error};

/// Sizes are width and height.
pub(super) fn bicubic(rgb: Vec<u8>, from: (u32, u32), to: (u32, u32)) -> Result<Vec<u8>> {
    // Each pass rounds, and left to itself the crate would begin with the vertical one.
    let between = (to.0, from.1);
    one_pass(one_pass(rgb, from, between)?, between, to)
}

fn one_pass(mut rgb: Vec<u8>, from: (u32, u32), to: (u32, u32)) -> Result<Vec<u8>> {
    if from == to {
        return Ok(rgb);
    }
    let failed = |error: &dyn std::error::Error| error!(Internal, "the image cannot be resized: {error}");
    let mut resized = vec![0; 3 * to.0 as usize * to.1 as usize];
    // A source of the same type as the target halves the kernels that are compiled.
    let source = TypedImage::<U8x3>::from_buffer(from.0, from.1, &mut rgb).map_err(|error| failed(&error))?;
    let mut target = TypedImage::<U8x3>::from_buffer(to.0, to.1, &mut resized).map_err(|error| failed(&error))?;
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::CatmullRom));
    Resizer::new().resize_typed(&source, &mut target, &options).map_err(|error| failed(&error))?;
    Ok(resized)
}
