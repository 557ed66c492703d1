//! Chat formats whose marks are tokens: what is read from a reply, and what a grammar lets the model write.

use redraft::{Effort, Engine, Message, Reply, Request, ToolCall, ToolChoice};
use serde_json::{Value, json};

use crate::constraints::say;
use crate::support::*;
use crate::templates::{Format, GEMMA4, HARMONY, MISTRAL, MISTRAL_LIST};

pub fn with_marks(template: &str, marks: &[&str]) -> Engine {
    marked(&folder_with_marks(template, marks)).build().unwrap()
}

#[test]
fn under_a_grammar_only_the_token_ends_reasoning() {
    let engine = with_marks("{{ messages[0].content }}<think>", &["<think>", "</think>"]);
    let request = || ask("?").json_schema(json!({"type": "boolean"}));
    let reply = say(&engine, request(), "It has `</thi¦nk>` in it.\n</think>\n\ntrue").unwrap();
    assert_eq!((&*reply.reasoning, &*reply.text), ("It has `</think>` in it.", "true"));
    assert!(say(&engine, request(), "Hm.</thi¦nk>true").is_err());
    assert_eq!(say(&engine, ask("?"), "Hm.</thi¦nk>Yes").unwrap().text, "Yes");
}

#[test]
fn an_unknown_template_has_qwens_tags() {
    let engine = with_marks("{{ messages[0].content }}", &[]);
    assert_eq!(parts(say(&engine, ask("?"), "<think>a</think>b").unwrap()), ("a".into(), "b".into(), vec![]));
}

fn in_format(format: Format) -> Engine {
    with_marks(format.template, format.tokens)
}

pub fn tools(strict: bool) -> Vec<Value> {
    let properties = json!({"path": {"type": "string"}, "line": {"type": "integer", "minimum": 1, "maximum": 99}});
    let look =
        json!({"name": "look", "parameters": {"properties": properties, "required": ["path"]}, "strict": strict});
    vec![json!({"type": "function", "function": look}), json!({"name": "rest"})]
}

pub fn look() -> ToolCall {
    ToolCall::new("look", json!({"path": "a \"}", "line": 7}))
}

