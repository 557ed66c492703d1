//! Each chat format on each route, with a scripted model that reasons and then calls a tool.

use serde_json::{Value, json};

use crate::http::{CHAT, MESSAGES, RESPONSES};
use crate::templates::{Format, GEMMA4, HARMONY, MISTRAL, MISTRAL_LIST};
use crate::*;

const ARGUMENTS: &str = r#"{"city":"Oslo"}"#;

/// Each script begins with the prompt's last token.
const SCRIPTS: [(Format, &str, &[&str]); 4] = [
    (
        MISTRAL,
        "Hm.",
        &["[/INST]", "[THINK]", "Hm.", "[/THINK]", "[TOOL_CALLS]", "weather", "[ARGS]", ARGUMENTS, "</s>"],
    ),
    (MISTRAL_LIST, "", &["[/INST]", "[TOOL_CALLS]", r#"[{"name": "weather", "arguments": "#, ARGUMENTS, "}]", "</s>"]),
    (
        GEMMA4,
        "Hm.",
        &[
            "\n",
            "<|channel>",
            "thought\nHm.\n",
            "<channel|>",
            "<|tool_call>",
            "call:weather{city:",
            "<|\"|>",
            "Oslo",
            "<|\"|>",
            "}",
            "<tool_call|>",
            "<|tool_response>",
        ],
    ),
    (
        HARMONY,
        "Hm.",
        &[
            "t",
            "<|channel|>",
            "analysis",
            "<|message|>",
            "Hm.",
            "<|end|>",
            "<|start|>",
            "assistant",
            "<|channel|>",
            "commentary to=functions.weather ",
            "<|constrain|>",
            "json",
            "<|message|>",
            ARGUMENTS,
            "<|call|>",
        ],
    ),
];

/// The texts that the events have at `pointer`, of those whose type ends so.
pub fn joined(events: &[Value], kind: &str, pointer: &str) -> String {
    let of_kind = events.iter().filter(|event| event["type"].as_str().unwrap_or_default().ends_with(kind));
    of_kind.filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

#[test]
fn reasoning_and_calls_are_streamed_on_every_route() {
    let schema = json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]});
    for (format, reasoning, script) in SCRIPTS {
        let folder = scripted::in_format(format, script);
        let server = Server::start(build(Engine::builder(folder.path()).context(1024)), |_| {});
        let expected = [reasoning, "", "weather", ARGUMENTS];

        let tool = json!({"name": "weather", "parameters": schema});
        let body = ask("?", json!({"stream": true, "tools": [{"type": "function", "function": tool}]}));
        let events = server.client.post(CHAT, &body).events();
        let fields = ["reasoning_content", "content", "tool_calls/0/function/name", "tool_calls/0/function/arguments"];
        assert_eq!(fields.map(|field| joined(&events, "", &format!("/choices/0/delta/{field}"))), expected);
        assert_eq!(joined(&events, "", "/choices/0/finish_reason"), "tool_calls");

        let body = json!({"input": "?", "stream": true, "tools": [with(tool, json!({"type": "function"}))]});
        let events = server.client.post(RESPONSES, &body).named_events();
        let fields = [
            ("reasoning_text.delta", "/delta"),
            ("output_text.delta", "/delta"),
            ("output_item.done", "/item/name"),
            ("function_call_arguments.delta", "/delta"),
        ];
        assert_eq!(fields.map(|(kind, pointer)| joined(&events, kind, pointer)), expected);

        let tools = json!([{"name": "weather", "input_schema": schema}]);
        let body = ask("?", json!({"stream": true, "tools": tools, "thinking": {"type": "adaptive"}}));
        let events = server.client.post(MESSAGES, &body).named_events();
        let fields = ["/delta/thinking", "/delta/text", "/content_block/name", "/delta/partial_json"];
        assert_eq!(fields.map(|pointer| joined(&events, "", pointer)), expected);
    }
}

#[test]
fn a_forced_call_fits_its_schema_on_every_route() {
    let schema = json!({"type": "object", "properties": {"city": {"const": "Rome"}}, "required": ["city"]});
    for (format, _, script) in SCRIPTS {
        let folder = scripted::in_format(format, script);
        let server = Server::start(build(Engine::builder(folder.path()).context(1024)), |_| {});
        let (tool, named) = (json!({"name": "weather", "parameters": schema}), json!({"name": "weather"}));
        let function = json!({"type": "function"});

        let choice = with(function.clone(), json!({"function": named}));
        let body = ask("?", json!({"tools": [{"type": "function", "function": tool}], "tool_choice": choice}));
        let mut chat = server.client.post(CHAT, &body).json(200);
        let body = json!({"input": "?", "tools": [with(tool, function.clone())], "tool_choice": with(named, function)});
        let mut responses = server.client.post(RESPONSES, &body).json(200);
        let item = responses["output"].as_array_mut().unwrap().last_mut().unwrap();
        for arguments in [&mut chat["choices"][0]["message"]["tool_calls"][0]["function"], item] {
            let arguments: Value = serde_json::from_str(arguments["arguments"].as_str().unwrap()).unwrap();
            assert_eq!(arguments, json!({"city": "Rome"}));
        }

        let tools = json!([{"name": "weather", "input_schema": schema}]);
        let body = ask("?", json!({"tools": tools, "tool_choice": {"type": "tool", "name": "weather"}}));
        let message = server.client.post(MESSAGES, &body).json(200);
        assert_eq!(message["content"].as_array().unwrap().last().unwrap()["input"], json!({"city": "Rome"}));
    }
}

#[test]
#[ignore = "downloads SmolLM3-3B and Granite 4.0 350M, and takes minutes"]
fn published_models_call_a_tool_unforced() {
    for model in ["hf:ibm-granite/granite-4.0-350m", "hf:HuggingFaceTB/SmolLM3-3B"] {
        let builder = Engine::builder(model).backend(Backend::Cpu).quantize(redraft::Quantization::Q8_0).context(4096);
        let server = Server::start(builder.build().unwrap(), |config| config.api_key = Some("sesame".into()));
        run_python("tool_loop.py", &format!("http://{}", server.client.0));
    }
}
