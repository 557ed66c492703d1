//! Drafter dialects, and pairs that do not fit.

use serde_json::json;

use super::edit::{BEELLAMA, Gguf, LLAMA_CPP, Scratch, floats, rename, whole_file};
use super::*;

#[test]
fn all_dialects_give_the_same_drafter() {
    let z_lab = drafter(fixture("pair/dflash"));
    let [llama_cpp, beellama] = [LLAMA_CPP, BEELLAMA].map(|name| drafter(Scratch::file(whole_file(name))));
    assert_eq!([z_lab.dialect, llama_cpp.dialect, beellama.dialect], ["z-lab", "llama.cpp", "beellama"]);
    assert_eq!(z_lab.taps, [1, 3, 6]);
    assert!(z_lab.embedding.is_none() && z_lab.head.is_none());
    let built_in = open_drafter(&Source::DEMO, &open_target(&Source::DEMO, &quiet).unwrap(), &quiet)
        .and_then(Opened::drafter)
        .unwrap();
    for other in [llama_cpp, beellama, built_in] {
        assert_eq!(drafter_digest(&other), drafter_digest(&z_lab));
    }
}

#[test]
fn dflash2_is_the_same_in_gguf() {
    let names = [
        ("layers.", "blk."),
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("self_attn.o_proj", "attn_output"),
        ("self_attn.", "attn_"),
        ("attention_conv.", "attn_conv_"),
        ("mlp_conv.", "ffn_conv_"),
        ("mlp.", "ffn_"),
        ("base_kernel", "base"),
        ("kernel_projection", "proj"),
        ("hidden_projection", "hidden"),
        ("_proj.weight", ".weight"),
        ("_conv.weight", "_conv_proj.weight"),
        ("candidate_selector.", "selector_"),
        ("_codebook", ".weight"),
        ("hidden_norm", "enc.output_norm"),
    ];
    let mut tensors = rename(Scratch::copy("pair/dflash2").table(), &names);
    let final_norm = tensors.remove("norm.weight").unwrap();
    let file = Gguf { tensors, ..Gguf::read(LLAMA_CPP) }.with("output_norm.weight", final_norm).set(&json!({
        ".conv_kernel_size": 2, ".conv_group_size": 16, ".selector_rank": 32, ".selector_top_k": 8,
        ".attention.sliding_window": 96, ".attention.sliding_window_pattern": [true, false],
    }));
    let gguf = drafter(file.file());
    assert_eq!(drafter_digest(&gguf), drafter_digest(&drafter(fixture("pair/dflash2"))));
    assert_eq!((gguf.vocabulary, gguf.selector.unwrap().candidates), (Some(768), 8));
}

#[test]
fn sliding_layers_are_causal_unless_the_file_really_says_otherwise() {
    let rule = |path: Scratch| masks(&drafter(path).layers);
    let window = json!({".attention.sliding_window": 32, ".attention.sliding_window_pattern": [true, false]});
    for (causal, sliding, full) in [(None, true, false), (Some(false), false, false), (Some(true), true, true)] {
        let expected = [(Some(32), sliding), (None, full)];
        let gguf = |name| Gguf::read(name).set(&window).set(&json!({".attention.causal": causal})).file();
        assert_eq!(rule(Scratch::copy("models/hybrid-dflash").config(&json!({"is_causal": causal}))), expected);
        let nested = json!({"dflash_config": {"causal": causal}});
        assert_eq!(rule(Scratch::copy("models/hybrid-dflash").config(&nested)), expected);
        assert_eq!(rule(gguf(LLAMA_CPP)), expected);
        assert_eq!(rule(gguf(BEELLAMA)), [(Some(32), true), (None, false)]);
    }
}

#[test]
fn nested_settings_win_and_neutral_ones_pass() {
    let nested = json!({"dflash_config": {"block_size": 8, "input_embedding_scale": 1.0, "use_swa": false}});
    assert_eq!(drafter(Scratch::copy("pair/dflash").config(&nested)).block_size, 8);
}

