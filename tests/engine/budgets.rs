//! Reasoning is closed at its budget, in every chat format that reasons.

use redraft::{Engine, Request, ToolChoice};
use serde_json::json;

use crate::constraints::say;
use crate::formats::{WRITTEN, look, tools, with_marks};
use crate::support::*;
use crate::templates::{Format, GEMMA4, HARMONY, MISTRAL};

const TAGS: Format = Format { template: "{# tools #}{{ messages[0].content }}", tokens: &["<think>", "</think>"] };
const SPELLED: Format = Format { template: "{# tools #}{{ messages[0].content }}<think>", tokens: &[] };

/// A format, what the model writes before and after its reasoning, and what it puts before an answer.
const REASONING: [(Format, &str, &str, &str); 5] = [
    (TAGS, "<think>", "</think>", ""),
    (SPELLED, "", "</think>", ""),
    (MISTRAL, "[THINK]", "[/THINK]", ""),
    (GEMMA4, "<|channel>thought\n", "<channel|>", ""),
    (HARMONY, "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
];

/// For [`say`]: `text` in the tokenizer's own tokens.
fn in_tokens(engine: &Engine, text: &str) -> String {
    engine.encode(text).unwrap().into_iter().map(|id| engine.decode(&[id]) + "¦").collect()
}

#[test]
fn reasoning_has_at_most_its_budget_and_the_answer_follows() {
    for (format, opener, closer, before_answer) in REASONING {
        let engine = with_marks(format.template, format.tokens);
        let (opener, closer) = (in_tokens(&engine, opener), in_tokens(&engine, closer));
        let said = |request, thought: &str| {
            let reply = say(&engine, request, &format!("{opener}{thought}¦{closer}{before_answer}true"));
            reply.map(|reply| (reply.reasoning, reply.text)).ok()
        };
        let parts = |reasoning: &str| Some((reasoning.to_owned(), "true".to_owned()));
        for request in [ask("?"), ask("?").json_schema(json!({"type": "boolean"})), ask("?").tools(tools(true))] {
            let within = |tokens| request.clone().reasoning_budget(tokens);
            assert_eq!(said(within(3), "a¦b¦c"), parts("abc"), "{closer}");
            assert_eq!(said(within(3), "a"), parts("a"), "{closer}");
            assert_eq!(said(within(0), ""), parts(""), "{closer}");
            assert_eq!(said(within(3), "a¦b¦c¦d"), None, "{closer}");
            assert_eq!(said(within(0), "a"), None, "{closer}");
        }
        let unparsed = || ask("?").reasoning_budget(1).parse_reasoning(false);
        assert!(said(unparsed(), "a").unwrap().1.contains(&format!("a{}", closer.replace('¦', ""))));
        assert_eq!(said(unparsed(), "a¦b"), None, "{closer}");
        if !opener.is_empty() {
            assert_eq!(say(&engine, ask("?").reasoning_budget(0), &format!("{before_answer}Yes")).unwrap().text, "Yes");
            let twice = format!("{opener}a¦{closer}{opener}{closer}");
            let tokens = |request| say(&engine, request, &twice).map(|reply| reply.tokens).ok();
            assert_ne!(tokens(ask("?").reasoning_budget(1)), Some(tokens(ask("?")).unwrap()), "{closer}");
        }
    }
}

#[test]
fn a_call_can_follow_reasoning_that_was_cut() {
    for (format, thought, _, call) in WRITTEN.into_iter().filter(|written| !written.1.is_empty()) {
        let engine = with_marks(format.template, format.tokens);
        let (opener, closer) = thought.split_once("Hm.").unwrap();
        let written = format!("{}a¦{}{}", in_tokens(&engine, opener), closer.trim_start(), call.replace("LINE", "7"));
        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            let request = ask("?").tools(tools(false)).tool_choice(choice).reasoning_budget(1);
            assert_eq!(say(&engine, request, &written).expect(call).tool_calls, [look()]);
        }
    }
}

#[test]
fn only_a_closer_that_is_meant_stops_the_count() {
    let engine = with_marks(TAGS.template, TAGS.tokens);
    let said = |budget, text| say(&engine, ask("?").tools(tools(false)).reasoning_budget(budget), text);
    assert_eq!(said(5, "<think>`¦</think>`¦ ¦a</think>Yes").unwrap().reasoning, "`</think>` a");
    assert!(said(5, "<think>`¦</think>`¦ ¦a¦b</think>Yes").is_err());
    // The budget's own closer counts, although a model's would be taken for a part of the code or the call.
    let reply = said(2, "<think>`¦a</think>b`.").unwrap();
    assert_eq!((&*reply.reasoning, &*reply.text), ("`a", "b`."));
    let begun = "<tool_call>{\"a";
    let written = format!("<think>{}</think>Yes", begun.chars().map(|c| format!("{c}¦")).collect::<String>());
    let reply = said(begun.len(), &written).unwrap();
    assert_eq!((&*reply.reasoning, &*reply.text), (begun, "Yes"));
}

#[test]
fn drafted_equals_plain_across_the_cut() {
    for (format, opener, closer, _) in REASONING {
        let folder = folder_with_marks(format.template, format.tokens);
        let engine = marked(&folder).build().unwrap();
        let [opener, closer] = [opener, closer].map(|text| engine.encode(text).unwrap());
        let opening = opener.clone();
        // Left to itself, this model reasons for ever in single letters.
        let request: Request = ask("?").temperature(2.0).seed(5).max_tokens(40).token_mask(move |reply, allowed| {
            match opening.get(reply.len()) {
                Some(&id) => allowed.keep_only([id]),
                None if allowed.iter().count() > 1 => allowed.keep_only(64..90),
                None => {}
            }
        });
        let endless = plain(&engine, request.clone()).reply;
        for budget in [0, 1, 9] {
            let request = request.clone().reasoning_budget(budget);
            let (expected, cut) = (plain(&engine, request.clone()), opener.len() + budget);
            assert_eq!(expected.reply.tokens[..cut + closer.len()], [&endless.tokens[..cut], &closer].concat());
            assert_eq!(expected.reply.reasoning, engine.decode(&endless.tokens[opener.len()..cut]));
            for drafted_from in [&endless, &expected.reply] {
                let engine = marked(&folder).custom_drafter(Script(whole(drafted_from), |_| None)).build().unwrap();
                let drafted = run(&engine, request.clone().speculation(drafts(15)));
                assert_same(&drafted, &expected, &format!("a budget of {budget}"));
                assert!(drafted.reply.stats.accepted() > 0 || cut <= 1);
            }
        }
    }
}
