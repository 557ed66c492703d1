//! The product of one panel of integer weights with 8-bit rows.
//!
//! Each 32 columns are decoded into registers once and applied to every row. A row's sum takes the same steps in the
//! same order whatever else is in the batch.

use super::activations::{BLOCK, Block, CENTRE, GROUP};
use super::formats::{Decoded, Format, Scaling, Tile, with_format};
use super::packed::{PANEL, TILES};
use super::simd::{Floats, LANES, Lanes, Path, Portable, Simd, Words, vectorized};
use crate::weights::DType;

/// How far ahead of the kernels the weights are fetched, in bytes.
pub(super) const PREFETCH: usize = 3584;

/// One row's results for a panel.
pub(super) type Sums = [Lanes; TILES];

/// Adds to each of `sums` the panel's product with the row whose first block is at that entry of `rows`.
pub(super) fn multiply(path: Path, dtype: DType, panel: &[u8], input: &[Block], rows: &[u32], sums: &mut [Sums]) {
    with_format!(dtype, multiply_as(path, panel, input, rows, sums));
}

fn multiply_as<T: Format>(path: Path, panel: &[u8], input: &[Block], rows: &[u32], sums: &mut [Sums]) {
    vectorized!(path, |s| multiply_on::<_, T>(s, panel, input, rows, sums));
}

#[inline(always)]
fn multiply_on<S: Simd, T: Format>(s: S, panel: &[u8], mut input: &[Block], rows: &[u32], sums: &mut [Sums]) {
    let (parts, block_bytes) = const { (T::DTYPE.block().0 / BLOCK, PANEL * T::DTYPE.block().1) };
    let paired = if S::PAIRS { rows.len() / 2 * 2 } else { 0 };
    let ((row_pairs, rows), (sum_pairs, sums)) = (rows.split_at(paired), sums.split_at_mut(paired));
    for block in panel.chunks_exact(block_bytes) {
        for part in 0..parts {
            // The first part of a block may need its last field, so the distance counts from the end.
            s.prefetch_ahead(block, block_bytes + PREFETCH + part * (block_bytes / parts), block_bytes / parts);
            let tiles = [T::decode(Tile { s, block, index: 0 }, part), T::decode(Tile { s, block, index: 1 }, part)];
            if S::PAIRS {
                for ([first, second], sums) in row_pairs.as_chunks().0.iter().zip(sum_pairs.as_chunks_mut().0) {
                    apply::<S, T, 2>(s, &tiles, [&input[*first as usize], &input[*second as usize]], sums);
                }
            }
            for (row, sums) in rows.iter().zip(&mut *sums) {
                apply::<S, T, 1>(s, &tiles, [&input[*row as usize]], std::array::from_mut(sums));
            }
            input = &input[GROUP..];
        }
    }
}

/// Each of the `N` rows takes the steps that it would take alone.
#[inline(always)]
fn apply<S: Simd, T: Format, const N: usize>(s: S, tiles: &[Decoded<S>; TILES], x: [&Block; N], sums: &mut [Sums; N]) {
    for x in x {
        s.prefetch(std::ptr::from_ref(x).wrapping_add(2 * GROUP).cast());
    }
    let mut dots = [[[s.splat_word(0); 2]; TILES]; N];
    for half in 0..2 {
        for row in 0..N {
            for tile in 0..TILES {
                let start = match T::SCALING {
                    Scaling::Whole => dots[row][tile][0],
                    Scaling::CentredHalves => s.splat_word(x[row].centring[half] as u32),
                    Scaling::Halves => s.splat_word(0),
                };
                dots[row][tile][half] = s.dot(start, &tiles[tile].codes[half], T::BITS, &x[row].codes[half]);
            }
        }
    }
    for row in 0..N {
        let Block { scale, sum, centring, .. } = *x[row];
        for tile in 0..TILES {
            let (Decoded { scales, biases, .. }, [first, second]) = (&tiles[tile], dots[row][tile]);
            let rest = match T::SCALING {
                Scaling::Whole => biases[0] * s.splat(sum),
                Scaling::CentredHalves => first.convert() * scales[0],
                Scaling::Halves => {
                    let low = biases[0] * s.splat(-1.0 / CENTRE as f32) * s.splat_word(centring[0] as u32).convert();
                    let high = biases[1] * s.splat(-1.0 / CENTRE as f32);
                    first.convert().mul_add(scales[0], high.mul_add(s.splat_word(centring[1] as u32).convert(), low))
                }
            };
            let product = second.convert().mul_add(scales[1], rest);
            sums[row][tile] = product.mul_add(s.splat(scale), s.load(&sums[row][tile])).to_array();
        }
    }
}

/// Dequantises one of the panel's rows. It is too little work to compile for each path.
pub(super) fn extract(dtype: DType, panel: &[u8], row: usize, output: &mut [f32]) {
    let (elements, bytes) = dtype.block();
    let (index, lane) = (row / LANES, row % LANES);
    for (block, output) in panel.chunks_exact(PANEL * bytes).zip(output.chunks_exact_mut(elements)) {
        for (part, output) in output.chunks_exact_mut(BLOCK).enumerate() {
            let decoded = with_format!(dtype, decode_portably(Tile { s: Portable, block, index }, part));
            for (half, output) in output.chunks_exact_mut(BLOCK / 2).enumerate() {
                let (scale, bias) = (decoded.scales[half].to_array()[lane], decoded.biases[half].to_array()[lane]);
                let codes = decoded.codes[half].map(|word| word.to_array()[lane].to_le_bytes());
                output.iter_mut().zip(codes.as_flattened()).for_each(|(y, &code)| *y = scale * f32::from(code) + bias);
            }
        }
    }
}

#[inline(never)]
fn decode_portably<T: Format>(tile: Tile<Portable>, part: usize) -> Decoded<Portable> {
    T::decode(tile, part)
}
