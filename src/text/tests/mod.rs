mod message_json;
#[cfg(feature = "images")]
mod pictures;
mod pieces;
mod prompt;
mod template;
mod vocabulary;

use std::path::PathBuf;

use super::*;

const FIXTURE: &str = include_str!("../../../fixtures/pair/target/tokenizer.json");

fn spec(vocabulary: VocabularySpec) -> TextSpec {
    TextSpec {
        built: Default::default(),
        vocabulary,
        chat_template: None,
        tool_template: None,
        bos_token: None,
        eos_token: None,
        end_ids: Vec::new(),
    }
}

fn json_spec(json: impl ToString) -> TextSpec {
    spec(VocabularySpec::Json { json: json.to_string(), added: Vec::new() })
}

fn folder_from(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("set {variable}")).into()
}

#[test]
fn terminal_controls_are_disarmed() {
    assert_eq!(printable("\x1b]0;x\x07\u{9b}\u{202e}a\r\x08"), r"\u{1b}]0;x\u{7}\u{9b}\u{202e}a\u{8}");
    assert_eq!(printable("é\t👩\u{200d}🚀\n"), "é\t👩\u{200d}🚀\n");
}
