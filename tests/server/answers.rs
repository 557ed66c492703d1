//! What requests that succeed get back.

use redraft::{Engine, Message, Request};
use serde_json::{Value, json};

use crate::http::{CHAT, COMPLETIONS};
use crate::*;

#[test]
fn the_official_python_client_works() {
    let server = Server::start(scripted_engine(|builder| builder.context(4096)), |config| {
        (config.model_name, config.api_key) = (Some("scripted".into()), Some("sesame".into()));
    });
    run_python("openai_client.py", &format!("http://{}/v1", server.client.0));
}

#[test]
fn every_draft_length_gives_the_librarys_reply() {
    let Server { client, engine, .. } = &Server::demo();
    let expected = engine.generate(Request::chat([Message::user(STORY)])).unwrap();
    for draft in [json!(0), json!(3), json!(15), json!("tree:31"), json!("auto")] {
        let reply = client.post(CHAT, &ask(STORY, json!({"draft": draft}))).json(200);
        assert_eq!((content(&reply), &reply["choices"][0]["finish_reason"]), (&*expected.text, &json!("stop")));
        let usage = &reply["usage"];
        assert_eq!(usage["prompt_tokens"], expected.prompt_ids.len());
        assert_eq!(usage["completion_tokens"], expected.tokens.len());
        let drafts =
            |kind: &str| usage["completion_tokens_details"][format!("{kind}_prediction_tokens")].as_u64().unwrap();
        if draft == 0 {
            assert_eq!((drafts("accepted"), drafts("rejected")), (0, 0));
        } else if draft != "auto" {
            assert!(drafts("accepted") as usize > expected.tokens.len() / 2 && drafts("rejected") > 0, "{usage}");
        }

        let stream = client.post(CHAT, &ask(STORY, json!({"draft": draft, "stream": true})));
        assert_eq!(
            (stream.streamed("/delta/content"), stream.streamed("/finish_reason")),
            (expected.text.clone(), "stop".into())
        );
        assert_eq!(stream.events().last().unwrap(), "[DONE]");
        assert!(!stream.body.contains("usage"));
    }
}

#[test]
fn each_sampling_field_reaches_the_engine() {
    let Server { client, engine, .. } = &Server::demo();
    let base = || Request::text("Once").max_tokens(40).ignore_eos(true).temperature(2.0).seed(7);
    let body =
        json!({"prompt": "Once", "max_tokens": 40, "ignore_eos": true, "temperature": 2, "seed": 7, "top_k": -1});
    let text = |fields| client.post(COMPLETIONS, &with(body.clone(), fields)).json(200)["choices"][0]["text"].take();
    let unchanged = engine.generate(base()).unwrap().text;
    let third = engine.generate(base()).unwrap().tokens[2];
    assert_eq!(text(json!({})), unchanged);
    for (fields, request) in [
        (json!({"seed": -1}), base().seed(u64::MAX)),
        (json!({"temperature": 0}), base().temperature(0.0)),
        (json!({"top_k": 2}), base().top_k(2)),
        (json!({"top_p": 0.4}), base().top_p(0.4)),
        (json!({"min_p": 0.4}), base().min_p(0.4)),
        (json!({"presence_penalty": -2}), base().presence_penalty(-2.0)),
        (json!({"frequency_penalty": -2}), base().frequency_penalty(-2.0)),
        (json!({"repetition_penalty": 0.3}), base().repetition_penalty(0.3)),
        (json!({"repeat_penalty": 0.3}), base().repetition_penalty(0.3)),
        (json!({"structured_outputs": {"regex": "[0-9]+"}}), base().regex("[0-9]+")),
        (json!({"repeat_penalty": 0.3, "repeat_last_n": 2}), base().repetition_penalty(0.3).repeat_last_n(2)),
        (json!({"repeat_penalty": 0.3, "repeat_last_n": -1}), base().repetition_penalty(0.3)),
        (json!({"stop_token_ids": [third]}), base().stop_token_ids([third])),
        (json!({"stop_token_ids": [third], "min_tokens": 9}), base().stop_token_ids([third]).min_tokens(9)),
        (json!({"structured_outputs": {"choice": ["up", "down"]}}), base().choice(["up", "down"])),
        (json!({"structured_outputs": {"json_object": true}}), base().json_schema(json!({"type": "object"}))),
        (json!({"json_schema": {"type": "array"}}), base().json_schema(json!({"type": "array"}))),
        (json!({"json_schema": {}}), base().json_schema(json!({"type": "object"}))),
        (json!({"response_format": {"type": "json_object"}}), base().json_schema(json!({"type": "object"}))),
        (json!({"logit_bias": {"40": 100}}), base().logit_bias(40, 100.0)),
        (json!({"max_completion_tokens": 3}), base().max_tokens(3)),
        (json!({"stop": ["zz", "e"]}), base().stop("e")),
    ] {
        let expected = engine.generate(request).unwrap().text;
        assert_ne!(expected, unchanged, "{fields} proves nothing");
        assert_eq!(text(fields.clone()), expected, "{fields}");
    }
}

