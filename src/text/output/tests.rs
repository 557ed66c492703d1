use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::fuzz::{run, tools};
use super::*;

const THINKING: &str = "<|im_start|>assistant\n<think>\n";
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

fn parse(prompt: &str, reply: &str) -> Vec<Piece> {
    parse_with(reply, &[], &Parsing::chat(prompt, &tools()))
}

#[test]
fn a_stop_string_ends_the_text_and_is_never_streamed() {
    let stopped = |reply, stops| parse_with(reply, stops, &Parsing::Plain);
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
    let mut output = Output::new(&["END".into()], Parsing::chat("", &[]));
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
    assert_eq!(parse("", "\n<think>\nEasy.\n\nYes.\n</think>\n\n  4\n"), parted);
    assert_eq!(parse(THINKING, "cut short </thi"), [reasoning("cut short </thi")]);
    assert_eq!(parse(THINKING, "\n</think>\n\n</think>"), [text("</think>")]);
    assert_eq!(parse("<think>\n\n</think>\n\n", "Use <think> tags"), [text("Use <think> tags")]);
}

#[test]
fn markup_is_text_where_it_was_not_asked_for() {
    let reply = format!("<think>a</think>{TAGGED}");
    assert_eq!(parse_with(&reply, &[], &Parsing::Plain), [text(&reply)]);
    assert_eq!(parse_with(&reply, &[], &Parsing::chat("", &[])), [reasoning("a"), text(TAGGED)]);
    assert_eq!(parse("", "\n\n a < b <tool \n\n"), [text("\n\n a < b <tool \n\n")]);
}

#[test]
fn calls_are_read_in_both_formats() {
    let two = call(json!({"count": 2}));
    let reply = format!("Hm.\n</think>\n\nOn it.\n\n{TAGGED}\n{JSON}\n");
    assert_eq!(parse(THINKING, &reply), [reasoning("Hm."), text("On it."), two.clone(), two.clone()]);
    assert_eq!(parse("", &format!("A\n{JSON}\nB")), [text("A"), two, text("\nB")]);
    assert_eq!(parse("", "<tool_call><function=run>\n</function></tool_call>"), [call(json!({}))]);
    assert_eq!(parse("", r#"<tool_call>{"name": "run"}</tool_call>"#), [call(json!({}))]);
    let encoded = r#"<tool_call>{"name": "run", "arguments": "{\"count\": \"2\", \"text\": \"2\"}"}</tool_call>"#;
    assert_eq!(parse("", encoded), [call(json!({"count": 2, "text": "2"}))]);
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
        assert_eq!(parse("", reply), [text(reply)]);
    }
    let reply = format!("Use <tool_call>{{ now\n</think>\n\n<tool_call>{TAGGED}");
    let expected = [reasoning("Use <tool_call>{ now"), text("<tool_call>"), call(json!({"count": 2}))];
    assert_eq!(parse(THINKING, &reply), expected);
}

#[test]
fn a_call_may_lack_its_last_tag() {
    for markup in [TAGGED, JSON] {
        assert_eq!(parse_with(markup, &["</tool_call>"], &Parsing::chat("", &tools())), [call(json!({"count": 2}))]);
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
        let parsing = Parsing::chat("", &[json!({"function": {"name": "run", "parameters": parameters}})]);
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
        (open, " </function></tool_call>"),
    ];
    for (start, unit) in cases {
        let reply = start.to_owned() + &unit.repeat((1 << 19) / unit.len());
        let stops = ["a".repeat(1 << 16) + "b"];
        let (pieces, _) = run(reply.as_bytes().chunks(3), &stops, &Parsing::chat("", &tools()));
        assert!(pieces == [text(&reply)], "{unit:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_bytes_keep_the_promises(data in prop::collection::vec(prop_oneof![any::<u8>(), 0xc0..0xf0u8], 0..48)) {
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
        let (pieces, _) = run(reply.as_bytes().chunks(cut), &[], &Parsing::chat(THINKING, &tools()));
        prop_assert_eq!(pieces, [call(arguments.clone()), call(arguments)]);
    }
}
