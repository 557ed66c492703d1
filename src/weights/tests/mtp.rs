//! MTP heads in each kind of file.

use serde_json::json;

use super::edit::{Gguf, Scratch, Table, floats, rename};
use super::*;
use crate::weights::huggingface::shards;
use crate::weights::tensors::Tensor;
use crate::{Backend, DraftLen, Engine, EngineBuilder, Message, Request, SpeculativeConfig, diagnostics, testing};

const TRUNK: &str = "gguf/target-q4_k_m.gguf";

fn head_tensors() -> Table {
    shards::parse(&std::fs::read(fixture("pair/mtp/mtp.safetensors")).unwrap().into()).unwrap().into_iter().collect()
}

/// The trunk with the head as its ninth block, named and normed as llama.cpp's converter does.
fn gguf_with_head() -> Gguf {
    let names = [
        ("mtp.fc", "mtp.layers.0.nextn.eh_proj"),
        ("mtp.pre_fc_norm_embedding", "mtp.layers.0.nextn.enorm"),
        ("mtp.pre_fc_norm_hidden", "mtp.layers.0.nextn.hnorm"),
        ("mtp.norm", "mtp.layers.0.nextn.shared_head_norm"),
        ("mtp.layers.0", "blk.8"),
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "post_attention_norm"),
        ("self_attn.o_proj", "attn_output"),
        ("self_attn.", "attn_"),
        ("mlp.", "ffn_"),
        ("_proj.weight", ".weight"),
        ("nextn.eh.", "nextn.eh_proj."),
    ];
    let mut head = rename(head_tensors(), &names);
    for Tensor { shape, content } in head.values_mut().filter(|tensor| tensor.shape.len() == 1) {
        let ((dtype, bytes), mut norm) = (content.as_ref().unwrap(), vec![0.0_f32; shape[0]]);
        dequantize::values(*dtype, bytes, &mut norm);
        *content = Ok((DType::F32, norm.iter().flat_map(|it| (1.0 + it).to_le_bytes()).collect::<Vec<u8>>().into()));
    }
    let settings = json!({".block_count": 9, ".nextn_predict_layers": 1, ".attention.recurrent_layers": null});
    Gguf::read(TRUNK).set(&settings).tensors(|table| table.extend(head))
}

fn head_alone() -> Gguf {
    gguf_with_head().tensors(|table| table.retain(|name, _| name.starts_with("blk.8.")))
}

fn digest(head: &MtpWeights) -> Vec<String> {
    let norms = [&head.embedding_norm, &head.hidden_norm, &head.layer.mixer_frame.norm, &head.layer.ffn_frame.norm];
    let norms = norms.into_iter().chain(&head.final_norm).map(|norm| hash(norm).to_string());
    norms.chain(matrix_lines(head.matrices())).collect()
}

#[test]
fn every_kind_of_file_gives_the_same_head() {
    let folder = |table: Table| Scratch::copy("pair/target").tensors(|own| own.extend(table));
    let own_head = |path: Scratch| digest(&target(path).mtp.unwrap().unwrap());
    let expected = own_head(folder(head_tensors()));
    assert_eq!(own_head(folder(rename(head_tensors(), &[("mtp.", "model.mtp.")]))), expected);
    assert_eq!(own_head(gguf_with_head().file()), expected);
    let file = head_alone().file();
    let Opened::Mtp(separate) = open_drafter(&source(&file), &target(fixture(TRUNK)), &quiet).unwrap() else {
        panic!("it should be a head");
    };
    assert_eq!(digest(&separate), expected);
}

#[test]
fn heads_that_cannot_work_are_refused() {
    let (mut report, alone) = (Report::default(), head_alone().file());
    let pair = |head: &Scratch, model| cause(head, open_drafter(&source(head), &target(fixture(model)), &quiet));
    report.add("another target", pair(&alone, "models/hybrid"));
    report.add("as a target", cause(&alone, open_target(&source(&alone), &quiet)));
    report.add("a reduced vocabulary", pair(&head_alone().with("d2t", floats(&[4], 0.0)).file(), TRUNK));
    let damaged = gguf_with_head().tensors(|table| drop(table.remove("blk.8.nextn.hnorm.weight")));
    report.add("a damaged head in a sound target", target(damaged.file()).mtp.unwrap().err().unwrap().to_string());
    insta::assert_snapshot!(report.0);
}

fn engine(builder: EngineBuilder, backend: Backend) -> Engine {
    diagnostics::validated(builder).backend(backend).context(256).prefix_cache_bytes(0).build().unwrap()
}

fn story() -> Request {
    let request = Request::chat([Message::user("Tell a story about Ada the fox in the forest.")]);
    request
        .max_tokens(30)
        .ignore_eos(true)
        .speculation(SpeculativeConfig { draft_len: DraftLen::Fixed(6), ..Default::default() })
}

#[test]
fn a_separate_head_is_found_beside_its_model_and_drafts() {
    let folder = Scratch::folder();
    let model = folder.write("toy.gguf", Gguf::read(TRUNK).bytes());
    folder.write("mtp-toy.gguf", head_alone().bytes());
    let engine = engine(Engine::builder(model).drafter("auto"), Backend::Cpu);
    assert_eq!(engine.info().drafter.as_deref(), Some("mtp-toy.gguf"));
    assert!(engine.generate(story()).unwrap().stats.tokens_per_round() > 3.0);
}

/// The random mixture of experts, with a copy of its attention layer as a head.
fn experts_with_a_head() -> Scratch {
    Scratch::copy("models/moe-fp8").tensors(|table| {
        let query = table.keys().find(|name| name.ends_with("self_attn.q_proj.weight")).unwrap();
        let prefix = query.strip_suffix("self_attn.q_proj.weight").unwrap().to_owned();
        let layer: Table = table.clone().into_iter().filter(|(name, _)| name.starts_with(&prefix)).collect();
        let hidden = layer[&format!("{prefix}input_layernorm.weight")].shape[0];
        table.extend(rename(layer, &[(&prefix, "mtp.layers.0.")]));
        let fusion = (0..2 * hidden * hidden).flat_map(|at| (0.05 * (at as f32).sin()).to_le_bytes());
        let content = Ok((DType::F32, fusion.collect::<Vec<u8>>().into()));
        table.insert("mtp.fc.weight".into(), Tensor { shape: vec![hidden, 2 * hidden], content });
        for norm in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"] {
            table.insert(format!("mtp.{norm}.weight"), floats(&[hidden], 0.1));
        }
    })
}

#[test]
fn a_head_with_experts_and_an_untied_embedding_drafts_alike_on_the_cpu_and_on_vulkan() {
    let folder = experts_with_a_head();
    let weights = target(&folder);
    assert!(weights.head.is_some() && matches!(weights.mtp.unwrap().unwrap().layer.ffn, FfnWeights::Experts(_)));
    let [cpu, vulkan] = [Backend::Cpu, Backend::Vulkan].map(|backend| {
        let engine = engine(Engine::builder(&folder).drafter("mtp").drafter_type(crate::DrafterType::File), backend);
        let rounds = testing::assert_drafted_equals_plain(&engine, story().max_tokens(8)).drafted.stats.rounds;
        let before = diagnostics::counters(&engine).unwrap().host_waits;
        engine.generate(story().max_tokens(8)).unwrap();
        assert!(diagnostics::counters(&engine).unwrap().host_waits - before <= 2 * rounds.len() as u64);
        rounds
    });
    assert_eq!(cpu, vulkan);
}