#[test]
fn sampling_defaults_come_from_the_models_files() {
    let folder = scripted::model(json!({"do_sample": true, "temperature": 50.0, "top_k": 200}));
    let server = Server::start(build(Engine::builder(folder.path()).context(256)), |_| {});
    let answer = |fields| {
        let body = with(ask(".", json!({"seed": 1, "max_tokens": 9})), fields);
        content(&server.client.post(CHAT, &body).json(200)).to_owned()
    };
    assert_eq!(answer(json!({"temperature": 0})), ANSWER);
    assert_ne!(answer(json!({})), ANSWER);
    assert_eq!(answer(json!({})), answer(json!({"temperature": 50, "top_k": 200})));
}

#[test]
fn a_next_turn_hits_the_cache_and_the_metrics_agree() {
    let (server, cold) = (Server::demo(), Server::demo());
    let client = server.client;
    let first = client.post(CHAT, &ask(STORY, json!({"draft": 7}))).json(200);
    let question = json!({"role": "user", "content": "Write the 7 times table up to 9."});
    let messages = json!([{"role": "user", "content": STORY}, first["choices"][0]["message"], question]);
    let next = json!({"messages": messages, "max_tokens": 30});
    let stream =
        client.post(CHAT, &with(next.clone(), json!({"stream": true, "stream_options": {"include_usage": true}})));
    assert_eq!(stream.streamed("/delta/content"), content(&cold.client.post(CHAT, &next).json(200)));

    let events = stream.events();
    let second = &events[events.len() - 2];
    assert_eq!(second["choices"], json!([]));
    let total = |pointer| {
        [&first, second].map(|reply| reply["usage"].pointer(pointer).unwrap().as_f64().unwrap()).iter().sum::<f64>()
    };
    let cached = total("/prompt_tokens_details/cached_tokens");
    assert!(cached >= first["usage"]["prompt_tokens"].as_f64().unwrap());
    let accepted = total("/completion_tokens_details/accepted_prediction_tokens");
    for (name, expected) in [
        ("cached_tokens_total", cached),
        ("cache_hits_total", 1.0),
        ("prompt_tokens_total", total("/prompt_tokens")),
        ("generated_tokens_total", total("/completion_tokens")),
        ("accepted_tokens_total", accepted),
        ("drafted_tokens_total", accepted + total("/completion_tokens_details/rejected_prediction_tokens")),
        ("time_to_first_token_seconds_count", 2.0),
        ("slots", 4.0),
        ("healthy", 1.0),
    ] {
        assert_eq!(client.metric(name), expected, "{name}");
    }
}

#[test]
fn a_prompt_may_be_text_or_ids() {
    let server = Server::scripted();
    for prompt in [json!("a."), json!(["a."]), json!([97, 46]), json!([[97, 46]])] {
        let reply = server.client.post(COMPLETIONS, &json!({"prompt": prompt})).json(200);
        assert_eq!((&reply["choices"][0]["text"], &reply["usage"]["prompt_tokens"]), (&json!(ANSWER), &json!(2)));
    }
}

