//! Replies under a schema, a pattern, a grammar, a mask or a choice of tools.

use redraft::{
    Backend, Engine, ErrorKind, FinishReason, Message, Reply, Request, Result, SpeculativeConfig, ToolChoice, testing,
};
use serde_json::{Value, json};

use crate::support::*;

on_both_backends!(drafted_equals_plain_under_any_constraint, the_choice_is_the_best_token_that_is_allowed);

fn people() -> Value {
    let text = json!({"type": "string", "maxLength": 8});
    let person = json!({
        "type": "object",
        "properties": {"name": text, "job": {"enum": ["pilot", "astronomer"]}, "year_of_birth": {"type": "integer",
                       "minimum": 1900, "maximum": 2020}},
        "required": ["name", "job", "year_of_birth"],
        "additionalProperties": false,
    });
    json!({"type": "array", "items": person, "minItems": 1, "maxItems": 2})
}

fn drafted_equals_plain_under_any_constraint(backend: Backend) {
    let engine = pair(backend).slots(2).build().unwrap();
    let table = "start: line+\nline: /[2-9]/ \" x \" /[0-9]{1,2}/ \" = \" /[0-9]{1,2}/ \"\\n\"";
    let requests = [
        ask(QUESTIONS[2]).json_schema(people()),
        ask(STORY).regex(r"Ada the [a-z]{4,7} lived in the forest\.[A-Za-z ,.]+"),
        ask(QUESTIONS[1]).lark(table),
        ask(STORY).token_mask(|reply, allowed| reply.iter().rev().take(9).for_each(|&id| allowed.remove(id))),
    ];
    let samplings: [fn(Request) -> Request; 4] = [
        |request| request,
        |request| request.temperature(1.5),
        |request| request.temperature(3.0).top_k(100).top_p(0.99).presence_penalty(0.5),
        |request| request.temperature(1.0).min_p(0.01).logprobs(5),
    ];
    for (index, request) in requests.into_iter().enumerate() {
        for (nth, sampling) in samplings.iter().enumerate() {
            if backend == Backend::Vulkan && nth != 0 && nth != 1 + index % 3 {
                continue;
            }
            let request = sampling(request.clone()).seed(nth as u64).max_tokens(48);
            let (expected, mut accepted) = (plain(&engine, request.clone()), 0);
            // Side by side, so that one pass holds the masks of two replies.
            let streams = [drafts(7), tree(15), SpeculativeConfig::default()]
                .map(|config| engine.stream(request.clone().speculation(config).logits(true)).unwrap());
            for drafted in streams.map(collect) {
                assert_same(&drafted, &expected, &format!("constraint {index}, sampling {nth}"));
                assert_eq!(drafted.reply.logprobs, expected.reply.logprobs);
                accepted += drafted.reply.stats.accepted();
            }
            assert!(accepted > 0 && expected.reply.stats.drafted() == 0, "constraint {index}, sampling {nth}");
        }
    }
    testing::assert_drafted_equals_plain(&engine, ask(STORY).regex("[^e]+").max_tokens(40));
}

fn the_choice_is_the_best_token_that_is_allowed(backend: Backend) {
    let engine = pair(backend).build().unwrap();
    let Run { reply, logits } = run(&engine, ask(STORY).regex("[a-m ]{200,}").max_tokens(12).logprobs(20));
    let is_allowed = |id: &u32| {
        let bytes = engine.token_bytes(*id);
        !bytes.is_empty() && bytes.iter().all(|byte| matches!(byte, b'a'..=b'm' | b' '))
    };
    for ((token, logprobs), row) in reply.tokens.iter().zip(&reply.logprobs).zip(logits) {
        let allowed = || (0..row.len() as u32).filter(is_allowed);
        let best = allowed().max_by(|a, b| row[*a as usize].total_cmp(&row[*b as usize])).unwrap();
        let total: f64 = allowed().map(|id| f64::from(row[id as usize] - row[best as usize]).exp()).sum();
        assert_eq!(*token, best);
        approx::assert_abs_diff_eq!(f64::from(logprobs.logprob), -total.ln(), epsilon = 1e-4);
        assert!(logprobs.top.iter().all(|(id, _)| is_allowed(id)));
    }
    let forced = engine.generate(ask(STORY).regex("Zebra").logprobs(20)).unwrap();
    assert_eq!((&*forced.text, &forced.logprobs[0].top), ("Zebra", &vec![(forced.tokens[0], 0.0)]));
}

pub fn alone() -> Engine {
    target(Backend::Cpu, "gguf/target-q4_k_m.gguf").build().unwrap()
}

