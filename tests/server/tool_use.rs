//! Long calls, tools that may not be called, and tools for a template that has none, on every route.

use serde_json::{Value, json};

use crate::formats::joined;
use crate::http::{CHAT, MESSAGES, RESPONSES};
use crate::templates::Format;
use crate::*;

const TAGS: Format = Format { template: "{{ tools | tojson }}{{ messages[0].content }}", tokens: &[] };
const LINES: usize = 12;

fn line(number: usize) -> String {
    format!("Line {number} has \"quotes\", a \\ and 東京 in it.\n")
}

fn text() -> String {
    (0..LINES).map(line).collect()
}

/// A model that answers a question mark with a long call of `save`, a line to a token.
fn saver() -> Server {
    let lines: Vec<String> = (0..LINES).map(|number| json!(line(number)).to_string()).collect();
    let start = ["?", "<tool_call>\n{\"name\": \"save\", \"arguments\": {\"input\": \""];
    let middle = lines.iter().map(|quoted| &quoted[1..quoted.len() - 1]);
    let script: Vec<&str> = start.into_iter().chain(middle).chain(["\"}}\n</tool_call>", "<|im_end|>"]).collect();
    let folder = scripted::in_format(TAGS, &script);
    Server::start(build(Engine::builder(folder.path()).context(2048)), |_| {})
}

/// The bodies for the chat route, Responses and Messages.
fn bodies(fields: Value) -> [Value; 3] {
    let schema = json!({"type": "object", "properties": {"input": {"type": "string"}}});
    let tools = |tool: &dyn Fn(&str) -> Value| with(json!({"tools": [tool("save"), tool("rest")]}), fields.clone());
    [
        ask("?", tools(&|name| json!({"type": "function", "function": {"name": name, "parameters": schema}}))),
        with(json!({"input": "?"}), tools(&|name| json!({"type": "function", "name": name, "parameters": schema}))),
        ask("?", tools(&|name| json!({"name": name, "input_schema": schema}))),
    ]
}

fn count(events: &[Value], pointer: &str) -> usize {
    events.iter().filter(|event| event.pointer(pointer).is_some()).count()
}

#[test]
fn a_long_call_is_streamed_in_pieces_on_every_route() {
    let (server, arguments) = (saver(), json!({"input": text()}).to_string());
    let ([chat, responses, messages], streams) = (bodies(json!({})), bodies(json!({"stream": true})));

    let (events, call) = (server.client.post(CHAT, &streams[0]).events(), "/choices/0/delta/tool_calls/0");
    assert_eq!(joined(&events, "", &format!("{call}/function/arguments")), arguments);
    assert!(count(&events, call) > 9 && events.iter().filter_map(|it| it.pointer(call)).all(|it| it["index"] == 0));
    assert_eq!(
        (count(&events, &format!("{call}/id")), &*joined(&events, "", &format!("{call}/function/name"))),
        (1, "save")
    );
    let whole = server.client.post(CHAT, &chat).json(200);
    assert_eq!(whole["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"], arguments);

    let events = server.client.post(RESPONSES, &streams[1]).named_events();
    for (kind, pointer) in
        [("arguments.delta", "/delta"), ("arguments.done", "/arguments"), ("item.done", "/item/arguments")]
    {
        assert_eq!(joined(&events, kind, pointer), arguments);
    }
    assert!(count(&events, "/delta") > 9 && count(&events, "/item") == 2);
    assert_eq!(server.client.post(RESPONSES, &responses).json(200)["output"][0]["arguments"], arguments);

    let custom = json!({"input": "?", "stream": true, "tools": [{"type": "custom", "name": "save"}]});
    let events = server.client.post(RESPONSES, &custom).named_events();
    assert_eq!(
        [joined(&events, "input.delta", "/delta"), joined(&events, "item.done", "/item/input")],
        [text(), text()]
    );
    assert!(count(&events, "/delta") > 8);

    let events = server.client.post(MESSAGES, &streams[2]).named_events();
    assert_eq!(joined(&events, "", "/delta/partial_json"), arguments);
    assert!(count(&events, "/delta/partial_json") > 9 && count(&events, "/content_block") == 1);
    assert_eq!(joined(&events, "block_stop", "/type"), "content_block_stop");
    assert_eq!(server.client.post(MESSAGES, &messages).json(200)["content"][0]["input"].to_string(), arguments);
}

