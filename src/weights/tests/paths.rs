//! Files as people have them.

use std::fs;

use serde_json::json;

use super::edit::{Gguf, Scratch};
use super::*;

const PARTS: [&str; 2] = ["target-q2_k-00001-of-00002.gguf", "target-q2_k-00002-of-00002.gguf"];
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

fn gguf(name: &str) -> Vec<u8> {
    fs::read(fixture("gguf").join(name)).unwrap()
}

fn folder_with(files: &[(&str, &[u8])]) -> Scratch {
    let folder = Scratch::folder();
    for (name, bytes) in files {
        folder.write(name, bytes);
    }
    folder
}

#[test]
fn a_folder_with_one_gguf_opens_whatever_lies_beside_it() {
    let others = ["config.json", "mmproj-F16.gguf", "mtp-model.gguf", "._mon modèle.gguf", "imatrix.gguf"];
    let folder = folder_with(&others.map(|name| (name, &b"{}"[..])));
    folder.write("mon modèle.gguf", gguf("qwen3-bf16.gguf"));
    assert_eq!(target(&folder).name, "mon modèle.gguf");
}

fn found_drafter(path: impl AsRef<Path>, target: &TargetWeights) -> String {
    let search = Search { model: &source(path), target, may_download: false };
    search.trained().next().unwrap().weights.name().into()
}

#[test]
fn a_drafter_beside_its_model_is_no_second_model() {
    let folder = folder_with(&[("dflash-Tiny-BF16.gguf", &gguf("dflash.llamacpp.gguf"))]);
    assert_eq!(drafter(&folder).name, "dflash-Tiny-BF16.gguf");
    folder.write("Tiny-Q4_K_M.gguf", gguf("target-q4_k_m.gguf"));
    folder.write("dflash-Another-BF16.gguf", gguf("dflash.llamacpp.gguf"));
    let model = target(&folder);
    assert_eq!(model.name, "Tiny-Q4_K_M.gguf");
    assert_eq!(found_drafter(folder.join(&model.name), &model), "dflash-Tiny-BF16.gguf");
    assert_eq!(found_drafter(&folder, &model), "dflash-Tiny-BF16.gguf");
}

#[test]
fn a_gguf_needs_no_extension() {
    assert_eq!(target(Scratch::folder().write("sha256-0a1b", gguf("qwen3-bf16.gguf"))).architecture, "qwen3");
}

#[test]
fn text_files_may_have_byte_order_marks_crlf_or_utf16() {
    let plain = target(fixture("models/llama"));
    let encodings: [fn(&str) -> Vec<u8>; 3] = [
        |text| text.into(),
        |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for encode in encodings {
        let scratch = Scratch::folder();
        let folder = scratch.copy_into("models/llama", "Zoë's 模型 (1)");
        for path in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
            if let Ok(text) = fs::read_to_string(&path) {
                fs::write(path, encode(&format!("\u{feff}{}", text.replace('\n', "\r\n")))).unwrap();
            }
        }
        let saved = target(&folder);
        assert_eq!(saved.name, "Zoë's 模型 (1)");
        assert_eq!((digest(&saved), format!("{:?}", saved.text)), (digest(&plain), format!("{:?}", plain.text)));
    }
}

#[cfg(unix)]
#[test]
fn the_hub_cache_opens_through_its_links() {
    let cache = Scratch::folder();
    let (repository, blobs) =
        (cache.join("models--me--tiny"), cache.copy_into("models/llama", "models--me--tiny/blobs"));
    let snapshot = repository.join("snapshots/abc");
    fs::create_dir_all(&snapshot).unwrap();
    cache.write("models--me--tiny/refs/main", "abc");
    for (index, entry) in fs::read_dir(fixture("models/llama")).unwrap().enumerate() {
        let name = entry.unwrap().file_name();
        fs::rename(blobs.join(&name), blobs.join(index.to_string())).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{index}"), snapshot.join(name)).unwrap();
    }
    for path in [&repository, &snapshot, &snapshot.join("config.json"), &snapshot.join("model.safetensors")] {
        assert_eq!(target(path).name, "me/tiny");
    }
    fs::remove_dir_all(blobs).unwrap();
    assert_eq!(refusal(snapshot), "config.json: it is a link to a file that does not exist");
}

