//! Gives out a long call's arguments while the model writes them.
//!
//! Now and then the unfinished call is read by the parser that will read the finished one, with [`REST`] for what is
//! missing. The JSON before that is the start of the final arguments, so no format needs a second parser.

use std::sync::Arc;

use super::{Piece, Reader, Schemas};
use crate::text::ToolCall;
use crate::text::lenient::REST;

/// A shorter call comes whole, so that it can still turn out to be text.
const LONG_CALL: usize = 128;
/// A look reads all of the call, so the steps between looks grow with it, and the work stays linear.
const LEAST_STEP: usize = 8;
const STEPS_PER_LENGTH: usize = 256;
/// A look also types all arguments, on the engine's thread. The next waits until new characters have paid for that work.
const WORK_PER_CHARACTER: usize = 256;

#[derive(Clone)]
pub(super) struct CallStream {
    tools: Option<Arc<Schemas>>,
    /// The name of the call that has been begun, and the arguments that have been given out.
    begun: Option<(String, String)>,
    /// The call's length at the last look, and the work that that took.
    seen: usize,
    work: usize,
}

impl CallStream {
    pub fn new(tools: Option<Arc<Schemas>>) -> Self {
        Self { tools, begun: None, seen: 0, work: 0 }
    }

    /// Passes on what the reader has `found`, and adds what is new of the call that it is in.
    pub fn follow(&mut self, reader: &dyn Reader, found: Vec<Piece>, pieces: &mut Vec<Piece>) {
        for piece in found {
            self.end_with(&piece, pieces);
            pieces.push(piece);
        }
        let length = reader.call_length();
        if length < self.seen {
            (self.seen, self.work) = (0, 0);
        }
        let step = LEAST_STEP.max(length / STEPS_PER_LENGTH).max(self.work / WORK_PER_CHARACTER);
        if let Some(tools) = self.tools.as_ref().filter(|_| length >= LONG_CALL.max(self.seen + step)) {
            let (call, work) = tools.metered(|tools| reader.begun_call(tools));
            (self.seen, self.work) = (length, work);
            call.into_iter().for_each(|call| self.go_on(&call, pieces));
        }
    }

    fn go_on(&mut self, call: &ToolCall, pieces: &mut Vec<Piece>) {
        let json = call.arguments_json();
        let Some(certain) = certain_start(&json) else { return };
        if self.begun.is_none() {
            self.begun = Some((call.name.clone(), String::new()));
            pieces.push(Piece::CallBegun(call.name.clone()));
        }
        self.give_out(&call.name, certain, pieces);
    }

    /// A reader finds nothing while it is in a call, so its next piece is what has become of that.
    fn end_with(&mut self, piece: &Piece, pieces: &mut Vec<Piece>) {
        if self.begun.is_some() {
            let is_whole =
                matches!(piece, Piece::ToolCall(call) if self.give_out(&call.name, &call.arguments_json(), pieces));
            pieces.extend((!is_whole).then_some(Piece::CallAbandoned));
            self.begun = None;
        }
    }

    /// Gives out what `arguments` add to the call that has been begun. `false` if they do not go on from it.
    fn give_out(&mut self, name: &str, arguments: &str, pieces: &mut Vec<Piece>) -> bool {
        let Some((_, given)) = self.begun.as_mut().filter(|(begun, _)| begun == name) else { return false };
        let Some(more) = arguments.strip_prefix(&**given) else { return false };
        *given += more;
        pieces.extend((!more.is_empty()).then(|| Piece::CallArguments(more.into())));
        true
    }
}

fn certain_start(json: &str) -> Option<&str> {
    let start = &json[..json.find(REST)?];
    // Where the rest is a whole string, something else may come in its place, or nothing.
    Some(match start.strip_suffix('"').filter(|before| !before.ends_with('\\')) {
        Some(before) => before.strip_suffix(',').unwrap_or(before),
        None => start,
    })
}
