//! A reply on its way to the user: its text, its logits and its figures.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use console::{Style, StyledObject};
use redraft::diagnostics::printable;
use redraft::{Event, Origin, Reply};

use super::failure::{Failure, Outcome};
use super::meter::Meter;
use super::terminal::{self, figure, milliseconds};

/// Streams one reply's text to stdout, after the progress of its prompt.
pub struct Transcript {
    meter: Meter,
    show_drafts: bool,
    /// Where the latest token came from.
    origin: Origin,
    /// Without colours, brackets mark the drafts. This is the origin that the open bracket stands for.
    bracketed: Origin,
    reasoning: bool,
    mid_line: bool,
}

fn colour(origin: Origin) -> Style {
    match origin {
        Origin::Drafted => Style::new().green(),
        Origin::Corrected => Style::new().red().underlined(),
        _ => Style::new(),
    }
}

fn brackets(origin: Origin) -> [&'static str; 2] {
    match origin {
        Origin::Drafted => ["⟦", "⟧"],
        Origin::Corrected => ["⟨", "⟩"],
        _ => ["", ""],
    }
}

/// What the marks of `--show-drafts` mean.
pub fn legend() -> String {
    let sample = |origin, meaning: &str| -> StyledObject<String> {
        let [open, close] = if console::colors_enabled() { ["", ""] } else { brackets(origin) };
        colour(origin).apply_to(format!("{open}{meaning}{close}"))
    };
    let (drafted, corrected) =
        (sample(Origin::Drafted, "drafted and accepted"), sample(Origin::Corrected, "corrected by the target"));
    format!("{drafted}, {corrected}, not drafted")
}

impl Transcript {
    pub fn new(show_drafts: bool) -> Self {
        let origin = Origin::Target;
        Self { meter: Meter::new(), show_drafts, origin, bracketed: origin, reasoning: false, mid_line: false }
    }

    pub fn show(&mut self, event: &Event) -> Outcome {
        match event {
            Event::Prefill { done, total, .. } => self.meter.prefill(*done, *total),
            Event::Token(token) if self.show_drafts => self.origin = token.origin,
            Event::Text(text) => self.write(text, false)?,
            Event::Reasoning(text) => self.write(text, true)?,
            _ => {}
        }
        Ok(())
    }

    fn write(&mut self, text: &str, reasoning: bool) -> Outcome {
        if std::mem::replace(&mut self.reasoning, reasoning) && !reasoning {
            self.finish()?;
            terminal::write("\n")?;
        }
        // A pipe or a file gets exactly what the model wrote.
        let text = if std::io::stdout().is_terminal() { printable(text) } else { text.into() };
        if text.is_empty() {
            return Ok(());
        }
        let marks = if console::colors_enabled() { String::new() } else { self.switch_brackets(self.origin) };
        let style = if reasoning { colour(self.origin).dim() } else { colour(self.origin) };
        self.mid_line = !text.ends_with('\n');
        terminal::write(&format!("{marks}{}", style.apply_to(text)))
    }

    fn switch_brackets(&mut self, origin: Origin) -> String {
        let before = std::mem::replace(&mut self.bracketed, origin);
        if before == origin { String::new() } else { [brackets(before)[1], brackets(origin)[0]].concat() }
    }

    /// Leaves the cursor at the start of a line.
    pub fn finish(&mut self) -> Outcome {
        self.meter.clear();
        let closing = self.switch_brackets(Origin::Target);
        let mid_line = std::mem::take(&mut self.mid_line) || !closing.is_empty();
        terminal::write(&(closing + if mid_line { "\n" } else { "" }))
    }
}

/// The file of `--dump-logits`.
pub struct LogitsFile {
    path: PathBuf,
    file: File,
}

impl LogitsFile {
    pub fn create(path: &Path) -> Outcome<Self> {
        Ok(Self { path: path.into(), file: File::create(path).map_err(|error| cannot_write(path, error))? })
    }

    pub fn record(&mut self, event: &Event) -> Outcome {
        let Event::Token(token) = event else { return Ok(()) };
        let bytes: Vec<u8> = token.logits.iter().flatten().flat_map(|logit| logit.to_le_bytes()).collect();
        self.file.write_all(&bytes).map_err(|error| cannot_write(&self.path, error))
    }
}

fn cannot_write(path: &Path, error: std::io::Error) -> Failure {
    Failure::Failed(format!("cannot write the logits to {}: {error}", path.display()))
}

/// Tokens per second over the decoding of these replies, one after another. A first token belongs to the prefill.
pub fn decode_speed<'a>(replies: impl IntoIterator<Item = &'a Reply>) -> f64 {
    let (mut tokens, mut seconds) = (0, 0.0);
    for reply in replies {
        tokens += reply.tokens.len().saturating_sub(1);
        seconds += reply.stats.decode_time.as_secs_f64();
    }
    tokens as f64 / seconds.max(1e-9)
}

/// The accepted drafts and the target's own token, on average.
pub fn tokens_per_round<'a>(replies: impl IntoIterator<Item = &'a Reply>) -> f64 {
    let accepted: Vec<usize> =
        replies.into_iter().flat_map(|reply| &reply.stats.rounds).map(|round| round.accepted).collect();
    1.0 + accepted.iter().sum::<usize>() as f64 / accepted.len().max(1) as f64
}

pub fn summary(reply: &Reply) -> String {
    let stats = &reply.stats;
    let cached = if stats.cached_tokens > 0 { format!(" ({} cached)", stats.cached_tokens) } else { String::new() };
    let (prompt, prefill) = (reply.prompt_ids.len(), figure(milliseconds(stats.prefill_time)));
    let images = match stats.encoded_images {
        0 => String::new(),
        1 => format!(", 1 image in {} ms", figure(milliseconds(stats.image_time))),
        count => format!(", {count} images in {} ms", figure(milliseconds(stats.image_time))),
    };
    let mut line =
        format!("prompt: {prompt} tokens{cached} in {prefill} ms{images}; reply: {} tokens", reply.tokens.len());
    if reply.tokens.len() > 1 {
        line += &format!(" at {} tok/s", figure(decode_speed([reply])));
    }
    if stats.drafted() > 0 {
        let (accepted, drafted, per_round) = (stats.accepted(), stats.drafted(), stats.tokens_per_round());
        line += &format!("; {accepted} of {drafted} drafts accepted, {per_round:.1} tokens a round");
    }
    line
}
