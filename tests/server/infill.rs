//! Fill-in-the-middle: `suffix`, and llama.cpp's route as its editor plugins call it.

use serde_json::{Value, json};

use crate::formats::joined;
use crate::http::COMPLETIONS;
use crate::templates::Format;
use crate::*;

const INFILL: &str = "/infill";
const MIDDLE: &str = "a + b\n    c\n  d";

fn coder() -> Server {
    let tokens = &["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"];
    let script = ["<|fim_middle|>", "a + b", "\n    c", "\n  d", "<|file_sep|>"];
    let folder = scripted::in_format(Format { template: "", tokens }, &script);
    Server::start(build(Engine::builder(folder.path()).context(1024)), |_| {})
}

fn gap(fields: Value) -> Value {
    with(json!({"input_prefix": "xx\n", "prompt": "y", "input_suffix": "zz"}), fields)
}

#[test]
fn a_suffix_makes_a_completion_an_infill() {
    let (server, body) = (coder(), json!({"prompt": "xx", "suffix": "zzz"}));
    let reply = server.client.post(COMPLETIONS, &body).json(200);
    assert_eq!([&reply["choices"][0]["text"], &reply["choices"][0]["finish_reason"]], [MIDDLE, "stop"]);
    assert_eq!(reply["usage"]["prompt_tokens"], 3 + 2 + 3);
    assert_eq!(server.client.post(COMPLETIONS, &with(body.clone(), json!({"stream": true}))).streamed("/text"), MIDDLE);
    for fields in [json!({"prompt": [1]}), json!({"prompt": ["a", "b"]}), json!({"echo": true})] {
        assert_eq!(server.client.post(COMPLETIONS, &with(body.clone(), fields)).error(400)["param"], "suffix");
    }
}

#[test]
fn the_response_has_llama_cpps_shape() {
    let server = coder();
    let seen = |fields| {
        let reply = server.client.post(INFILL, &gap(fields)).json(200);
        json!(["content", "stop_type", "stopping_word", "tokens_predicted", "tokens_evaluated"].map(|key| &reply[key]))
    };
    assert_eq!(seen(json!({})), json!([MIDDLE, "eos", "", 4, 9]));
    assert_eq!(seen(json!({"n_predict": 1})), json!(["a + b", "limit", "", 1, 9]));
    assert_eq!(seen(json!({"n_predict": 0})), json!(["", "limit", "", 0, 9]));
    assert_eq!(seen(json!({"stop": ["c"]})), json!(["a + b\n    ", "word", "c", 2, 9]));
    assert_eq!(seen(json!({"n_indent": 4}))[0], "a + b\n    c\n  ");
    assert_eq!(seen(json!({"json_schema": {"const": 7}}))[0], "7");

    let both = server.client.post(INFILL, &gap(json!({"n_cmpl": 2, "return_tokens": true}))).json(200);
    assert_eq!([&both[1]["index"], &both[1]["content"], &both[1]["stop"]], [&json!(1), &json!(MIDDLE), &json!(true)]);
    let events = server.client.post(INFILL, &gap(json!({"stream": true}))).events();
    assert_eq!(joined(&events, "", "/content"), MIDDLE);
    assert_eq!(Value::from_iter(events.iter().map(|event| event["stop"].clone())), json!([false, false, false, true]));
    let tokens = events.iter().flat_map(|event| event["tokens"].as_array().unwrap().clone());
    assert_eq!(Value::from_iter(tokens), both[0]["tokens"]);
}

#[test]
fn an_editor_fills_the_cache_with_its_files_and_then_asks() {
    let server = coder();
    let files = json!([{"filename": "a.py", "text": "w".repeat(300), "time": [1, 2]}]);
    let common = json!({"id_slot": 0, "input_extra": files, "stream": false, "cache_prompt": true,
                        "t_max_prompt_ms": 1, "t_max_predict_ms": 1});
    let warm = json!({"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "temperature": 0.0,
                      "samplers": [], "response_fields": [""]});
    assert_eq!(server.client.post(INFILL, &with(common.clone(), warm)).json(200), json!({}));

    let paths = ["content", "timings/cache_n", "timings/predicted_per_token_ms", "truncated", "tokens_cached"];
    let asked = json!({"n_predict": 128, "stop": [], "n_cmpl": 1, "n_indent": 0, "top_k": 40, "top_p": 0.9,
                       "samplers": ["top_k", "top_p", "infill"], "response_fields": paths});
    let response = server.client.post(INFILL, &gap(with(common, asked)));
    let reply = response.json(200);
    assert!(reply.as_object().unwrap().keys().eq(paths) && response.body.starts_with("{\"content\":\""), "{reply}");
    assert!(reply["content"] == MIDDLE && reply["timings/cache_n"].as_u64().unwrap() >= 256, "{reply}");
}

#[test]
fn bad_infills_are_refused_with_the_cause() {
    let server = coder();
    for (fields, param) in [
        (json!({"input_prefix": null}), "input_prefix"),
        (json!({"input_suffix": 1}), "input_suffix"),
        (json!({"input_extra": [{"filename": "a"}]}), "input_extra[0].text"),
        (json!({"n_indent": -1}), "n_indent"),
        (json!({"n_cmpl": 0}), "n_cmpl"),
        (json!({"n_probs": 5}), "n_probs"),
    ] {
        assert_eq!(server.client.post(INFILL, &gap(fields)).error(400)["param"], param);
    }
    let other = Server::scripted();
    for (path, body) in [(INFILL, gap(json!({}))), (COMPLETIONS, json!({"prompt": "a", "suffix": "b"}))] {
        let error = other.client.post(path, &body).error(400);
        assert!(error["message"].as_str().unwrap().contains("cannot fill in the middle"), "{error}");
    }
}

#[test]
#[ignore = "downloads Granite 4.0 350M"]
fn a_published_model_fills_in_from_another_file() {
    let builder = Engine::builder("hf:ibm-granite/granite-4.0-350m").quantize(redraft::Quantization::Q8_0);
    let server = Server::start(build(builder.context(1024)), |_| {});
    let file = json!({"filename": "geo.py", "text": "def haversine_km(lat1, lon1, lat2, lon2):\n    ...\n"});
    let body = json!({"input_prefix": "from geo import *\n\ndef trip_length(lat1, lon1, lat2, lon2):\n",
                      "prompt": "    return ", "input_suffix": "\n", "input_extra": [file], "n_predict": 32,
                      "n_indent": 4, "temperature": 0, "cache_prompt": false});
    for draft in [0, 7] {
        let reply = server.client.post(INFILL, &with(body.clone(), json!({"draft": draft}))).json(200);
        assert_eq!(reply["content"], "haversine_km(lat1, lon1, lat2, lon2)\n");
        assert_eq!(reply["timings"]["draft_n_accepted"] == 0, draft == 0);
    }
}