#[test]
fn replies_end_at_stop_strings_limits_and_the_context() {
    let server = Server::scripted();
    for (fields, text, reason, tokens) in [
        (json!({"stop": "京 tod"}), "Cold 🥶 in 東".into(), "stop", 5),
        (json!({"max_tokens": 2}), "Cold 🥶 in \u{fffd}".into(), "length", 2),
        (json!({"max_tokens": 7, "ignore_eos": true}), format!("{ANSWER}<|im_end|><|im_end|>"), "length", 7),
        (json!({"prompt": "x".repeat(4093), "max_tokens": 99}), "xxx".into(), "length", 3),
    ] {
        let body = with(json!({"prompt": "."}), fields);
        let reply = server.client.post(COMPLETIONS, &body).json(200);
        assert_eq!(
            (&reply["choices"][0]["text"], &reply["usage"]["completion_tokens"]),
            (&json!(text), &json!(tokens))
        );
        let stream = server.client.post(COMPLETIONS, &with(body, json!({"stream": true})));
        assert_eq!((stream.streamed("/text"), stream.streamed("/finish_reason")), (text, reason.into()));
    }
}

#[test]
fn log_probabilities_cover_every_token_streamed_or_not() {
    let server = Server::scripted();
    let list = |path, body: Value, key: &str| {
        let whole = server.client.post(path, &body).json(200)["choices"][0]["logprobs"][key].take();
        let events = server.client.post(path, &with(body, json!({"stream": true}))).events();
        let parts = events.iter().filter_map(|event| event["choices"][0]["logprobs"][key].as_array());
        assert_eq!(Value::from_iter(parts.flatten().cloned()), whole);
        whole.as_array().unwrap().clone()
    };
    let entries = list(CHAT, ask(".", json!({"logprobs": true, "top_logprobs": 2})), "content");
    let bytes = entries.iter().flat_map(|entry| serde_json::from_value::<Vec<u8>>(entry["bytes"].clone()).unwrap());
    assert_eq!(String::from_utf8(bytes.collect()).unwrap(), format!("{ANSWER}<|im_end|>"));
    for entry in entries {
        let [best, second] = &entry["top_logprobs"].as_array().unwrap()[..] else { panic!("{entry}") };
        assert_eq!((&best["bytes"], &best["logprob"]), (&entry["bytes"], &entry["logprob"]));
        // The gap is the norm's weight, 2, times the root of the width.
        assert!((second["logprob"].as_f64().unwrap() + 2.0 * (scripted::WIDTH as f64).sqrt()).abs() < 0.05, "{entry}");
    }
    assert_eq!(list(COMPLETIONS, json!({"prompt": ".", "logprobs": 1}), "text_offset"), [0, 6, 11, 12, 15, 19]);
    let forced = json!({"prompt": "x", "logprobs": 1, "max_tokens": 1, "logit_bias": {"121": 100}});
    let listed = list(COMPLETIONS, with(forced.clone(), json!({"logprobs": 0})), "top_logprobs");
    assert_eq!(listed, [json!({"y": list(COMPLETIONS, forced, "token_logprobs")[0]})]);
}

#[test]
fn the_template_gets_the_conversation_in_its_own_terms() {
    let server = Server::scripted();
    let tools = json!([{"type": "function", "function": {"name": "f", "description": "it's <é>", "a": 1}}]);
    let call = |arguments| json!({"type": "function", "function": {"name": "f", "arguments": arguments}, "id": "c"});
    let messages = json!([
        {"role": "system", "content": "s"},
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": null, "refusal": null, "reasoning_content": "hm",
         "tool_calls": [call(json!("{\"z\":1,\"a\":2}"))]},
        {"role": "tool", "content": "r", "tool_call_id": "c"},
        {"role": "system", "content": "late"},
    ]);
    let seen = |choice| {
        let body = json!({"messages": messages, "tools": tools, "tool_choice": choice,
                          "chat_template_kwargs": {"echo": true}});
        let message = server.client.post(CHAT, &body).error(400)["message"].as_str().unwrap().to_owned();
        serde_json::from_str::<Value>(&message[message.find('{').unwrap()..]).unwrap()
    };
    let expected = json!({"messages": [
        {"role": "system", "content": "s\n\nab"},
        {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call(json!({"z": 1, "a": 2}))]},
        {"role": "tool", "content": "r", "tool_call_id": "c"},
        {"role": "system", "content": "late"},
    ], "tools": tools});
    // As text, so that the order of keys counts.
    assert_eq!(seen("auto").to_string(), expected.to_string());
    assert_eq!(seen("none"), expected);
}