/// A format, how it writes reasoning, what it puts before an answer, and a call of `look` at line `LINE`.
pub const WRITTEN: [(Format, &str, &str, &str); 6] = [
    (MISTRAL, "[THINK]Hm.[/THINK]", "", r#"[TOOL_CALLS]look[ARGS]{"path": "a \"}", "line": LINE}"#),
    (MISTRAL, "", "", r#"[TOOL_CALLS]look[CALL_ID]a1b2c3d4e[ARGS]{"path": "a \"}", "line": LINE}"#),
    (
        MISTRAL_LIST,
        "",
        "",
        r#"[TOOL_CALLS] [{"name": "look", "arguments": {"path": "a \"}", "line": LINE}, "id": "a1b2c3d4e"}]"#,
    ),
    (
        GEMMA4,
        "<|channel>thought\nHm.\n<channel|>",
        "",
        r#"<|tool_call>call:look{line:LINE,path:<|"|>a "}<|"|>}<tool_call|>"#,
    ),
    (
        HARMONY,
        ANALYSIS,
        "<|channel|>final<|message|>",
        r#"<|channel|>commentary to=functions.look <|constrain|>json<|message|>{"path": "a \"}", "line": LINE}"#,
    ),
    (
        HARMONY,
        "",
        "<|channel|>final<|message|>",
        r#"<|channel|>commentary to=functions.look json<|message|>{"path": "a \"}", "line": LINE}"#,
    ),
];
const ANALYSIS: &str = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";

fn parts(reply: Reply) -> (String, String, Vec<ToolCall>) {
    (reply.reasoning, reply.text, reply.tool_calls)
}

#[test]
fn each_format_is_read_and_enforced() {
    for (format, thought, opener, call) in WRITTEN {
        let (engine, reasoning) = (in_format(format), if thought.is_empty() { "" } else { "Hm." });
        let said = |request: Request, text: &str| say(&engine, request, &format!("{thought}{text}")).map(parts);
        let (free, strict) = (|| ask("?").tools(tools(false)), || ask("?").tools(tools(true)));
        let (forced, boolean) = (|| free().tool_choice(ToolChoice::Required), json!({"type": "boolean"}));
        let (good, bad) = (call.replace("LINE", "7"), call.replace("LINE", "700"));

        for request in [free(), strict(), forced(), free().json_schema(boolean.clone())] {
            assert_eq!(said(request, &good).expect(call), (reasoning.into(), String::new(), vec![look()]));
        }
        assert_eq!(said(free(), &bad).unwrap().2[0].arguments["line"], 700);
        assert!(said(strict(), &bad).is_err() && said(forced(), &bad).is_err(), "{call}");

        let answer = format!("{opener}true");
        let formed = [ask("?").json_schema(boolean.clone()), ask("?").regex("t.+e"), ask("?").lark("start: \"true\"")];
        for request in formed.into_iter().chain([free().json_schema(boolean)]) {
            assert_eq!(said(request.clone(), &answer).expect(call), (reasoning.into(), "true".into(), vec![]));
            assert!(said(request.clone(), &format!("{opener}Yes")).is_err(), "{call}");
            assert!(say(&engine, request, thought.split("Hm.").next().unwrap()).is_err(), "{call}");
        }
        for request in [ask("?"), free(), strict()] {
            assert_eq!(said(request, &answer).unwrap(), (reasoning.into(), "true".into(), vec![]));
        }
        assert!(said(forced(), &answer).is_err(), "{call}");

        // Marks that are spelled, calls that are cut short and calls that nobody asked for are text.
        let spelled = format.tokens.iter().fold(format!("{thought}{bad}"), |text, mark| {
            text.replace(mark, &format!("{}¦{}", &mark[..1], &mark[1..]))
        });
        for request in [free(), strict()] {
            let reply = say(&engine, request, &format!("{opener}{spelled}")).unwrap();
            assert_eq!(parts(reply), (String::new(), format!("{thought}{bad}"), vec![]));
        }
        let cut = &good[..good.find("path").unwrap()];
        let role = if thought == ANALYSIS { "<|start|>assistant" } else { "" };
        assert_eq!(said(free(), cut).unwrap(), (reasoning.into(), format!("{role}{cut}"), vec![]));
        assert_eq!(said(ask("?"), &good).unwrap(), (reasoning.into(), format!("{role}{good}"), vec![]));
        assert_eq!(said(free().parse_reasoning(false), &good).unwrap().1, format!("{thought}{good}"));
    }
}

#[test]
fn drafted_equals_plain_in_each_format() {
    for (format, closer) in [(MISTRAL, "[/THINK]"), (GEMMA4, "<channel|>"), (HARMONY, "<|end|>")] {
        let engine = in_format(format);
        let closer = engine.encode(closer).unwrap()[0];
        let request = ask("?").tools(tools(true)).tool_choice(ToolChoice::Required).temperature(2.0).seed(1);
        let request = request.token_mask(move |reply, allowed| {
            if reply.len() > 5 && allowed.contains(closer) {
                allowed.keep_only([closer]);
            }
        });
        let reply = |config| engine.generate(request.clone().speculation(config).max_tokens(40)).unwrap();
        let (plain, drafted) = (reply(drafts(0)), reply(drafts(7)));
        assert!(plain.tokens == drafted.tokens && drafted.stats.accepted() > 0, "{}", engine.decode(&drafted.tokens));
    }
}

#[test]
fn replies_are_read_in_the_other_shapes_that_models_give_them() {
    let (rest, path) =
        (|| ToolCall::new("rest", json!({})), |path: Value| ToolCall::new("look", json!({"path": path})));
    let listed = r#"[TOOL_CALLS][{"name": "rest", "arguments": {}}, {"name": "look", "arguments": {"path": "a"}}]"#;
    let preamble = "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant";
    let cases = [
        (
            MISTRAL,
            "On it.[TOOL_CALLS]rest[ARGS]{}[TOOL_CALLS]rest[ARGS]{}\n".into(),
            "",
            "On it.",
            vec![rest(), rest()],
        ),
        (MISTRAL_LIST, listed.into(), "", "", vec![rest(), path("a".into())]),
        (GEMMA4, "<|channel>thought\n<channel|>A\n<channel|>".into(), "", "A\n", vec![]),
        (GEMMA4, "<|tool_call>call:rest{}<tool_call|>".repeat(2) + "<|tool_response>No", "", "", vec![rest(), rest()]),
        (GEMMA4, "<|tool_call>call:look{path:<|\"|><|\"|>}<tool_call|>".into(), "", "", vec![path("".into())]),
        (
            HARMONY,
            format!("{preamble} to=functions.rest<|channel|>commentary json<|message|>{{}}<|call|>No"),
            "",
            "On it.",
            vec![rest()],
        ),
        (HARMONY, " to=functions.rest<|channel|>analysis<|message|>{}".into(), "", "", vec![rest()]),
        (HARMONY, "<|channel|>analysis to=functions.rest<|message|>{}".into(), "", "", vec![rest()]),
        (
            HARMONY,
            format!("{ANALYSIS}{ANALYSIS}{preamble}<|channel|>final<|message|>A<|return|>No"),
            "Hm.\n\nHm.",
            "On it.\n\nA",
            vec![],
        ),
        (HARMONY, "today".into(), "", "today", vec![]),
        (HARMONY, "<|channel|>final Hello there<|return|>".into(), "", "Hello there", vec![]),
        (HARMONY, format!("{ANALYSIS}<|channel|>fin"), "Hm.", "", vec![]),
    ];
    for (format, written, reasoning, text, calls) in cases {
        let engine = in_format(format);
        for strict in [false, true] {
            let reply = say(&engine, ask("?").tools(tools(strict)), &written).expect(&written);
            assert_eq!(parts(reply), (reasoning.into(), text.into(), calls.clone()), "{written}");
        }
    }
    // A grammar would have the model keep to the format here.
    let nested = "<|tool_call>call:look{ 'path': [{a-b:None, <|\"|>c:d<|\"|>: \"e,{\"},<|\"|>\\n\n<|\"|>] }";
    for (format, written, reasoning, call) in [
        (MISTRAL, "[THINK]Hm.[TOOL_CALLS]rest{}", "Hm.", rest()),
        (GEMMA4, "<|channel>thought\nHm.\n<|tool_call>call:rest{}", "Hm.", rest()),
        (GEMMA4, nested, "", path(json!([{"a-b": null, "c:d": "e,{"}, "\\n\n"]))),
        (HARMONY, "<|channel|>commentary to=rest<|message|>{}", "", rest()),
    ] {
        let (engine, request) = (in_format(format), |strict| ask("?").tools(tools(strict)));
        assert_eq!(
            parts(say(&engine, request(false), written).unwrap()),
            (reasoning.into(), String::new(), vec![call])
        );
        assert!(say(&engine, request(true), written).is_err(), "{written}");
    }
    let to_python = say(&in_format(HARMONY), ask("?"), "<|channel|>analysis to=python code<|message|>print(1)<|call|>");
    assert_eq!(parts(to_python.unwrap()), ("print(1)".into(), String::new(), vec![]));
    let escaped = "<|channel|>commentary  to=functions.look<|message|>{}";
    assert_eq!(say(&in_format(HARMONY), ask("?").tools(tools(true)), escaped).unwrap().text, escaped);
}

#[test]
fn a_stop_string_matches_a_mark_only_whole() {
    let (engine, written) = (in_format(HARMONY), format!("{ANALYSIS}<|channel|>final<|message|>a|b"));
    let stopped = |stop: &str| parts(say(&engine, ask("?").stop(stop), &written).unwrap());
    assert_eq!(stopped("|"), ("Hm.".into(), "a".into(), vec![]));
    assert_eq!(stopped(".<|end|>"), ("Hm".into(), String::new(), vec![]));
    assert_eq!(stopped(".<|end|>!"), ("Hm.".into(), "a|b".into(), vec![]));
}

#[test]
fn gemmas_arguments_are_held_to_their_schema() {
    let engine = in_format(GEMMA4);
    let node = json!({"properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/node"}}}});
    let cases = [
        (json!({"type": "string", "maxLength": 2}), "'é\"'", json!("é\""), "'abc'"),
        (json!({"type": "string", "maxLength": 2}), "''", json!(""), "7"),
        (json!({"type": ["string", "null"], "enum": ["a", null]}), "null", json!(null), "'b'"),
        (json!({"type": ["string", "integer"]}), "'7'", json!("7"), "7.5"),
        (json!({"anyOf": [{"type": "boolean"}, {"const": "x"}]}), "'x'", json!("x"), "null"),
        (json!({"type": "string", "pattern": "^[0-9]+$"}), "\"12\"", json!("12"), "'a'"),
        (json!({"type": "array", "items": {"type": "number"}, "minItems": 2}), "[1,2.5]", json!([1, 2.5]), "[1]"),
        (json!({"type": "array", "maxItems": 2}), "['a',{b:[]}]", json!(["a", {"b": []}]), "[1,2,3]"),
        (json!({"type": "object"}), "{a:true,'b c':-1e3}", json!({"a": true, "b c": -1000.0}), "[]"),
        (
            json!({"properties": {"a b": {}, "c": {}}, "required": ["c"]}),
            "{'a b':1,c:2}",
            json!({"a b": 1, "c": 2}),
            "{}",
        ),
        (json!({"$ref": "#/$defs/node"}), "{kids:[{kids:[{}]}]}", json!({"kids": [{"kids": [{}]}]}), "{kids:[1]}"),
    ];
    for (schema, good, expected, bad) in cases {
        let parameters = json!({"properties": {"x": schema}, "required": ["x"], "$defs": {"node": node}});
        let request = ask("?").tools([json!({"function": {"name": "f", "parameters": parameters, "strict": true}})]);
        let said = |value: &str| {
            say(
                &engine,
                request.clone(),
                &format!("<|tool_call>call:f{{x:{}}}<tool_call|>", value.replace('\'', "<|\"|>")),
            )
        };
        assert_eq!(said(good).expect(good).tool_calls, [ToolCall::new("f", json!({"x": expected}))], "{schema}");
        assert!(said(bad).is_err(), "{schema}: {bad}");
    }
}

