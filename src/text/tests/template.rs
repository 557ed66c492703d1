use serde_json::{Value, json};

use super::*;
use crate::ErrorKind;

fn render_chat(source: &str, chat: &Chat) -> Result<String> {
    Template::new(Some(source.into()), Some("<s>".into()), None)?.render(chat)
}

/// Renders with `x` as a template argument.
fn render(source: &str, x: Value) -> Result<String> {
    render_chat(source, &Chat { template_args: [("x".to_owned(), x)].into_iter().collect(), ..Chat::default() })
}

#[test]
fn tojson_writes_what_python_writes() {
    let x = json!({"z": "it's <é> & 🦊\n\u{1}", "a": [1, 2.0, 1e-5, 1e16, 0.0001, null, true], "e": {}});
    assert_eq!(
        render("{{ x | tojson }}", x).unwrap(),
        r#"{"z": "it's <é> & 🦊\n\u0001", "a": [1, 2.0, 1e-05, 1e+16, 0.0001, null, true], "e": {}}"#
    );
    let x = json!({"z": ["é🦊"], "a": []});
    assert_eq!(
        render("{{ x | tojson(indent=2) }}", x.clone()).unwrap(),
        "{\n  \"z\": [\n    \"é🦊\"\n  ],\n  \"a\": []\n}"
    );
    assert_eq!(
        render("{{ x | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}", x).unwrap(),
        r#"{"a":[],"z":["\u00e9\ud83e\udd8a"]}"#
    );
}

#[test]
fn templates_behave_as_in_python() {
    for (source, expected) in [
        ("  {% if true %}\r\na\r\n  {% endif %}\n{{ bos_token }}{{ eos_token }}<&>\n", "a\n<s><&>"),
        ("{{ true | string }} {{ none | string }} {{ 0.00001 | string }}", "True None 1e-05"),
        ("{{ tools is none }} {{ tools is iterable }} {{ 'a' is sequence }}", "True False True"),
        ("{{ ' \x1fa ' | trim }}{{ 'xbx' | trim('x') }}{{ 'c,\n'.rstrip('\n').split(',')[::-1][-1] }}", "abc"),
        ("{%- generation %}a{% endgeneration -%}", "a"),
    ] {
        assert_eq!(render(source, json!(null)).unwrap(), expected, "{source}");
    }
    let date = |format, seconds| python::strftime(format, jiff::Timestamp::from_second(seconds).unwrap());
    let common = "%a %d %b %Y, %B %m %H:%M:%S";
    assert_eq!(date(common, 1_709_210_096).unwrap(), "Thu 29 Feb 2024, February 02 12:34:56");
    assert_eq!(date(common, 1_767_225_599).unwrap(), "Wed 31 Dec 2025, December 12 23:59:59");
    assert_eq!(date("%A %-d, %I %p, %x, 100%%", 1_709_650_000).unwrap(), "Tuesday 5, 02 PM, 03/05/24, 100%");
    assert!(date("%!", 0).is_err() && date("%", 0).is_err());
}

#[test]
fn messages_reach_the_template_in_openai_form() {
    let mut turn = Message::assistant("");
    turn.reasoning = Some("hm".into());
    turn.tool_calls.push(ToolCall { id: Some("1".into()), ..ToolCall::new("f", json!({"b": 1, "a": 2})) });
    let messages = vec![Message::user("q"), turn, Message { tool_call_id: Some("1".into()), ..Message::tool("r") }];
    let chat = Chat { messages, tools: vec![json!({"type": "function"})], ..Chat::default() };
    let seen = render_chat("{{ [messages, tools, add_generation_prompt] | tojson }}", &chat).unwrap();
    let call = json!({"type": "function", "function": {"name": "f", "arguments": {"b": 1, "a": 2}}, "id": "1"});
    let messages = json!([
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "content": "r", "tool_call_id": "1"},
    ]);
    assert_eq!(serde_json::from_str::<Value>(&seen).unwrap(), json!([messages, chat.tools, true]));
}

