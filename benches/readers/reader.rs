//! The Rust side of `benches/bindings.py`, which says what a reader does.

use std::time::Instant;

use redraft::{Engine, EngineOptions, Event, Request};

fn read(engine: &Engine, request: &str) -> redraft::Result<usize> {
    let mut text = String::new();
    for event in engine.stream(Request::from_json(request)?)? {
        if let Event::Text(piece) = event? {
            text += &piece;
        }
    }
    Ok(text.len())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [model, options, request] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        println!("benches/bindings.py runs this.");
        return Ok(());
    };
    let engine = Engine::builder(model).options(EngineOptions::from_json(options)?).build()?;
    for line in std::io::stdin().lines() {
        let (count, began): (usize, _) = (line?.parse()?, Instant::now());
        let bytes: redraft::Result<usize> = std::thread::scope(|scope| {
            let threads = Vec::from_iter((0..count).map(|_| scope.spawn(|| read(&engine, request))));
            threads.into_iter().map(|thread| thread.join().expect("a reader panicked")).sum()
        });
        println!("{} {}", began.elapsed().as_secs_f64(), bytes?);
    }
    Ok(())
}
