//! A small model that checks a look-up's hints in its own steps.

use super::*;
use crate::Result;
use crate::backend::Devices;
use crate::draft::{Ask, Proposer, Tree};
use crate::model::Model;

/// Hints at the next two of these drafts, and then at a wrong one.
struct Knowing(Vec<u32>);

impl Proposer for Knowing {
    fn kind(&self) -> &'static str {
        "knowing"
    }

    fn propose(&mut self, _: &mut Model, _: &mut Devices, _: &mut [Ask]) -> Result<Vec<Tree>> {
        unreachable!("it is asked only for hints")
    }

    fn hint(&self, ask: &Ask, path: &[u32]) -> Vec<u32> {
        let hint = self.0[path.len()..].iter().enumerate().map(|(index, token)| token ^ u32::from(index == 2));
        hint.take(4.min(ask.depth - path.len() - 1)).collect()
    }
}

#[test]
fn hints_save_steps_and_change_no_draft() {
    let engine = builder(Backend::Cpu, "models/qwen3").drafter(fixture("models/llama")).build().unwrap();
    let task = |decoder: &mut Decoder| {
        let mut sequence = sequence(decoder, 0, &[5, 6, 7], 100, drafts(0));
        round(decoder, std::slice::from_mut(&mut sequence));
        let Decoder { model, devices, proposers, .. } = decoder;
        let mut draft = |lookups: &[Box<dyn Proposer>]| {
            let before = devices.on(Side::MAIN).counters().submissions;
            let ask = Ask { wants_more: Some(Box::new(|_| true)), lookups, ..sequence.ask(12) };
            let tree = proposers.drafter.as_mut().unwrap().propose(model, devices, &mut [ask]).unwrap().remove(0);
            let drafts: Vec<_> = tree.nodes.iter().map(|node| (node.token, node.estimate)).collect();
            (drafts, devices.on(Side::MAIN).counters().submissions - before)
        };
        let (expected, steps) = draft(&[]);
        let known = Knowing(expected.iter().map(|&(token, _)| token).collect());
        assert_eq!((steps, draft(&[Box::new(known)])), (12, (expected, 4)));
        Ok(())
    };
    engine.with_decoder(task).unwrap();
}
