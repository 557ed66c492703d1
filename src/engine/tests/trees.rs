//! Random trees through whole models: every node against its path as a chain, and the memory after every path.

use super::*;
use crate::backend::{MAX_TREE_ROWS, PAGE, mix};
use crate::model::{Input, Kept, SequenceState};
use crate::{KvType, Result};

const TREE_SLOT: usize = 0;
const CHAIN_SLOT: usize = 1;

/// The bits of every row's logits.
fn forward(decoder: &mut Decoder, input: Input) -> Result<Vec<Vec<u32>>> {
    let (model, rows) = (&mut decoder.model, input.logits);
    model.record_forward(&mut [input])?;
    let ticket = model.logits.read(&mut model.program, 0, rows);
    let vocabulary = model.logits.vocabulary;
    Ok(model.run(&mut decoder.devices)?[ticket].chunks(vocabulary).map(<[u32]>::to_vec).collect())
}

fn take_in(decoder: &mut Decoder, state: &mut SequenceState, tokens: &[u32], logits: usize) -> Result<Vec<Vec<u32>>> {
    let logits = forward(decoder, Input::certain(state, tokens, logits))?;
    decoder.model.commit(&mut [Kept { state, tokens, path: &[], redecode: false }]);
    Ok(logits)
}

/// The state, the conv windows and the ring; then the same with the KV pages, once the last has been filled.
fn memory(decoder: &mut Decoder, mut state: SequenceState) -> Result<[Vec<u32>; 2]> {
    decoder.model.read_state(&state);
    decoder.model.read_ring(&state);
    let before = decoder.model.run(&mut decoder.devices)?.words.clone();
    let filling = vec![9; PAGE - state.position() % PAGE];
    decoder.model.drafter_caught_up(&mut state);
    take_in(decoder, &mut state, &filling, 1)?;
    decoder.model.read_state(&state);
    let after = decoder.model.run(&mut decoder.devices)?.words.clone();
    decoder.model.close(state);
    Ok([before, after])
}

fn check_tree(decoder: &mut Decoder, history: usize, rows: usize) -> Result<()> {
    let mut counter = (history * MAX_TREE_ROWS + rows) as u32;
    let mut below = |bound: usize| {
        counter += 1;
        mix(counter) % bound as u32
    };
    // The drafter never runs here, so its pages would hold whatever the driver left in them.
    decoder.model.poison_memory();
    let mut state = decoder.model.open(TREE_SLOT, true);
    for chunk in (0..history).map(|_| below(760)).collect::<Vec<_>>().chunks(PAGE) {
        take_in(decoder, &mut state, chunk, 1)?;
        decoder.model.drafter_caught_up(&mut state);
    }
    let start = decoder.model.save(&state).unwrap();
    decoder.model.close(state);
    let resume = |decoder: &mut Decoder, slot| {
        let mut state = decoder.model.open(slot, true);
        decoder.model.resume(&mut state, &start, history).map(|()| state)
    };

    let tokens: Vec<u32> = (0..rows).map(|_| below(760)).collect();
    let parent = |row: usize| if row > 1 && below(3) == 0 { below(row) } else { row.saturating_sub(1) as u32 };
    let parents: Vec<u32> = (0..rows).map(parent).collect();
    for node in 0..rows as u32 {
        let mut path: Vec<u32> =
            std::iter::successors(Some(node), |&row| (row > 0).then(|| parents[row as usize])).collect();
        path.reverse();
        let kept: Vec<u32> = path.iter().map(|&row| tokens[row as usize]).collect();
        let case = format!("at {history}, the path {path:?} of {parents:?}");

        let mut chain = resume(decoder, CHAIN_SLOT)?;
        let expected = take_in(decoder, &mut chain, &kept, 1)?;
        let mut tree = resume(decoder, TREE_SLOT)?;
        let input = Input { state: &mut tree, tokens: &tokens, parents: &parents, tentative: true, logits: rows };
        assert!(forward(decoder, input)?[node as usize] == expected[0], "{case}: the logits differ");
        decoder.model.commit(&mut [Kept { state: &mut tree, tokens: &kept, path: &path, redecode: node % 4 == 3 }]);
        for (stage, (tree, chain)) in memory(decoder, tree)?.iter().zip(&memory(decoder, chain)?).enumerate() {
            assert_eq!(tree.len(), chain.len(), "{case}");
            let wrong: Vec<_> = tree.iter().zip(chain).enumerate().filter(|(_, (tree, chain))| tree != chain).collect();
            let (count, first) = (wrong.len(), &wrong[..wrong.len().min(20)]);
            assert!(count == 0, "{case}: {count} of {} words differ in reading {stage}: {first:x?}", tree.len());
        }
    }
    decoder.model.discard(start);
    Ok(())
}

/// Each case has the tokens before the tree, and its rows.
fn check(builder: EngineBuilder, cases: &'static [(usize, usize)]) {
    let engine = builder.context(640).slots(2).prefix_cache_bytes(1 << 26).build().unwrap();
    let task = |decoder: &mut Decoder| cases.iter().try_for_each(|&(history, rows)| check_tree(decoder, history, rows));
    engine.with_decoder(task).unwrap();
}

fn hybrid(backend: Backend) -> EngineBuilder {
    builder(backend, "models/hybrid").drafter(fixture("models/hybrid-dflash"))
}

#[test]
fn on_the_cpu() {
    let pair = builder(Backend::Cpu, "gguf/target-q4_k_m.gguf").drafter(fixture("pair/dflash"));
    check(pair, &[(61, 24)]);
    check(hybrid(Backend::Cpu), &[(1, 9), (507, MAX_TREE_ROWS)]);
    check(hybrid(Backend::Cpu).kv_type(KvType::Q8_0), &[(509, 20)]);
    for model in ["models/llama", "models/moe-fp8"] {
        check(builder(Backend::Cpu, model).drafter("copy"), &[(60, 20)]);
    }
}

#[test]
fn on_vulkan() {
    check(hybrid(Backend::Vulkan), &[(253, 20)]);
}

#[test]
fn on_vulkan_and_the_host_with_an_8_bit_cache() {
    check(hybrid(Backend::Vulkan).kv_type(KvType::Q8_0).devices([0, 0]).gpu_layers(3), &[(62, 9)]);
}
