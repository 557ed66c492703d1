//! Requests that are turned away.

use std::io::Write;

use serde_json::json;

use crate::http::{CHAT, COMPLETIONS, Exchange, JSON, MESSAGES, RESPONSES};
use crate::*;

#[test]
fn a_refused_parameter_is_named() {
    let server = Server::scripted();
    let message = |message| json!({"messages": [message]});
    let call = json!({"function": {"arguments": "{}"}});
    let chat = [
        (json!({"tool_choice": "required"}), "tool_choice"),
        (json!({"tool_choice": {"type": "function", "function": {"name": "f"}}}), "tool_choice"),
        (json!({"response_format": {"type": "json_schema", "json_schema": {}}}), "response_format.json_schema.schema"),
        (json!({"response_format": {"type": "yaml"}}), "response_format.type"),
        (json!({"tools": [{"function": {"name": "f", "strict": 1}}]}), "tools[0].function.strict"),
        (json!({"tools": [{"type": "web_search"}]}), "tools[0].type"),
        (json!({"tools": [{"function": {}}]}), "tools[0].function.name"),
        (json!({"n": 129}), "n"),
        (json!({"grammar": "root ::= x"}), "grammar"),
        (json!({"reasoning_effort": "vast"}), "reasoning_effort"),
        (json!({"min_tokens": -5}), "min_tokens"),
        (json!({"stop_token_ids": ["a"]}), "stop_token_ids"),
        (json!({"thinking_budget_tokens": -2}), "thinking_budget_tokens"),
        (json!({"json_schema": 7}), "json_schema"),
        (json!({"json_schema": {}, "response_format": {"type": "json_object"}}), "json_schema"),
        (json!({"structured_outputs": {"json": "{"}}), "structured_outputs.json"),
        (json!({"structured_outputs": {"choice": [1]}}), "structured_outputs.choice"),
        (json!({"structured_outputs": {"choice": ["a"], "regex": "a"}}), "structured_outputs.choice"),
        (json!({"structured_outputs": {"structural_tag": "{}"}}), "structured_outputs.structural_tag"),
        (json!({"samplers": ["min_p", "top_k", "temperature"]}), "samplers"),
        (json!({"dry_multiplier": 0.8, "dry_base": 1.75}), "dry_multiplier"),
        (json!({"repeat_last_n": -2}), "repeat_last_n"),
        (json!({"repeat_penalty": "high"}), "repeat_penalty"),
        (json!({"functions": [{"name": "f"}]}), "functions"),
        (json!({"unheard_of": false}), "unheard_of"),
        (json!({"temperature": "hot"}), "temperature"),
        (json!({"max_tokens": 0}), "max_tokens"),
        (json!({"max_tokens": 2.5}), "max_tokens"),
        (json!({"top_k": -2}), "top_k"),
        (json!({"seed": 0.5}), "seed"),
        (json!({"stop": [1]}), "stop"),
        (json!({"draft": "long"}), "draft"),
        (json!({"logit_bias": {"fox": 1}}), "logit_bias"),
        (json!({"top_logprobs": 2}), "top_logprobs"),
        (json!({"logprobs": true, "top_logprobs": 21}), "top_logprobs"),
        (json!({"stream_options": {"include_usage": 1}}), "stream_options.include_usage"),
        (json!({"messages": null}), "messages"),
        (message(json!("hello")), "messages[0]"),
        (message(json!({"role": "king", "content": ""})), "messages[0].role"),
        (message(json!({"role": "user"})), "messages[0].content"),
        (message(json!({"role": "user", "content": [{"type": "image_url"}]})), "messages[0].content[0].type"),
        (message(json!({"role": "assistant", "tool_calls": [call]})), "messages[0].tool_calls[0].function.name"),
    ];
    let completions = [
        (json!({"prompt": vec!["a"; 1025]}), "prompt"),
        (json!({"prompt": [-1]}), "prompt"),
        (json!({"echo": 1}), "echo"),
        (json!({"suffix": "x"}), "suffix"),
        (json!({"best_of": 2}), "best_of"),
        (json!({"tools": [{"function": {"name": "f"}}]}), "tools"),
    ];
    let chat = chat.map(|(fields, param)| (CHAT, ask(".", fields), param));
    let completions = completions.map(|(fields, param)| (COMPLETIONS, with(json!({"prompt": "."}), fields), param));
    for (path, body, param) in chat.into_iter().chain(completions) {
        let error = server.client.post(path, &body).error(400);
        assert!(error["param"] == param && error["message"].as_str().unwrap().contains(param), "{body}: {error}");
    }
}

