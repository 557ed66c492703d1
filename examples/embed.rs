//! Linking the engine into a server: one engine, a clone per client, and a client that leaves early.
//!
//!     cargo run --release --example embed [MODEL [DRAFTER]]
//!
//! In async code, `stream.into_async()` gives the same events. `redraft::server::router` has ready-made HTTP routes.

use redraft::{Engine, ErrorKind, Event, Message, Request};

/// What a server does for one client, who reads `patience` bytes at most.
fn handle(engine: &Engine, question: &str, patience: usize) -> redraft::Result<String> {
    let mut sent = String::new();
    for event in engine.stream(Request::chat([Message::user(question)]).max_tokens(200))? {
        if let Event::Text(piece) = event? {
            sent += &piece;
        }
        if sent.len() >= patience {
            // Dropping the stream cancels the request and frees its slot.
            break;
        }
    }
    Ok(sent)
}

fn main() -> redraft::Result<()> {
    let mut paths = std::env::args_os().skip(1);
    let builder = paths.next().map_or_else(Engine::demo, Engine::builder);
    let engine = paths.fold(builder, |builder, drafter| builder.drafter(drafter)).slots(3).context(2048).build()?;

    let clients = [
        ("Tell a story about Ada the fox in the forest.", usize::MAX),
        ("Write the 7 times table up to 9.", usize::MAX),
        ("Tell a story about Kai the owl in the harbor.", 40),
    ];
    // The requests share each pass of the model, and each gets the bits that it would get alone.
    let threads = clients.map(|(question, patience)| {
        let engine = engine.clone();
        std::thread::spawn(move || (question, handle(&engine, question, patience)))
    });
    for thread in threads {
        match thread.join().expect("a client's thread panicked") {
            (question, Ok(answer)) => println!("> {question}\n{answer:?}\n"),
            (question, Err(error)) if error.kind() == ErrorKind::Busy => println!("> {question}\ntry again later\n"),
            (_, Err(error)) => return Err(error),
        }
    }
    engine.shutdown();
    Ok(())
}
