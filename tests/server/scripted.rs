//! A real model that is certain to say what a test needs.
//!
//! This Llama's one layer adds nothing, with one-hot embeddings, so its output head is a table from each token
//! to the next. The prompt's last character picks a script, and each piece of a script is a token of its own.

use std::path::Path;

use safetensors::tensor::{Dtype, TensorView};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::templates::Format;

/// Text that would add events or lines if it were written out as it is.
pub const FORGERY: &str = "a\n\ndata: [DONE]\r\n\r\nevent: forged\n\x1b[2Jb";

/// Tags and characters are cut across tokens on purpose. After any other character the model repeats it for ever.
const SCRIPTS: [(u8, &[&[u8]]); 4] = [
    (b'\n', &[b"Ask the ", b"tool.\n</th", b"ink>\n\nLooking.\n\n<tool_", TAGGED[0], TAGGED[1], TAGGED[2]]),
    (
        b'?',
        &[b"<tool_call>\n{\"name\": \"wea", b"ther\", \"arguments\": {\"city\": \"Oslo\", \"days\": 2}}\n</tool_call>"],
    ),
    (b'.', &[b"Cold \xf0\x9f", b"\xa5\xb6 in \xe6\x9d", b"\xb1\xe4\xba\xac", b" to", b"day."]),
    (b'!', &[FORGERY.as_bytes()]),
];
const TAGGED: [&[u8]; 3] = [
    b"call>\n<function=weather>\n<parameter=city>\n007 </tool_call>",
    b"\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<func",
    b"tion=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
];

/// With `echo` set, the error message shows what the template was given.
const TEMPLATE: &str = "{% if echo %}{{ raise_exception({'messages': messages, 'tools': tools} | tojson) }}{% endif %}\
    {% for m in messages %}{{ m.content }}{% endfor %}{% if enable_thinking %}{{ '<think>\\n' }}{% endif %}";

/// The size of both the vocabulary and the hidden state.
pub const WIDTH: usize = 288;
pub const END: usize = WIDTH - 1;
/// So long that a reply which repeats itself holds its slot until the test hangs up.
pub const CONTEXT: usize = 1 << 18;

type Weight<'a> = dyn Fn(usize, usize) -> f32 + 'a;

/// A Hugging Face folder. `generation` is its `generation_config.json`.
pub fn model(generation: Value) -> TempDir {
    let mut tokens: Vec<String> = (0..=255).map(|byte| spell(&[byte])).collect();
    let mut next: Vec<usize> = (0..WIDTH).collect();
    // So that a reply ends after a call that a constraint has led it through.
    next[usize::from(b'>')] = END;
    for (trigger, pieces) in SCRIPTS {
        let mut previous = usize::from(trigger);
        for piece in pieces {
            next[previous] = tokens.len();
            previous = tokens.len();
            tokens.push(spell(piece));
        }
        next[previous] = END;
    }
    // Where it may not call a tool, the model says nothing.
    let instead = |id, following| 0.5 * f32::from((id, following) == (b'?'.into(), END));
    folder(tokens, &[], TEMPLATE, generation, &|id, following| {
        f32::from(following == next[id]) + instead(id, following)
    })
}

/// A model that goes from the first of `script` through the rest. A mark may come twice: of the tokens that can follow
/// it, the earlier is a little likelier until the penalty for repetition has hit it.
pub fn in_format(format: Format, script: &[&str]) -> TempDir {
    let mut tokens: Vec<String> = (0..=255).map(|byte| spell(&[byte])).collect();
    for token in format.tokens.iter().chain(script).map(|token| spell(token.as_bytes())) {
        tokens.extend((!tokens.contains(&token)).then_some(token));
    }
    let id = |token: &&str| tokens.iter().position(|it| *it == spell(token.as_bytes())).unwrap();
    let script: Vec<usize> = script.iter().map(id).collect();
    let closers = ["}", "]", "\"", "<channel|>", "<|end|>"];
    let closers: Vec<usize> = closers.iter().filter_map(|it| tokens.iter().position(|token| token == it)).collect();
    let weight = |id, following| match script.windows(2).position(|pair| pair == [id, following]) {
        Some(at) => 1.0 - at as f32 / 100.0,
        // Off the script, the model closes whatever is open.
        None => 0.1 * f32::from(following == END || closers.contains(&following)),
    };
    folder(tokens, format.tokens, format.template, json!({"repetition_penalty": 1.5}), &weight)
}

/// `weight` gives a token and one that may follow it the strength of that step.
fn folder(mut tokens: Vec<String>, special: &[&str], template: &str, generation: Value, weight: &Weight) -> TempDir {
    tokens.extend((tokens.len()..END).map(|id| format!("unused{id}")));
    let added = special.iter().chain(&["<|im_end|>"]).map(|&content| {
        json!({"id": tokens.iter().position(|token| token == content).unwrap_or(END), "content": content,
               "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let added = Value::from_iter(added);

    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let tokenizer = json!({
        "added_tokens": added,
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": Value::from_iter(tokens.into_iter().zip(0..)), "merges": []},
    });
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": WIDTH, "hidden_size": WIDTH,
        "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32,
        "intermediate_size": 32, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": false, "eos_token_id": END,
    });
    let folder = TempDir::new().unwrap();
    let write = |name, text: String| std::fs::write(folder.path().join(name), text).unwrap();
    write("config.json", config.to_string());
    write("generation_config.json", generation.to_string());
    write("tokenizer.json", tokenizer.to_string());
    write("tokenizer_config.json", json!({"chat_template": template}).to_string());
    write_weights(&folder.path().join("model.safetensors"), weight);
    folder
}

fn write_weights(path: &Path, weight: &Weight) {
    let table = |weight: &Weight| -> Vec<f32> { (0..WIDTH * WIDTH).map(|at| weight(at % WIDTH, at / WIDTH)).collect() };
    let mut tensors = vec![
        ("model.embed_tokens".to_owned(), vec![WIDTH, WIDTH], table(&|id, row| f32::from(id == row))),
        ("lm_head".to_owned(), vec![WIDTH, WIDTH], table(weight)),
    ];
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
        tensors.push((format!("model.{name}"), vec![WIDTH], vec![2.0; WIDTH]));
    }
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"] {
        let shape = if matches!(name, "self_attn.o" | "mlp.down") { vec![WIDTH, 32] } else { vec![32, WIDTH] };
        tensors.push((format!("model.layers.0.{name}_proj"), shape, vec![0.0; 32 * WIDTH]));
    }
    let views = tensors.iter().map(|(name, shape, values)| {
        (format!("{name}.weight"), TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    safetensors::serialize_to_file(views, None, path).unwrap();
}

/// Bytes as byte-level BPE spells them.
fn spell(bytes: &[u8]) -> String {
    let is_visible = |byte: &u8| matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
    let stand_in =
        |byte: u8| char::from_u32(256 + (0..byte).filter(|other| !is_visible(other)).count() as u32).unwrap();
    bytes.iter().map(|&byte| if is_visible(&byte) { byte.into() } else { stand_in(byte) }).collect()
}
