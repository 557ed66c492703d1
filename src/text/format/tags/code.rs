//! Follows Markdown's inline code and fences, in which a model quotes markup without meaning it.
//!
//! Models leave backticks unpaired, so the rules lean towards finding an opener stray where CommonMark would pair it
//! with the opener of the next piece of code.

const FENCE_MARKS: usize = 3;

/// What became of the code that was open.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    Closed,
    StraySpan,
    StrayFence,
}

/// Backticks or tildes in a row.
#[derive(Clone, Copy)]
struct Run {
    mark: char,
    length: usize,
    starts_line: bool,
    follows_space: bool,
}

#[derive(Clone, Copy, Default)]
enum Open {
    #[default]
    Nothing,
    /// A span ends with its line, or its paragraph once it holds a call. A long opener with at most a language after
    /// it becomes a fence there.
    Span {
        opener: Run,
        may_be_fence: bool,
        holds_call: bool,
    },
    Fence(Run),
}

#[derive(Clone, Default)]
pub(super) struct Code {
    open: Open,
    /// The marks that the text so far ends with. The next character decides what they do.
    run: Option<Run>,
    line_has_text: bool,
    follows_text: bool,
}

impl Code {
    pub fn is_open(&self) -> bool {
        !matches!(self.open, Open::Nothing)
    }

    pub fn is_in_fence(&self) -> bool {
        matches!(self.open, Open::Fence(_))
    }

    /// A call has gone by unseen, so that the backticks in its arguments close nothing.
    pub fn skip_call(&mut self) {
        if let Open::Span { holds_call, .. } = &mut self.open {
            *holds_call = true;
        }
    }

    pub fn push(&mut self, c: char) -> Option<Ending> {
        let ending = self.run.take_if(|run| run.mark != c).and_then(|run| self.end_run(run, c));
        if matches!(c, '`' | '~') {
            let (starts_line, follows_space) = (!self.line_has_text, !self.follows_text);
            self.run.get_or_insert(Run { mark: c, length: 0, starts_line, follows_space }).length += 1;
        }
        let ending = ending.or(self.continue_span(c));
        self.follows_text = !c.is_whitespace();
        // A fence may stand in a block quote.
        self.line_has_text = c != '\n' && (self.line_has_text || self.follows_text && c != '>');
        ending
    }

    fn continue_span(&mut self, c: char) -> Option<Ending> {
        let Open::Span { opener, may_be_fence, holds_call } = &mut self.open else { return None };
        match c {
            '\n' if *may_be_fence => self.open = Open::Fence(*opener),
            '\n' if !*holds_call || !self.line_has_text => {
                self.open = Open::Nothing;
                return Some(Ending::StraySpan);
            }
            ' ' => *may_be_fence &= opener.starts_line,
            _ => {}
        }
        None
    }

    fn end_run(&mut self, run: Run, next: char) -> Option<Ending> {
        let is_long = run.length >= FENCE_MARKS;
        let opened = match run.mark {
            '`' => Open::Span { opener: run, may_be_fence: is_long, holds_call: false },
            _ if is_long && run.starts_line => Open::Fence(run),
            _ => return None,
        };
        let (open, ending) = match self.open {
            Open::Nothing => (opened, None),
            Open::Span { opener, .. } if (run.mark, run.length) == (opener.mark, opener.length) => {
                let opens_another = run.follows_space && !next.is_whitespace() && run.length == 1;
                if opens_another { (opened, Some(Ending::StraySpan)) } else { (Open::Nothing, Some(Ending::Closed)) }
            }
            Open::Span { .. } if is_long && run.starts_line => (opened, Some(Ending::StraySpan)),
            Open::Fence(opener) if run.mark == opener.mark && run.length >= opener.length => match next {
                _ if run.starts_line && next.is_alphanumeric() => (opened, Some(Ending::StrayFence)),
                _ if run.starts_line || matches!(next, '\n' | '\r') => (Open::Nothing, Some(Ending::Closed)),
                _ => return None,
            },
            _ => return None,
        };
        self.open = open;
        ending
    }
}