#[test]
fn sampled_replies_fit_their_schema() {
    let engine = pair(Backend::Cpu).build().unwrap();
    for seed in 0..12 {
        let reply = engine.generate(ask(QUESTIONS[2]).json_schema(people()).temperature(4.0).seed(seed)).unwrap();
        let people: Vec<Value> = serde_json::from_str(&reply.text).unwrap();
        assert!(reply.finish_reason == FinishReason::Stop && (1..=2).contains(&people.len()), "{reply:?}");
        for person in people {
            assert!(person.as_object().unwrap().len() == 3 && person["name"].as_str().unwrap().chars().count() <= 8);
            assert!(person["job"] == "pilot" || person["job"] == "astronomer", "{person}");
            assert!((1900..=2020).contains(&person["year_of_birth"].as_i64().unwrap()), "{person}");
        }
    }
}

#[test]
fn the_answer_is_one_of_the_choices() {
    let engine = pair(Backend::Cpu).build().unwrap();
    let answers = ["a|b", "a.*", "a", "1/2 \"東京\"\n\\d", "\u{7f}\t#", ""];
    for answer in answers {
        assert_eq!(say(&engine, ask("?").choice(answers), answer).expect(answer).text, answer);
    }
    for other in ["b", "aa", "a|", "1/2"] {
        assert!(say(&engine, ask("?").choice(answers), other).is_err(), "{other}");
    }
    for seed in 0..8 {
        let request = ask(STORY).choice(answers).temperature(9.0).seed(seed);
        let expected = plain(&engine, request.clone());
        assert!(answers.contains(&&*expected.reply.text), "{:?}", expected.reply.text);
        assert_same(&run(&engine, request.speculation(drafts(7))), &expected, "a choice");
    }
}

#[test]
fn a_finished_grammar_ends_a_reply_before_min_tokens() {
    let reply = |pattern| alone().generate(ask(STORY).regex(pattern).min_tokens(20).max_tokens(20)).unwrap();
    assert_eq!((&*reply("Ada").text, reply("Ada").finish_reason), ("Ada", FinishReason::Stop));
    assert_eq!(reply("Ada[a-z ]*").finish_reason, FinishReason::Length);
}

#[test]
fn forced_tokens_are_drafted_without_a_drafter() {
    let (engine, text) = (alone(), "Nothing here is left to the model, not even one word of it");
    let reply = engine.generate(ask(STORY).regex(text)).unwrap();
    assert_eq!((&*reply.text, reply.finish_reason), (text, FinishReason::Stop));
    let stats = reply.stats;
    assert!(stats.rounds.len() <= reply.tokens.len().div_ceil(16) + 1 && stats.accepted() == stats.drafted());
    assert_eq!(stats.rounds[0].drafter, Some("forced"));
}

#[test]
fn what_cannot_be_enforced_is_refused_by_name() {
    let engine = alone();
    let chain = (0..5000).map(|at| (format!("d{at}"), json!({"$ref": format!("#/$defs/d{}", at + 1)})));
    let twice = |at: usize| json!({"allOf": vec![json!({"anyOf": vec![json!({"$ref": format!("#/$defs/d{}", at + 1)}); 2]}); 2]});
    let doubling = (0..40).map(|at| (format!("d{at}"), twice(at))).chain([("d40".into(), people())]);
    let schemas = [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"properties": {"a": {"not": {"type": "null"}}}}), "not"),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf"),
        (json!({"type": "string", "format": "shoe-size"}), "shoe-size"),
        (json!({"$ref": "https://example.com/a.json"}), "$ref"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"description": "a".repeat(300_000)}), "262144"),
        (json!({"$ref": "#/$defs/d0", "$defs": Value::from_iter(chain)}), "JSON schema"),
        (json!({"$ref": "#/$defs/d0", "$defs": Value::from_iter(doubling)}), "JSON schema"),
        (json!({"items": {"multipleOf": 99_999_989}}), "multipleOf"),
        (json!({"properties": Value::from_iter((0..1001).map(|at| (at.to_string(), true)))}), "limit is 1000"),
        (json!(7), "JSON schema"),
    ];
    let others = [
        (ask("").regex("(a"), "regular expression"),
        (ask("").regex("(?=a)"), "look-"),
        (ask("").choice([""; 0]), "nothing to choose from"),
        (ask("").choice(vec!["abc"; 100_000]), "262144"),
        (ask("").lark("start: missing"), "missing"),
        (ask("").lark(format!("start: {}", "(".repeat(100_000))), "grammar"),
        (ask("").tool_choice(ToolChoice::Required), "no tools"),
        (
            Request::chat([Message::user(""), Message::assistant("[")]).continue_final_message(true).regex("a"),
            "continued",
        ),
        (ask("").token_mask(|_, allowed| allowed.keep_only([])), "allows nothing"),
        (ask("").token_mask(|reply, _| assert!(reply.len() < 2)), "panicked"),
    ];
    for (request, cause) in
        schemas.map(|(schema, cause)| (ask("").json_schema(schema), cause)).into_iter().chain(others)
    {
        let error = engine.generate(request.max_tokens(4)).expect_err(cause);
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause), "{cause}: {error}");
        assert!(error.to_string().len() < 600, "{error}");
    }
    assert!(engine.generate(ask(STORY).max_tokens(1)).is_ok());
}

