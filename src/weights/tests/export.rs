//! Writing GGUF files. The files of llama.cpp's converter and quantiser among the fixtures say what is right.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};

use super::edit::{Gguf, Scratch, floats};
use super::*;
use crate::weights::gguf::header;
use crate::weights::tensors::{Tensor, Tensors};

const CONVERTED: [&str; 13] = [
    "gemma3",
    "gemma4",
    "gemma4-e",
    "gemma4-moe",
    "gpt-oss",
    "granite",
    "llama",
    "ministral3",
    "qwen2",
    "qwen3",
    "qwen3-moe",
    "qwen3-next",
    "smollm3",
];

pub fn written(model: &TargetWeights, recipe: Option<Recipe>) -> Scratch {
    let file = Scratch::file("");
    Destination::new(file.as_ref()).unwrap().write(Export::new(model, recipe).unwrap(), None, &|_, _| {}).unwrap();
    file
}

fn read(path: impl AsRef<Path>) -> Gguf {
    Gguf::read(path.as_ref().to_str().unwrap())
}

/// Each key's type, and that of its entries if it is a list.
fn types_of_keys(path: impl AsRef<Path>) -> BTreeMap<String, Vec<u8>> {
    let metadata = header::parse(&fs::read(path).unwrap().into(), &mut Tensors::default()).unwrap();
    let kind = |value: &Bytes| value[..if u32::from(value[0]) == header::ARRAY { 8 } else { 4 }].to_vec();
    metadata.keys().map(String::from).zip(metadata.values().map(kind)).collect()
}

fn numbers(tensor: &Tensor) -> Vec<f32> {
    let ((dtype, bytes), mut values) = (tensor.content.as_ref().unwrap(), vec![0.0; tensor.shape.iter().product()]);
    dequantize::values(*dtype, bytes, &mut values);
    values
}

/// The error's RMS over that of `exact`.
fn error(actual: &Tensor, exact: &Tensor) -> f64 {
    assert_eq!((&actual.shape, actual.content.as_ref().unwrap().0), (&exact.shape, exact.content.as_ref().unwrap().0));
    let pairs = numbers(actual).into_iter().zip(numbers(exact)).map(|(a, b)| (f64::from(a), f64::from(b)));
    let (error, size) = pairs.fold((0.0, 0.0), |(error, size), (a, b)| (error + (a - b).powi(2), size + b * b));
    (error / size).sqrt()
}

/// The converter fuses the gate and up matrices of Gemma's experts. llama.cpp reads them apart too.
fn with_experts_apart(file: Gguf) -> Gguf {
    file.tensors(|table| {
        for (name, Tensor { shape, content }) in
            table.extract_if(.., |name, _| name.contains("gate_up")).collect::<Vec<_>>()
        {
            let (dtype, bytes) = content.unwrap();
            for (index, part) in ["gate", "up"].into_iter().enumerate() {
                let own: Vec<u8> =
                    bytes.chunks(bytes.len() / shape[0] / 2).skip(index).step_by(2).flatten().copied().collect();
                let tensor = Tensor { shape: vec![shape[0], shape[1] / 2, shape[2]], content: Ok((dtype, own.into())) };
                table.insert(name.replace("gate_up", part), tensor);
            }
        }
    })
}

/// The converter's keys that llama.cpp needs must be ours too, with the same type and value.
fn assert_same_settings(ours: &Path, theirs: &Path) {
    let ([our_file, their_file], [our_types, their_types]) =
        ([ours, theirs].map(read), [ours, theirs].map(types_of_keys));
    let architecture = their_file.metadata["general.architecture"].as_str().unwrap();
    let is_idle = |key: &str| match key.split_once('.').unwrap() {
        ("general", key) => !["architecture", "type", "quantization_version"].contains(&key),
        ("granite", key) => key.starts_with("ssm.") || key.starts_with("expert") || key.ends_with("head_count_kv"),
        ("qwen3moe" | "qwen3next", "feed_forward_length" | "full_attention_interval") => true,
        _ => false,
    };
    for (key, value) in their_file.metadata.iter().filter(|(key, _)| !is_idle(key)) {
        assert_eq!(our_file.metadata.get(key), Some(value), "{architecture}: {key}");
        assert_eq!(our_types[key], their_types[key], "{architecture}: {key}");
    }
}

