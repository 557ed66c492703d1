//! The same weights, stored in different ways, give the same layout.

use approx::assert_relative_eq;
use serde_json::json;

use super::edit::{Gguf, Scratch, Table, floats, join, rename};
use super::*;
use crate::text::VocabularySpec;

const HYBRID: &str = "gguf/target-q4_k_m.gguf";

fn delta(weights: &TargetWeights) -> &DeltaWeights {
    let MixerWeights::Delta(net) = &weights.layers[0].mixer else { panic!("layer 0 has attention") };
    net
}

#[test]
fn qwen3_is_the_same_in_both_formats() {
    assert_eq!(digest(&target(fixture("gguf/qwen3-bf16.gguf"))), digest(&target(fixture("models/qwen3"))));
}

#[test]
fn llama_scales_its_frequencies_alike_and_pairs_them_differently() {
    let [gguf, folder] =
        ["gguf/llama-bf16.gguf", "models/llama"].map(|name| attention_of(&target(fixture(name)).layers));
    assert_relative_eq!(gguf.rope.frequencies[..], folder.rope.frequencies[..], epsilon = 0.0, max_relative = 1e-6);
    assert_relative_eq!(
        folder.rope.frequencies[15],
        5e5f32.powf(-15.0 / 16.0) / 8.0,
        epsilon = 0.0,
        max_relative = 1e-6
    );
    assert_eq!((gguf.rope.adjacent_pairs, folder.rope.adjacent_pairs), (true, false));
}

#[test]
fn a_folder_gets_what_the_converter_does_but_keeps_its_head_order() {
    let (gguf, folder) = (target(fixture(HYBRID)), target(fixture("pair/target")));
    assert_eq!(attention_of(&gguf.layers), attention_of(&folder.layers));
    assert_eq!(
        (&gguf.final_norm, &gguf.layers[3].ffn_frame.norm),
        (&folder.final_norm, &folder.layers[3].ffn_frame.norm)
    );
    assert_eq!(delta(&gguf).norm, delta(&folder).norm);
    assert_relative_eq!(delta(&gguf).decay[..], [0, 2, 1, 3].map(|head| delta(&folder).decay[head])[..]);
    assert_eq!(
        [gguf, folder].map(|it| (delta(&it).shape.tiled_heads, it.head.is_none())),
        [(true, true), (false, true)]
    );
}

#[test]
fn multi_token_blocks_are_left_out() {
    let recurrent: Vec<bool> = (0..9).map(|block| block % 4 != 3 && block < 8).collect();
    let file = Gguf::read(HYBRID)
        .set(&json!({".block_count": 9, ".nextn_predict_layers": 1, ".attention.recurrent_layers": recurrent}))
        .set(&json!({".full_attention_interval": 2}))
        .with("blk.8.attn_norm.weight", floats(&[256], 1.0))
        .with("blk.8.nextn.eh_proj.weight", tensors::Tensor { shape: vec![256, 512], content: Err("TQ2_0".into()) });
    assert_eq!(digest(&target(file.file())), digest(&target(fixture(HYBRID))));
}

#[test]
fn a_split_file_opens_by_any_part_and_its_first_may_hold_no_tensors() {
    let (whole, folder) = (Gguf::read(HYBRID), Scratch::folder());
    let mut parts = [Gguf { tensors: Table::new(), ..whole.clone() }, Gguf::default(), Gguf::default()];
    for (index, (name, tensor)) in whole.tensors.iter().enumerate() {
        parts[1 + index % 2].tensors.insert(name.clone(), tensor.clone());
    }
    for (index, part) in parts.into_iter().enumerate() {
        let split = json!({"split.no": index, "split.count": 3, "split.tensors.count": whole.tensors.len()});
        folder.write(format!("a-b-0000{}-of-00003.gguf", index + 1), part.set(&split).bytes());
    }
    let expected = digest(&target(fixture(HYBRID)));
    for name in ["a-b-00001-of-00003.gguf", "a-b-00003-of-00003.gguf", ""] {
        assert_eq!(digest(&target(folder.join(name))), expected);
    }
}

