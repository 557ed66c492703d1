//! The recurrent state, conv windows and KV cache after a rollback, byte for byte.

use super::*;
use crate::backend::PAGE;
use crate::{Draft, Drafter};

const PROMPT: [u32; 7] = [765, 332, 198, 469, 262, 466, 462];
/// The text stops where its positions fill whole pages, so that every cached row is compared.
const LIMIT: usize = 5 * PAGE + 1;

/// Has 0, 1, ... 15 drafts accepted in turn, then the same downwards, and then in jumps.
struct Scripted {
    text: Vec<u32>,
    rounds: usize,
}

fn accepted_in(round: usize) -> usize {
    match round {
        0..16 => round,
        16..32 => 31 - round,
        _ => round * 7 % 16,
    }
}

impl Drafter for Scripted {
    fn propose(&mut self, context: &[u32], draft: &mut Draft) {
        for (index, &token) in self.text[context.len()..].iter().enumerate() {
            draft.push(token ^ u32::from(index == accepted_in(self.rounds)), 1.0);
        }
        self.rounds += 1;
    }
}

/// Runs the text to its end. Returns its tokens and logits, and a digest of the state after each round by position.
fn trace(
    builder: EngineBuilder,
    config: SpeculativeConfig,
    poison: bool,
) -> (Sequence, Vec<Vec<u32>>, Vec<(usize, u64)>) {
    let task = move |decoder: &mut Decoder| {
        let mut sequence = sequence(decoder, 0, &PROMPT, LIMIT, config);
        sequence.wants_logits = true;
        let (mut logits, mut states) = (Vec::new(), Vec::new());
        if poison {
            decoder.model.poison_memory();
        }
        while sequence.tokens.len() < LIMIT {
            logits.extend(round(decoder, std::slice::from_mut(&mut sequence)));
            if poison {
                decoder.model.poison_scratch();
            }
            decoder.model.read_state(&sequence.state);
            let results = decoder.model.run(&mut decoder.devices)?;
            let mut digest = std::hash::DefaultHasher::new();
            std::hash::Hash::hash(&results.words, &mut digest);
            states.push((sequence.state.position(), std::hash::Hasher::finish(&digest)));
        }
        Ok((sequence, logits, states))
    };
    builder.build().unwrap().with_decoder(task).unwrap()
}

fn every_acceptance_count_leaves_plains_state(backend: Backend, model: &str) {
    let (plain, plain_logits, plain_states) = trace(builder(backend, model), drafts(0), false);
    assert!(plain_states.windows(2).all(|pair| pair[0].1 != pair[1].1));
    for rollback in [Rollback::Replay, Rollback::Redecode] {
        let scripted = builder(backend, model).custom_drafter(Scripted { text: plain.tokens.clone(), rounds: 0 });
        let (sequence, logits, states) = trace(scripted, SpeculativeConfig { rollback, ..drafts(15) }, true);
        assert!(logits == plain_logits, "{rollback:?}: the logits differ");
        assert!((0..34).all(|round| sequence.stats.rounds[round].accepted == accepted_in(round)));
        assert_eq!(states.last(), plain_states.last());
        for state in states {
            assert!(plain_states.contains(&state), "{rollback:?}: the state differs at position {}", state.0);
        }
    }
}

#[test]
fn on_the_cpu() {
    every_acceptance_count_leaves_plains_state(Backend::Cpu, "gguf/target-q4_k_m.gguf");
    every_acceptance_count_leaves_plains_state(Backend::Cpu, "models/hybrid");
    every_acceptance_count_leaves_plains_state(Backend::Cpu, "models/moe-fp8");
}

#[test]
fn on_vulkan() {
    every_acceptance_count_leaves_plains_state(Backend::Vulkan, "models/hybrid");
}
