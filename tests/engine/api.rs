//! Requests as data, typed drafters, and errors that a program can act on.

use std::error::Error as _;

use redraft::{
    Backend, DraftSource, Effort, Engine, ErrorKind, Message, Request, SpeculativeConfig, ToolCall, ToolChoice, Value,
};
use serde_json::json;

use crate::support::*;

fn read(form: Value) -> Result<Request, String> {
    serde_json::from_value(form).map_err(|error| error.to_string())
}

fn with_every_setting(request: Request) -> Request {
    let request = request.tools([json!({"name": "f"})]).tool_choice(ToolChoice::Named("f".into()));
    let request = request.parallel_tool_calls(false).template_arg("a", 1).reasoning_effort(Effort::Low);
    let request = request.continue_final_message(true).escape_special_tokens(false);
    let request = request.parse_reasoning(false).parse_tool_calls(false).max_tokens(9).stop("x").ignore_eos(true);
    let request = request.allowed_tools(["f"]).reasoning_budget(4).min_tokens(2).stop_token_ids([7]).min_indent(3);
    let request =
        request.repeat_last_n(6).temperature(0.7).top_k(3).top_p(0.9).min_p(0.1).seed(u64::MAX).model_sampling(true);
    let request = request.repetition_penalty(1.1).presence_penalty(0.2).frequency_penalty(0.3).logit_bias(5, -1.5);
    request.logprobs(2).prompt_logprobs(true).logits(true).cache(false).cache_salt("s").speculation(redecoding(7))
}

#[test]
fn a_request_survives_serde() {
    let mut turn = Message::assistant("");
    turn.tool_calls.push(ToolCall::from_json("f", r#"{"n": 123456789012345678901234567890}"#));
    let full = with_every_setting(Request::chat([turn]).json_schema(json!({"type": "object"})));
    insta::assert_snapshot!(serde_json::to_string(&full).unwrap());
    let infill = Request::infill("a", "b").related_file("c", "d").choice(["e"]).tool_choice(ToolChoice::None);
    for request in [full, Request::text("a").regex("b").speculation(tree(9)), Request::tokens([1]).lark("c"), infill] {
        let read: Request = serde_json::from_str(&serde_json::to_string(&request).unwrap()).unwrap();
        assert_eq!(format!("{read:?}"), format!("{request:?}"));
    }
    let brief = read(json!({"text": "a", "speculation": {"draft_len": 0}})).unwrap();
    assert_eq!(format!("{brief:?}"), format!("{:?}", Request::text("a").speculation(SpeculativeConfig::PLAIN)));
}

#[test]
fn serde_refuses_what_it_would_have_to_drop() {
    let call = json!({"name": "f", "arguments": {}, "args": 1});
    for (form, cause) in [
        (json!({"text": "a", "max_token": 1}), "unknown field `max_token`"),
        (json!({"text": "a", "speculation": {"draft": 1}}), "unknown field `draft`"),
        (json!({"chat": [{"role": "user", "contents": "a"}]}), "unknown field `contents`"),
        (json!({"chat": [{"role": "assistant", "tool_calls": [call]}]}), "unknown field `args`"),
        (json!({"text": "a", "speculation": {"draft_len": "tree:64"}}), "up to 63"),
        (json!({"infill": {"prefix": "a", "suffix": "b", "middle": "c"}}), "unknown field `middle`"),
        (json!({"max_tokens": 1}), "exactly one of"),
        (json!({"text": "a", "tokens": [1]}), "exactly one of"),
        (json!({"text": "a", "regex": "b", "lark": "c"}), "only one of"),
    ] {
        let error = read(form).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    let masked = serde_json::to_string(&Request::text("a").token_mask(|_, _| {}));
    assert!(masked.unwrap_err().to_string().contains("token_mask"));
}

#[test]
fn a_typed_drafter_is_never_taken_for_a_word() {
    let built = |source| pair(Backend::Cpu).draft_source(source).build().map(|engine| engine.info().drafter.clone());
    assert_eq!(built(DraftSource::None).unwrap(), None);
    assert_eq!(built(DraftSource::Copy).unwrap().unwrap(), "copy");
    assert_eq!(built(DraftSource::Model(fixture("pair/dflash2"))).unwrap().unwrap(), "dflash2");
    assert!(built(DraftSource::Model("copy".into())).unwrap_err().to_string().starts_with("copy: there is no such"));
}

#[test]
fn an_unsupported_model_is_told_from_a_damaged_one_whose_error_has_its_cause() {
    fn crosses_threads_and_panics(_: impl Send + Sync + std::panic::UnwindSafe + std::panic::RefUnwindSafe) {}

    let folder = folder_of(&["models/llama"]);
    let refusal = |config| {
        std::fs::write(folder.path().join("config.json"), config).unwrap();
        Engine::builder(folder.path()).describe().unwrap_err()
    };
    assert_eq!(refusal(r#"{"model_type": "bert"}"#).kind(), ErrorKind::Unsupported);
    let damaged = refusal("{ not JSON }");
    assert!(damaged.kind() == ErrorKind::Load && damaged.source().unwrap().is::<serde_json::Error>(), "{damaged:?}");
    crosses_threads_and_panics(damaged);
}

#[test]
fn a_drafters_files_are_described() {
    let description = Engine::builder(fixture("pair/dflash")).describe().unwrap();
    assert!(description["kind"] == "drafter" && description["architecture"] == "dflash", "{description}");
}
