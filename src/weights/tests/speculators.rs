//! DSpark and reduced vocabularies, as `speculators`, SpecForge and llama.cpp write them.

use serde_json::json;

use super::edit::{Gguf, Scratch, floats, integers, rename};
use super::*;

const DSPARK: &str = "models/qwen3-dspark";

/// `speculators` counts its window in its own way, so the others are compared without one.
fn without_window() -> Scratch {
    Scratch::copy(DSPARK)
        .config(&json!({"transformer_layer_config": {"layer_types": ["full_attention", "full_attention"]}}))
}

#[test]
fn specforge_and_gguf_give_the_same_dspark() {
    let mut expected = drafter(without_window());
    // Only `speculators` leaves out the scale of a Gemma's embedding.
    assert!(!std::mem::replace(&mut expected.scales.with_targets_scale, true));
    assert!(expected.from_anchor && expected.taps == [1, 0] && expected.tokens.as_ref().unwrap().len() == 200);

    let specforge = without_window();
    let mut config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(specforge.join("config.json")).unwrap()).unwrap();
    specforge.write("config.json", config["transformer_layer_config"].take().to_string());
    let specforge = specforge.config(&json!({
        "architectures": ["DSparkDraftModel"], "block_size": 6, "num_target_layers": 3, "draft_vocab_size": 200,
        "dflash_config": {
            "mask_token_id": 767, "target_layer_ids": [1, 0], "projector_type": "dspark", "attention_mode": "gqa",
            "markov_rank": 24, "markov_head_type": "vanilla", "enable_confidence_head": true,
            "confidence_head_with_markov": true, "confidence_head_alpha": 1.0,
        },
    }));
    assert_eq!(drafter_digest(&drafter(&specforge)), drafter_digest(&expected));
    assert!(!drafter(specforge.config(&json!({"dspark_bonus_anchor": true}))).from_anchor);

    let names = [
        ("layers.", "blk."),
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("self_attn.o_proj", "attn_output"),
        ("self_attn.", "attn_"),
        ("mlp.", "ffn_"),
        ("_proj.weight", ".weight"),
        ("hidden_norm", "enc.output_norm"),
        ("markov_head.", ""),
        ("confidence_head.", "conf_"),
        ("embed_tokens", "token_embd"),
        ("lm_head", "output"),
    ];
    let mut tensors = rename(without_window().table(), &names);
    let final_norm = tensors.remove("norm.weight").unwrap();
    tensors.remove("t2d");
    let tokens = integers(expected.tokens.iter().flatten().map(|&token| token.into()));
    let file = Gguf { tensors, ..Gguf::read("gguf/dflash.llamacpp.gguf") }.with("output_norm.weight", final_norm);
    let file = file.with("d2t", tokens).set(&json!({
        ".embedding_length": 96, ".feed_forward_length": 32, ".attention.head_count": 2, ".attention.head_count_kv": 1,
        ".attention.key_length": 32, ".attention.value_length": 32, ".rope.dimension_count": null, ".rope.freq_base": 5e5,
        ".block_size": 6, ".target_layers": [2, 1], "tokenizer.ggml.mask_token_id": 767,
    }));
    assert_eq!(drafter_digest(&drafter(file.file())), drafter_digest(&expected));
    assert!(!drafter(file.set(&json!({".sample_from_anchor": false})).file()).from_anchor);
}

#[test]
fn an_older_config_tells_by_its_drafts_whether_the_anchor_gives_one() {
    for (drafts, from_anchor) in [(5, false), (6, true)] {
        let methods = json!({"proposal_methods": [{"speculative_tokens": drafts}]});
        let older = Scratch::copy(DSPARK).config(&json!({"sample_from_anchor": null, "speculators_config": methods}));
        assert_eq!(drafter(older).from_anchor, from_anchor);
    }
}

#[test]
fn a_flat_config_may_use_vllms_keys() {
    let keys = json!({"aux_hidden_state_layer_ids": [2, 3, 7], "rope_is_neox_style": false, "dflash_config": {"target_layer_ids": null}});
    let flat = drafter(Scratch::copy("pair/dflash").config(&keys));
    assert!(flat.taps == [1, 2, 6] && attention_of(&flat.layers).rope.adjacent_pairs);
}

#[test]
fn a_reduced_vocabulary_without_a_head_takes_the_targets_rows() {
    let mut headless = drafter(Scratch::copy(DSPARK).tensors(|table| drop(table.remove("lm_head.weight"))));
    let model = target(fixture("models/qwen3"));
    headless.complete_head(&model);
    let (whole, tokens) = (values(&model.head.unwrap()), headless.tokens.unwrap());
    assert!(values(&headless.head.unwrap()).chunks(96).eq(tokens.iter().map(|&id| &whole[id as usize * 96..][..96])));
}

#[test]
fn a_layer_config_that_was_inherited_from_a_hybrid_still_rotates_whole_heads() {
    let rope = json!({"rope_type": "default", "rope_theta": 5e5, "partial_rotary_factor": 0.25});
    for rope in [json!({"sliding_attention": rope, "rope_theta": 7.0}), rope] {
        let patch = json!({"transformer_layer_config": {"rope_parameters": rope, "partial_rotary_factor": 0.25}});
        assert_eq!(
            attention_of(&drafter(Scratch::copy(DSPARK).config(&patch)).layers),
            attention_of(&drafter(fixture(DSPARK)).layers)
        );
    }
}

#[test]
fn what_cannot_run_is_refused_by_name() {
    let (model, mut report) = (target(fixture("models/qwen3")), Report::default());
    let pair = |path: Scratch| cause(&path, open_drafter(&source(&path), &model, &quiet));
    for patch in [
        json!({"speculators_model_type": "eagle3"}),
        json!({"markov_head_type": "rnn"}),
        json!({"markov_rank": 32}),
        json!({"enable_confidence_head": false}),
        json!({"target_hidden_size": 128}),
        json!({"aux_hidden_state_layer_ids": [0, 1]}),
        json!({"aux_hidden_state_layer_ids": [1, 4]}),
        json!({"mask_token_id": null}),
        json!({"transformer_layer_config": 7}),
    ] {
        report.add(&patch, pair(Scratch::copy(DSPARK).config(&patch)));
    }
    for (case, map) in [
        ("a negative token", integers([-1; 200])),
        ("a token past the vocabulary", integers([700; 200])),
        ("too few tokens", integers([0; 199])),
        ("floats", floats(&[200], 0.0)),
    ] {
        report.add(case, pair(Scratch::copy(DSPARK).tensors(|table| drop(table.insert("d2t".into(), map)))));
    }
    insta::assert_snapshot!(report.0);
}