#[test]
fn taps_are_never_guessed() {
    let unlisted = Scratch::copy("pair/dflash").config(&json!({"dflash_config": {"target_layer_ids": null}}));
    assert_eq!(refusal(unlisted), "config.json: the setting target_layer_ids is missing");
}

#[test]
fn a_drafter_rotates_whole_heads_whatever_it_inherited_from_its_target() {
    let expected = attention_of(&drafter(fixture("pair/dflash")).layers);
    let share = json!({"partial_rotary_factor": 0.25});
    for class in ["DFlashDraftModel", "DSparkDraftModel", "Qwen3DSparkModel"] {
        for patch in [&share, &json!({"rope_parameters": share}), &json!({"rope_scaling": share})] {
            let folder = Scratch::copy("pair/dflash").config(patch).config(&json!({"architectures": [class]}));
            assert_eq!(attention_of(&drafter(folder).layers), expected, "{class} {patch}");
        }
    }
    let converted = Gguf::read(LLAMA_CPP).set(&json!({".rope.dimension_count": expected.head_dim / 4}));
    assert_eq!(attention_of(&drafter(converted.file()).layers), expected);
}

#[test]
fn dsparks_classes_draft_from_the_anchor_even_without_heads() {
    for (patch, from_anchor) in [
        (json!({"architectures": ["DFlashDraftModel"]}), false),
        (json!({"architectures": ["DSparkDraftModel"]}), true),
        (json!({"architectures": ["Qwen3DSparkModel"], "markov_rank": 0, "enable_confidence_head": false}), true),
        (json!({"architectures": ["Qwen3DSparkModel"], "sample_from_anchor": false}), false),
        (json!({"architectures": ["Qwen3DSparkModel"], "aux_hidden_state_layer_ids": [2, 4, 7]}), false),
    ] {
        assert_eq!(drafter(Scratch::copy("pair/dflash").config(&patch)).from_anchor, from_anchor, "{patch}");
    }
}