#[test]
fn fused_attention_other_alignments_and_nested_lists_change_nothing() {
    let file = Gguf::read("gguf/qwen3-bf16.gguf").tensors(|table| {
        let fused = join(table, ["q", "k", "v"].map(|part| format!("blk.1.attn_{part}.weight")), &[256, 96]);
        table.insert("blk.1.attn_qkv.weight".into(), fused);
    });
    let file = file.set(&json!({"general.alignment": 24, "some.list": [["a"], [], ["b", "c"]]}));
    assert_eq!(digest(&target(file.file())), digest(&target(fixture("models/qwen3"))));
}

#[test]
fn an_ollama_export_loads_when_it_gives_its_head_order() {
    let mut file = Gguf::read(HYBRID)
        .set(&json!({".attention.head_count_kv": [0, 0, 0, 2, 0, 0, 0, 2], ".full_attention_interval": null}))
        .with("v.blk.0.attn_q.weight", floats(&[8, 8], 1.0))
        .with("mtp.fc.weight", floats(&[8, 8], 1.0));
    file.tensors = rename(file.tensors, &[("ssm_dt.bias", "ssm_dt")]);
    assert!(refusal(file.file()).contains("how its value heads are ordered"));
    let file = file.set(&json!({".ssm.v_head_reordered": true, "tokenizer.ggml.eos_token_ids": [764]})).file();
    assert_eq!(digest(&target(&file)), digest(&target(fixture(HYBRID))));
    assert_eq!(target(&file).text.end_ids, [766, 764]);
}

#[test]
fn shards_and_the_multimodal_layout_change_nothing() {
    let folder = Scratch::copy("models/hybrid").tensors(|table| {
        *table = rename(std::mem::take(table), &[("model.", "model.language_model.")]);
        table.extend(["model.visual.pos_embed.weight", "mtp.fc.weight"].map(|name| (name.into(), floats(&[3], 1.0))));
    });
    let text: serde_json::Value = serde_json::from_slice(&std::fs::read(folder.join("config.json")).unwrap()).unwrap();
    folder.write("config.json", json!({"model_type": "qwen3_5", "hidden_size": 16, "text_config": text}).to_string());
    let shards = ["model.safetensors-00001-of-00002.safetensors", "model.safetensors-00002-of-00002.safetensors"];
    let (folder, expected) = (folder.sharded(&shards), digest(&target(fixture("models/hybrid"))));
    for name in ["", "config.json", "model.safetensors.index.json", shards[0], shards[1]] {
        assert_eq!(digest(&target(folder.join(name))), expected);
    }
}

