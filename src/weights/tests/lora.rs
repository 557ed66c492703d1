//! Merging adapters. PEFT made the adapters, and the samples of their merges.

use std::fs;

use serde_json::{Value, json};

use super::edit::{Scratch, Table, floats, rename, safetensors};
use super::export::{logits, written};
use super::*;
use crate::weights::huggingface::shards;
use crate::weights::target::name_in_trunk;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const SAMPLES: usize = 192;

fn table(path: PathBuf) -> Table {
    shards::parse(&fs::read(path).unwrap().into()).unwrap().into_iter().collect()
}

fn config(adapter: &Path) -> Value {
    serde_json::from_slice(&fs::read(adapter.join(CONFIG)).unwrap()).unwrap()
}

/// The adapter's folder, and its model's.
fn pair(name: &str) -> (PathBuf, PathBuf) {
    let adapter = fixture(&format!("adapters/{name}"));
    let model = fixture(config(&adapter)["base_model_name_or_path"].as_str().unwrap());
    (adapter, model)
}

fn merged(name: &str) -> TargetWeights {
    let (adapter, model) = pair(name);
    merge_adapter(target(model), &adapter, None).unwrap()
}

#[test]
fn a_merge_has_the_bits_of_pefts() {
    for name in ["patterns", "dora", "biases", "tied", "untied", "hybrid"] {
        let (model, mut expected) = (merged(name), table(fixture(&format!("expected/adapter-{name}.safetensors"))));
        let (checkpoint, mut distances) = (model.checkpoint().unwrap(), Vec::new());
        if model.head.is_none() {
            let [head, embedding] =
                ["lm_head.weight", "embed_tokens.weight"].map(|it| expected.get(it).map(|it| it.data().to_vec()));
            assert_eq!(head, embedding, "{name}");
            expected.remove("lm_head.weight");
        }
        for (tensor, ours) in checkpoint.trunk().iter() {
            let Some(theirs) = expected.remove(name_in_trunk(tensor)) else {
                assert!(
                    ours.data()[..] == checkpoint.tensors.get(tensor).unwrap().data()[..],
                    "{name} changes {tensor}"
                );
                continue;
            };
            let bits = |data: &Bytes| data.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect::<Vec<_>>();
            let (ours, theirs) = (bits(ours.data()), bits(theirs.data()));
            let samples: Vec<_> = ours.iter().step_by(ours.len().div_ceil(SAMPLES) | 1).collect();
            assert_eq!(samples.len(), theirs.len());
            distances.extend(samples.into_iter().zip(theirs).map(|(ours, theirs)| ours.abs_diff(theirs)));
        }
        assert_eq!(Vec::from_iter(expected.keys()), [""; 0], "{name}");
        // PyTorch sums in another order, which now and then tips the rounding to BF16.
        let differing = distances.iter().filter(|&&distance| distance > 0).count();
        assert!(distances.iter().all(|&it| it <= 1) && differing * 200 <= distances.len(), "{name}: {differing}");
    }
}

#[test]
fn a_change_to_a_tied_embedding_is_noted_and_a_copied_head_parts_from_it() {
    assert!(merged("tied").notes[0].contains("goes into both"));
    let (plain, untied) = (target(pair("untied").1), merged("untied"));
    assert!(plain.head.is_none() && untied.notes.is_empty());
    assert!(
        values(&untied.embedding) == values(&plain.embedding)
            && values(&untied.head.unwrap()) != values(&plain.embedding)
    );
}

#[test]
fn merging_into_a_gguf_file_gives_the_file_of_the_merged_model() {
    for name in ["patterns", "hybrid", "tied", "untied"] {
        let (adapter, model) = pair(name);
        let file = written(&target(model), None);
        let from_gguf = merge_adapter(target(&file), &adapter, Some(1)).unwrap();
        assert_eq!(digest(&from_gguf), digest(&target(written(&merged(name), None))), "{name}");
    }
}

#[test]
fn an_engine_runs_the_merged_weights() {
    let (adapter, model) = pair("dora");
    let (builder, file) = (|| crate::Engine::builder(&model), Scratch::file(""));
    builder().lora(&adapter).write_gguf(&file).unwrap();
    let at_load = logits(builder().lora(adapter.join(CONFIG)));
    assert!(at_load == logits(crate::Engine::builder(&file)) && at_load != logits(builder()));
}