#[test]
fn a_missing_or_broken_template_fails_only_when_used() {
    for (source, cause) in [(None, "no chat template"), (Some("{% if".into()), "is broken")] {
        let text = Text::new(TextSpec { chat_template: source, ..json_spec(FIXTURE) }).unwrap();
        assert!(text.prompt(Chat::default()).err().unwrap().to_string().contains(cause));
    }
}

#[test]
fn a_template_may_refuse_a_conversation() {
    let error =
        render("{% macro m() %}{{ raise_exception('No user.') }}{% endmacro %}{{ m() }}", json!(0)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_eq!(error.to_string(), "the chat template refuses this conversation: No user.");
    let chat = Chat { template_args: [("messages".to_owned(), json!([]))].into_iter().collect(), ..Chat::default() };
    assert!(render_chat("", &chat).unwrap_err().to_string().contains("`messages`"));
}

#[test]
fn tools_that_the_model_would_never_see_are_refused() {
    let chat = Chat { tools: vec![json!({"type": "function"})], ..Chat::default() };
    let error = render_chat("{{ messages }}", &chat).unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("`tools`"), "{error}");
}

#[test]
fn work_and_output_are_bounded() {
    let grow = |start, step, times, end| {
        format!(
            "{{% set n = namespace(v={start}) %}}{{% for _ in range({times}) %}}\
             {{% set n.v = {step} %}}{{% endfor %}}{end}"
        )
    };
    for (source, cause) in [
        ("{% for a in range(9999) %}{% for b in range(9999) %}{{ '' }}{% endfor %}{% endfor %}".into(), "steps"),
        (grow("'ab'", "n.v ~ n.v", 60, ""), "steps"),
        (grow("[]", "[n.v, n.v]", 60, "{{ n.v | tojson }}"), "steps"),
        (grow("[]", "[n.v]", 200, "{{ n.v | tojson }}"), "levels"),
        (grow("[]", &format!("{}n.v{}", "[".repeat(40), "]".repeat(40)), 99999, ""), "steps"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}".into(), "recursion"),
        ("{{ 'a' * 5000000 }}".into(), "5000000 bytes"),
        ("a".repeat(2 << 20), "the limit is 1048576"),
    ] {
        let error = render(&source, json!(0)).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

fn recorded_message(json: &Value) -> Message {
    let text = |value: &Value| value.as_str().map(String::from);
    let parts = json["content"].as_array().into_iter().flatten().filter_map(|part| text(&part["text"]));
    let content = text(&json["content"]).unwrap_or_else(|| parts.collect());
    let mut message = match json["role"].as_str().unwrap() {
        "system" => Message::system(content),
        "user" => Message::user(content),
        "assistant" => Message::assistant(content),
        _ => Message::tool(content),
    };
    message.reasoning = text(&json["reasoning_content"]);
    for call in json["tool_calls"].as_array().into_iter().flatten().map(|call| &call["function"]) {
        message.tool_calls.push(ToolCall::new(text(&call["name"]).unwrap(), call["arguments"].clone()));
    }
    message
}

#[test]
#[ignore = "needs REDRAFT_TEST_TEMPLATES: a folder of NAME.jinja, each with transformers' NAME.expected.json"]
fn published_templates_render_as_in_transformers() {
    let files = std::fs::read_dir(folder_from("REDRAFT_TEST_TEMPLATES")).unwrap().map(|entry| entry.unwrap().path());
    let mut checked = 0;
    for path in files.filter(|path| path.extension().is_some_and(|extension| extension == "jinja")) {
        let source = std::fs::read_to_string(&path).unwrap();
        let cases = std::fs::read(path.with_extension("expected.json")).unwrap();
        for mut case in serde_json::from_slice::<Vec<serde_json::Map<String, Value>>>(&cases).unwrap() {
            let mut list = |key| case.remove(key).and_then(|list| list.as_array().cloned()).unwrap_or_default();
            let (messages, tools) = (list("messages").iter().map(recorded_message).collect(), list("tools"));
            let expected = case.remove("prompt").unwrap();
            assert_eq!(
                render_chat(&source, &Chat { messages, tools, template_args: case, ..Chat::default() }).unwrap(),
                expected
            );
            checked += 1;
        }
    }
    assert!(checked > 0, "the folder has no templates");
}
