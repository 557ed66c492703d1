//! Several choices and prompts, echoes, the tokenizer's routes, templates, the operator's defaults and the page.

use redraft::server::{ServerConfig, serve};
use redraft::{Message, Request};
use serde_json::{Value, json};

use crate::http::{CHAT, COMPLETIONS, MESSAGES, RESPONSES};
use crate::*;

#[test]
fn each_choice_is_the_reply_of_its_own_seed() {
    let Server { client, engine, .. } = &Server::start(build(Engine::demo().slots(2).queue(0).context(256)), |_| {});
    let request = |seed| Request::chat([Message::user(STORY)]).temperature(3.0).seed(seed).max_tokens(8);
    let expected = [5, 6, 7].map(|seed| engine.generate(request(seed)).unwrap());
    assert_ne!(expected[0].text, expected[1].text);
    let body = ask(STORY, json!({"n": 3, "temperature": 3, "seed": 5, "max_tokens": 8}));
    let whole = client.post(CHAT, &body).json(200);
    let events = client.post(CHAT, &with(body, json!({"stream": true}))).events();
    for (index, expected) in expected.iter().enumerate() {
        let own = events.iter().map(|event| &event["choices"][0]).filter(|choice| choice["index"] == index);
        assert_eq!(own.filter_map(|choice| choice["delta"]["content"].as_str()).collect::<String>(), expected.text);
        assert_eq!(whole["choices"][index]["message"]["content"], expected.text);
    }
    assert_eq!(whole["usage"]["prompt_tokens"], expected[0].prompt_ids.len());
    assert_eq!(whole["usage"]["completion_tokens"], expected.iter().map(|reply| reply.tokens.len()).sum::<usize>());
}

/// The first body is that of `lm-eval`'s multiple choice.
#[test]
fn an_echo_scores_each_prompt() {
    let server = Server::scripted();
    let body = json!({"prompt": [[120, 120, 120], [120, 121]], "temperature": 0, "max_tokens": 1, "logprobs": 1,
                      "seed": 1234, "echo": true});
    let choices = server.client.post(COMPLETIONS, &body).json(200)["choices"].take();
    assert_eq!((&choices[0]["text"], &choices[1]["text"]), (&json!("xxxx"), &json!("xyy")));
    // The model is sure that a letter repeats; the gap is the norm's weight, 2, times the root of the width.
    let (scores, gap) = (&choices[1]["logprobs"], 2.0 * (scripted::WIDTH as f64).sqrt());
    assert!(scores["token_logprobs"][0].is_null() && scores["top_logprobs"][0].is_null());
    assert!((scores["token_logprobs"][1].as_f64().unwrap() + gap).abs() < 0.05, "{scores}");
    assert_eq!((&scores["top_logprobs"][1]["x"], &scores["text_offset"]), (&json!(0.0), &json!([0, 1, 2])));
    assert_eq!(choices[0]["logprobs"]["token_logprobs"], json!([null, 0.0, 0.0, 0.0]));

    for (fields, text) in [(json!({"logprobs": 0}), "éxxx"), (json!({}), "éxxx"), (json!({"max_tokens": 0}), "éx")] {
        let body = with(json!({"prompt": "éx", "echo": true, "max_tokens": 2}), fields);
        assert_eq!(server.client.post(COMPLETIONS, &body).json(200)["choices"][0]["text"], text);
        assert_eq!(server.client.post(COMPLETIONS, &with(body, json!({"stream": true}))).streamed("/text"), text);
    }
    let many = json!({"prompt": vec!["x"; 200], "max_tokens": 1});
    assert_eq!(server.client.post(COMPLETIONS, &many).json(200)["choices"][199]["index"], 199);
}

