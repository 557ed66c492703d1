//! Writing to stdout and stderr without panics, and without passing on anyone's control sequences.

use std::io::{ErrorKind, Write};

use console::style;
use redraft::diagnostics::printable;
use serde_json::Value;

use super::failure::{Failure, Outcome};

/// Writes to stdout at once.
pub fn write(text: &str) -> Outcome {
    let mut stdout = std::io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => Failure::ClosedPipe,
        _ => Failure::Failed(format!("cannot write to stdout: {error}")),
    })
}

/// Writes a line to stdout.
macro_rules! say {
    ($($line:tt)+) => { $crate::cli::terminal::write(&(format!($($line)+) + "\n")) };
}

/// Writes a line to stderr. If that fails, there is nobody left to tell.
macro_rules! note {
    ($($line:tt)+) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), $($line)+);
    }};
}

pub(super) use {note, say};

/// A quiet remark on stderr.
pub fn remark(text: &str) {
    note!("{}", style(printable(text)).dim().for_stderr());
}

/// Text from a file or a user, made safe for a place within a line.
pub fn inline(text: &str) -> String {
    printable(text).replace(['\n', '\t'], " ")
}

/// Writes one line of JSON. The characters that JSON allows and a terminal obeys are escaped too.
pub fn json(value: &Value) -> Outcome {
    let mut line = String::new();
    for character in value.to_string().chars() {
        if character > '~' && !printable(character.encode_utf8(&mut [0; 4])).starts_with(character) {
            line += &format!("\\u{:04x}", u32::from(character));
        } else {
            line.push(character);
        }
    }
    say!("{line}")
}

/// Writes a header and rows in columns: the first aligned left, the others right.
pub fn table(rows: &[Vec<String>]) -> Outcome {
    let width = |column: usize| rows.iter().map(|row| console::measure_text_width(&row[column])).max().unwrap_or(0);
    for (index, row) in rows.iter().enumerate() {
        let pad = |(column, cell): (usize, &String)| {
            let alignment = if column == 0 { console::Alignment::Left } else { console::Alignment::Right };
            console::pad_str(cell, width(column), alignment, None).into_owned()
        };
        let line = row.iter().enumerate().map(pad).collect::<Vec<_>>().join("  ");
        say!("{}", if index == 0 { style(line).bold() } else { style(line) })?;
    }
    Ok(())
}

/// A measurement, to three or four digits.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}

pub fn milliseconds(time: std::time::Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

impl Failure {
    /// Under `--json`, a failure too prints one object: `report` as far as it has come, and the error.
    pub fn with_json(self, json: bool, mut report: Value) -> Self {
        if let Some(message) = self.message().filter(|_| json) {
            report["error"] = message.into();
            // The first failure is the one to tell of.
            let _ = self::json(&report);
        }
        self
    }

    /// Tells the user, and gives the exit code.
    pub fn report(&self) -> u8 {
        let Some(message) = self.message() else { return 0 };
        note!("{} {}", style("error:").red().bold().for_stderr(), printable(message));
        if matches!(self, Self::Usage(_)) { 2 } else { 1 }
    }
}
