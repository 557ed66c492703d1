//! Compiles a request's rules with `llguidance`, while only its caller waits.

mod calls;
mod cost;
mod deadline;
mod expansion;
mod guide;
mod lark;
mod lexicon;
mod loosen;
mod parser;
mod pattern;
mod refusal;
mod schema;
mod skeleton;
mod source;

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;

use super::rules::{is_strict, name_of};
use super::{Compiled, Guide, Rules, Setting};
use crate::Result;
use crate::error::{ensure, error};
use crate::text::{Binding, Text};
use guide::ReplyGuide;
use lexicon::Lexicon;
use source::{Built, GrammarSource};

/// For whatever the other limits miss. `llguidance` cannot be interrupted, so few such compilations may run on.
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_ABANDONED: usize = 2;
/// `llguidance` follows references and nested rules by recursion. Only the part that is used takes memory.
const STACK_BYTES: usize = 128 << 20;
/// Compiled grammars wait in the queue. The large ones share a bound, and keep no small one out.
const SMALL_GRAMMAR_BYTES: usize = 2 << 20;
const MAX_LARGE_GRAMMARS_BYTES: usize = 256 << 20;

pub(crate) struct Compiler {
    text: Arc<Text>,
    vocabulary: usize,
    /// A large vocabulary takes most of a second to index, so that waits for the first constraint.
    lexicon: OnceLock<Result<Arc<Lexicon>>>,
    abandoned: Mutex<Vec<JoinHandle<()>>>,
    /// With their bytes.
    large_grammars: Mutex<Vec<(Weak<ReplyGuide>, usize)>>,
}

impl Compiler {
    pub fn new(text: Arc<Text>, vocabulary: usize) -> Self {
        Self {
            text,
            vocabulary,
            lexicon: OnceLock::new(),
            abandoned: Mutex::default(),
            large_grammars: Mutex::default(),
        }
    }

    pub fn compile(&self, rules: &Rules, setting: Setting) -> Result<Compiled> {
        let lexicon = self.lexicon.get_or_init(|| Lexicon::new(self.text.clone(), self.vocabulary).map(Arc::new));
        let (lexicon, tools) = (lexicon.clone()?, setting.tools);
        let source = GrammarSource { rules: rules.clone(), tools: tools.into() };
        let Built { parser, triggers, quoted, bytes } = self.build(Arc::new(source), lexicon.clone())?;
        let enforced =
            tools.iter().filter(|tool| rules.forces_a_call() || self.text.has_plain_tools() || is_strict(tool));
        let enforced = enforced.filter_map(|tool| Some(name_of(tool)?.into()));
        // Without triggers, all of the answer is bound.
        let openers =
            triggers.as_ref().map_or(vec![String::new()], |all| all.iter().map(|it| it.text.clone()).collect());
        let binding = Binding { quoted, enforced: enforced.collect(), openers, is_restricted: setting.is_restricted };
        let mut guide = ReplyGuide::new(lexicon, parser, triggers, setting.start);
        guide.allowed()?;
        let guide = Arc::new(guide);
        if bytes > SMALL_GRAMMAR_BYTES {
            self.count_large(&guide, bytes)?;
        }
        Ok(Compiled { guide, binding })
    }

    fn count_large(&self, guide: &Arc<ReplyGuide>, bytes: usize) -> Result<()> {
        let mut large = self.large_grammars.lock();
        large.retain(|(guide, _)| guide.strong_count() > 0);
        let total = bytes + large.iter().map(|(_, bytes)| bytes).sum::<usize>();
        ensure!(total <= MAX_LARGE_GRAMMARS_BYTES, Busy, "other requests' large grammars take all the room for them");
        large.push((Arc::downgrade(guide), bytes));
        Ok(())
    }

    fn build(&self, source: Arc<GrammarSource>, lexicon: Arc<Lexicon>) -> Result<Built> {
        let mut abandoned = self.abandoned.lock();
        abandoned.retain(|thread| !thread.is_finished());
        ensure!(abandoned.len() < MAX_ABANDONED, Busy, "earlier grammars are still being compiled");
        drop(abandoned);
        let ((sender, built), shared) = (channel(), source.clone());
        let work = move || drop(sender.send(shared.compile(&lexicon)));
        let thread = Builder::new().stack_size(STACK_BYTES).spawn(work);
        let thread = thread.map_err(|cause| error!(Busy, "no thread could be started for a grammar: {cause}"))?;
        match deadline::receive(&built, &thread, DEADLINE) {
            Ok(compiled) => {
                // Otherwise the stacks of threads that are still ending would pile up.
                drop(thread.join());
                compiled
            }
            Err(RecvTimeoutError::Disconnected) => Err(source.refusal("its compiler crashed")),
            Err(RecvTimeoutError::Timeout) => {
                self.abandoned.lock().push(thread);
                Err(source.refusal(format!("it takes more than {DEADLINE:?} to compile")))
            }
        }
    }
}
