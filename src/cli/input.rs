//! Prompts as people save them.

use std::io::{IsTerminal, Read};

use super::failure::{Failure, Outcome};
use super::terminal::remark;

/// Room for the longest prompt that the library takes, saved as UTF-16.
const MAX_BYTES: u64 = 8 << 20;

pub fn read_prompt() -> Outcome<String> {
    if std::io::stdin().is_terminal() {
        remark("Type the prompt, and end it with Ctrl-D on a line of its own.");
    }
    let mut bytes = Vec::new();
    let read = std::io::stdin().take(MAX_BYTES + 1).read_to_end(&mut bytes);
    read.map_err(|error| Failure::Failed(format!("cannot read the prompt: {error}")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Failure::Failed(format!("the prompt is larger than the limit of {} MiB", MAX_BYTES >> 20)));
    }
    decode(&bytes).map_err(|cause| Failure::Failed(format!("the prompt {cause}; save it as UTF-8")))
}

/// Takes UTF-8 or UTF-16, drops a byte order mark, and makes every line end in a newline alone.
fn decode(bytes: &[u8]) -> Result<String, String> {
    let text = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => return Err("is UTF-32".into()),
        [0xff, 0xfe, ..] | [1..=0xff, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0xff, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => str::from_utf8(bytes).map_err(|error| format!("is not UTF-8 at byte {}", error.valid_up_to()))?.into(),
    };
    if text.contains('\0') {
        return Err("holds a NUL character, so it is not plain text".into());
    }
    Ok(text.strip_prefix('\u{feff}').unwrap_or(&text).replace("\r\n", "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, rest) = bytes.as_chunks();
    let text = String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>());
    text.ok().filter(|_| rest.is_empty()).ok_or_else(|| "looks like UTF-16, but is damaged".into())
}