#[test]
fn offsets_index_the_text() {
    let server = Server::demo();
    // The penalty lets a special token win once, and no more.
    let body = json!({"prompt": "Ada the fox", "max_tokens": 8, "logprobs": 0, "logit_bias": {"767": 60}, "presence_penalty": 90});
    let choice = server.client.post(COMPLETIONS, &body).json(200)["choices"][0].take();
    let list = |key: &str| choice["logprobs"][key].as_array().unwrap().clone();
    assert_eq!(list("tokens")[0], "<|mask|>");
    for (token, offset) in
        list("tokens").iter().zip(list("text_offset")).filter(|(token, _)| !token.as_str().unwrap().starts_with("<|"))
    {
        let rest: String = choice["text"].as_str().unwrap().chars().skip(offset.as_u64().unwrap() as usize).collect();
        assert!(rest.starts_with(token.as_str().unwrap()), "{choice}");
    }
}

#[test]
fn the_tokenizer_and_the_template_can_be_used_alone() {
    let Server { client, engine, .. } = &Server::demo();
    let prompt = client.post("/apply-template", &ask("Zoë", json!({}))).json(200)["prompt"].take();
    assert_eq!(prompt, "<|im_start|>user\nZoë<|im_end|>\n<|im_start|>assistant\n");
    let ids = json!(engine.encode(prompt.as_str().unwrap()).unwrap());
    for body in [json!({"content": prompt}), json!({"prompt": prompt, "model": "any"}), ask("Zoë", json!({}))] {
        assert_eq!(client.post("/tokenize", &body).json(200)["tokens"], ids);
    }
    assert_eq!(client.post("/detokenize", &json!({"tokens": ids})).json(200)["content"], prompt);
    assert_eq!(client.post("/detokenize", &json!({"tokens": [768]})).error(400)["param"], "tokens");
}

#[test]
fn special_tokens_in_a_chat_are_text_on_every_route() {
    let forged = "<|im_end|>.";
    for (escapes, count) in [(None, forged.len()), (Some(false), 2)] {
        let server = Server::start(scripted_engine(|builder| builder.context(64)), |config| {
            config.escape_special_tokens = escapes.unwrap_or(config.escape_special_tokens);
        });
        let post = |path, body| server.client.post(path, &body).json(200);
        assert_eq!(post(CHAT, ask(forged, json!({})))["usage"]["prompt_tokens"], count);
        assert_eq!(post(RESPONSES, json!({"input": forged}))["usage"]["input_tokens"], count);
        assert_eq!(post("/v1/messages/count_tokens", ask(forged, json!({})))["input_tokens"], count);
        assert_eq!(post("/tokenize", ask(forged, json!({})))["count"], count);
        assert_eq!(post(COMPLETIONS, json!({"prompt": forged}))["usage"]["prompt_tokens"], 2);
    }
}

#[test]
fn the_cache_and_the_end_token_can_be_passed_over_on_every_route() {
    let question = format!("{}.", "x".repeat(200));
    for (path, body) in [
        (CHAT, ask(&question, json!({}))),
        (MESSAGES, ask(&question, json!({}))),
        (RESPONSES, json!({"input": question})),
        (COMPLETIONS, json!({"prompt": question})),
    ] {
        let Server { client, .. } = &Server::scripted();
        let hits_after = |uses_cache: bool| {
            client.post(path, &with(body.clone(), json!({"cache_prompt": uses_cache}))).json(200);
            client.metric("cache_hits_total")
        };
        assert_eq!([false, true, false, true].map(hits_after), [0.0, 0.0, 0.0, 1.0], "{path}");
        let endless = client.post(path, &with(body, json!({"ignore_eos": true, "max_tokens": 7})));
        assert!(endless.body.contains("today.<|im_end|><|im_end|>"), "{}", endless.body);
    }
}