#[test]
fn a_long_call_that_is_cut_off_is_not_reported_as_whole() {
    let (server, [chat, responses, messages]) = (saver(), bodies(json!({"stream": true, "max_tokens": 8})));
    let stream = server.client.post(CHAT, &chat);
    assert_eq!(stream.streamed("/finish_reason"), "length");
    let begun = stream.streamed("/delta/tool_calls/0/function/arguments");
    assert!(begun.contains("Line 6") && serde_json::from_str::<Value>(&begun).is_err(), "{begun}");

    let events = server.client.post(RESPONSES, &responses).named_events();
    let output = &events.last().unwrap()["response"]["output"];
    assert_eq!(
        [&output[0]["type"], &output[0]["status"], &output[1]["type"]],
        ["function_call", "incomplete", "message"]
    );

    let events = server.client.post(MESSAGES, &messages).named_events();
    assert_eq!(joined(&events, "", "/content_block/type"), "tool_usetext");
    assert_eq!(joined(&events, "", "/delta/stop_reason"), "max_tokens");
}

#[test]
fn a_stream_with_a_false_call_does_not_end_well() {
    let server = saver();
    let [chat, _, messages] = bodies(json!({"stream": true}));
    let stream = server.client.post(CHAT, &with(chat, json!({"stop": "Line 9"}))).body;
    assert!(stream.contains("must not be run") && !stream.contains("\"finish_reason\":\""), "{stream}");
    let stream = server.client.post(MESSAGES, &with(messages, json!({"stop_sequences": ["Line 9"]}))).body;
    assert!(stream.contains("event: error") && !stream.contains("message_delta"), "{stream}");
}

#[test]
fn a_narrower_choice_of_tools_hits_the_cache_and_makes_no_other_call() {
    let (server, [chat, responses, messages]) = (saver(), bodies(json!({"max_tokens": 20})));
    let allowed = |tool| json!({"mode": "auto", "tools": [tool]});
    let function = |name| json!({"type": "function", "function": {"name": name}});
    let in_chat = |name| json!({"type": "allowed_tools", "allowed_tools": allowed(function(name))});
    let in_responses =
        |name| with(json!({"type": "allowed_tools"}), allowed(json!({"type": "function", "name": name})));
    for (path, body, cached, choices) in [
        (
            CHAT,
            chat,
            "/usage/prompt_tokens_details/cached_tokens",
            vec![in_chat("save"), in_chat("rest"), json!("none")],
        ),
        (
            RESPONSES,
            responses,
            "/usage/input_tokens_details/cached_tokens",
            vec![in_responses("save"), in_responses("rest"), json!("none")],
        ),
        (MESSAGES, messages, "/usage/cache_read_input_tokens", vec![json!({"type": "auto"}), json!({"type": "none"})]),
    ] {
        server.client.post(path, &body).json(200);
        for (index, choice) in choices.into_iter().enumerate() {
            let reply = server.client.post(path, &with(body.clone(), json!({"tool_choice": choice}))).json(200);
            // The two tools take some 280 tokens.
            assert!(reply.pointer(cached).unwrap().as_u64().unwrap() > 250, "{reply}");
            assert_eq!(reply.to_string().contains("Line 1"), index == 0, "{reply}");
        }
    }
}

#[test]
fn pydantic_ai_gets_typed_output_from_a_template_without_tools() {
    let folder = scripted::model(json!({}));
    std::fs::write(folder.path().join("chat_template.jinja"), "{% for m in messages %}{{ m.content }}{% endfor %}")
        .unwrap();
    let engine = build(Engine::builder(folder.path()).context(4096));
    let server = Server::start(engine, |config| config.api_key = Some("sesame".into()));
    assert!(server.engine.has_plain_tools());
    let test = "PydanticAi.test_typed_object_by_a_forced_tool";
    run_python_tests("clients.py", &format!("http://{}", server.client.0), &[test]);
}

#[test]
#[ignore = "downloads SmolLM2-360M-Instruct"]
fn a_published_model_without_tools_gives_typed_output() {
    let builder = Engine::builder("hf:HuggingFaceTB/SmolLM2-360M-Instruct").quantize(redraft::Quantization::Q8_0);
    let server = Server::start(build(builder.context(1024)), |config| config.api_key = Some("sesame".into()));
    run_python("typed_output.py", &format!("http://{}", server.client.0));
}
