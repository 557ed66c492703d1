//! The IQ2 and IQ3 types, which store a sign for each weight, and for each run of weights the index of its magnitudes.
//! The IQ1 types have an index of values -1, 0 and 1, and a sign for a run or more, which moves them all by an eighth.
//!
//! Also the regrouping of their sign bits that both backends' kernels read.

use super::DType;

/// Written by `fixtures/make/codebooks.py`.
static ENTRIES: [u32; 4608] = {
    let bytes = include_bytes!("codebooks.bin").as_chunks::<4>().0;
    let (mut entries, mut index) = ([0; 4608], 0);
    while index < entries.len() {
        entries[index] = u32::from_le_bytes(bytes[index]);
        index += 1;
    }
    entries
};

#[derive(Clone, Copy)]
pub(crate) struct Codebook {
    /// Each gives the levels of a run: the first four in the low nibbles of its bytes, and any more in the high ones.
    pub entries: &'static [u32],
    /// The weights of a run: 4 or 8.
    pub run: usize,
    /// By level. For IQ1 they are the distances from -1, in eighths.
    pub magnitudes: [u8; 8],
}

impl Codebook {
    pub const fn of(dtype: DType) -> Option<Self> {
        const THREE_LEVELS: [u8; 8] = [8, 25, 43, 0, 0, 0, 0, 0];
        let (first, count, run, magnitudes) = match dtype {
            DType::IQ2_XXS => (0, 256, 8, THREE_LEVELS),
            DType::IQ2_XS => (256, 512, 8, THREE_LEVELS),
            DType::IQ2_S => (768, 1024, 8, THREE_LEVELS),
            DType::IQ3_XXS => (1792, 256, 4, [4, 12, 20, 28, 36, 44, 52, 62]),
            DType::IQ3_S => (2048, 512, 4, [1, 3, 5, 7, 9, 11, 13, 15]),
            DType::IQ1_S | DType::IQ1_M => (2560, 2048, 8, [0, 8, 16, 0, 0, 0, 0, 0]),
            _ => return None,
        };
        Some(Self { entries: ENTRIES.split_at(first).1.split_at(count).0, run, magnitudes })
    }

    /// The magnitude of weight `place` in the run of an entry.
    pub fn magnitude(&self, entry: usize, place: usize) -> u8 {
        self.magnitudes[(self.entries[entry] >> (place % 4 * 8 + place / 4 * 4) & 7) as usize]
    }
}

/// Moves the signs of 32 weights to the places of their levels: that of weight `8 * run + 4 * half + byte` goes to bit
/// `run + 4 * half` of that byte.
pub(crate) fn regroup_signs(signs: u32) -> u32 {
    // The product moves four neighbouring bits to the bottom of four bytes.
    let four = |word: u32| (((signs >> (4 * word) & 15) * 0x0020_4081) & 0x0101_0101) << (word / 2 + word % 2 * 4);
    (0..8).map(four).sum()
}

/// Regroups four runs of seven signs under four other bits, which stay on top. There the eighth signs belong, and
/// each of those makes the count in its run even.
pub(crate) fn regroup_seven_signs(word: u32) -> u32 {
    regroup_signs((0..4).map(|run| (word >> (7 * run) & 127) << (8 * run)).sum()) | word & 0xf000_0000
}

/// From 32 weights of IQ2_XS, four bytes of indices, and a word of [`regroup_seven_signs`] with their ninth bits on top.
pub(crate) fn regroup_iq2_xs(words: [u32; 2]) -> [u32; 2] {
    let (mut indices, mut rest) = (0, 0);
    for run in 0..4 {
        let field = words[run / 2] >> (run % 2 * 16) & 0xffff;
        indices |= (field & 0xff) << (8 * run);
        rest |= (field >> 9) << (7 * run) | (field >> 8 & 1) << (28 + run);
    }
    [indices, regroup_seven_signs(rest)]
}

/// The bits of IQ1_M's f16 factor, which are the top four of each of its four fields of scales.
pub(crate) fn iq1_m_factor(scales: [u16; 4]) -> u16 {
    (0..4).map(|index| scales[index] >> 12 << (4 * index)).sum()
}