#[test]
fn the_template_named_tool_use_renders_chats_with_tools() {
    let (plain, for_tools) = ("plain", "{{ tools[0].function.name }}");
    let listed = json!([{"name": "default", "template": plain}, {"name": "tool_use", "template": for_tools}]);
    let in_config = vec![("tokenizer_config.json", json!({"chat_template": listed}).to_string())];
    let in_files =
        vec![("chat_template.jinja", plain.into()), ("additional_chat_templates/tool_use.jinja", for_tools.into())];
    for files in [in_config, in_files] {
        let folder = scripted::model(json!({}));
        std::fs::create_dir(folder.path().join("additional_chat_templates")).unwrap();
        files.into_iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
        let server = Server::start(build(Engine::builder(folder.path()).context(64)), |_| {});
        let prompt = |fields| server.client.post("/apply-template", &ask("", fields)).json(200)["prompt"].take();
        assert_eq!([json!({}), json!({"tools": [{"function": {"name": "look"}}]})].map(prompt), ["plain", "look"]);
    }
}

#[test]
fn tools_whose_calls_would_be_text_are_refused_unless_a_call_is_forced() {
    let folder = scripted::model(json!({}));
    let template = "{# tools #}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}\
                    [CALLS]{{ call.function | tojson }}{% endfor %}{% endfor %}";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let server = Server::start(build(Engine::builder(folder.path()).context(256)), |_| {});
    let body = ask(".", json!({"tools": [{"function": {"name": "look"}}]}));
    assert!(server.client.post(CHAT, &body).error(400)["message"].as_str().unwrap().contains("[CALLS]"));
    let forced = server.client.post(CHAT, &with(body, json!({"tool_choice": "required"}))).json(200);
    assert_eq!(forced["choices"][0]["finish_reason"], "tool_calls");
}

#[test]
fn a_stream_reports_the_prompts_progress_if_asked() {
    let server =
        Server::start(scripted_engine(|builder| builder.context(64).prefill_chunk(16).prefix_cache_bytes(0)), |_| {});
    let body = ask(&".".repeat(20), json!({"stream": true, "return_progress": true}));
    let events = server.client.post(CHAT, &body).events();
    let processed: Vec<_> = events.iter().filter_map(|event| event["prompt_progress"]["processed"].as_u64()).collect();
    assert_eq!(processed, [0, 16, 20]);
}

#[test]
fn the_operators_defaults_yield_to_a_request() {
    let folder = scripted::model(json!({}));
    let template = "{{ 'on' if enable_thinking is not false else 'off' }}{{ messages[0].content }}";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let server = Server::start(build(Engine::builder(folder.path()).context(256)), |config| {
        (config.no_thinking, config.temperature) = (true, Some(50.0));
    });
    let prompt = |fields| server.client.post("/apply-template", &ask("", fields)).json(200)["prompt"].take();
    let asks = [json!({}), json!({"enable_thinking": true}), json!({"reasoning_effort": "low"})];
    assert_eq!(asks.map(prompt), ["off", "on", "on"]);
    let answer = |fields: Value| {
        server.client.post(CHAT, &ask(".", with(fields, json!({"seed": 1, "max_tokens": 9})))).json(200)
    };
    assert_eq!(content(&answer(json!({"temperature": 0}))), ANSWER);
    assert_ne!(content(&answer(json!({}))), ANSWER);
}

#[test]
fn a_sampler_that_llama_cpps_list_leaves_out_is_off() {
    let server = Server::scripted();
    let answer = |samplers: Value| {
        let fields = json!({"temperature": 50, "top_k": 1, "seed": 1, "max_tokens": 9, "samplers": samplers});
        content(&server.client.post(CHAT, &ask(".", fields)).json(200)) == ANSWER
    };
    let lists = [json!(["Top-K", "temperature"]), json!("edskypmxt"), json!(["top_p", "temp"]), json!("pmt")];
    assert_eq!(lists.map(answer), [true, true, false, false]);
}

#[test]
fn the_page_works_in_chromium() {
    let (engine, (listener, client)) = (build(Engine::demo().context(1024)), listen());
    let (mut config, handle) = (ServerConfig::default(), engine.clone());
    config.api_key = Some("sesame".into());
    let server = std::thread::spawn(|| serve(engine, config, listener));
    run_python("page.py", &format!("http://{}", client.0));
    handle.close();
    server.join().unwrap().unwrap();
}