#[test]
fn values_that_change_nothing_are_taken() {
    let fields = json!({"n": 1, "response_format": {"type": "text"}, "user": "u", "store": false, "tools": [],
                        "tool_choice": null, "stop": null, "audio": null, "logprobs": false,
                        "parallel_tool_calls": true});
    let server = Server::scripted();
    assert_eq!(content(&server.client.post(CHAT, &ask(".", fields)).json(200)), ANSWER);
    let fields = json!({"n": 1.0, "best_of": 1, "echo": false, "stop": [""], "verbosity": "medium", "functions": [],
                        "tools": [], "cache_prompt": true, "repeat_penalty": 1.0, "skip_special_tokens": true,
                        "stop_token_ids": [], "min_tokens": 0, "reasoning_format": "auto", "backend_sampling": false,
                        "n_keep": -1, "logit_bias": []});
    assert_eq!(content(&server.client.post(CHAT, &ask(".", fields.clone())).json(200)), ANSWER);
    let completion = server.client.post(COMPLETIONS, &with(fields, json!({"prompt": "."}))).json(200);
    assert_eq!(completion["choices"][0]["text"], ANSWER);
    let off = json!({"promptCacheKey": "k", "dry_multiplier": 0, "dry_base": 1.75, "dry_sequence_breakers": ["\n"],
                     "xtc_probability": 0.0, "xtc_threshold": 0.1, "top_n_sigma": -1, "typical_p": 1, "tfs_z": 1,
                     "mirostat": 0, "mirostat_tau": 5, "dynatemp_range": 0, "repeat_last_n": 64, "repeat_penalty": 1,
                     "samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]});
    for (path, body) in [
        (CHAT, ask(".", off.clone())),
        (MESSAGES, ask(".", off.clone())),
        (RESPONSES, with(off, json!({"input": "."}))),
    ] {
        assert!(server.client.post(path, &body).json(200).to_string().contains(ANSWER), "{path}");
    }
}

#[test]
fn the_engines_refusals_say_why() {
    let server = Server::scripted();
    for (fields, cause) in [
        (json!({"temperature": -1}), "temperature"),
        (json!({"temperature": 1e300}), "temperature"),
        (json!({"top_p": 2}), "top_p"),
        (json!({"logit_bias": {"99999": 1}}), "logit_bias"),
        (json!({"logit_bias": [[99999, 1]]}), "99999"),
        (json!({"stop": vec!["a"; 65]}), "stop strings"),
        (json!({"response_format": {"type": "json_object", "schema": {"uniqueItems": true}}}), "uniqueItems"),
        (json!({"metadata": vec![0; 1 << 19]}), "524288 JSON values"),
        (json!({"prompt": ""}), "empty"),
        (json!({"prompt": [99999]}), "99999"),
        (json!({"prompt": "x".repeat(4096)}), "context_length_exceeded"),
        (json!({"prompt": "x".repeat(4096)}), "is longer than the model's context length"),
        (json!({"prompt": "x".repeat(5 << 20), "stream": true}), "context_length_exceeded"),
    ] {
        let error = server.client.post(COMPLETIONS, &with(json!({"prompt": "."}), fields)).error(400);
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn the_templates_arguments_have_a_limit() {
    let body = ask(".", json!({"chat_template_kwargs": {"a": "x".repeat(1 << 16)}}));
    let error = Server::scripted().client.post(CHAT, &body).error(400);
    assert!(error["message"].as_str().unwrap().contains("the limit is 65536"), "{error}");
}

#[test]
fn a_body_must_be_a_json_object() {
    let server = Server::scripted();
    let deep = format!("{{\"tools\": {}", "[".repeat(100_000));
    for body in [&b""[..], b"[]", b"{\"prompt\": \"\xff\"}", deep.as_bytes()] {
        let response = server.client.send("POST", COMPLETIONS, JSON, body).unwrap().finish().unwrap();
        assert_eq!(response.error(400)["code"], "invalid_json");
    }
    server.client.get(CHAT).error(405);
}

#[test]
fn a_body_over_the_limit_gets_413() {
    let server = Server::start(scripted_engine(|builder| builder), |config| config.body_limit = 1000);
    let padded = |size: usize| {
        let body = r#"{"prompt": "."}"#;
        let body = body.to_owned() + &" ".repeat(size - body.len());
        server.client.send("POST", COMPLETIONS, JSON, body.as_bytes()).unwrap().finish().unwrap()
    };
    padded(1000).json(200);
    for size in [1001, 20 << 20] {
        assert!(padded(size).error(413)["message"].as_str().unwrap().contains("1000 bytes"));
    }
    // Neither body is ever completed.
    let chunk = format!("transfer-encoding: chunked\r\n\r\n7d0\r\n{}\r\n", " ".repeat(2000));
    for rest in ["content-length: 99999999999\r\n\r\n", &chunk] {
        let mut exchange = Exchange::open(server.client).unwrap();
        write!(exchange.socket, "POST {COMPLETIONS} HTTP/1.1\r\nhost: test\r\n{rest}").unwrap();
        exchange.read_until("request_too_large");
    }
}

#[test]
fn the_key_guards_everything_but_health() {
    let server = Server::start(scripted_engine(|builder| builder), |config| config.api_key = Some("sesame".into()));
    let body = json!({"prompt": "."}).to_string();
    for (method, path) in [("POST", COMPLETIONS), ("GET", "/v1/models"), ("GET", "/metrics")] {
        let send =
            |headers: &str| server.client.send(method, path, headers, body.as_bytes()).unwrap().finish().unwrap();
        assert_eq!(send("").error(401)["code"], "invalid_api_key");
        for wrong in ["sesame", "Bearer ", "Bearer sesam", "Bearer sesame2", "Digest sesame"] {
            send(&format!("authorization: {wrong}\r\n")).error(401);
        }
        assert_eq!(send("authorization: bearer sesame\r\n").status, 200);
    }
    assert_eq!(server.client.get("/health").json(200)["status"], "ok");
}

#[test]
fn a_request_cannot_forge_a_metric() {
    let forged = "x\"} 1\nforged_total 1\n";
    let server = Server::start(scripted_engine(|builder| builder), |config| config.model_name = Some(forged.into()));
    server.client.post(CHAT, &ask(".", json!({"model": forged, "user": forged}))).json(200);
    server.client.post(CHAT, &ask(".", json!({forged: 1}))).error(400);
    assert_eq!(server.client.metric("refusals_total{code=\"unsupported_parameter\"}"), 1.0);
    assert!(!server.client.get("/metrics").body.contains("forged"));
}