#[test]
fn every_family_has_the_tensors_and_settings_of_the_converters_file() {
    let mut families = vec!["qwen35", "qwen35moe"];
    for name in CONVERTED {
        let (model, converted) =
            (target(fixture(&format!("models/{name}"))), fixture(&format!("gguf/{name}-bf16.gguf")));
        let file = written(&model, None);
        let (ours, mut theirs) = (read(&file).tensors, with_experts_apart(read(&converted)).tensors);
        // The converter copies the keys and values of layers that read another's cache.
        let shares_kv = |name: &str| {
            ["blk.3.attn_k", "blk.3.attn_v", "blk.4.attn_k", "blk.4.attn_v"].iter().any(|it| name.starts_with(it))
        };
        theirs.retain(|tensor, _| name != "gemma4-e" || !shares_kv(tensor));
        assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()), "{name}");
        for (tensor, expected) in &theirs {
            let limit = if tensor == "rope_freqs.weight" || tensor.ends_with("ssm_a") { 1e-6 } else { 0.0 };
            assert!(error(&ours[tensor], expected) <= limit, "{name}: {tensor}");
        }
        assert_same_settings(file.as_ref(), &converted);
        families.push(model.architecture);
    }
    // The tests below have the first two.
    assert!(family::ALL.iter().all(|family| families.contains(&family.name)));
}

#[test]
fn a_hybrid_in_q4_k_m_is_llama_cpps_file_up_to_rounding() {
    let (file, converted) =
        (written(&target(fixture("pair/target")), Some(Recipe::Q4_K_M)), fixture("gguf/target-q4_k_m.gguf"));
    let (ours, theirs) = (read(&file), read(&converted));
    assert_eq!(Vec::from_iter(ours.tensors.keys()), Vec::from_iter(theirs.tensors.keys()));
    for (name, expected) in &theirs.tensors {
        let limit = if expected.content.as_ref().unwrap().0.is_integer() { 0.12 } else { 1e-6 };
        assert!(error(&ours.tensors[name], expected) <= limit, "{name}");
    }
    assert_same_settings(file.as_ref(), &converted);
    assert_eq!(ours.metadata["general.file_type"], theirs.metadata["general.file_type"]);
}

#[test]
fn a_gguf_source_gives_what_quantising_it_at_load_does() {
    for name in CONVERTED {
        let source = target(fixture(&format!("gguf/{name}-bf16.gguf")));
        let file = written(&source, Some(Recipe::Q4_K_M));
        let quantised = |model: &TargetWeights| {
            digest(model)
                .into_iter()
                .filter(|line| !line.starts_with("BF16 ") && !line.starts_with("F32 "))
                .collect::<Vec<_>>()
        };
        assert_eq!(
            quantised(&target(&file)),
            quantised(&quantize_target(source, Recipe::Q4_K_M, None).unwrap()),
            "{name}"
        );
    }
}

/// The logits after a short prompt.
pub fn logits(builder: crate::EngineBuilder) -> Vec<f32> {
    let engine = builder.backend(crate::Backend::Cpu).threads(1).context(256).prefix_cache_bytes(0).build().unwrap();
    let request = crate::Request::tokens((0..96).map(|at| at * 7 + 3).collect::<Vec<u32>>()).max_tokens(1).logits(true);
    let token = engine.stream(request).unwrap().find_map(|event| match event.unwrap() {
        crate::Event::Token(token) => Some(token),
        _ => None,
    });
    token.unwrap().logits.unwrap().to_vec()
}