#[test]
fn each_way_of_switching_reasoning_reaches_the_template() {
    let folder = scripted::model(json!({}));
    let template = "{{ raise_exception('thinking is ' ~ enable_thinking | default('unset') | tojson) }}";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let server = Server::start(build(Engine::builder(folder.path()).context(256)), |_| {});
    for (fields, seen) in [
        (json!({"reasoning_effort": "medium"}), "\"unset\""),
        (json!({"reasoning_effort": "none"}), "false"),
        (json!({"enable_thinking": true}), "true"),
        (json!({"enable_thinking": true, "chat_template_kwargs": {"enable_thinking": false}}), "false"),
    ] {
        let error = server.client.post(CHAT, &ask(".", fields)).error(400);
        assert!(error["message"].as_str().unwrap().ends_with(&format!("thinking is {seen}")), "{error}");
    }
}

#[test]
fn without_parallel_calls_only_the_first_is_returned() {
    let server = Server::scripted();
    let tools = json!([{"type": "function", "function": {"name": "weather"}}]);
    let body = ask(
        "",
        json!({"tools": tools, "parallel_tool_calls": false, "chat_template_kwargs": {"enable_thinking": true}}),
    );
    let calls = server.client.post(CHAT, &body).json(200)["choices"][0]["message"]["tool_calls"].take();
    assert_eq!(calls.as_array().unwrap().len(), 1);
    let stream = server.client.post(CHAT, &with(body, json!({"stream": true})));
    assert_eq!(stream.streamed("/delta/tool_calls/0/function/arguments"), calls[0]["function"]["arguments"]);
}

#[test]
fn a_models_text_cannot_forge_an_event() {
    let server = Server::scripted();
    let stream = server.client.post(CHAT, &ask("!", json!({"stream": true})));
    assert_eq!(stream.streamed("/delta/content"), scripted::FORGERY);
    assert_eq!(stream.events().iter().filter(|event| *event == "[DONE]").count(), 1);
}

#[test]
fn vllms_options_for_json_take_effect() {
    let server = Server::scripted();
    let schema = json!({"type": "object", "properties": {"properties": {"const": 1}}, "required": ["properties"]});
    // The model wants a comma, and else a space.
    let text = |options| {
        let outputs = with(json!({"json": schema.to_string()}), options);
        let body =
            json!({"structured_outputs": outputs, "logit_bias": {"44": 100, "32": 90, "9": 80}, "max_tokens": 40});
        content(&server.client.post(CHAT, &ask(".", body)).json(200)).to_owned()
    };
    assert!(text(json!({"disable_any_whitespace": true})).starts_with(r#"{"properties":1,"#));
    let closed = |options| text(with(json!({"disable_additional_properties": true}), options));
    assert_eq!(closed(json!({"disable_any_whitespace": true})), r#"{"properties":1}"#);
    assert!(closed(json!({})).starts_with("{ \"properties\""));
    assert!(closed(json!({"whitespace_pattern": "\\t"})).starts_with("{\t"));
}

#[test]
fn reasoning_is_closed_at_its_budget() {
    let server = Server::scripted();
    for name in ["thinking_budget_tokens", "reasoning_budget_tokens"] {
        for (budget, reasoning) in [(1, json!("Ask the ")), (0, Value::Null), (-1, json!("Ask the tool."))] {
            let reply = server.client.post(CHAT, &ask("", json!({"enable_thinking": true, name: budget}))).json(200);
            assert_eq!(reply["choices"][0]["message"]["reasoning_content"], reasoning);
            assert_eq!(reply["choices"][0]["finish_reason"], "stop");
        }
    }
    let body = ask("", json!({"thinking": {"type": "enabled", "budget_tokens": 1}}));
    let message = server.client.post(crate::http::MESSAGES, &body).json(200);
    assert_eq!((&message["content"][0]["thinking"], &message["stop_reason"]), (&json!("Ask the "), &json!("end_turn")));
}
