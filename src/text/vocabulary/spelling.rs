//! How a vocabulary writes the bytes of its tokens.

/// SentencePiece's sign for a space.
pub(super) const SPACE: &str = "▁";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spelling {
    /// GPT-2's: visible Latin-1 stands for itself, and the other 68 bytes follow from U+0100.
    Bytes,
    /// SentencePiece's: text with [`SPACE`], and a token such as `<0x0A>` for each byte.
    Pieces,
}

impl Spelling {
    pub fn bytes(self, token: &str) -> Vec<u8> {
        match self {
            Self::Bytes => token.chars().map(gpt2_byte).collect::<Option<_>>().unwrap_or_else(|| token.into()),
            Self::Pieces => fallback_byte(token).map_or_else(|| token.replace(SPACE, " ").into(), |byte| vec![byte]),
        }
    }
}

fn gpt2_byte(c: char) -> Option<u8> {
    match u32::from(c) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}

fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
