//! Prompts and pictures as people save them.

use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use redraft::Image;

use super::failure::{Failure, Outcome};
use super::terminal::remark;

/// Room for the longest prompt that the library takes, saved as UTF-16.
const MAX_BYTES: u64 = 8 << 20;

pub fn read_prompt() -> Outcome<String> {
    if std::io::stdin().is_terminal() {
        let end = if cfg!(windows) { "Ctrl-Z" } else { "Ctrl-D" };
        remark(&format!("Type the prompt, and end it with {end} on a line of its own."));
    }
    let mut bytes = Vec::new();
    let read = std::io::stdin().take(MAX_BYTES + 1).read_to_end(&mut bytes);
    read.map_err(|error| Failure::Failed(format!("cannot read the prompt: {error}")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Failure::Failed(format!("the prompt is larger than the limit of {} MiB", MAX_BYTES >> 20)));
    }
    decode(&bytes).map_err(|cause| Failure::Failed(format!("the prompt {cause}; save it as UTF-8")))
}

/// Whether someone at a terminal has redirected stdin. A program that starts this one often does so and sends nothing.
pub fn is_redirected_by_hand() -> bool {
    !std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
}

/// A small text file that an option names.
pub fn read_file(path: &Path) -> Outcome<String> {
    read_file_within(path, MAX_BYTES)
}

pub fn read_file_within(path: &Path, most_bytes: u64) -> Outcome<String> {
    let (mut bytes, name) = (Vec::new(), path.display());
    let read = std::fs::File::open(path).and_then(|file| file.take(most_bytes + 1).read_to_end(&mut bytes));
    read.map_err(|error| Failure::Failed(format!("cannot read {name}: {error}")))?;
    if bytes.len() as u64 > most_bytes {
        return Err(Failure::Failed(format!("{name} is larger than the limit of {} MiB", most_bytes >> 20)));
    }
    decode(&bytes).map_err(|cause| Failure::Failed(format!("{name} {cause}; save it as UTF-8")))
}

pub fn read_image(path: &Path) -> Outcome<Image> {
    if path.to_str().is_some_and(|name| name.starts_with("http://") || name.starts_with("https://")) {
        return Err(Failure::Usage(format!("{} is not fetched; save the image, and name its file", path.display())));
    }
    Image::open(path).map_err(|error| Failure::Failed(error.to_string()))
}

/// The files on a line: one as it is typed, or several as terminals write those that are dropped on them, which is in
/// quotes, with escaped spaces, or as `file:` URLs.
pub fn dropped_paths(line: &str) -> Vec<PathBuf> {
    let path = |word: &str| {
        let in_home = word.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        let from_url = url::Url::parse(word).ok().filter(|url| url.scheme() == "file");
        in_home.or_else(|| from_url?.to_file_path().ok()).unwrap_or_else(|| word.into())
    };
    // On Windows a backslash is a part of the path.
    let quoted = if cfg!(windows) { line.replace('\\', "/") } else { line.into() };
    let words: Vec<PathBuf> = shlex::split(&quoted).iter().flatten().map(|word| path(word)).collect();
    // If the first word is no file either, the error should name all that was typed.
    let is_split = !path(line).exists() && (words.len() == 1 || words.first().is_some_and(|first| first.exists()));
    if is_split { words } else { vec![path(line)] }
}

/// Takes UTF-8 or UTF-16, drops a byte order mark, and makes every line end in a newline alone.
fn decode(bytes: &[u8]) -> Result<String, String> {
    // A byte order mark overrides this guess, which is for UTF-16 without one: its first character has a zero byte.
    let unmarked = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => return Err("is UTF-32".into()),
        [1..=0xff, 0, ..] => UTF_16LE,
        [0, 1..=0xff, ..] => UTF_16BE,
        _ => UTF_8,
    };
    match unmarked.decode(bytes) {
        (_, encoding, true) if encoding == UTF_8 => {
            Err(format!("is not UTF-8 at byte {}", Encoding::utf8_valid_up_to(bytes)))
        }
        (_, _, true) => Err("looks like UTF-16, but is damaged".into()),
        (text, ..) if text.contains('\0') => Err("holds a NUL character, so it is not plain text".into()),
        (text, ..) => Ok(text.replace("\r\n", "\n")),
    }
}
