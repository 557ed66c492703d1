use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::fuzz::{chat, qwen, run, tools};
use super::*;
use crate::text::ToolCall;

const THINKING: Section = Section::Reasoning;
const FRESH: Section = Section::Undecided;
const TAGGED: &str = "<tool_call>\n<function=run>\n<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>";
const JSON: &str = "<tool_call>\n{\"name\": \"run\", \"arguments\": {\"count\": 2}}\n</tool_call>";

fn text(text: &str) -> Piece {
    Piece::Text(text.into())
}

fn reasoning(text: &str) -> Piece {
    Piece::Reasoning(text.into())
}

fn call(arguments: Value) -> Piece {
    Piece::ToolCall(ToolCall::new("run", arguments))
}

fn tagged(key: &str, value: &str) -> String {
    format!("<tool_call>\n<function=run>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>")
}

/// Checks that single bytes, and two blocks cut at any byte, give the same pieces.
fn parse_with(reply: &str, stops: &[&str], parsing: &Parsing) -> Vec<Piece> {
    let stops: Vec<String> = stops.iter().map(|&stop| stop.into()).collect();
    let reply = reply.as_bytes();
    let expected = run(reply.chunks(1), &stops, parsing);
    for cut in 0..=reply.len() {
        assert_eq!(run([&reply[..cut], &reply[cut..]].into_iter(), &stops, parsing), expected, "cut at {cut}");
    }
    expected.0
}

fn parse(start: Section, reply: &str) -> Vec<Piece> {
    parse_with(reply, &[], &chat(start, &tools()))
}

#[test]
fn a_stop_string_ends_the_text_and_is_never_streamed() {
    let stopped = |reply, stops| parse_with(reply, stops, &Parsing::plain());
    assert_eq!(stopped("one END two", &["END"]), [text("one ")]);
    assert_eq!(stopped("aaabaab!", &["aab!"]), [text("aaab")]);
    assert_eq!(stopped("xabc", &["abc", "b"]), [text("xa")]);
    assert_eq!(stopped("xabc", &["bc", "abc"]), [text("x")]);
    assert_eq!(stopped("狐🦊狐", &["🦊"]), [text("狐")]);
    assert_eq!(stopped("the EN", &["END", ""]), [text("the EN")]);
    assert_eq!(stopped("END", &["END"]), []);
}

#[test]
fn text_leaves_as_soon_as_it_is_certain() {
    let mut output = Output::new(&["END".into()], chat(FRESH, &[]));
    let mut push = |bytes: &[u8]| {
        let mut pieces = Vec::new();
        (output.push(bytes, &mut pieces), pieces)
    };
    assert_eq!(push(b"a <\n"), (false, vec![text("a <\n")]));
    assert_eq!(push(b"b\xf0\x9f"), (false, vec![text("b")]));
    assert_eq!(push(b"\xa6\x8a EN"), (false, vec![text("🦊 ")]));
    assert_eq!(push(b"\xff"), (false, vec![text("EN\u{fffd}")]));
    assert_eq!(push(b"\xe7\x8bE"), (false, vec![text("\u{fffd}")]));
    assert_eq!(push(b"ND more"), (true, vec![]));
}

#[test]
fn reasoning_is_parted_from_the_answer() {
    let parted = [reasoning("Easy.\n\nYes."), text("  4\n")];
    assert_eq!(parse(THINKING, "Easy.\n\nYes.\n</think>\n\n  4\n"), parted);
    assert_eq!(parse(FRESH, "\n<think>\nEasy.\n\nYes.\n</think>\n\n  4\n"), parted);
    assert_eq!(parse(THINKING, "cut short </thi"), [reasoning("cut short </thi")]);
    assert_eq!(parse(THINKING, "\n</think>\n\n</think>"), [text("</think>")]);
    assert_eq!(parse(FRESH, &format!("{JSON}\n</think>\nDone.")), [call(json!({"count": 2})), text("Done.")]);
    assert_eq!(parse(FRESH, "Use <think> tags"), [text("Use <think> tags")]);
}

#[test]
fn markup_is_text_where_it_was_not_asked_for() {
    let reply = format!("<think>a</think>{TAGGED}");
    assert_eq!(parse_with(&reply, &[], &Parsing::plain()), [text(&reply)]);
    assert_eq!(parse_with(&reply, &[], &chat(FRESH, &[])), [reasoning("a"), text(TAGGED)]);
    assert_eq!(parse(FRESH, "\n\n a < b <tool \n\n"), [text("\n\n a < b <tool \n\n")]);
}

