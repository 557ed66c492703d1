//! Finding the fastest draft length for a pair, a device and a kind of prompt. The text is the same at every length.
//!
//!     cargo run --release --example tune_draft_len [MODEL DRAFTER]

use redraft::{DraftLen, Engine, Message, Request, SpeculativeConfig};

fn main() -> redraft::Result<()> {
    let mut paths = std::env::args_os().skip(1);
    let builder = paths.next().map_or_else(Engine::demo, Engine::builder);
    let engine = paths.fold(builder, |builder, drafter| builder.drafter(drafter)).context(1024).build()?;
    // Without the cache, `auto` cannot copy the reply from an earlier run.
    let request =
        Request::chat([Message::user("Tell a story about Ada the fox in the forest.")]).max_tokens(200).cache(false);

    let fixed = [0, 1, 3, 7, 11, 15].into_iter().filter(|&drafts| drafts <= engine.info().max_drafts);
    println!("length       tok/s  per round  draft ms  verify ms  accepted by position, %");
    for draft_len in fixed.map(DraftLen::Fixed).chain([DraftLen::Auto]) {
        let reply =
            engine.generate(request.clone().speculation(SpeculativeConfig { draft_len, ..Default::default() }))?;
        let stats = &reply.stats;
        // The first token comes from the prefill.
        let speed = (reply.tokens.len() - 1) as f64 / stats.decode_time.as_secs_f64();
        let shares: Vec<String> =
            stats.acceptance_by_position().iter().map(|share| format!("{:.0}", 100.0 * share)).collect();
        println!(
            "{:<10}{speed:>8.1}{:>11.1}{:>10}{:>11}  {}",
            format!("{draft_len:?}"),
            stats.tokens_per_round(),
            stats.draft_time.as_millis(),
            stats.verify_time.as_millis(),
            shares.join(" "),
        );
    }
    Ok(())
}
