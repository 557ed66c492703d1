//! The drafters on the Hugging Face hub that a typed `auto` may download.

/// A target's name, and the drafter that its maker or DFlash's authors publish for it.
const DRAFTERS: [(&str, &str); 20] = [
    ("Qwen3.8-27B", "z-lab/Qwen3.8-27B-DFlash2"),
    ("Qwen3.6-27B", "z-lab/Qwen3.6-27B-DFlash"),
    ("Qwen3.6-35B-A3B", "z-lab/Qwen3.6-35B-A3B-DFlash"),
    ("Qwen3.5-4B", "z-lab/Qwen3.5-4B-DFlash"),
    ("Qwen3.5-9B", "z-lab/Qwen3.5-9B-DFlash"),
    ("Qwen3.5-27B", "z-lab/Qwen3.5-27B-DFlash"),
    ("Qwen3.5-35B-A3B", "z-lab/Qwen3.5-35B-A3B-DFlash"),
    ("Qwen3.5-122B-A10B", "z-lab/Qwen3.5-122B-A10B-DFlash"),
    ("Qwen3-Coder-Next", "z-lab/Qwen3-Coder-Next-DFlash"),
    ("Qwen3-Coder-30B-A3B", "z-lab/Qwen3-Coder-30B-A3B-DFlash"),
    ("Qwen3-4B", "z-lab/Qwen3-4B-DFlash-b16"),
    ("Qwen3-8B", "z-lab/Qwen3-8B-DFlash-b16"),
    ("gpt-oss-20b", "z-lab/gpt-oss-20b-DFlash"),
    ("gpt-oss-120b", "z-lab/gpt-oss-120b-DFlash"),
    ("Llama-3.1-8B-Instruct", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
    ("gemma-4-E2B-it", "google/gemma-4-E2B-it-assistant"),
    ("gemma-4-E4B-it", "google/gemma-4-E4B-it-assistant"),
    ("gemma-4-12B-it", "google/gemma-4-12B-it-assistant"),
    ("gemma-4-26B-A4B-it", "google/gemma-4-26B-A4B-it-assistant"),
    ("gemma-4-31B-it", "google/gemma-4-31B-it-assistant"),
];

/// For a target without a drafter of its own, with its number of weights. docs/performance.md has the comparison.
pub(super) const GENERAL_MODEL: (&str, u64) = ("hf:HuggingFaceTB/SmolLM2-135M-Instruct", 134_500_000);

/// The `hf:` name of the drafter for the model with this name of a file, a folder or a repository.
pub(super) fn drafter_of(model: &str) -> Option<String> {
    DRAFTERS.iter().find(|(target, _)| holds_name(model, target)).map(|(_, drafter)| format!("hf:{drafter}"))
}

/// Converters change a name's case and its dashes.
pub(super) fn holds_name(model: &str, name: &str) -> bool {
    let [model, name] = [model, name].map(|name| name.to_lowercase().replace(['-', '_', ' '], ""));
    !name.is_empty() && model.contains(&name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_known_by_the_names_that_people_give_it() {
        let known = |model: &str, drafter: &str| assert_eq!(drafter_of(model).as_deref(), Some(drafter));
        known("Qwen_Qwen3.5-4B-Q4_K_M.gguf", "hf:z-lab/Qwen3.5-4B-DFlash");
        known("Qwen/Qwen3-4B", "hf:z-lab/Qwen3-4B-DFlash-b16");
        known("meta-llama-3.1-8b-instruct.Q8_0.gguf", "hf:z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat");
        assert_eq!(["Qwen3-14B", "Qwen3.5-0.8B", "sha256-0a1b"].map(drafter_of), [None, None, None]);
    }
}
