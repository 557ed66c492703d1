//! Text that is safe to show.

use std::borrow::Cow;

/// Makes text from a model, a file or a user safe to write to a terminal.
///
/// Newlines and tabs stay and carriage returns are dropped. Other control characters, and those that reorder text, are
/// written out as escapes. Each character is treated alone, so a stream may be passed piece by piece.
///
/// ```
/// assert_eq!(redraft::diagnostics::printable("red\x1b[31m\r\n"), "red\\u{1b}[31m\n");
/// ```
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(acts_on_terminal) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars().filter(|&c| c != '\r') {
        if acts_on_terminal(c) { safe.extend(c.escape_unicode()) } else { safe.push(c) }
    }
    Cow::Owned(safe)
}

fn acts_on_terminal(c: char) -> bool {
    (c.is_control() && c != '\n' && c != '\t') || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
