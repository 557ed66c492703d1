//! Chat formats whose marks are tokens: what is read from a reply, and what a grammar lets the model write.

use redraft::{Backend, Engine};
use serde_json::{Value, json};

use crate::constraints::say;
use crate::support::*;

/// The trained model with another template, and with `marks` as special tokens in place of its last merges.
fn with_marks(template: &str, marks: &[&str]) -> Engine {
    let folder = folder_of(&["pair/target"]);
    let path = folder.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let merges = tokenizer["model"]["merges"].as_array_mut().unwrap();
    for (merge, mark) in merges.split_off(merges.len() - marks.len()).into_iter().zip(marks) {
        let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        let id = vocabulary.remove(&[0, 1].map(|at| merge[at].as_str().unwrap()).concat()).unwrap();
        vocabulary.insert((*mark).into(), id.clone());
        let mut token = tokenizer["added_tokens"][0].clone();
        (token["id"], token["content"]) = (id, (*mark).into());
        tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    }
    std::fs::write(path, tokenizer.to_string()).unwrap();
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    on(Backend::Cpu, Engine::builder(folder.path())).build().unwrap()
}

#[test]
fn under_a_grammar_only_the_token_ends_reasoning() {
    let engine = with_marks("{{ messages[0].content }}<think>", &["<think>", "</think>"]);
    let request = || ask(STORY).json_schema(json!({"type": "boolean"}));
    let reply = say(&engine, request(), "It has `</thi¦nk>` in it.\n</think>\n\ntrue").unwrap();
    assert_eq!((&*reply.reasoning, &*reply.text), ("It has `</think>` in it.", "true"));
    assert!(say(&engine, request(), "Hm.</thi¦nk>true").is_err());
    assert_eq!(say(&engine, ask(STORY), "Hm.</thi¦nk>Yes").unwrap().text, "Yes");
}

#[test]
fn an_unknown_template_gets_no_tags() {
    let engine = with_marks("{# tools #}{{ messages[0].content }}", &[]);
    assert_eq!(say(&engine, ask(STORY), "<think>a</think>b").unwrap().text, "<think>a</think>b");
    for choice in [redraft::ToolChoice::Auto, redraft::ToolChoice::Required] {
        let request = ask(STORY).tools([json!({"function": {"name": "look"}})]).tool_choice(choice);
        assert!(engine.generate(request).unwrap_err().to_string().contains("no format of calls"));
    }
}