/// A turn with reasoning, text and two calls, whose results come in the other order.
pub fn history() -> Vec<Message> {
    let (mut turn, mut results) = (Message::assistant("On it."), Vec::new());
    turn.reasoning = Some("Hm.".into());
    for (id, name, result) in [("call_0123456789", "look", "Found"), ("a1b2c3d4e", "rest", "Rested")] {
        let call = turn.tool_calls.push_mut(ToolCall::new(name, json!({"path": "a"})));
        call.id = Some(id.into());
        results.insert_mut(0, Message::tool(result)).tool_call_id = call.id.clone();
    }
    [Message::system("Rules."), Message::user("Go."), turn].into_iter().chain(results).collect()
}

#[test]
fn histories_are_rendered_as_each_template_expects() {
    let mistral = r#"[SYSTEM]Rules.[INST]Go.[/INST][THINK]Hm.[/THINK]On it.
        [TOOL_CALLS]look[CALL_ID]c00000001[ARGS]{"path": "a"}[TOOL_CALLS]rest[CALL_ID]a1b2c3d4e[ARGS]{"path": "a"}</s>
        [RESULT]c00000001:Found[RESULT]a1b2c3d4e:Rested"#;
    let listed = r#"[INST]Rules.\n\nGo.[/INST][TOOL_CALLS][{"name": "look", "arguments": {"path": "a"}}, 
        {"name": "rest", "arguments": {"path": "a"}}]</s>[RESULT]Found[RESULT]Rested"#;
    let gemma = r#"<|turn>system\nRules.<turn|>\n<|turn>user\nGo.<turn|>\n<|turn>model\n<|channel>thought\nHm.\n<channel|>
        <|tool_call>call:look{path:<|"|>a<|"|>}<tool_call|><|tool_call>call:rest{path:<|"|>a<|"|>}<tool_call|>
        <|tool_response>look:Found<|tool_response>rest:RestedOn it.<turn|>\n<|turn>model\n"#;
    let harmony = r#"<|start|>system<|message|>low look rest<|end|><|start|>system<|message|>Rules.<|end|>
        <|start|>user<|message|>Go.<|end|><|start|>assistant<|channel|>analysis<|message|>Hm.\n\nOn it.<|end|>
        <|start|>assistant to=functions.look<|channel|>commentary json<|message|>{"path": "a"}<|call|>
        <|start|>tool<|message|>Found<|end|>
        <|start|>assistant to=functions.rest<|channel|>commentary json<|message|>{"path": "a"}<|call|>
        <|start|>tool<|message|>Rested<|end|><|start|>assistant"#;
    let request = |messages| Request::chat(messages).tools(tools(false)).reasoning_effort(Effort::None);
    let prompt = |lines: &str| lines.lines().map(str::trim_start).collect::<String>().replace("\\n", "\n");
    for (format, expected) in [(MISTRAL, mistral), (MISTRAL_LIST, listed), (GEMMA4, gemma), (HARMONY, harmony)] {
        let engine = in_format(format);
        assert_eq!(engine.render(&request(history())).unwrap(), prompt(expected));

        let marks = |text: &str| {
            let mut messages = history();
            messages.iter_mut().for_each(|message| message.content += text);
            messages[2].reasoning = Some(format!("Hm.{text}"));
            messages[2].tool_calls[0].arguments = json!({"path": text});
            let mut ids = engine.tokenize(&request(messages)).unwrap();
            ids.retain(|&id| format.tokens.iter().any(|mark| mark.as_bytes() == engine.token_bytes(id)));
            ids
        };
        assert_eq!(marks(&format.tokens.concat()), marks(""));
    }
    let more = [Message::user("And"), Message::system("now?"), Message::assistant(""), Message::user("Well?")];
    let rendered = in_format(MISTRAL).render(&request([history(), more.into()].concat())).unwrap();
    assert_eq!(rendered, prompt(mistral) + "[INST]And\n\nnow?[/INST][INST]Well?[/INST]");
}