pub const TAGS: &str = "<tool_call><parameter=";
pub const JSON: &str = "<tool_call>";
const BARE: &str = "\"parameters\": ";

/// The trained model, with a template that mentions the marks of a format of calls.
pub fn with_format(marks: &str) -> Engine {
    let folder = folder_of(&["pair/target"]);
    let template = format!("{{# tools {marks} #}}{{{{ messages[0].content }}}}{{% if think %}}<think>\n{{% endif %}}");
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    on(Backend::Cpu, Engine::builder(folder.path())).build().unwrap()
}

/// Makes the model write `text` and end. That fails where the request's constraint forbids it.
pub fn say(engine: &Engine, request: Request, text: &str) -> Result<Reply> {
    engine.generate(saying(engine, request, text))
}

/// No token crosses into a special token's name, or crosses a `¦`, which is not written.
pub fn saying(engine: &Engine, request: Request, text: &str) -> Request {
    let words: Vec<Vec<u8>> = (0..768).map(|id| engine.token_bytes(id).to_vec()).collect();
    let names = words.iter().filter_map(|word| str::from_utf8(word).ok());
    let names = names.filter(|word| word.len() > 3 && word.starts_with(['<', '[']) && word.ends_with(['>', ']']));
    let text = names.fold(format!("{text}<|im_end|>"), |text, name| text.replace(name, &format!("¦{name}")));
    let parts: Vec<String> = text.split('¦').map(Into::into).collect();
    request.token_mask(move |reply, allowed| {
        let mut written: usize = reply.iter().map(|&id| words[id as usize].len()).sum();
        let mut unwritten = parts.iter().map(|part| {
            let rest = part.as_bytes().get(written..).unwrap_or_default();
            written = written.saturating_sub(part.len());
            rest
        });
        let rest = unwritten.find(|rest| !rest.is_empty()).unwrap_or_default();
        let fitting = allowed.iter().filter(|&id| rest.starts_with(&words[id as usize]));
        let longest = fitting.max_by_key(|&id| words[id as usize].len());
        allowed.keep_only(longest);
    })
}

fn tools(strict: bool) -> Vec<Value> {
    let look = json!({
        "type": "object",
        "properties": {
            "path": {"type": "string", "minLength": 1, "maxLength": 12},
            "line": {"type": "integer", "minimum": 1, "maximum": 99},
            "mode": {"$ref": "#/$defs/mode"},
            "day": {"type": "string", "pattern": "^[0-9]{2}$"},
            "modes": {"type": "array", "items": {"$ref": "#/$defs/mode"}, "maxItems": 2},
        },
        "required": ["path", "line"],
        "$defs": {"mode": {"type": "string", "enum": ["1", "all"]}},
    });
    let tool =
        |name, parameters, strict| json!({"function": {"name": name, "parameters": parameters, "strict": strict}});
    vec![tool("look", look, strict), tool("rest", Value::Null, false)]
}

