//! A program that is set up by a config file. It is a test binary of its own, since it must never call `Engine::demo`.

use std::path::{Path, PathBuf};

use redraft::{DraftLen, Engine, EngineOptions, Message, Request, Rollback, SpeculativeConfig};
use serde::Deserialize;
use serde_json::json;

#[derive(Debug, Deserialize)]
struct Config {
    model: PathBuf,
    #[serde(default)]
    engine: EngineOptions,
    request: Request,
}

fn read<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    toml::from_str(text).map_err(|error| error.to_string())
}

#[test]
fn the_manuals_config_file_runs() {
    let manual = std::fs::read_to_string("docs/library.md").unwrap().replace('\r', "");
    let section = manual.split("## From a config file").nth(1).unwrap();
    let text = section.split("```").nth(1).unwrap().strip_prefix("toml").unwrap();
    // Notepad starts a file with a byte order mark, and has its own line ends.
    let config: Config = read(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    let engine = Engine::builder(config.model).options(config.engine).build().unwrap();
    let info = engine.info();
    assert_eq!((info.slots, info.context, info.drafter.as_deref()), (2, 1024, Some("dflash")));
    let reply = engine.generate(config.request).unwrap();
    assert_eq!(reply.text, "Ada the fox lived in the forest");
    assert_eq!(reply.stats.acceptance_by_position().len(), 3);
}

#[test]
fn a_request_is_read_as_people_write_it_and_written_back() {
    let text = r#"
        chat = [{ role = "system", content = 'Be brief.' }, { role = "user", content = """
Two
lines""" }]
        max_tokens = 1_000  # a comment
        temperature = 1
        top_p = 0.9
        stop = ["\n\n", "END"]
        speculation.draft_len = "tree:31"
        template_args.enable_thinking = false

        [logit_bias]
        17 = -100
        "5" = 1.5

        [json_schema]
        type = "object"
        properties = { name.type = "string", age.type = "integer" }
    "#;
    let schema = json!({"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}});
    let expected = Request::chat([Message::system("Be brief."), Message::user("Two\nlines")])
        .max_tokens(1000)
        .temperature(1.0)
        .top_p(0.9)
        .stop("\n\n")
        .stop("END")
        .speculation(SpeculativeConfig { draft_len: DraftLen::Tree(31), ..Default::default() })
        .template_arg("enable_thinking", false)
        .logit_bias(17, -100.0)
        .logit_bias(5, 1.5)
        .json_schema(schema);
    for text in [text, &toml::to_string(&expected).unwrap()] {
        assert_eq!(format!("{:?}", read::<Request>(text).unwrap()), format!("{expected:?}"));
    }
}

#[test]
fn a_draft_length_is_a_number_or_a_word() {
    for (text, draft_len, rollback) in [
        ("", DraftLen::Auto, Rollback::Replay),
        ("draft_len = 0", DraftLen::Fixed(0), Rollback::Replay),
        ("draft_len = '7'", DraftLen::Fixed(7), Rollback::Replay),
        ("draft_len = 'auto'\nrollback = 'redecode'", DraftLen::Auto, Rollback::Redecode),
        ("draft_len = 'tree:63'", DraftLen::Tree(63), Rollback::Replay),
    ] {
        let expected = SpeculativeConfig { draft_len, rollback };
        assert_eq!((read(text), read(&toml::to_string(&expected).unwrap())), (Ok(expected), Ok(expected)));
    }
}

#[test]
fn a_mistake_is_named() {
    for (line, cause) in [
        ("request.speculation.draft_len = -1", "expected `auto`, a number of drafts"),
        ("request.speculation.draft_len = 2.5", "expected `auto`, a number of drafts"),
        ("request.speculation.rollback = 'undo'", "expected `replay` or `redecode`"),
        ("request.max-tokens = 5", "unknown field `max-tokens`"),
        ("request.stop = 5", "invalid type: integer `5`"),
        ("engine.slot = 2", "unknown field `slot`"),
        ("engine.quantize = 'q4'", "expected `q8_0` or `q4_k_m`"),
        ("engine.remote = ['somewhere']", "layers:"),
    ] {
        let error = read::<Config>(&format!("model = 'm'\nrequest.text = 'a'\n{line}")).unwrap_err();
        assert!(error.contains(cause) && error.contains("line 3"), "{error}");
    }
}

#[test]
fn the_demos_weights_are_only_in_a_program_that_asks_for_them() {
    for half in ["target", "dflash"] {
        let weights = std::fs::read(format!("fixtures/pair/{half}/model.safetensors")).unwrap();
        let sample = &weights[weights.len() / 2..][..64];
        let has_them = |program: &Path| std::fs::read(program).unwrap().windows(64).any(|bytes| bytes == sample);
        assert!(has_them(env!("CARGO_BIN_EXE_redraft").as_ref()), "the search cannot find the {half}");
        assert!(!has_them(&std::env::current_exe().unwrap()), "the linker has kept the {half}");
    }
}
