//! `REDRAFT_CPU`, which forces one of the CPU's code paths.

use crate::{OPENING, Run, STORY, on_cpu};

#[test]
fn every_vector_path_gives_the_same_logits() {
    let folder = tempfile::tempdir().unwrap();
    let generate = |word: &str| {
        let (mut command, file) =
            (on_cpu("generate -m fixtures/gguf/target-mixed.gguf -n 16"), folder.path().join("logits"));
        let finished = command.env("REDRAFT_CPU", word).arg(STORY).arg("--dump-logits").arg(&file).run();
        (finished, std::fs::read(file).unwrap_or_default())
    };
    let (best, expected) = generate("");
    assert!(best.exits(0).stdout.starts_with(OPENING) && !expected.is_empty());
    let words = ["avx512", "avx512bw", "avx-vnni", "avx2", "neon"];
    for (word, name) in words.into_iter().zip(["AVX-512 VNNI", "AVX-512 BW", "AVX-VNNI", "AVX2", "NEON"]) {
        let (forced, logits) = generate(word);
        if forced.code == Some(0) {
            assert!(forced.stderr.contains(&format!("CPU ({name}")) && logits == expected, "{forced:#?}");
        } else {
            assert!(forced.exits(1).error().contains(&format!("this processor does not have {name}")));
        }
    }
    // Without fused multiply-add, its last bits may differ.
    let portable = generate("portable").0.exits(0);
    assert!(portable.stderr.contains("CPU (portable code") && portable.stdout.starts_with(OPENING), "{portable:#?}");
    assert!(generate("sse").0.exits(2).error().contains("REDRAFT_CPU holds \"sse\""));
}