#[test]
fn use_swa_gives_every_layer_the_window_and_leaves_causality_alone() {
    let with = |patch| Scratch::copy("pair/dflash").config(&json!({"dflash_config": {"use_swa": true}})).config(&patch);
    let rule = |patch| masks(&drafter(with(patch)).layers);
    assert_eq!(rule(json!({"dflash_config": {"swa_window_size": 24}, "sliding_window": 9})), [(Some(24), false); 2]);
    assert_eq!(rule(json!({"sliding_window": 9, "layer_types": null})), [(Some(9), false); 2]);
    assert_eq!(rule(json!({"sliding_window": 9, "dflash_config": {"causal": true}})), [(Some(9), true); 2]);
    let mixed = json!({"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]});
    assert_eq!(rule(mixed), [(Some(9), true), (Some(9), false)]);
    assert_eq!(refusal(with(json!({}))), "config.json: the setting swa_window_size is missing");
}

#[test]
fn specforges_spec_config_gives_the_same_drafter_or_a_refusal_by_name() {
    let plain = || Scratch::copy("pair/dflash2").config(&json!({"is_causal": true}));
    let mut config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(plain().join("config.json")).unwrap()).unwrap();
    let moved = || {
        plain().config(&json!({
            "dflash_config": null, "is_causal": null, "residual_config": {"type": "standard"},
            "ffn_config": {"type": "dense"}, "attention_config": {"type": "gqa", "is_causal": true},
            "spec_config": {"schema_version": 1, "algorithm": "dflash2"},
        }))
    };
    let own = json!({"spec_config": config["dflash_config"].take()});
    assert_eq!(drafter_digest(&drafter(moved().config(&own))), drafter_digest(&drafter(plain())));
    for (patch, named) in [
        (json!({"spec_config": {"schema_version": 2}}), "spec_config.schema_version = 2"),
        (json!({"spec_config": {"algorithm": "domino"}}), "spec_config.algorithm"),
        (json!({"spec_config": {"gru_width": 64}}), "spec_config.gru_width"),
        (json!({"attention_config": {"type": "mla"}}), "attention_config.type"),
        (json!({"residual_config": {"type": "mhc"}}), "residual_config.type"),
        (json!({"ffn_config": {"type": "moe"}}), "ffn_config.type"),
        (json!({"layer_configs": {}}), "layer_configs"),
    ] {
        let refusal = refusal(moved().config(&own).config(&patch));
        assert!(refusal.contains(named) && refusal.ends_with("is not supported"), "{refusal}");
    }
}

#[test]
fn a_drafter_may_bring_its_own_embedding_and_head() {
    let file = Gguf::read(LLAMA_CPP).with("token_embd.weight", floats(&[768, 256], 1.0));
    let own = drafter(file.with("output.weight", floats(&[768, 256], 2.0)).file());
    assert_eq!([own.embedding, own.head].map(|matrix| values(&matrix.unwrap())[0]), [1.0, 2.0]);
}

#[test]
fn pairs_that_cannot_work_are_refused() {
    let (model, mut report) = (target(fixture("pair/target")), Report::default());
    let pair = |path: &Path| cause(path, open_drafter(&source(path), &model, &quiet));
    report.add("another hidden size", pair(&fixture("models/hybrid-dflash")));
    let file = Scratch::file(whole_file(BEELLAMA));
    report.add("a drafter as the target", cause(file.as_ref(), open_target(&source(&file), &quiet)));
    for patch in [
        json!({"vocab_size": 1024}),
        json!({"num_target_layers": 12}),
        json!({"dflash_config": {"target_layer_ids": [1, 3, 8]}}),
        json!({"dflash_config": {"mask_token_id": 768}}),
    ] {
        report.add(&patch, pair(Scratch::copy("pair/dflash").config(&patch).as_ref()));
    }
    // llama.cpp's ids are one higher, so its 8 is the last layer and beellama's 8 is past it.
    let last = Gguf::read(LLAMA_CPP).set(&json!({".target_layers": [2, 4, 8]})).file();
    assert_eq!(open_drafter(&source(&last), &model, &quiet).and_then(Opened::drafter).unwrap().taps, [1, 3, 7]);
    let past = Gguf::read(BEELLAMA).set(&json!({".dflash.target_layer_ids": [2, 4, 8]})).file();
    report.add("beellama's layer 8", pair(past.as_ref()));
    insta::assert_snapshot!(report.0);
}

#[test]
fn other_drafters_are_refused_by_name() {
    let mut report = Report::default();
    for patch in [
        json!({"architectures": ["Eagle3DraftModel"]}),
        json!({"transformer_layer_config": {"hidden_size": 256}}),
        json!({"final_logit_softcapping": -30.0}),
        json!({"dflash_config": {"input_embedding_scale": "large"}}),
        json!({"dflash_config": {"use_mla": true}}),
        json!({"dflash_config": {"mask_token_id": null}}),
        json!({"dflash_config": {"target_layer_ids": [1, 3]}}),
        json!({"dflash_config": {"target_layer_ids": [1, 3, 3]}}),
        json!({"dflash_config": {"target_layer_ids": []}}),
        json!({"dflash_config": {"selector_top_k": 65}}),
        json!({"dflash_config": {"conv_group_size": 24}}),
        json!({"dflash_config": {"selector_rank": null}}),
        json!({"block_size": 1}),
    ] {
        report.add(&patch, refusal(Scratch::copy("pair/dflash2").config(&patch)));
    }
    for patch in [
        json!({"general.architecture": "qwen35-dflash-draft"}),
        json!({".domino.enabled": true}),
        json!({".target_layers": [0, 2, 4]}),
        json!({".target_layers": null}),
    ] {
        report.add(&patch, refusal(Gguf::read(LLAMA_CPP).set(&patch).file()));
    }
    for name in ["markov_w2.weight", "blk.0.attn_sinks.weight", "d2t"] {
        report.add(name, refusal(Gguf::read(LLAMA_CPP).with(name, floats(&[4], 0.0)).file()));
    }
    insta::assert_snapshot!(report.0);
}