#[test]
fn both_styles_of_rope_settings_agree() {
    let scaling = json!({"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 512});
    let old = json!({"rope_parameters": null, "rope_theta": 500_000, "rope_scaling": scaling, "head_dim": null});
    assert_eq!(
        attention_of(&target(Scratch::copy("models/llama").config(&old)).layers),
        attention_of(&target(fixture("models/llama")).layers)
    );
}

#[test]
fn linear_rope_scaling_divides_every_frequency() {
    let plain = attention_of(&target(fixture("models/qwen3")).layers).rope.frequencies;
    let folder = Scratch::copy("models/qwen3").config(&json!({"rope_scaling": {"rope_type": "linear", "factor": 4}}));
    let file =
        Gguf::read("gguf/qwen3-bf16.gguf").set(&json!({".rope.scaling.type": "linear", ".rope.scaling.factor": 4}));
    for scaled in [target(folder), target(file.file())] {
        assert!(attention_of(&scaled.layers).rope.frequencies.iter().map(|it| it * 4.0).eq(plain.iter().copied()));
    }
}

#[test]
fn yarn_gives_transformers_frequencies_and_scales_only_what_is_rotated() {
    let yarn = json!({"rope_scaling": {"rope_type": "yarn", "factor": 64, "original_max_position_embeddings": 4096}});
    let keys = json!({".rope.scaling.type": "yarn", ".rope.scaling.factor": 64,
        ".rope.scaling.original_context_length": 4096});
    let expected = [1.0, 1.333521e-1, 1.194781e-2, 8.151597e-4, 4.941059e-6, 6.589008e-7, 8.786584e-8, 1.17171e-8];
    let norms = |it: &TargetWeights| match &it.layers[3].mixer {
        MixerWeights::Attention(attention) => {
            [&attention.query_norm, &attention.own_kv().unwrap().key_norm].map(|norm| norm.clone().unwrap())
        }
        MixerWeights::Delta(_) => panic!("layer 3 is recurrent"),
    };
    let mut gained = norms(&target(fixture("pair/target")));
    gained.iter_mut().flat_map(|norm| &mut norm[..16]).for_each(|weight| *weight *= 1.415_888_3);
    for scaled in [target(Scratch::copy("pair/target").config(&yarn)), target(Gguf::read(HYBRID).set(&keys).file())] {
        assert_relative_eq!(
            attention_of(&scaled.layers).rope.frequencies[..],
            expected[..],
            epsilon = 0.0,
            max_relative = 2e-6
        );
        assert_relative_eq!(norms(&scaled).concat()[..], gained.concat()[..], max_relative = 1e-6);
    }

    let folder = drafter(Scratch::copy("pair/dflash").config(&yarn));
    assert_relative_eq!(
        attention_of(&folder.layers).rope.frequencies[9],
        5.456993e-3,
        epsilon = 0.0,
        max_relative = 2e-6
    );
    let file = drafter(Gguf::read("gguf/dflash.llamacpp.gguf").set(&keys).file());
    assert_eq!(drafter_digest(&file), drafter_digest(&folder));
    let without_norms = attention_of(&target(Scratch::copy("models/llama").config(&yarn)).layers);
    assert_relative_eq!(without_norms.rope.rotation([0; 3]).next().unwrap()[0], 1.415_888_3);
}

/// Stacks the separate experts' `parts` into one tensor for each layer. `end` tells weights from scales.
fn stack_experts(table: &mut Table, parts: &[&str], end: &str, name: &str, shape: [usize; 3]) {
    for layer in 0..4 {
        let prefix = format!("model.language_model.layers.{layer}.mlp.experts");
        let expert =
            |expert| parts.iter().map(|part| format!("{prefix}.{expert}.{part}_proj.weight{end}")).collect::<Vec<_>>();
        let stacked = join(table, (0..8).flat_map(expert), &shape);
        table.insert(format!("{prefix}.{name}{end}"), stacked);
    }
}

#[test]
fn fused_fp8_experts_equal_separate_ones() {
    let fused = Scratch::copy("models/moe-fp8").tensors(|table| {
        stack_experts(table, &["gate", "up"], "", "gate_up_proj", [8, 256, 256]);
        stack_experts(table, &["gate", "up"], "_scale_inv", "gate_up_proj", [8, 2, 2]);
        stack_experts(table, &["down"], "", "down_proj", [8, 256, 128]);
        stack_experts(table, &["down"], "_scale_inv", "down_proj", [8, 2, 1]);
    });
    assert_eq!(digest(&target(fused)), digest(&target(fixture("models/moe-fp8"))));
}

/// The hybrid GGUF with four experts in each layer, cut from its own feed-forward matrices.
fn gguf_mixture(fused: bool) -> Gguf {
    let mut file = Gguf::read(HYBRID);
    let rename_key = |(key, value): (String, _)| (key.replace("qwen35.", "qwen35moe."), value);
    file.metadata = file.metadata.into_iter().map(rename_key).collect();
    for layer in 0..8 {
        let name = |name: &str| format!("blk.{layer}.ffn_{name}.weight");
        // Expert e is the dense network of layer e.
        let stack = |parts: &[&str], rows| {
            let names =
                (0..4).flat_map(|expert| parts.iter().map(move |part| format!("blk.{expert}.ffn_{part}.weight")));
            join(&mut Gguf::read(HYBRID).tensors, names, &[4, rows, 256])
        };
        let gate_and_up = match fused {
            true => vec![(name("gate_up_exps"), stack(&["gate", "up"], 512))],
            false => vec![(name("gate_exps"), stack(&["gate"], 256)), (name("up_exps"), stack(&["up"], 256))],
        };
        file.tensors.extend(gate_and_up);
        file.tensors.insert(name("down_exps"), stack(&["up"], 256));
        file.tensors.insert(name("gate_inp"), floats(&[4, 256], 0.5));
        file.tensors.insert(name("gate_inp_shexp"), floats(&[256], 0.25));
    }
    let shared =
        [("gate.weight", "gate_shexp.weight"), ("up.weight", "up_shexp.weight"), ("down.weight", "down_shexp.weight")];
    file.tensors = rename(rename(file.tensors, &shared), &[("attn_gate_shexp", "attn_gate")]);
    file.set(&json!({"general.architecture": "qwen35moe", ".expert_count": 4, ".expert_used_count": 2,
        ".expert_feed_forward_length": 256, ".expert_shared_feed_forward_length": 256}))
}

#[test]
fn gguf_experts_are_cut_out_of_their_stack_fused_or_not() {
    let (dense, mixture) = (target(fixture(HYBRID)), target(gguf_mixture(false).file()));
    let FfnWeights::Experts(experts) = &mixture.layers[5].ffn else { panic!("it is dense") };
    let ffn = |layer: usize| if let FfnWeights::Dense(ffn) = &dense.layers[layer].ffn { ffn } else { panic!() };
    for expert in 0..4 {
        assert!(experts.gate[expert].data[..] == ffn(expert).gate.data[..]);
        assert!(experts.up[expert].data[..] == ffn(expert).up.data[..]);
        assert!(experts.down[expert].data[..] == ffn(expert).up.data[..]);
    }
    let shared = experts.shared.as_ref().unwrap();
    assert!(shared.ffn.down.data[..] == ffn(5).down.data[..]);
    let Join::Gated(gate) = &shared.join else { panic!("the shared expert has no gate") };
    assert_eq!((experts.chosen, experts.router.matrix.rows, values(gate)), (2, 4, vec![0.25; 256]));
    assert_eq!(digest(&target(gguf_mixture(true).file())), digest(&mixture));
    assert_eq!(
        refusal(gguf_mixture(true).set(&json!({".expert_used_count": 5})).file()),
        "5 experts cannot be chosen from 4"
    );
}

#[test]
fn a_tied_model_uses_a_stored_head_only_if_it_differs() {
    let tied = || Scratch::copy("models/qwen3").config(&json!({"tie_word_embeddings": true}));
    assert_eq!(digest(&target(tied())), digest(&target(fixture("models/qwen3"))));

    let with_embedding_as_head = |last_bit: u8| {
        tied().tensors(|table| {
            let mut head = table["model.embed_tokens.weight"].clone();
            let (dtype, bytes) = head.content.unwrap();
            let mut bytes = bytes.to_vec();
            *bytes.last_mut().unwrap() ^= last_bit;
            head.content = Ok((dtype, bytes.into()));
            table.insert("lm_head.weight".into(), head);
        })
    };
    assert_eq!([0, 1].map(|last_bit| target(with_embedding_as_head(last_bit)).head.is_some()), [false, true]);
}

#[test]
fn names_that_were_saved_too_deep_change_nothing() {
    let (text, vision) = ("model.language_model.", "model.visual.");
    let (deep_text, deep_vision) =
        ("model.language_model.language_model.language_model.", "model.language_model.visual.");
    let expected = digest(&target(fixture("models/moe-fp8")));
    for names in [&[(text, deep_text)][..], &[(vision, deep_vision)], &[(text, deep_text), (vision, deep_vision)]] {
        let folder = Scratch::copy("models/moe-fp8").tensors(|table| *table = rename(std::mem::take(table), names));
        assert_eq!(digest(&target(folder)), expected, "{names:?}");
    }
}

#[test]
fn yarn_stretches_the_context_that_a_model_was_made_for() {
    for (stated, original, expected) in
        [(64, Some(64), 256), (64, None, 256), (80, Some(64), 256), (300, Some(64), 300)]
    {
        let yarn = json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": original});
        let folder =
            Scratch::copy("models/qwen3").config(&json!({"max_position_embeddings": stated, "rope_scaling": yarn}));
        let file = Gguf::read("gguf/qwen3-bf16.gguf").set(&json!({".context_length": stated,
            ".rope.scaling.type": "yarn", ".rope.scaling.factor": 4, ".rope.scaling.original_context_length": original}));
        assert_eq!([folder, file.file()].map(|path| target(path).max_context), [expected; 2]);
    }
}

#[test]
fn a_folder_gathers_its_text_settings_from_every_file() {
    let folder = Scratch::copy("pair/target").remove("chat_template.jinja").config(&json!({"eos_token_id": 5}));
    let tokenizer = json!({
        "bos_token": {"content": "<s>"},
        "eos_token": "<|im_end|>",
        "chat_template": [{"name": "tools", "template": "other"}, {"name": "default", "template": "listed"}],
        "added_tokens_decoder": {"767": {"content": "<think>"}, "766": {"content": "<|im_end|>", "special": true}},
    });
    folder.write("tokenizer_config.json", tokenizer.to_string());
    folder.write(
        "generation_config.json",
        r#"{"eos_token_id": [764, 9999], "temperature": 0.5, "top_k": 20, "top_p": 7}"#,
    );
    let TargetWeights { text, sampling, .. } = target(&folder);
    assert_eq!(
        [text.chat_template, text.bos_token, text.eos_token].map(Option::unwrap),
        ["listed", "<s>", "<|im_end|>"]
    );
    assert_eq!(text.end_ids, [5, 764]);
    let VocabularySpec::Json { added, .. } = text.vocabulary else { panic!("it is not JSON") };
    assert_eq!(added, [(766, "<|im_end|>".into(), true), (767, "<think>".into(), false)]);
    assert_eq!(sampling, SamplingDefaults { temperature: Some(0.5), top_k: Some(20), ..Default::default() });

    folder.write("chat_template.jinja", "from its own file");
    assert_eq!(target(&folder).text.chat_template.unwrap(), "from its own file");
}

#[test]
fn gguf_gives_its_template_for_tools() {
    let named = Gguf::read(HYBRID).set(&json!({"tokenizer.chat_template.tool_use": "for tools"})).file();
    assert_eq!(target(named).text.tool_template.unwrap(), "for tools");
}

#[test]
fn gguf_gives_its_vocabulary_and_sampling_advice() {
    let advice = json!({"general.sampling.temp": 0.5, "general.sampling.penalty_repeat": 1.25});
    let TargetWeights { text, sampling, .. } = target(Gguf::read(HYBRID).set(&advice).file());
    assert_eq!(
        sampling,
        SamplingDefaults { temperature: Some(0.5), repetition_penalty: Some(1.25), ..Default::default() }
    );
    assert_eq!(text.chat_template, target(fixture("pair/target")).text.chat_template);
    assert_eq!((text.eos_token.unwrap().as_str(), text.end_ids), ("<|im_end|>", vec![766]));
    let VocabularySpec::Gguf(vocabulary) = text.vocabulary else { panic!("it is not GGUF") };
    let crate::text::GgufVocabulary { pre, tokens, token_types, merges, .. } = vocabulary;
    assert_eq!((&*pre, tokens.len(), token_types[766], &*merges[2]), ("qwen35", 768, 3, "h e"));
}

#[test]
fn advice_not_to_sample_is_greedy_and_advice_that_makes_no_sense_gets_a_note() {
    let advised = |advice: serde_json::Value| {
        let folder = Scratch::copy("models/llama");
        folder.write("generation_config.json", advice.to_string());
        let TargetWeights { sampling, notes, .. } = target(folder);
        (sampling.temperature, notes)
    };
    assert_eq!(advised(json!({"do_sample": false, "temperature": 0.5})), (Some(0.0), vec![]));
    assert_eq!(advised(json!({"do_sample": true, "temperature": 0.5, "top_k": -1})), (Some(0.5), vec![]));
    let (temperature, notes) = advised(json!({"temperature": "0.5", "top_k": 2.5, "top_p": 7, "do_sample": "no"}));
    assert_eq!((temperature, notes.len()), (None, 4));
    assert!(notes.iter().any(|note| note.ends_with("temperature is \"0.5\", but must be a number from 0 to 100")));
}