#[test]
fn models_that_the_converter_has_no_file_for_answer_as_their_folders() {
    for name in ["models/hybrid", "models/moe-fp8", "models/mistral", "models/gpt-oss-unquantized"] {
        let file = written(&target(fixture(name)), None);
        let [exact, actual] = [&fixture(name), file.as_ref()].map(|path| logits(crate::Engine::builder(path)));
        let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|it| it * it).sum::<f32>();
        let error = squares(&mut exact.iter().zip(&actual).map(|(a, b)| a - b)) / squares(&mut exact.iter().copied());
        assert!(error.sqrt() < 2e-3, "{name}: {}", error.sqrt());
    }
    let notes = Export::new(&target(fixture("models/mistral")), None).unwrap().notes;
    assert!(notes[0].starts_with("llama.cpp ignores this model's sliding window"), "{notes:?}");
}

#[test]
fn the_mtp_head_comes_along_in_8_bits() {
    let folder = Scratch::copy("pair/target");
    folder.copy_into("pair/mtp", "");
    let source = target(&folder);
    let file = written(&source, Some(Recipe::Q4_K_M));
    let [theirs, ours] = [source, target(&file)].map(|model| model.mtp.unwrap().unwrap());
    let quantised: Vec<Matrix> = theirs.matrices().iter().map(|matrix| matrix.quantized(DType::Q8_0, None)).collect();
    assert!(matrix_lines(ours.matrices()).eq(matrix_lines(quantised.iter().collect())));
    assert_eq!(layer_line(&ours.layer), layer_line(&theirs.layer));
    assert!(
        (ours.embedding_norm, ours.hidden_norm, ours.final_norm)
            == (theirs.embedding_norm, theirs.hidden_norm, theirs.final_norm)
    );
    let metadata = read(&file).metadata;
    assert!(metadata["qwen35.block_count"] == 9 && metadata["qwen35.nextn_predict_layers"] == 1);
}

#[test]
fn templates_end_tokens_and_sampling_advice_come_along() {
    let folder = Scratch::copy("pair/target");
    folder.write("additional_chat_templates/tool_use.jinja", "{{ tools }}");
    folder.write(
        "generation_config.json",
        json!({"eos_token_id": [5, 766], "temperature": 0.6, "top_k": 20}).to_string(),
    );
    let (source, file) = (target(&folder), written(&target(&folder), None));
    let told = |it: TargetWeights| {
        (it.text.build().unwrap().end_ids().to_vec(), it.text.chat_template, it.text.tool_template, it.sampling)
    };
    assert!(source.text.tool_template.is_some() && source.sampling.top_k == Some(20));
    assert_eq!(told(target(&file)), told(source));
}

fn with_tokenizer(model: &str, edit: impl FnOnce(&mut Value)) -> Scratch {
    let folder = Scratch::copy(model);
    let mut json = serde_json::from_slice(&fs::read(folder.join("tokenizer.json")).unwrap()).unwrap();
    edit(&mut json);
    folder.write("tokenizer.json", json.to_string());
    folder
}

