//! A codebook in the forms that the instruction sets look up fastest.

const MAX_ENTRIES: usize = 2048;

#[repr(C, align(64))]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) struct Table {
    /// Each entry in 16 bits, with its upper half moved down by `shift` into the gaps of its lower half.
    pub(super) folded: [u16; MAX_ENTRIES],
    pub(super) shift: u32,
    /// The bits that entries use.
    pub(super) mask: u32,
    pub(super) entries: &'static [u32],
}

impl Table {
    /// Takes 256, 512, 1,024 or 2,048 entries, of eight 2-bit levels or four 3-bit ones.
    pub const fn new(entries: &'static [u32], run: usize) -> Self {
        assert!(matches!(entries.len(), 256 | 512 | 1024 | MAX_ENTRIES));
        let (mask, shift) = if run == 8 { (0x3333_3333, 14) } else { (0x0707_0707, 12) };
        let (mut folded, mut index) = ([0; MAX_ENTRIES], 0);
        while index < entries.len() {
            assert!(entries[index] & !mask == 0);
            folded[index] = (entries[index] & 0xffff | entries[index] >> 16 << (16 - shift)) as u16;
            index += 1;
        }
        Self { folded, shift, mask, entries }
    }

    #[inline(always)]
    pub(super) fn last(&self) -> u32 {
        self.entries.len() as u32 - 1
    }

    #[inline(always)]
    pub(super) fn entry(&self, index: u32) -> u32 {
        self.entries[(index & self.last()) as usize]
    }
}