#[test]
fn calls_are_read_in_both_formats() {
    let two = call(json!({"count": 2}));
    let reply = format!("Hm.\n</think>\n\nOn it.\n\n{TAGGED}\n{JSON}\n");
    assert_eq!(parse(THINKING, &reply), [reasoning("Hm."), text("On it."), two.clone(), two.clone()]);
    assert_eq!(parse(FRESH, &format!("A\n{JSON}\nB")), [text("A"), two, text("\nB")]);
    assert_eq!(parse(FRESH, "<tool_call><function=run>\n</function></tool_call>"), [call(json!({}))]);
    assert_eq!(parse(FRESH, r#"<tool_call>{"name": "run"}</tool_call>"#), [call(json!({}))]);
    let encoded = r#"<tool_call>{"name": "run", "arguments": "{\"count\": \"2\", \"text\": \"2\"}"}</tool_call>"#;
    assert_eq!(parse(FRESH, encoded), [call(json!({"count": 2, "text": "2"}))]);
}

#[test]
fn a_call_inside_unclosed_reasoning_is_returned() {
    for markup in [TAGGED, JSON] {
        assert_eq!(parse(THINKING, &format!("Hm.\n{markup}")), [reasoning("Hm."), call(json!({"count": 2}))]);
    }
}

#[test]
fn closing_tags_inside_an_argument_are_text() {
    let value = "a\n</parameter>\nb </tool_call> </think>\n</function>\n</tool_call>\n\"\\\n";
    let json = format!("<tool_call>{}</tool_call>", json!({"name": "run", "arguments": {"text": value}}));
    for reply in [tagged("text", value), json] {
        assert_eq!(parse(THINKING, &reply), [call(json!({"text": value}))]);
    }
}

#[test]
fn what_is_not_a_call_comes_back_as_text() {
    let cut_short = &TAGGED[..TAGGED.find("</param").unwrap()];
    for reply in ["a\n<tool_call> is a tag", "<tool_call>{oops}</tool_call>!", "<tool_call>{\"name\": \"<", cut_short] {
        assert_eq!(parse(FRESH, reply), [text(reply)]);
    }
    let reply = format!("Use <tool_call>{{ now\n</think>\n\n<tool_call>{TAGGED}");
    let expected = [reasoning("Use <tool_call>{ now"), text("<tool_call>"), call(json!({"count": 2}))];
    assert_eq!(parse(THINKING, &reply), expected);
}

#[test]
fn a_call_may_lack_its_last_tag() {
    for markup in [TAGGED, JSON] {
        assert_eq!(parse_with(markup, &["</tool_call>"], &chat(FRESH, &tools())), [call(json!({"count": 2}))]);
    }
}

#[test]
fn arguments_take_the_types_of_their_schema() {
    let cases = [
        (json!({"type": "string"}), "007", json!("007")),
        (json!({"type": "string"}), " {\"a\": 1}\n", json!(" {\"a\": 1}\n")),
        (json!({"type": "string"}), "\"quoted\"", json!("\"quoted\"")),
        (json!({"type": "integer"}), "-3", json!(-3)),
        (json!({"type": "integer"}), "three", json!("three")),
        (json!({"type": "number"}), "2.5", json!(2.5)),
        (json!({"type": "boolean"}), "True", json!(true)),
        (json!({"type": "array"}), "[1, \"a\"]", json!([1, "a"])),
        (json!({"type": ["string", "null"]}), "null", json!(null)),
        (json!({"type": ["string", "null"]}), "1", json!("1")),
        (json!({"anyOf": [{"type": "integer"}, {"type": "null"}]}), "1", json!(1)),
        (json!({"enum": ["1", "2"]}), "1", json!("1")),
        (json!({"$ref": "#/$defs/name"}), "1", json!("1")),
        (json!({"$ref": "#/properties/x"}), "{}", json!({})),
    ];
    for (schema, written, expected) in cases {
        let parameters = json!({"properties": {"x": schema}, "$defs": {"name": {"type": "string"}}});
        let parsing = chat(FRESH, &[json!({"function": {"name": "run", "parameters": parameters}})]);
        assert_eq!(parse_with(&tagged("x", written), &[], &parsing), [call(json!({"x": expected}))], "{schema}");
    }
}

/// Quadratic work on any of these would take hours.
#[test]
fn long_and_awkward_replies_are_read_in_one_pass() {
    let open = "<tool_call><function=run><parameter=text>";
    let cases = [
        ("", "a"),
        ("", "\n"),
        ("", "<tool_call>"),
        ("", "<tool_call>{\""),
        ("", open),
        ("<tool_call>", " "),
        (open, "</parameter><parameter=x"),
        (open, " </function> a"),
        ("", "<function=run>"),
        ("", "{\"name\": "),
        (open, "</parameter> "),
        ("<function name=\"run\"><param name=\"text\"><![CDATA[", " </param>"),
        ("", "`<function=run>{}</function>` "),
    ];
    for (start, unit) in cases {
        let reply = start.to_owned() + &unit.repeat((1 << 19) / unit.len());
        let stops = ["a".repeat(1 << 16) + "b"];
        let (pieces, _) = run(reply.as_bytes().chunks(3), &stops, &chat(FRESH, &tools()));
        assert!(pieces == [text(&reply)], "{unit:?}");
    }
}

const SAVE: &str = "<tool_call>\n<function=save>\n<parameter=path>\na\n</parameter>\n\
                    <parameter=text>\nmilk\n</parameter>\n</function>\n</tool_call>";

fn parse_files(start: Section, reply: &str) -> Vec<Piece> {
    let tool = |name, properties| json!({"function": {"name": name, "parameters": {"properties": properties}}});
    let look = tool("look", json!({"path": {"type": "string"}, "line": {"type": "integer"}}));
    let save = tool("save", json!({"path": {"type": "string"}, "text": {"type": "string"}}));
    parse_with(reply, &[], &chat(start, &[look, save]))
}

fn saved() -> Piece {
    Piece::ToolCall(ToolCall::new("save", json!({"path": "a", "text": "milk"})))
}

#[test]
fn reasoning_that_closes_holds_no_calls() {
    let json = r#"<tool_call>{"name": "save", "arguments": {"path": "a", "text": "milk"}}</tool_call>"#;
    let bare = &SAVE["<tool_call>\n".len()..SAVE.len() - "\n</tool_call>".len()];
    for markup in [SAVE, json, bare, &SAVE.replace("milk\n</parameter>", "milk")] {
        for thought in [format!("Maybe:\n{markup}\nNo, that loses work."), markup.into()] {
            let asked = parse_files(THINKING, &format!("{thought}\n</think>\n\nSure?"));
            assert_eq!(asked, [reasoning(&thought), text("Sure?")]);
            let repeated = parse_files(FRESH, &format!("<think>\n{thought}\n</think>\n\n{markup}"));
            assert_eq!(repeated, [reasoning(&thought), saved()]);
        }
        let unclosed = format!("{markup}\nYes.");
        assert_eq!(parse_files(THINKING, &unclosed), [reasoning(&unclosed), saved()]);
    }
    for begun in ["<tool_call>\n<function=look>\n<parameter=path>\nb, no.", "<tool_call>{\"name\": \"lo, no."] {
        assert_eq!(parse_files(THINKING, &format!("{begun}\n</think>\n\n{SAVE}")), [reasoning(begun), saved()]);
    }
}

#[test]
fn a_call_survives_any_missing_or_repeated_closing_tag() {
    let lines: Vec<&str> = SAVE.lines().collect();
    let closers: Vec<usize> = (0..lines.len()).filter(|&at| lines[at].starts_with("</")).collect();
    for counts in 0..3_usize.pow(4) {
        let count = |at| closers.iter().position(|&it| it == at).map_or(1, |nth| counts / 3_usize.pow(nth as u32) % 3);
        if count(closers[2]) + count(closers[3]) == 0 {
            continue;
        }
        let written: Vec<&str> = (0..lines.len()).flat_map(|at| vec![lines[at]; count(at)]).collect();
        for reply in [written.join("\n"), written[1..].join("\n")] {
            assert_eq!(parse_files(FRESH, &reply), [saved()], "{reply}");
            assert_eq!(parse_files(FRESH, &format!("{reply}\n{SAVE}")), [saved(), saved()], "{reply}");
            assert_eq!(parse_files(FRESH, &format!("{reply}\nDone.")), [saved(), text("Done.")], "{reply}");
        }
    }
}

#[test]
fn an_abandoned_call_swallows_no_later_one() {
    for begun in ["<tool_call>\n<function=look>\n<parameter=path>\nb", "<tool_call>\n{\"name\": \"look}\n</tool_call>"]
    {
        assert_eq!(parse_files(FRESH, &format!("{begun}\n{SAVE}")), [text(begun), saved()]);
    }
    let unclear = SAVE.replace("a\n</parameter>", "a\n</parameter>\nand");
    assert_eq!(parse_files(FRESH, &unclear), [text(&unclear)]);
}

#[test]
fn calls_in_json_keep_their_arguments_in_any_shape() {
    let look = || Piece::ToolCall(ToolCall::new("look", json!({"path": "a"})));
    for object in [
        r#"{"name": "look", "parameters": {"path": "a"}}"#,
        r#"{"name": "look", "path": "a"}"#,
        r#"{"name": "look", "arguments": {}, "path": "a"}"#,
        r#"{"name": "look", "args": {"path": "a"}}"#,
        r#"{"type": "function", "function": {"name": "look", "arguments": "{\"path\": \"a\"}"}}"#,
        r#"{'name': 'look', 'arguments': {path: 'a',}}"#,
        r#"{"name": "look", "arguments": {"path": "a"}}}"#,
    ] {
        assert_eq!(parse_files(FRESH, &format!("<tool_call>\n{object}\n</tool_call>")), [look()], "{object}");
    }
    let bare = r#"{"name": "look", "parameters": {"path": "a"}}"#;
    assert_eq!(parse_files(FRESH, &format!("{bare}; {bare}")), [look(), look()]);
    assert_eq!(parse_files(THINKING, &format!("Hm.</think>\n\n{bare}")), [reasoning("Hm."), look()]);
    for reply in [
        r#"<tool_call>{"name": "look", "file": "a"}</tool_call>"#,
        r#"<tool_call>{"name": "look", "arguments": ["a"]}</tool_call>"#,
        r#"{"name": "look"}"#,
        r#"{"name": "Ada", "parameters": {}}"#,
        r#"{"age": 3}"#,
        &format!("For example: {bare}"),
        "<function=other>\n</function>",
        "Write <function=look> first.",
    ] {
        assert_eq!(parse_files(FRESH, reply), [text(reply)]);
    }
}

fn arguments_under(parameters: Value, reply: &str) -> String {
    let parsing = chat(FRESH, &[json!({"function": {"name": "run", "parameters": parameters}})]);
    match &parse_with(reply, &[], &parsing)[..] {
        [Piece::ToolCall(call)] => call.arguments_json(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn types_hold_in_both_formats_however_the_schema_is_composed() {
    let long = "123456789012345678901234";
    for (schema, written, expected) in [
        (json!({"type": "string"}), "3.10", "\"3.10\""),
        (json!({"allOf": [{"type": ["string", "number"]}, {"type": "string"}]}), "3", "\"3\""),
        (json!({"type": "integer"}), "40.0", "40"),
        (json!({"type": "integer"}), "\"40\"", "40"),
        (json!({"type": "integer"}), "4e1", "40"),
        (json!({"type": "integer"}), "-0", "0"),
        (json!({"type": "integer"}), long, long),
        (json!({"type": "number"}), "0.12345678901234567890123", "0.12345678901234567890123"),
        (json!({"type": "array"}), "['wash', \"it's\", True, None,]", r#"["wash","it's",true,null]"#),
        (json!({"items": {"type": "integer"}}), &format!("[1.0, -{long}]"), &format!("[1,-{long}]")),
        (json!({"properties": {"v": {"type": "string"}}}), "{'v': 3.10}", r#"{"v":"3.10"}"#),
    ] {
        let plain = json!({"properties": {"x": schema}});
        for parameters in [
            json!({"oneOf": [{"properties": {"y": {}}}, plain]}),
            json!({"allOf": [{"type": "object"}, {"$ref": "#/$defs/a"}], "$defs": {"a": plain}}),
            json!({"additionalProperties": schema}),
            plain,
        ] {
            let json = format!("<tool_call>{{\"name\": \"run\", \"arguments\": {{\"x\": {written}}}}}</tool_call>");
            for reply in [tagged("x", written), json] {
                assert_eq!(
                    arguments_under(parameters.clone(), &reply),
                    format!("{{\"x\":{expected}}}"),
                    "{parameters}"
                );
            }
        }
    }
    let kind = |name, type_name| json!({"properties": {"kind": {"const": name}, "x": {"type": type_name}}});
    let reply = tagged("kind", "tag\n</parameter>\n<parameter=x>\n3");
    let either = json!({"oneOf": [kind("count", "integer"), kind("tag", "string")]});
    assert_eq!(arguments_under(either, &reply), r#"{"kind":"tag","x":"3"}"#);
}

/// Following every reference of every property would take minutes.
#[test]
fn a_schema_of_cycles_takes_bounded_work() {
    let name = "n".repeat(18_000);
    let cycle = json!({"$ref": format!("#/$defs/{name}")});
    let properties = Value::from_iter((0..5000).map(|at| (format!("p{at}"), json!({"$ref": "#/$defs/a"}))));
    let definitions = json!({"a": cycle, name: {"anyOf": vec![json!({"$ref": "#/$defs/a"}); 50]}});
    let parameters = json!({"properties": properties, "$defs": definitions});
    assert_eq!(arguments_under(parameters, &tagged("p7", "1")), r#"{"p7":1}"#);
    let deep = "[".repeat(100_000);
    let parsing = chat(FRESH, &tools());
    assert_eq!(run([tagged("count", &deep).as_bytes()].into_iter(), &[], &parsing).0, [call(json!({"count": deep}))]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_bytes_keep_the_promises(data in prop::collection::vec(prop_oneof![any::<u8>(), 0xc0..0xfcu8], 0..48)) {
        fuzz_streams(&data);
    }

    #[test]
    fn any_argument_survives_both_formats(
        value in "(\\PC|\n|\"|<|</tool_call>|</think>|</parameter>x){0,12}",
        cut in 1..9usize,
    ) {
        let arguments = json!({"text": value, "count": 7});
        let reply = format!(
            "<tool_call>\n<function=run>\n<parameter=text>\n{value}\n</parameter>\n<parameter=count>\n7\n</parameter>\n\
             </function>\n</tool_call>\n<tool_call>\n{}\n</tool_call>",
            json!({"name": "run", "arguments": arguments}),
        );
        let (pieces, _) = run(reply.as_bytes().chunks(cut), &[], &chat(THINKING, &tools()));
        prop_assert_eq!(pieces, [call(arguments.clone()), call(arguments)]);
    }
}

#[test]
fn a_backslash_that_starts_no_escape_is_kept() {
    let reply = r#"<tool_call>{"name": "run", "arguments": {"text": "\d+\.rs\tC:\users\\me \u00e9"}}</tool_call>"#;
    assert_eq!(parse(FRESH, reply), [call(json!({"text": "\\d+\\.rs\tC:\\users\\me é"}))]);
}

#[test]
fn a_value_may_mention_a_parameter_but_never_swallows_one() {
    let reply = tagged("count", "2\n</parameter>\n<parameter=text>\nWrite <parameter=count> first.");
    assert_eq!(parse(FRESH, &reply), [call(json!({"count": 2, "text": "Write <parameter=count> first."}))]);
    let unknown = tagged("text", "a\n<parameter=recursive>\ntrue");
    assert_eq!(parse(FRESH, &unknown), [text(&unknown)]);
}

#[test]
fn a_version_stays_text_where_the_schema_gives_no_other_type() {
    for parameters in [json!({"patternProperties": {".*": {"type": "string"}}}), json!({"$ref": "#anchor"})] {
        let parsing = chat(FRESH, &[json!({"name": "run", "parameters": parameters})]);
        assert_eq!(parse_with(&tagged("python", "3.10"), &[], &parsing), [call(json!({"python": "3.10"}))]);
    }
}

#[test]
fn a_call_that_escaped_its_grammar_is_text() {
    let bound = |start| {
        let binding =
            Binding { enforced: ["run".into()].into(), openers: vec!["<tool_call>".into()], ..Binding::default() };
        Parsing::chat(qwen(), start, &tools(), binding)
    };
    let bare = r#"{"name": "run", "arguments": {"count": "many"}}"#;
    assert_eq!(parse_with(JSON, &[], &bound(FRESH)), [call(json!({"count": 2}))]);
    assert_eq!(parse_with(bare, &[], &bound(FRESH)), [text(bare)]);
    assert_eq!(parse_with(JSON, &[], &bound(THINKING)), [reasoning(JSON)]);
}

const XML: &str = r#"<function name="run"><param name="count">2</param></function>"#;
const NAMED_JSON: &str = r#"<function=run>{"count": 2}</function>"#;

#[test]
fn calls_of_minicpm_and_llama_3_1_are_read() {
    let two = || call(json!({"count": 2}));
    for markup in [XML, NAMED_JSON] {
        assert_eq!(parse(FRESH, &format!("On it.\n{markup}\n{markup}")), [text("On it."), two(), two()]);
        assert_eq!(
            parse(FRESH, &format!("<tool_call>\n{}\n</tool_call>", markup.replace('>', ">\n").replace("\n2", "2"))),
            [two()]
        );
        for other in [&markup.replace("run", "walk"), &markup[..markup.find('2').unwrap()]] {
            assert_eq!(parse(FRESH, other), [text(other)]);
        }
    }
    let value = "a < b\n</param></function> & 7";
    let reply = format!(r#"<function name="run"><param name="text"><![CDATA[{value}]]></param></function>"#);
    assert_eq!(parse(FRESH, &reply), [call(json!({"text": value}))]);
}

#[test]
fn closed_code_holds_no_calls() {
    for markup in [TAGGED, JSON, XML, NAMED_JSON, &tagged("text", "`a`\n```\nb\n```")] {
        for reply in [
            "You would write:\n```xml\nCALL\n```\nShall I?",
            "```\nCALL\nCALL\n```",
            "1. Write\n   ~~~~\n   ```\n   CALL\n   ```\n   ~~~~\n",
            "Like so: ```xml\nCALL```",
            "Write `CALL`, or ``CALL`` if need be.",
        ] {
            let reply = reply.replace("CALL", markup);
            assert_eq!(parse(FRESH, &reply), [text(&reply)]);
            assert_eq!(parse(THINKING, &reply), [reasoning(&reply)]);
            let then_meant = format!("{}\n{JSON}", reply.trim_end());
            assert_eq!(parse(FRESH, &then_meant), [text(reply.trim_end()), call(json!({"count": 2}))]);
        }
    }
}

#[test]
fn stray_backticks_hide_no_call() {
    let value = "`ls`\n```\nb\n```";
    let json = format!("<tool_call>{}</tool_call>", json!({"name": "run", "arguments": {"text": value}}));
    for markup in [tagged("text", value), json] {
        for (before, after) in [
            ("The ` key.\n", "And the ` key."),
            ("It`s this: ", ""),
            ("It`s this: ", "Then `ls`."),
            ("```sh\nls\n", ""),
            ("```sh\nls\n", "```sh\npwd\n```"),
            ("`a` and\n```\nb\n```\n", "```\nc\n```"),
        ] {
            let pieces = parse(FRESH, &format!("{before}{markup}\n{after}"));
            assert_eq!(pieces[..2], [text(before.trim_end_matches('\n')), call(json!({"text": value}))], "{before}");
            assert_eq!(pieces.len(), 2 + usize::from(!after.is_empty()));
        }
    }
}

#[test]
fn a_quoted_tag_does_not_end_the_reasoning() {
    let rehearsed = format!("It has `</think>` in it. Maybe:\n{JSON}\nNo.");
    for thought in ["It has `</think>` in it.", "``a </think>``", "It is\n```\n<think>\n</think>\n```\nSo.", &rehearsed]
    {
        assert_eq!(parse(THINKING, &format!("{thought}\n</think>\n\nDone.")), [reasoning(thought), text("Done.")]);
    }
    let cut_short = "It is\n```\n</think>\n```\nSo";
    assert_eq!(parse(THINKING, cut_short), [reasoning(cut_short)]);
    for thought in ["The ` key.", "Try:\n```py\nx = 1"] {
        for answer in ["Done.", "Use `ls`.", "Run:\n```sh\nls\n```", "Run:\n```\nls\n```\nDone."] {
            for gap in ["", "\n"] {
                let reply = format!("{thought}{gap}</think>{gap}{answer}");
                assert_eq!(parse(THINKING, &reply), [reasoning(thought), text(answer)]);
            }
        }
    }
    let formed = chat(THINKING, &[]).under_grammar(true);
    assert_eq!(parse_with("a `</think>\"` b\"", &[], &formed), [reasoning("a `"), text("\"` b\"")]);
}

#[test]
fn code_without_markup_is_not_held_back() {
    let (mut output, mut pieces) = (Output::new(&[], chat(FRESH, &tools())), Vec::new());
    output.push(b"```html\n<b>a</b>", &mut pieces);
    assert_eq!(pieces, [text("```html\n<b>a</b>")]);
}
