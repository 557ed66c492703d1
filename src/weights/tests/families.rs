//! The families, in the layouts and with the settings that the fixtures do not have.

use serde_json::json;

use super::edit::{Gguf, Scratch};
use super::*;

#[test]
fn the_count_of_experts_may_have_its_published_name() {
    let published = Scratch::copy("models/qwen3-moe").config(&json!({"num_local_experts": null, "num_experts": 5}));
    assert_eq!(digest(&target(published)), digest(&target(fixture("models/qwen3-moe"))));
}

#[test]
fn mixtures_with_other_maths_are_refused_by_name() {
    for (key, value, named) in [
        ("norm_topk_prob", json!(false), "false"),
        ("norm_topk_prob", json!(null), "false"),
        ("mlp_only_layers", json!([0]), "[0]"),
        ("decoder_sparse_step", json!(2), "2"),
    ] {
        let refusal = refusal(Scratch::copy("models/qwen3-moe").config(&json!({key: value})));
        assert_eq!(refusal, format!("config.json: the setting {key} = {named} is not supported"));
    }
}

#[test]
fn an_early_qwen3_next_gguf_keeps_its_projections_in_one_tensor() {
    let whole =
        Scratch::copy("models/qwen3-next").table().remove("model.layers.0.linear_attn.in_proj_qkvz.weight").unwrap();
    let early = Gguf::read("gguf/qwen3-next-bf16.gguf").with("blk.0.ssm_in.weight", whole);
    let early =
        early.tensors(|table| table.retain(|name, _| !name.contains("attn_qkv") && !name.contains("attn_gate")));
    assert_eq!(digest(&target(early.file())), digest(&target(fixture("gguf/qwen3-next-bf16.gguf"))));
}

#[test]
fn gathered_rows_keep_their_values_and_where_they_can_their_type() {
    let first = |name| match &target(fixture(name)).layers[0].mixer {
        MixerWeights::Delta(net) => net.qkv.clone(),
        MixerWeights::Attention(_) => panic!("layer 0 has attention"),
    };
    let (fp8, quantised) = (first("models/moe-fp8"), first("gguf/target-q4_k_m.gguf"));
    for (matrix, runs, dtype) in [
        (&fp8, [384..640, 128..256], DType::FP8),
        (&fp8, [320..448, 3..5], DType::F32),
        (&quantised, [320..448, 3..5], quantised.dtype),
    ] {
        let (gathered, all) = (matrix.gather_rows(runs.to_vec()), values(matrix));
        let expected = runs.map(|run| &all[run.start * matrix.cols..run.end * matrix.cols]).concat();
        assert!(gathered.dtype == dtype && values(&gathered) == expected, "{dtype}");
    }
}

fn shapes(model: &str, changes: serde_json::Value) -> Vec<AttentionShape> {
    let target = target(Scratch::copy(model).config(&changes));
    target.layers.iter().map(|layer| layer.attention().unwrap().shape.clone()).collect()
}

#[test]
fn settings_that_transformers_ignores_change_nothing() {
    for (model, ignored) in [
        ("models/mistral", json!({"use_sliding_window": false, "partial_rotary_factor": 0.5})),
        ("models/qwen2", json!({"partial_rotary_factor": 0.5})),
    ] {
        assert_eq!(shapes(model, ignored), shapes(model, json!({})), "{model}");
    }
}

#[test]
fn smollm3_slides_where_its_list_says_so() {
    let layers = shapes("models/smollm3", json!({})).len();
    let mut kinds = vec!["full_attention"; layers];
    kinds[1] = "sliding_attention";
    let shapes =
        shapes("models/smollm3", json!({"layer_types": kinds, "sliding_window": 9, "use_sliding_window": false}));
    assert_eq!([0, 1].map(|layer| shapes[layer].mask.window), [None, Some(9)]);
}

#[test]
fn a_config_without_rope_gets_its_familys_yarn() {
    let none = json!({"rope_parameters": null, "rope_scaling": null});
    assert_eq!(shapes("models/ministral3", json!({"text_config": none}))[0].rope.yarn_context, 262_144);
    assert_eq!(shapes("models/gpt-oss", none)[0].rope.yarn_context, 131_072);
}

#[test]
fn mistral_has_a_window_unless_its_config_says_null() {
    let window = |config| (super::super::family::Family::of_model_type("mistral").unwrap().defaults)(&config);
    assert_eq!(window(json!({}))["sliding_window"], 4096);
    assert!(window(json!({"sliding_window": null}))["sliding_window"].is_null());
}

#[test]
fn the_outer_config_may_tie_the_head() {
    let untied_inside = json!({"tie_word_embeddings": true, "text_config": {"tie_word_embeddings": false}});
    assert!(target(Scratch::copy("models/gemma3-text").config(&untied_inside)).head.is_none());
}

#[test]
fn damaged_settings_of_the_newer_families_are_refused_by_name() {
    let proportional = json!({"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 2}});
    let in_text = |settings| json!({"text_config": settings});
    for (model, changes, named) in [
        ("models/granite", json!({"residual_multiplier": 0}), "residual_multiplier is 0"),
        ("models/qwen2", json!({"layer_types": vec!["sliding_attention"; 2]}), "no sliding window in use"),
        ("models/gemma3-text", json!({"rope_parameters": "x"}), "rope_parameters must hold"),
        ("models/gemma3-text", json!({"rope_parameters": {"rope_theta": 5}}), "rope_parameters must hold"),
        ("models/gemma4", in_text(json!({"rope_parameters": {"full_attention": null}})), "has no full_attention"),
        ("models/gemma4", in_text(json!({"rope_parameters": proportional})), "partial_rotary_factor is 2"),
        ("models/gemma4", in_text(json!({"per_layer_config": {"0": {"skip": ["mlp"]}}})), "skip in per_layer_config"),
    ] {
        let refusal = refusal(Scratch::copy(model).config(&changes));
        assert!(refusal.contains(named), "{model}: {refusal}");
    }
}