#[test]
fn a_pre_tokenizer_is_named_by_what_it_does() {
    let llama3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let qwen2 = llama3.replace("{1,3}", "");
    for (pattern, ignores_merges, name) in
        [(llama3, true, "llama-bpe"), (llama3, false, "smaug-bpe"), (&qwen2, false, "qwen2")]
    {
        let folder = with_tokenizer("models/qwen2", |json| {
            json["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = pattern.into();
            json["model"]["ignore_merges"] = ignores_merges.into();
        });
        let metadata = read(written(&target(folder), None)).metadata;
        assert!(metadata["tokenizer.ggml.pre"] == name && metadata["tokenizer.ggml.add_bos_token"] == false, "{name}");
    }
}

#[test]
fn sentencepiece_vocabularies_keep_their_ids() {
    // The ids are not in the order of the merges, so scores must come from the latter.
    let merges = [("b", "c"), ("a", "b"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁")];
    let pieces =
        merges.iter().rev().map(|(left, right)| format!("{left}{right}")).chain("▁abceht".chars().map(String::from));
    let bytes = (0..=u8::MAX).map(|byte| format!("<{byte:#04X}>"));
    let tokens: Vec<String> =
        ["<unk>", "<s>", "<b>"].map(String::from).into_iter().chain(bytes).chain(pieces).collect();
    let added = |id: usize| {
        json!({"id": id, "content": tokens[id], "special": id < 2,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    let tokenizer = json!({
        "added_tokens": [added(0), added(1), added(2)],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": Value::from_iter(tokens.iter().cloned().zip(0..)),
                  "merges": merges},
    });
    for (model, kind) in [("models/gemma3", "llama"), ("models/gemma4", "gemma4")] {
        let folder = with_tokenizer(model, |json| *json = tokenizer.clone());
        folder.write("tokenizer_config.json", json!({"bos_token": "<s>", "unk_token": "<unk>"}).to_string());
        let file = written(&target(&folder), None);
        let [source, ours] = [folder.as_ref(), file.as_ref()].map(|path| target(path).text.build().unwrap());
        for text in ["abc ab the   é\t🦊\n", "<s>the<b> a"] {
            assert_eq!(ours.encode(text, false).unwrap(), source.encode(text, false).unwrap(), "{model}");
        }
        let metadata = read(&file).metadata;
        assert_eq!(metadata["tokenizer.ggml.model"], kind);
        assert_eq!(metadata["tokenizer.ggml.token_type"].as_array().unwrap()[..4], [2, 3, 4, 6]);
    }
}

#[test]
fn what_gguf_cannot_hold_is_refused_by_name() {
    let unknown = with_tokenizer("models/qwen2", |json| {
        json["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = r"\w+".into()
    });
    let llama3 = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
                        "original_max_position_embeddings": 64});
    let damaged_head =
        Scratch::copy("pair/target").tensors(|table| drop(table.insert("mtp.norm.weight".into(), floats(&[256], 1.0))));
    for (folder, cause) in [
        (Scratch::copy("models/gemma3-text"), "no setting for the attention scale of its layer 0"),
        (
            Scratch::copy("models/gpt-oss").config(&json!({"swiglu_limit": 5})),
            "no setting for the activation of its layer 0",
        ),
        (
            Scratch::copy("models/qwen2").config(&json!({"rope_scaling": llama3})),
            "no setting for the RoPE of its layer 0",
        ),
        (unknown, "the pre-tokenizer in its tokenizer.json"),
        (damaged_head, "its MTP head: the tensor mtp.layers.0."),
        (Gguf::read("gguf/target-q4_k_m.gguf").file(), "is already quantised"),
    ] {
        let error = Export::new(&target(folder), Some(Recipe::Q8_0)).err().expect(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_matrix_is_converted_a_slab_at_a_time() {
    let (rows, cols, asked) = (9000, 4096, std::sync::Arc::new(parking_lot::Mutex::new(Vec::new())));
    let log = asked.clone();
    let data = Bytes::by_rows(rows, cols, move |range| {
        log.lock().push(range.len());
        range.flat_map(|row| vec![(row % 113) as u8; cols]).collect()
    });
    let scales = (0..Matrix::scale_count(DType::FP8, rows, cols)).map(|at| 1.0 + at as f32).collect();
    let matrix = Matrix { name: String::new(), dtype: DType::FP8, rows, cols, data, scales };
    let first_values = |slab: Vec<u8>| {
        slab.chunks(4 * cols).map(|row| f32::from_le_bytes(*row.first_chunk().unwrap())).collect::<Vec<_>>()
    };
    let firsts: Vec<f32> =
        crate::weights::quantize::converted_slabs(&matrix, DType::F32, 2).flat_map(first_values).collect();
    assert_eq!(*asked.lock(), [4096, 4096, 808]);
    let mut row = vec![0.0; cols];
    for index in [0, 4095, 4096, 8999] {
        matrix.dequantize_row(index, &mut row);
        assert_eq!(firsts[index], row[0]);
    }
}
