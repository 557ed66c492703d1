//! The tokenizer, chat template and sampling advice in GGUF metadata.

use serde_json::Value;

use super::header::Metadata;
use crate::error::{Result, ensure};
use crate::text::{GgufVocabulary, TextSpec, VocabularySpec};
use crate::weights::settings::Advice;

pub(super) const TOKENS: &str = "tokenizer.ggml.tokens";
const NORMAL_TOKEN: i32 = 1;

pub(super) fn spec(metadata: &Metadata, vocabulary: usize) -> Result<TextSpec> {
    let settings = metadata.settings("tokenizer.ggml.");
    let model = settings.text("model")?.ok_or_else(|| settings.missing("model"))?;
    let (models, has_scores) = (GgufVocabulary::MODELS, model == "llama");
    ensure!(
        models.contains(&&*model),
        Unsupported,
        "the tokenizer {model} is not supported ({} are)",
        models.join(", ")
    );
    let count = metadata.len_of(TOKENS).unwrap_or(0);
    ensure!(count <= vocabulary, Load, "it has {count} tokens, but embeddings for only {vocabulary}");

    let string = |value| if let Value::String(text) = value { Some(text) } else { None };
    let tokens = metadata.list(TOKENS, string)?.ok_or_else(|| settings.missing("tokens"))?;
    let (mut merges, mut scores) = (Vec::new(), Vec::new());
    if has_scores {
        let score = |value: Value| Some(value.as_f64()? as f32);
        scores = metadata.list("tokenizer.ggml.scores", score)?.ok_or_else(|| settings.missing("scores"))?;
    } else {
        merges = metadata.list("tokenizer.ggml.merges", string)?.ok_or_else(|| settings.missing("merges"))?;
    }
    let token_types = metadata.list("tokenizer.ggml.token_type", |value| value.as_i64()?.try_into().ok())?;
    let token_types = token_types.unwrap_or_else(|| vec![NORMAL_TOKEN; count]);
    ensure!(token_types.len() == count, Load, "it has {count} tokens, but {} token types", token_types.len());

    let id = |key| settings.token_ids(key).into_iter().find(|&id| (id as usize) < count);
    let text = |key| id(key).map(|id| tokens[id as usize].clone());
    let ends = ["eos_token_id", "eot_token_id", "eom_token_id", "eos_token_ids"];
    let (mut pre, mut add_bos) =
        (settings.text("pre")?.unwrap_or_else(|| "default".into()), settings.flag("add_bos_token")?);
    // SmolLM3's tokenizer takes a word that is a token as it is, like Llama 3's. llama.cpp's converter misses that.
    if pre == "smaug-bpe" && metadata.settings("general.").text("architecture")?.is_some_and(|it| it == "smollm3") {
        (pre, add_bos) = ("llama-bpe".into(), add_bos.or(Some(false)));
    }
    Ok(TextSpec {
        built: Default::default(),
        chat_template: metadata.settings("tokenizer.").text("chat_template")?,
        tool_template: metadata.settings("tokenizer.chat_template.").text(crate::text::TOOL_USE)?,
        bos_token: text("bos_token_id"),
        eos_token: text("eos_token_id"),
        end_ids: ends.iter().flat_map(|key| settings.token_ids(key)).filter(|&id| (id as usize) < count).collect(),
        vocabulary: VocabularySpec::Gguf(GgufVocabulary {
            model,
            add_space: settings.flag("add_space_prefix")?,
            pre,
            bos_id: id("bos_token_id"),
            add_bos,
            tokens,
            token_types,
            scores,
            merges,
        }),
    })
}

pub(super) fn sampling(metadata: &Metadata) -> Advice {
    metadata.settings("general.sampling.").sampling("temp", "penalty_repeat")
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use tokenizers::NormalizedString;

    use super::*;
    use crate::text::Text;
    use crate::weights::files;
    use crate::weights::tensors::Tensors;

    #[test]
    #[ignore = "needs REDRAFT_TEST_VOCABULARIES: llama.cpp's folder `models`"]
    fn vocabularies_give_the_ids_of_llama_cpp() {
        let folder = PathBuf::from(std::env::var_os("REDRAFT_TEST_VOCABULARIES").expect("the variable is not set"));
        for name in ["llama-spm", "phi-3", "gemma-4", "llama-bpe", "qwen2", "qwen35"] {
            let path = |ending| folder.join(format!("ggml-vocab-{name}.gguf{ending}"));
            let file = files::map(&path("")).unwrap().unwrap();
            let metadata = super::super::header::parse(&file, &mut Tensors::default()).unwrap();
            let text = Text::new(spec(&metadata, usize::MAX).unwrap()).unwrap();
            let [inputs, outputs] = [".inp", ".out"].map(|ending| std::fs::read_to_string(path(ending)).unwrap());
            let inputs: Vec<_> = inputs.split_terminator("\n__ggml_vocab_test__\n").collect();
            assert!(inputs.len() > 40 && inputs.len() == outputs.lines().count(), "{name}");
            for (input, output) in inputs.into_iter().zip(outputs.lines()) {
                let expected: Vec<u32> = output.split_whitespace().map(|id| id.parse().unwrap()).collect();
                assert_eq!(text.decode(&expected), input, "{name}");
                // Qwen's tokenizer.json composes accents, and llama.cpp does not.
                let composed = NormalizedString::from(input).nfc().get().to_owned();
                if name.starts_with("qwen") && composed != input {
                    assert_eq!(text.decode(&text.encode(input, false).unwrap()), composed);
                } else {
                    assert_eq!(text.encode(input, false).unwrap(), expected, "{name}: {input:?}");
                }
            }
        }
    }
}
