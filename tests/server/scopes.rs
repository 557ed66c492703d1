//! One client cannot learn from the prefix cache what another has sent.

use serde_json::{Value, json};

use crate::http::{CHAT, COMPLETIONS, MESSAGES, RESPONSES};
use crate::*;

/// Each generating route, with a long prompt, and the place where it reports the cached tokens.
fn routes() -> [(&'static str, Value, &'static str); 4] {
    let (question, in_details) = (format!("{}.", "x".repeat(200)), "/usage/prompt_tokens_details/cached_tokens");
    [
        (CHAT, ask(&question, json!({})), in_details),
        (COMPLETIONS, json!({"prompt": question}), in_details),
        (MESSAGES, ask(&question, json!({})), "/usage/cache_read_input_tokens"),
        (RESPONSES, json!({"input": question}), "/usage/input_tokens_details/cached_tokens"),
    ]
}

fn hits(server: &Server, (path, body, cached): &(&str, Value, &str), header: &str, salt: Option<&str>) -> bool {
    let body = with(body.clone(), json!({"cache_salt": salt})).to_string();
    let response = server.client.send("POST", path, header, body.as_bytes()).unwrap().finish().unwrap();
    response.json(200).pointer(cached).unwrap() != 0
}

#[test]
fn a_salt_is_obeyed_on_every_route() {
    for route in routes() {
        let server = Server::scripted();
        let round = || [Some("ada"), Some("nora"), None].map(|salt| hits(&server, &route, "", salt));
        assert_eq!([round(), round()], [[false; 3], [true; 3]], "{}", route.0);
        for salt in [json!(""), json!("s".repeat(1025)), json!(7)] {
            let refused = server.client.post(route.0, &with(route.1.clone(), json!({"cache_salt": salt})));
            assert!(refused.status == 400 && refused.body.contains("cache_salt"), "{}", refused.body);
        }
    }
}

#[test]
fn each_key_has_its_own_cache_whatever_the_salts() {
    for route in routes() {
        let server = Server::start(scripted_engine(|builder| builder.context(4096)), |config| {
            (config.api_key, config.api_keys) = (Some("a".into()), vec!["ab".into(), "c".into()]);
        });
        let clients = [("a", None), ("ab", None), ("a", Some("b")), ("c", Some("b")), ("c", Some(r#"["a",null]"#))];
        let round = |header| clients.map(|(key, salt)| hits(&server, &route, &format!("{header} {key}\r\n"), salt));
        assert_eq!([round("authorization: Bearer"), round("x-api-key:")], [[false; 5], [true; 5]], "{}", route.0);
        assert_eq!(server.client.post(route.0, &route.1).status, 401);

        let without_keys = Server::start(server.engine.clone(), |_| {});
        for salt in [None, Some("a"), Some(r#"["a",null]"#)] {
            assert!(!hits(&without_keys, &route, "", salt), "{salt:?}");
        }
    }
}

#[test]
fn drafts_come_from_a_prediction_and_from_the_same_scope_alone() {
    let server = Server::start(build(Engine::demo().drafter("copy").context(1024)), |_| {});
    let tell = |fields: Value| {
        let body = with(ask("Tell a story about Ada the fox in the forest.", json!({"max_tokens": 24})), fields);
        let reply = server.client.post(CHAT, &body).json(200);
        let accepted = &reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"];
        (content(&reply).to_owned(), accepted.as_u64().unwrap() > 12)
    };
    let (story, was_drafted) = tell(json!({"cache_salt": "ada"}));
    let (drafted, undrafted) = ((story.clone(), true), (story.clone(), false));
    assert!(!was_drafted);
    assert_eq!(tell(json!({"cache_salt": "ada"})), drafted);
    assert_eq!(tell(json!({"cache_salt": "nora"})), undrafted);
    assert_eq!(tell(json!({"cache_salt": "ada", "cache_prompt": false})), undrafted);

    let (start, end) = story.split_at(20);
    for content in [json!(story), json!([{"type": "text", "text": start}, {"type": "text", "text": end}])] {
        assert_eq!(tell(json!({"prediction": {"type": "content", "content": content}, "draft": 15})), drafted);
    }
    let refused = server.client.post(CHAT, &ask("Hi", json!({"prediction": {"type": "content", "content": 7}})));
    assert_eq!(refused.error(400)["param"], "prediction.content");
}