#[test]
fn an_agents_untidy_history_keeps_every_turn_and_result() {
    let render =
        |format, messages: Vec<Message>| in_format(format).render(&Request::chat(messages).tools(tools(false)));
    let later =
        render(GEMMA4, [history(), vec![Message::assistant("Done."), Message::user("Again.")]].concat()).unwrap();
    assert!(later.starts_with(&render(GEMMA4, history()).unwrap()), "{later}");
    for format in [GEMMA4, MISTRAL] {
        let mut interrupted = history();
        interrupted.insert(3, Message::user("Wait."));
        assert!(render(format, interrupted[..4].into()).unwrap().contains("Wait."));
        let prompt = render(format, interrupted).unwrap();
        assert!(["Wait.", "Found", "Rested"].iter().all(|text| prompt.contains(text)), "{prompt}");
    }
}

#[test]
fn a_continued_answer_is_read_as_one() {
    for format in [MISTRAL, GEMMA4, HARMONY] {
        let request = Request::chat([Message::user("?"), Message::assistant("It is")]).continue_final_message(true);
        assert_eq!(say(&in_format(format), request, " to=be").unwrap().text, " to=be");
    }
}

#[test]
#[ignore = "needs REDRAFT_TEST_VOCABULARIES: llama.cpp's folder `models`, for the templates in it"]
fn published_templates_take_a_tool_loop() {
    let folder = std::path::PathBuf::from(std::env::var_os("REDRAFT_TEST_VOCABULARIES").expect("it is not set"));
    let json =
        "<tool_call>\n{\"name\": \"look\", \"arguments\": {\"path\": \"a \\\"}\", \"line\": LINE}}\n</tool_call>";
    let tagged = (Format { template: "", tokens: &["<tool_call>", "</tool_call>"] }, "", "", json);
    for (name, (format, _, _, call)) in [
        ("mistralai-Ministral-3-14B-Reasoning-2512", WRITTEN[0]),
        ("unsloth-mistral-Devstral-Small-2507", WRITTEN[0]),
        ("Mistral-Small-3.2-24B-Instruct-2506", WRITTEN[1]),
        ("mistralai-Mistral-Nemo-Instruct-2407", WRITTEN[2]),
        ("google-gemma-4-31B-it", WRITTEN[3]),
        ("openai-gpt-oss-120b", WRITTEN[4]),
        ("ibm-granite-granite-4.0", tagged),
        ("Qwen-Qwen2.5-7B-Instruct", tagged),
    ] {
        let template = std::fs::read_to_string(folder.join(format!("templates/{name}.jinja"))).unwrap();
        let engine = with_marks(&template, format.tokens);
        let mut tools = tools(true);
        let odd = json!({"a": {"type": ["integer", "null"], "enum": [1], "default": 1}, "b": {"anyOf": [{}]}});
        tools.push(json!({"function": {"name": "odd", "parameters": {"type": "object", "properties": odd}}}));
        for more in [vec![], vec![Message::user("Again.")], vec![Message::assistant("Done."), Message::user("Again.")]]
        {
            let request = Request::chat([history(), more].concat()).tools(tools.clone());
            let prompt = engine.render(&request).expect(name);
            println!("{name}\n{prompt}\n");
            let places = ["Rules.", "Found", "Rested"].map(|text| prompt.find(text).expect(text));
            assert!(places[1] < places[2], "{prompt}");
        }
        let request = Request::chat(history().into_iter().take(2)).tools(tools).tool_choice(ToolChoice::Required);
        assert_eq!(say(&engine, request, &call.replace("LINE", "7")).expect(name).tool_calls, [look()]);
    }
}
