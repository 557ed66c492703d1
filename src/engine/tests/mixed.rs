//! One pass that is certain to hold a prefill chunk, a plain step and verify blocks.

use super::*;

/// The logits and rounds of the listed slots' requests, run together.
fn run(engine: &Engine, slots: &'static [usize]) -> Vec<(Vec<Vec<u32>>, Vec<crate::Round>)> {
    let task = move |decoder: &mut Decoder| {
        let start = |&slot: &usize| {
            let config =
                [drafts(15), drafts(0), SpeculativeConfig { rollback: Rollback::Redecode, ..drafts(5) }, drafts(3)];
            // The last prompt takes six passes, and the others one.
            let prompt: Vec<u32> = (0..if slot == 3 { 30 } else { 5 }).map(|at| 260 + 7 * at + slot as u32).collect();
            let mut sequence = sequence(decoder, slot, &prompt, 400, config[slot]);
            (sequence.prefill_rows, sequence.wants_logits) = (5, true);
            sequence
        };
        let mut sequences: Vec<Sequence> = slots.iter().map(start).collect();
        let mut logits = vec![Vec::new(); slots.len()];
        for _ in 0..9 {
            let before: Vec<usize> = sequences.iter().map(|sequence| sequence.tokens.len()).collect();
            let mut rows = round(decoder, &mut sequences).into_iter();
            for ((own, sequence), before) in logits.iter_mut().zip(&sequences).zip(before) {
                own.extend(rows.by_ref().take(sequence.tokens.len() - before));
            }
        }
        Ok(logits.into_iter().zip(sequences.into_iter().map(|sequence| sequence.stats.rounds)).collect())
    };
    engine.with_decoder(task).unwrap()
}

fn each_gets_its_solo_logits_and_drafts(backend: Backend) {
    let builder = builder(backend, "gguf/target-q4_k_m.gguf").drafter(fixture("pair/dflash2"));
    let engine = builder.slots(4).build().unwrap();
    let together = run(&engine, &[0, 1, 2, 3]);
    assert!(together.iter().map(|(_, rounds)| (rounds.len(), rounds[0].draft.len())).eq([
        (8, 15),
        (8, 0),
        (8, 5),
        (3, 3)
    ]));
    for (slot, together) in [&[0], &[1], &[2], &[3]].into_iter().zip(together) {
        assert!(run(&engine, slot) == [together], "slot {slot:?}");
    }
}

#[test]
fn on_the_cpu() {
    each_gets_its_solo_logits_and_drafts(Backend::Cpu);
}

#[test]
fn on_vulkan() {
    each_gets_its_solo_logits_and_drafts(Backend::Vulkan);
}