#[test]
fn what_cannot_be_merged_is_refused_by_name() {
    const QUERY: &str = "base_model.model.model.layers.0.self_attn.q_proj";
    let with = |key: &str, value: Value| {
        let folder = Scratch::copy("adapters/patterns");
        let mut config = config(folder.as_ref());
        config[key] = value;
        folder.write(CONFIG, config.to_string());
        folder
    };
    let edited = |edit: &dyn Fn(&mut Table)| {
        let folder = Scratch::copy("adapters/patterns");
        let mut table = table(folder.join(WEIGHTS));
        edit(&mut table);
        folder.write(WEIGHTS, safetensors(&table));
        folder
    };
    let with_tensor = |part: &str, shape: &[usize], value| {
        edited(&|table| drop(table.insert(format!("{QUERY}.{part}"), floats(shape, value))))
    };
    let pickled = Scratch::copy("adapters/patterns").remove(WEIGHTS);
    pickled.write("adapter_model.bin", "PK");
    let adapters = [
        (with("peft_type", json!("IA3")), "the setting peft_type = \"IA3\" is not supported"),
        (with("task_type", json!("SEQ_CLS")), "task_type"),
        (with("init_lora_weights", json!("pissa")), "init_lora_weights = \"pissa\""),
        (with("alora_invocation_tokens", json!([1, 2])), "alora_invocation_tokens"),
        (with("target_parameters", json!(["mlp.experts.down_proj"])), "target_parameters"),
        (with("layer_replication", json!([[0, 2]])), "layer_replication"),
        (with("use_a_future_variant", json!(true)), "use_a_future_variant"),
        (with("r", json!(3)), "the rank 2, but the settings call for 3"),
        (with("alpha_pattern", json!({"(?!q)": 1})), "the pattern (?!q) in alpha_pattern"),
        (with("use_dora", json!(true)), "lora_magnitude_vector"),
        (
            edited(&|table| drop(table.remove(&format!("{QUERY}.lora_B.weight")))),
            "q_proj: it has no matrix lora_B.weight",
        ),
        (edited(&|table| *table = rename(table.clone(), &[("layers.1.", "layers.9.")])), "it changes layers.9.mlp."),
        (edited(&|table| table.clear()), "it changes no tensor"),
        (with_tensor("lora_A.weight", &[2, 64], 1.0), "[96, 64] in the adapter, and [96, 96] in the model"),
        (with_tensor("lora_A.weight", &[2, 0], 1.0), "is empty"),
        (with_tensor("lora_A.weight", &[2, 96], f32::NAN), "holds NaN"),
        (with_tensor("lora_E", &[2, 1], 1.0), "the tensor lora_E is not supported"),
        (
            with_tensor("lora_B.bias", &[96], 1.0),
            "it changes layers.0.self_attn.q_proj.bias, which llama does not have",
        ),
        (pickled, "adapter_model.bin"),
        (Scratch::folder(), "adapter_config.json is missing"),
        (Scratch::file("GGUF"), "it is not a PEFT adapter's folder"),
    ];
    let models = [
        ("gguf/target-q4_k_m.gguf", "hybrid", "only be merged into unquantised weights"),
        ("gguf/qwen2-bf16.gguf", "biases", "no matrix of its own in this GGUF file"),
    ];
    let models = models.map(|(model, name, cause)| (model, Scratch::copy(&format!("adapters/{name}")), cause));
    let of_fp8_layer = edited(&|table| {
        table.retain(|name, _| name.starts_with(QUERY));
        *table = rename(table.clone(), &[("layers.0.", "layers.3.")]);
    });
    let models = models.into_iter().chain([("models/moe-fp8", of_fp8_layer, "q_proj.weight of moe-fp8 is quantised")]);
    for (model, adapter, cause) in adapters.map(|(it, cause)| ("models/llama", it, cause)).into_iter().chain(models) {
        let error = merge_adapter(target(fixture(model)), adapter.as_ref(), None).err().expect(cause).to_string();
        assert!(error.starts_with("the adapter: ") && error.contains(cause), "{cause}: {error}");
    }
}
