//! Opt-in checks against files that are not in this repository.

use super::edit::Scratch;
use super::*;
use crate::weights::huggingface::Shape;
use crate::weights::layer::{ExpertsShape, LayerSpec, MixerSpec};

fn describe(shape: Shape) -> String {
    let heads = |layer: &LayerSpec| {
        let it = &layer.attention().unwrap().shape;
        let (pairs, slowest) = (it.rope.frequencies.len(), it.rope.frequencies.last().unwrap());
        format!("{}/{}x{} {pairs} pairs to {slowest:.1e}", it.heads, it.kv_heads, it.head_dim)
    };
    match shape {
        Shape::Target(it) => {
            let layers = &it.network.layers;
            let delta = match layers[0].mixer {
                MixerSpec::Delta(it) => {
                    format!(" {}/{}x{}", it.shape.key_heads, it.shape.value_heads, it.shape.head_dim)
                }
                MixerSpec::Attention(_) => String::new(),
            };
            let recurrent = layers.iter().filter(|layer| layer.attention().is_none()).count();
            let ffn = match (layers[0].ffn.experts, layers[0].ffn.width) {
                (ExpertsShape { count: 0, .. }, width) => width.to_string(),
                (ExpertsShape { count, chosen, width }, shared_width) => {
                    format!("{chosen}/{count}x{width}+{shared_width}")
                }
            };
            assert!(!it.tied_head);
            let (name, attention) = (it.family.name, layers.len() - recurrent);
            format!(
                "{name} {recurrent}+{attention} {}x{} {ffn} {}{delta}",
                it.vocabulary,
                it.hidden,
                heads(&layers[layers.len() - 1])
            )
        }
        Shape::Assistant(_) => "assistant".into(),
        Shape::Drafter(it) => {
            let layers: String = it.sliding.iter().map(|&sliding| if sliding { 'S' } else { 'F' }).collect();
            let dflash2 = it.dflash2.map(|it| (it.conv_taps, it.group_size, it.rank, it.candidates));
            let rest = (it.block_size, it.mask_token, it.taps, it.window, it.causal, dflash2);
            format!("{layers} {} {} {} {rest:?}", it.hidden, it.layer.ffn.width, heads(&it.layer))
        }
    }
}

#[test]
#[ignore = "needs published config files, named after their models, in the folder REDRAFT_CONFIGS"]
fn published_configs_give_their_shapes() {
    let large = "qwen35 48+16 248320x5120 17408 24/4x256 32 pairs to 1.7e-7 16/48x128";
    let expected = [
        ("Llama-3.1-8B", "llama 0+32 128256x4096 14336 32/8x128 64 pairs to 3.1e-7"),
        ("Qwen3-8B", "qwen3 0+36 151936x4096 12288 32/8x128 64 pairs to 1.2e-6"),
        ("Qwen3.5-9B", "qwen35 24+8 248320x4096 12288 16/4x256 32 pairs to 1.7e-7 16/32x128"),
        ("Qwen3.5-27B", large),
        ("Qwen3.6-27B", large),
        ("Qwen3.6-27B-FP8", large),
        ("Qwen3.5-35B-A3B", "qwen35moe 30+10 248320x2048 8/256x512+512 16/2x256 32 pairs to 1.7e-7 16/32x128"),
        (
            "Qwen3-8B-DFlash",
            "FFFFF 4096 12288 32/8x128 64 pairs to 1.2e-6 (16, 151669, [1, 9, 17, 25, 33], None, None, None)",
        ),
        (
            "Qwen3.6-27B-DFlash",
            "SSSSF 5120 17408 32/8x128 64 pairs to 1.3e-7 (16, 248070, [1, 16, 31, 46, 61], Some(2048), None, None)",
        ),
        (
            "Qwen3.8-27B-DFlash2",
            "SSSSS 5120 17408 32/8x128 64 pairs to 1.3e-7 \
             (8, 248070, [5, 19, 33, 47, 61], Some(2048), Some(false), Some((2, 16, 256, 16)))",
        ),
        (
            "Qwen3.6-35B-A3B-DFlash2",
            "SSSSSS 2048 6144 32/8x128 64 pairs to 1.3e-7 \
             (8, 248077, [1, 6, 11, 16, 22, 27, 32, 37], Some(2048), Some(false), Some((2, 16, 256, 16)))",
        ),
    ];
    let configs = PathBuf::from(std::env::var_os("REDRAFT_CONFIGS").expect("REDRAFT_CONFIGS should be set"));
    for (model, shape) in expected {
        let folder = Scratch::folder();
        folder.write("config.json", std::fs::read(configs.join(format!("{model}.json"))).unwrap());
        assert_eq!(describe(huggingface::shape(&files::Folder::Disk(folder.join(""))).unwrap().1), shape, "{model}");
    }
}

#[cfg(feature = "hub")]
#[test]
#[ignore = "downloads 270 MB into the Hugging Face cache"]
fn a_published_model_opens_by_its_hub_name() {
    let model = target("hf:HuggingFaceTB/SmolLM2-135M-Instruct");
    assert_eq!(model.name, "HuggingFaceTB/SmolLM2-135M-Instruct");
    assert_eq!((model.architecture, model.layers.len(), model.embedding.rows, model.hidden), ("llama", 30, 49152, 576));
    assert!(model.head.is_none() && model.text.chat_template.is_some());
}