#[test]
fn forced_calls_have_their_parameters_in_each_format() {
    for (marks, start) in [(TAGS, "<tool_call>\n<function="), (JSON, "<tool_call>\n{\"name\": "), (BARE, "{\"name\": ")]
    {
        let engine = with_format(marks);
        for seed in 0..10 {
            let choice = if seed < 7 { ToolChoice::Named("look".into()) } else { ToolChoice::Required };
            let request = ask(STORY).tools(tools(false)).tool_choice(choice).parallel_tool_calls(false);
            let reply = engine.generate(request.temperature(6.0).seed(seed)).unwrap();
            let written = engine.decode(&reply.tokens);
            assert!(written.starts_with(start) && reply.text.is_empty() && reply.tool_calls.len() == 1, "{written}");
            let (name, arguments) = (&reply.tool_calls[0].name, &reply.tool_calls[0].arguments);
            if name == "rest" {
                assert!(seed >= 7 && *arguments == json!({}), "{written}");
                continue;
            }
            let is_mode = |mode: &Value| mode == "1" || mode == "all";
            let fits = |(key, value): (&String, &Value)| match &**key {
                "path" => value.as_str().is_some_and(|path| (1..=12).contains(&path.chars().count())),
                "line" => value.as_u64().is_some_and(|line| (1..=99).contains(&line)),
                "mode" => is_mode(value),
                "day" => value.as_str().is_some_and(|day| day.len() == 2 && day.parse::<u8>().is_ok()),
                _ => key == "modes" && value.as_array().is_some_and(|modes| modes.iter().all(is_mode)),
            };
            assert!(arguments.as_object().unwrap().iter().all(fits), "{written}\n{arguments}");
            assert!(arguments.get("path").is_some() && arguments.get("line").is_some(), "{written}");
        }
    }
}

#[test]
fn a_strict_tool_binds_its_calls_and_nothing_else() {
    let tags = |body: &str| format!("<tool_call>\n<function=look>\n{body}</function>\n</tool_call>");
    let (path, line) = ("<parameter=path>\na<b\n</parameter>\n", "<parameter=line>\n7\n</parameter>\n");
    let json =
        |arguments: &str| format!("<tool_call>\n{{\"name\": \"look\", \"arguments\": {arguments}}}\n</tool_call>");
    let bare = |arguments: &str| format!("{{\"name\": \"look\", \"parameters\": {arguments}}}");
    let (right, wrong) = (r#"{"path": "a<b", "line": 7}"#, r#"{"path": "a<b", "line": "7"}"#);
    for (marks, good, bad) in [
        (TAGS, tags(&format!("{line}{path}")), tags(path)),
        (TAGS, tags(&format!("{path}{line}")), tags(&format!("{path}{}", line.replace('7', "seven")))),
        (TAGS, format!("<function=look>\n{path}{line}</function>"), format!("<function=look>\n{line}</function>")),
        (JSON, json(right), json(wrong)),
        (BARE, bare(right), bare("{}")),
    ] {
        let (engine, request) = (with_format(marks), |strict| ask(STORY).tools(tools(strict)));
        let before = if marks == BARE { "" } else { "I <will> look." };
        let reply = say(&engine, request(true), &format!("{before}\n{good}\n{good}")).unwrap();
        let arguments: Vec<_> = reply.tool_calls.iter().map(|call| &call.arguments).collect();
        assert_eq!((&*reply.text, arguments), (before, vec![&json!({"path": "a<b", "line": 7}); 2]));
        assert!(say(&engine, request(true), &bad).is_err(), "{bad}");
        assert!(say(&engine, request(true), &format!("{good}\n{bad}")).is_err(), "{bad}");
        assert_eq!(say(&engine, request(false), &bad).unwrap().tool_calls.len(), 1);
        assert_eq!(say(&engine, request(true), "No call").unwrap().text, "No call");
    }
}

#[test]
fn reasoning_is_free_and_the_constraint_starts_after_it() {
    let engine = with_format(JSON);
    let request = || ask(STORY).template_arg("think", true).json_schema(json!({"type": "boolean"}));
    for gap in ["", "\n", "\n\n"] {
        let reply = say(&engine, request(), &format!("Not {{JSON}}, </thin k>.\n</think>{gap}true")).unwrap();
        assert_eq!((&*reply.reasoning, &*reply.text), ("Not {JSON}, </thin k>.", "true"));
        let reasoning = engine.decode(&reply.tokens[..reply.reasoning_tokens]);
        assert!(reasoning.trim_end().ends_with("</think>"), "{reasoning}");
    }
    for escape in ["It ends here.", "Hm.</think>\n\nYes", "Hm.</think>\n\n\ntrue"] {
        assert!(say(&engine, request(), escape).is_err(), "{escape}");
    }
    let call = "<tool_call>\n{\"name\": \"rest\", \"arguments\": {}}\n</tool_call>";
    let either = || request().tools(tools(false));
    assert_eq!(say(&engine, either(), &format!("Hm.</think>\n\n{call}\n{call}")).unwrap().tool_calls.len(), 2);
    assert_eq!(say(&engine, either(), &format!("{call}</think>false")).unwrap().tool_calls, []);
    assert!(say(&engine, either().tool_choice(ToolChoice::Required), "Hm.</think>false").is_err());
}
