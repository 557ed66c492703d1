//! Shortlists of a large head, for each kind of drafter.

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use tempfile::TempDir;

use super::*;

const TOKENS: usize = 768;
const COPIES: usize = 22;

/// The files of these fixtures with their vocabulary repeated, so that each token's copies have its logit.
fn repeated(names: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in names.iter().flat_map(|name| std::fs::read_dir(fixture(name)).unwrap()).map(Result::unwrap) {
        let (mut bytes, name) = (std::fs::read(file.path()).unwrap(), file.file_name().into_string().unwrap());
        if name == "config.json" {
            let sizes = [TOKENS, TOKENS * COPIES].map(|size| format!("vocab_size\": {size}"));
            bytes = String::from_utf8(bytes).unwrap().replace(&sizes[0], &sizes[1]).into();
        } else if name.ends_with(".safetensors") {
            let grow = |(name, tensor): (String, TensorView)| {
                let is_by_token = ["embed_tokens", "lm_head", "markov"].iter().any(|part| name.contains(part));
                let (mut shape, copies) = (tensor.shape().to_vec(), if is_by_token { COPIES } else { 1 });
                shape.iter_mut().take(1).for_each(|rows| *rows *= copies);
                (name, tensor.dtype(), shape, tensor.data().repeat(copies))
            };
            let grown: Vec<_> = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(grow).collect();
            let views = grown.iter().map(|it| (&it.0, TensorView::new(it.1, it.2.clone(), &it.3).unwrap()));
            bytes = safetensors::serialize(views, None).unwrap();
        }
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}

/// Two sequences each have a rare token of their own, far back in their prompts.
fn assert_rare_tokens_are_drafted_from_their_own_context(builder: EngineBuilder) {
    let rare = [9 * TOKENS + 5, 20 * TOKENS + 300];
    let engine = diagnostics::validated(builder).slots(2).context(256).prefix_cache_bytes(0).build().unwrap();
    let rows = engine.with_decoder(move |decoder| {
        let prompts = rare.map(|rare| [rare as u32].into_iter().chain(100..170).collect::<Vec<_>>());
        let mut sequences = [1, 0].map(|slot| sequence(decoder, slot, &prompts[1 - slot], 99, drafts(1)));
        round(decoder, &mut sequences);
        let Decoder { model, devices, proposers, .. } = decoder;
        proposers.drafter.as_mut().unwrap().propose(model, devices, &mut sequences.each_mut().map(|it| it.ask(1)))?;
        let rows = model.logits.read(&mut model.program, 0, 2);
        Ok(bytemuck::cast_slice::<u32, f32>(&model.run(devices)?[rows]).to_vec())
    });
    for (row, [own, other]) in rows.unwrap().chunks(TOKENS * COPIES).zip([rare, [rare[1], rare[0]]]) {
        let least = row[..TOKENS].iter().copied().fold(f32::MAX, f32::min);
        let range = row[..TOKENS].iter().copied().fold(f32::MIN, f32::max) - least;
        approx::assert_abs_diff_eq!(row[own], row[own % TOKENS], epsilon = range / 100.0);
        assert!(row[other] < least && row[own + 1] == row[other], "{} {}", row[other], row[own + 1]);
    }
}

fn assert_shortlisted(backend: Backend, model: &TempDir, drafter: &str) {
    let builder = Engine::builder(model.path()).backend(backend);
    assert_rare_tokens_are_drafted_from_their_own_context(builder.drafter(repeated(&[drafter]).path()));
}

#[test]
fn a_shortlist_holds_the_rare_tokens_of_the_context() {
    let (toy, gemma) = (repeated(&["pair/target", "pair/mtp"]), repeated(&["models/gemma4"]));
    let with_head = Engine::builder(toy.path()).backend(Backend::Cpu).drafter("mtp");
    assert_rare_tokens_are_drafted_from_their_own_context(with_head);
    assert_shortlisted(Backend::Cpu, &toy, "pair/dflash");
    assert_shortlisted(Backend::Cpu, &gemma, "models/gemma4-assistant");
    assert_shortlisted(Backend::Cpu, &gemma, "models/gemma4-dspark");
}

#[test]
fn on_vulkan() {
    assert_shortlisted(Backend::Vulkan, &repeated(&["models/gemma4"]), "models/gemma4-dspark");
}
