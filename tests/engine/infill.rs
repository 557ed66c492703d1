//! Fill-in-the-middle.

use redraft::{Backend, Engine, ErrorKind, FinishReason, Request};

use crate::support::*;

const TEMPLATE: &str = "{{ messages[0].content }}";
const QWEN: [&str; 6] =
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"];
const STARCODER: [&str; 3] = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"];

fn with_tokens(tokens: &[&str], context: usize) -> Engine {
    marked(&folder_with_marks(TEMPLATE, tokens)).context(context).build().unwrap()
}

fn with_files(request: Request) -> Request {
    request.related_file("a.py", "A = 1\n").related_file("b.py", "B = 2\n")
}

#[test]
fn the_prompt_has_the_vocabularys_own_tokens() {
    let gap = || Request::infill("def f(", "):\n");
    for (tokens, request, expected) in [
        (&QWEN[..], gap(), "<|fim_prefix|>def f(<|fim_suffix|>):\n<|fim_middle|>"),
        (&QWEN, Request::infill("", ""), "<|fim_prefix|><|fim_suffix|><|fim_middle|>"),
        (
            &QWEN,
            with_files(gap()),
            "<|repo_name|>project\n<|file_sep|>a.py\nA = 1\n<|file_sep|>b.py\nB = 2\n<|file_sep|>current\n\
             <|fim_prefix|>def f(<|fim_suffix|>):\n<|fim_middle|>",
        ),
        (
            &STARCODER,
            with_files(gap()),
            "a.py\nA = 1\n\n\nb.py\nB = 2\n\n\n<fim_prefix>def f(<fim_suffix>):\n<fim_middle>",
        ),
    ] {
        let engine = with_tokens(tokens, 256);
        assert_eq!(engine.render(&request).unwrap(), expected);
        let marks = |ids: Vec<u32>| ids.into_iter().filter(|&id| engine.is_special(id)).collect::<Vec<_>>();
        assert_eq!(marks(engine.tokenize(&request).unwrap()), marks(engine.encode(expected).unwrap()));
    }
}

#[test]
fn code_that_names_those_tokens_stays_text() {
    let (engine, names) = (with_tokens(&QWEN, 1024), QWEN.concat());
    let request = Request::infill(&names, &names).related_file(&names, &names);
    let marks = |request| engine.tokenize(&request).unwrap().into_iter().filter(|&id| engine.is_special(id)).count();
    assert_eq!((marks(request.clone()), marks(request.escape_special_tokens(false))), (6, 6 + 4 * QWEN.len()));
}

#[test]
fn the_first_files_give_way_to_the_context() {
    let engine = with_tokens(&QWEN, 128);
    let request = Request::infill("a", "b").related_file("old", "x y ".repeat(100)).related_file("new", "z");
    let prompt = engine.decode(&engine.generate(request.max_tokens(4)).unwrap().prompt_ids);
    assert!(prompt.starts_with("<|repo_name|>project\n<|file_sep|>new\nz<|file_sep|>"), "{prompt}");
    assert_eq!(engine.generate(Request::infill("x y ".repeat(200), "")).unwrap_err().kind(), ErrorKind::TooLong);
}

#[test]
fn the_middle_ends_where_another_part_would_begin() {
    let engine = with_tokens(&QWEN, 256);
    for token in QWEN {
        let id = engine.encode(token).unwrap()[0];
        let reply = engine.generate(Request::infill("a", "b").logit_bias(id, 100.0)).unwrap();
        assert_eq!((reply.tokens, &*reply.text, reply.finish_reason), (vec![id], "", FinishReason::Stop));
    }
}

#[test]
fn drafted_equals_plain() {
    let folder = folder_with_marks(TEMPLATE, &QWEN);
    let request = with_files(Request::infill("def f(", "):\n")).temperature(1.0).seed(3).min_tokens(40).max_tokens(40);
    let expected = plain(&marked(&folder).build().unwrap(), request.clone());
    let script = Script(whole(&expected.reply), |position| (position % 6 == 0).then_some(9));
    let drafted = run(&marked(&folder).custom_drafter(script).build().unwrap(), request.speculation(drafts(7)));
    assert_same(&drafted, &expected, "an infill");
    assert!(drafted.reply.stats.accepted() > 20 && drafted.reply.stats.rollbacks() > 0);
}

#[test]
fn what_cannot_be_filled_in_is_refused() {
    for (engine, request, cause) in [
        (pair(Backend::Cpu).build().unwrap(), Request::infill("a", "b"), "cannot fill in the middle"),
        (with_tokens(&QWEN[..2], 64), Request::infill("a", "b"), "cannot fill in the middle"),
        (with_tokens(&QWEN, 64), with_files(Request::text("a")), "only an infill can have related files"),
    ] {
        let error = engine.generate(request).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause), "{error}");
    }
}