#[test]
fn an_index_cannot_leave_its_folder() {
    let scratch = Scratch::folder();
    let folder = scratch.copy_into("models/llama", "model");
    let outside = scratch.join("outside.safetensors");
    fs::rename(folder.join("model.safetensors"), &outside).unwrap();
    for shard in ["../outside.safetensors", "..\\outside.safetensors", outside.to_str().unwrap(), "C:x", "..", ""] {
        scratch.write("model/model.safetensors.index.json", json!({"weight_map": {"x": shard}}).to_string());
        assert!(refusal(&folder).ends_with("which is not in the model's folder"), "{shard}");
    }
}

#[test]
fn a_drafters_kind_may_stand_anywhere_in_its_name() {
    for name in ["Tiny-DSpark-Q8_0.gguf", "Tiny.dflash2.gguf", "Tiny-speculator.gguf"] {
        let folder =
            folder_with(&[(name, &gguf("dflash.llamacpp.gguf")), ("Tiny-MTP.gguf", &gguf("target-q4_k_m.gguf"))]);
        let model = target(&folder);
        assert_eq!(found_drafter(&folder, &model), name);
    }
}

#[test]
fn a_peft_adapter_is_refused_by_name_unless_other_weights_are_named() {
    let folder = Scratch::copy("models/llama");
    folder.write("adapter_config.json", "{}");
    folder.write("adapter_model.safetensors", "its tensors");
    for name in ["", "config.json", "adapter_model.safetensors"] {
        let refusal = refusal(folder.join(name));
        assert!(refusal.contains("PEFT adapter (adapter_config.json)") && refusal.contains("name one of"), "{refusal}");
    }
    assert_eq!(digest(&target(folder.join("model.safetensors"))), digest(&target(fixture("models/llama"))));
    let alone = refusal(folder.remove("config.json").remove("model.safetensors"));
    assert!(alone.contains("PEFT adapter") && alone.ends_with("with --lora"), "{alone}");
}

#[test]
fn what_is_missing_is_named() {
    let mut report = Report::default();
    let llama = || Scratch::copy("models/llama");
    report.add("no file", refusal(Scratch::folder().join("model.gguf")));
    report.add("an empty folder", refusal(Scratch::folder()));
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        report.add(format!("no {name}"), refusal(llama().remove(name)));
    }
    report.add("no second shard", refusal(llama().sharded(&SHARDS).remove(SHARDS[1])));
    let no_index = llama().sharded(&SHARDS).remove("model.safetensors.index.json");
    report.add("no index", refusal(&no_index));
    report.add("a shard without an index", refusal(no_index.join(SHARDS[0])));
    for names in [&["pytorch_model.bin"][..], &["model.gguf.part"], &["b-Q8_0.gguf", "a-Q4_K_M.gguf"]] {
        let files: Vec<_> = names.iter().map(|name| (*name, &b"x"[..])).collect();
        report.add(names.join(" and "), refusal(folder_with(&files)));
    }

    let [first, second] = PARTS.map(gguf);
    let shorter = Gguf::read(&format!("gguf/{}", PARTS[1])).tensors(|table| drop(table.pop_last())).bytes();
    let unrelated = Gguf::default().bytes();
    report.add("no second part", refusal(folder_with(&[(PARTS[0], &first)]).join(PARTS[0])));
    report.add("no first part", refusal(folder_with(&[(PARTS[1], &second)]).join(PARTS[1])));
    for (case, second) in [("a cut part", &second[..9000]), ("a stranger", &unrelated), ("another split", &shorter)] {
        report.add(case, refusal(folder_with(&[(PARTS[0], &first), (PARTS[1], second)]).join(PARTS[0])));
    }
    insta::assert_snapshot!(report.0);
}
