//! `redraft chat`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;

use redraft::{AsyncStream, Engine, ErrorKind, Event, Message, Request};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use super::cache::CacheDirOptions;
use super::conversation::{Conversation, Next};
use super::failure::{Failure, Outcome};
use super::options::{ChatOptions, ModelOptions, ReplyOptions};
use super::terminal::{note, remark};
use super::transcript::{Transcript, legend, summary};

const HELP: &str = "Ctrl-C stops a reply. /clear starts afresh. /exit or Ctrl-D leaves. A final \\ continues a line. \
                    /help lists all commands.";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    chat: ChatOptions,
    #[command(flatten)]
    reply: ReplyOptions,
    #[command(flatten)]
    cache: CacheDirOptions,
}

pub fn run(args: Args) -> Outcome {
    let engine = args.model.load(args.cache.apply(args.model.source_for(&args.reply.drafts)))?;
    args.model.introduce_demo();
    args.reply.drafts.mention_limit(&engine);
    remark(HELP);
    if args.reply.show_drafts {
        note!("{}", legend());
    }
    let mut editor =
        DefaultEditor::new().map_err(|error| Failure::Failed(format!("cannot use the terminal: {error}")))?;
    let interrupt = Interrupt::install()?;
    let mut conversation = Conversation::new(args.chat, args.reply.drafts.speculation());
    while let Some(line) = read_turn(&mut editor)? {
        match conversation.take(line, &engine) {
            Ok(Next::Ask(request)) => {
                let request = conversation.adjust(args.reply.apply(*request));
                let answer = match answer(&engine, request, args.reply.show_drafts, &interrupt) {
                    // A damaged picture should not cost the user the conversation.
                    Err(failure)
                        if failure.message().is_some() && conversation.has_images() && engine.health().is_ok() =>
                    {
                        failure.report();
                        None
                    }
                    answer => answer?,
                };
                conversation.answered(answer);
            }
            Ok(Next::Read) => {}
            Ok(Next::Leave) => break,
            Err(failure) => _ = failure.report(),
        }
    }
    Ok(())
}

/// `None` at the end of the input.
fn read_turn(editor: &mut DefaultEditor) -> Outcome<Option<String>> {
    let mut turn = String::new();
    loop {
        match editor.readline(if turn.is_empty() { "> " } else { ". " }) {
            Ok(line) => match line.strip_suffix('\\') {
                Some(start) => turn.extend([start, "\n"]),
                None => {
                    turn += line.trim_start_matches('\u{feff}');
                    // A history in memory cannot fail.
                    let _ = editor.add_history_entry(&turn);
                    return Ok(Some(turn));
                }
            },
            Err(ReadlineError::Interrupted) => turn.clear(),
            Err(ReadlineError::Eof) => return Ok(None),
            Err(error) => return Err(Failure::Failed(format!("cannot read the input: {error}"))),
        }
    }
}

/// Shows the reply and returns it, or `None` if the question should be forgotten.
fn answer(
    engine: &Engine,
    request: Request,
    show_drafts: bool,
    interrupt: &Arc<Interrupt>,
) -> Outcome<Option<Message>> {
    let mut stream = match engine.stream(request) {
        Err(error) if error.kind() == ErrorKind::TooLong => {
            Failure::Failed(format!("{error}; /clear starts afresh, and --context sets the size")).report();
            return Ok(None);
        }
        stream => stream?.into_async(),
    };
    let (mut transcript, mut answer) = (Transcript::new(show_drafts), Message::assistant(""));
    let mut closing = "stopped".to_owned();
    let outcome = interrupt.read(&mut stream, |event| {
        transcript.show(&event)?;
        match event {
            Event::Text(text) => answer.content += &text,
            Event::Reasoning(text) => *answer.reasoning.get_or_insert_default() += &text,
            Event::Done(reply) => closing = summary(&reply),
            _ => {}
        }
        Ok(())
    });
    outcome.and(transcript.finish())?;
    remark(&(closing + "\n"));
    Ok(Some(answer).filter(|answer| !answer.content.is_empty()))
}

/// Lets Ctrl-C end the wait for a reply's next event, however long a pass takes.
struct Interrupt {
    reader: Thread,
    replying: AtomicBool,
}

impl Wake for Interrupt {
    fn wake(self: Arc<Self>) {
        self.reader.unpark();
    }
}

impl Interrupt {
    fn install() -> Outcome<Arc<Self>> {
        let interrupt = Arc::new(Self { reader: std::thread::current(), replying: AtomicBool::new(false) });
        let shared = interrupt.clone();
        let handler = move || {
            // At the prompt the editor reads Ctrl-C as a key. With no editor, it means what it always does.
            if !shared.replying.swap(false, Ordering::SeqCst) && !std::io::IsTerminal::is_terminal(&std::io::stdin()) {
                std::process::exit(130);
            }
            shared.reader.unpark();
        };
        ctrlc::set_handler(handler).map_err(|error| Failure::Failed(format!("cannot catch Ctrl-C: {error}")))?;
        Ok(interrupt)
    }

    /// Passes on the events until the stream ends or Ctrl-C is pressed.
    fn read(self: &Arc<Self>, stream: &mut AsyncStream, mut each: impl FnMut(Event) -> Outcome) -> Outcome {
        let waker = Waker::from(self.clone());
        self.replying.store(true, Ordering::SeqCst);
        while self.replying.load(Ordering::SeqCst) {
            match std::pin::pin!(stream.next_event()).poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(Some(event)) => each(event?)?,
                Poll::Ready(None) => self.replying.store(false, Ordering::SeqCst),
                Poll::Pending => std::thread::park(),
            }
        }
        Ok(())
    }
}
