//! Images on the three chat routes, and on the page.

use std::io::{Cursor, Write};

use redraft::{Image, Message, Request, ToolCall};

use crate::fixtures::fixture;
use crate::http::{CHAT, Exchange, MESSAGES, RESPONSES, wait_until};
use crate::*;

const ROUTES: [&str; 3] = [CHAT, RESPONSES, MESSAGES];
const TOKENS: usize = 8;

fn seeing_engine() -> Engine {
    build(Engine::builder(fixture("models/vision")).context(1024))
}

fn seeing() -> Server {
    Server::start(seeing_engine(), |config| config.max_tokens = Some(TOKENS))
}

fn pixels(seed: u32) -> Vec<u8> {
    (0..3 * 128 * 96).map(|at: u32| (at * at * seed / 77) as u8).collect()
}

fn picture(seed: u32) -> Image {
    Image::from_rgb(128, 96, pixels(seed)).unwrap()
}

/// Its header is whole, and its pixels are not.
fn cut_jpeg() -> Image {
    let mut bytes = Cursor::new(Vec::new());
    image::RgbImage::from_raw(128, 96, pixels(1)).unwrap().write_to(&mut bytes, image::ImageFormat::Jpeg).unwrap();
    Image::from_bytes(&bytes.get_ref()[..2000]).unwrap()
}

fn text(route: &str, text: &str) -> Value {
    json!({"type": if route == RESPONSES { "input_text" } else { "text" }, "text": text})
}

fn linked(route: &str, url: &str) -> Value {
    match (route, url.split_once(";base64,")) {
        (CHAT, _) => json!({"type": "image_url", "image_url": {"url": url, "detail": "high"}}),
        (RESPONSES, _) => json!({"type": "input_image", "image_url": url, "detail": "auto", "file_id": null}),
        (_, None) => json!({"type": "image", "source": {"type": "url", "url": url}}),
        (_, Some((_, data))) => {
            json!({"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}})
        }
    }
}

fn shown(route: &str, image: &Image) -> Value {
    linked(route, &image.to_data_url())
}

fn body(route: &str, turns: Value) -> Value {
    json!({if route == RESPONSES { "input" } else { "messages" }: turns, "temperature": 0})
}

fn asking(route: &str, parts: Value) -> Value {
    body(route, json!([{"role": "user", "content": parts}]))
}

fn after_a_call(route: &str, result: Value) -> Value {
    let [call, result] = match route {
        CHAT => [
            json!({"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}),
            json!({"role": "tool", "tool_call_id": "1", "content": result}),
        ],
        RESPONSES => [
            json!({"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}),
            json!({"type": "function_call_output", "call_id": "1", "output": result}),
        ],
        _ => [
            json!({"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}),
            json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}]}),
        ],
    };
    body(route, json!([{"role": "user", "content": "Look."}, call, result]))
}

/// The text, and the tokens of the prompt.
fn answer(server: &Server, route: &str, body: &Value) -> (String, usize) {
    let reply = server.client.post(route, body).json(200);
    let (text, counts) = match route {
        CHAT => ("/choices/0/message/content", &["prompt_tokens"][..]),
        RESPONSES => ("/output/0/content/0/text", &["input_tokens"][..]),
        _ => ("/content/0/text", &["input_tokens", "cache_read_input_tokens"][..]),
    };
    let text = reply.pointer(text).unwrap_or_else(|| panic!("{reply}")).as_str().unwrap();
    (text.into(), counts.iter().map(|&name| reply["usage"][name].as_u64().unwrap() as usize).sum())
}

fn refusal(server: &Server, route: &str, body: &Value) -> String {
    server.client.post(route, body).json(400)["error"]["message"].as_str().unwrap().into()
}

#[test]
fn every_route_answers_as_the_library_does() {
    let server = seeing();
    let expected = |messages: Vec<Message>| {
        let reply = server.engine.generate(Request::chat(messages).max_tokens(TOKENS)).unwrap();
        (reply.text, reply.prompt_ids.len())
    };
    let asked =
        |a, b| expected(vec![Message::user("Is").with_image(picture(a)).with_text("like").with_image(picture(b))]);
    let returned = |seed| {
        let mut call = Message::assistant("");
        call.tool_calls.push(ToolCall::new("look", json!({})));
        expected(vec![Message::user("Look."), call, Message::tool("Here:").with_image(picture(seed))])
    };
    // Otherwise equal texts would prove nothing.
    assert!(asked(1, 2) != asked(2, 1) && returned(1) != returned(2));
    for route in ROUTES {
        for (a, b) in [(1, 2), (2, 1)] {
            let parts = [text(route, "Is"), shown(route, &picture(a)), text(route, "like"), shown(route, &picture(b))];
            assert_eq!(answer(&server, route, &asking(route, json!(parts))), asked(a, b), "{route}");
            let result = json!([text(route, "Here:"), shown(route, &picture(a))]);
            assert_eq!(answer(&server, route, &after_a_call(route, result)), returned(a), "{route}");
        }
    }
}

#[test]
fn another_image_gives_other_logprobs_and_a_stream_the_same() {
    let server = seeing();
    let body = |seed| with(asking(CHAT, json!([shown(CHAT, &picture(seed))])), json!({"logprobs": true}));
    let reply = |seed| server.client.post(CHAT, &body(seed)).json(200);
    let [first, other, again] = [1, 2, 1].map(|seed| reply(seed)["choices"][0]["logprobs"]["content"].take());
    assert!(first == again && first[0]["logprob"] != other[0]["logprob"], "{first}\n{other}");
    let streamed = server.client.post(CHAT, &with(body(1), json!({"stream": true})));
    assert_eq!(streamed.streamed("/delta/content"), content(&reply(1)));
    let prompt = reply(1)["usage"]["prompt_tokens"].as_f64().unwrap();
    assert_eq!(server.client.metric("prompt_tokens_total"), 6.0 * prompt);
}

#[test]
fn images_are_counted() {
    let server = seeing();
    let count = |path, route, field: &str, images| {
        let parts: Vec<_> = std::iter::repeat_n(shown(route, &picture(1)), images).chain([text(route, "a")]).collect();
        let body = json!({"messages": [{"role": "user", "content": parts}]});
        server.client.post(path, &body).json(200)[field].as_u64().unwrap()
    };
    for (path, route, field) in [("/tokenize", CHAT, "count"), ("/v1/messages/count_tokens", MESSAGES, "input_tokens")]
    {
        // Each has 4 x 3 tokens, and one on either side.
        assert_eq!(count(path, route, field, 2) - count(path, route, field, 0), 2 * 14, "{path}");
    }
}

#[test]
fn the_library_reads_a_chat_as_its_route_does() {
    let server = seeing();
    let call = json!({"id": "1", "type": "function", "index": 0, "function": {"name": "f", "arguments": "{\"n\": 1}"}});
    let messages = json!([
        {"role": "developer", "content": [text(CHAT, "Be "), text(CHAT, "brief.")]},
        {"role": "user", "name": "Ada", "content": [text(CHAT, "a"), shown(CHAT, &picture(1)), text(CHAT, "b")]},
        {"role": "assistant", "content": null, "refusal": null, "annotations": [], "audio": null, "function_call": null,
         "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "image_url", "image_url": picture(2)}]},
    ]);
    let request = Request::chat(serde_json::from_value::<Vec<Message>>(messages.clone()).unwrap());
    let prompt = server.client.post("/apply-template", &json!({"messages": messages})).json(200)["prompt"].take();
    assert_eq!(prompt, server.engine.render(&request).unwrap());
    assert!(prompt.as_str().unwrap().contains("a<|vision_start|><|image_pad|><|vision_end|>b"), "{prompt}");
}

#[test]
fn nothing_is_fetched_or_opened() {
    let (server, (bait, address)) = (seeing(), listen());
    let file = fixture("pictures/tall.png");
    for url in [format!("http://{}/a.png", address.0), format!("file://{}", file.display()), file.display().to_string()]
    {
        for route in ROUTES {
            let parts = json!([linked(route, &url)]);
            for body in [asking(route, parts.clone()), after_a_call(route, parts)] {
                assert!(refusal(&server, route, &body).contains("no URL is fetched and no file is opened"), "{body}");
            }
        }
    }
    bait.set_nonblocking(true).unwrap();
    assert_eq!(bait.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[test]
fn a_refused_image_is_named_with_the_cause() {
    let (server, dot) = (seeing(), Image::from_rgb(1, 1, [0; 3]).unwrap());
    let fields = ["messages[0].content[1].image_url.url", "input[0].content[1].image_url", "content[1].source.data"];
    for (route, field) in ROUTES.into_iter().zip(fields) {
        for (data, cause) in [
            ("JVBERi0xLjc=", "is PDF"),
            ("?", "base64 is not valid"),
            ("", "is empty"),
            // A GIF of 65,535 x 65,535 pixels.
            ("R0lGODlh/////4AAAAAAAP///ywAAAAAAQABAAACAkQBADs=", "the limit is 67108864"),
        ] {
            let parts = json!([text(route, "a"), linked(route, &format!("data:image/png;base64,{data}"))]);
            let message = refusal(&server, route, &asking(route, parts));
            assert!(message.contains(field) && message.contains(cause), "{message}");
        }
        let many = refusal(&server, route, &asking(route, json!(vec![shown(route, &dot); 300])));
        assert!(many.contains("content[256]") && many.contains("the limit is 256"), "{many}");
        let too_long = refusal(&server, route, &asking(route, json!(vec![shown(route, &dot); 256])));
        assert!(too_long.contains("context length"), "{too_long}");
        let turns = json!([{"role": "system", "content": [shown(route, &dot)]}, {"role": "user", "content": "a"}]);
        assert!(refusal(&server, route, &body(route, turns)).contains("cannot have an image"), "{route}");
    }
    for (route, stored) in [
        (RESPONSES, json!({"type": "input_image", "file_id": "1"})),
        (MESSAGES, json!({"type": "image", "source": {"type": "file", "file_id": "1"}})),
    ] {
        assert!(refusal(&server, route, &asking(route, json!([stored]))).contains("stored"), "{route}");
    }
}

#[test]
fn damaged_pixels_get_a_400_even_in_a_stream() {
    let server = seeing();
    for route in ROUTES {
        for stream in [false, true] {
            let body = with(asking(route, json!([shown(route, &cut_jpeg())])), json!({"stream": stream}));
            assert!(refusal(&server, route, &body).contains("the JPEG image is cut off"), "{route} {stream}");
        }
    }
    assert_eq!(server.client.metric("requests_total{outcome=\"error\"}"), 6.0);
    let eager = with(asking(CHAT, json!([shown(CHAT, &cut_jpeg())])), json!({"stream": true, "return_progress": true}));
    let last = server.client.post(CHAT, &eager).events().pop().unwrap();
    assert_eq!(last["error"]["type"], "invalid_request_error", "{last}");
}

#[test]
fn a_model_that_cannot_see_refuses_a_question_and_is_told_of_a_result() {
    let server = Server::start(scripted_engine(|builder| builder.context(4096)), |config| config.max_tokens = Some(1));
    for route in ROUTES {
        let parts = json!([shown(route, &picture(1))]);
        assert!(refusal(&server, route, &asking(route, parts.clone())).contains("the model takes no images"));
        server.client.post(route, &after_a_call(route, parts)).json(200);
    }
    let prompt = server.client.post("/apply-template", &after_a_call(CHAT, json!([shown(CHAT, &picture(1))])));
    assert!(prompt.body.contains("which this model cannot see"), "{}", prompt.body);
}

#[test]
fn a_tower_that_is_missing_or_damaged_is_tried_again_and_its_path_is_not_told() {
    let folder = tempfile::tempdir().unwrap();
    let (model, tower) = (folder.path().join("model.gguf"), folder.path().join("mmproj-F16.gguf"));
    std::fs::copy(fixture("gguf/vision/vision-bf16.gguf"), &model).unwrap();
    std::fs::write(&tower, "GGUF").unwrap();
    let server = Server::start(build(redraft::Engine::builder(model)), |config| config.max_tokens = Some(1));
    let parts = json!([shown(MESSAGES, &picture(1))]);
    let message = refusal(&server, MESSAGES, &asking(MESSAGES, parts.clone()));
    assert!(message.contains("takes no images") && !message.contains("mmproj"), "{message}");
    let tokens = |parts: &Value| {
        let reply = server.client.post("/v1/messages/count_tokens", &after_a_call(MESSAGES, parts.clone()));
        reply.json(200)["input_tokens"].as_u64().unwrap()
    };
    let as_a_sentence = tokens(&parts);
    assert_eq!(tokens(&json!([{"type": "search_result"}])), as_a_sentence);

    std::fs::copy(fixture("gguf/vision/mmproj-vision-bf16.gguf"), tower).unwrap();
    assert!(tokens(&parts) > as_a_sentence);
}

#[test]
fn large_bodies_share_a_bounded_room() {
    let server = Server::start(scripted_engine(|builder| builder), |config| config.body_limit = 1000);
    let begin = |_| {
        let mut exchange = Exchange::open(server.client).unwrap();
        let head = "POST /tokenize HTTP/1.1\r\nhost: test\r\ntransfer-encoding: chunked\r\n\r\n3e8\r\n";
        write!(exchange.socket, "{head}{}\r\n", " ".repeat(1000)).unwrap();
        exchange
    };
    let status = || server.client.post("/tokenize", &json!({"content": "a"})).status;
    let mut unfinished: Vec<_> = (0..63).map(begin).collect();
    assert_eq!(status(), 200);
    // One that arrives while the probe holds its own bytes is refused, so each try brings another.
    wait_until("the room is full", || {
        unfinished.push(begin(0));
        status() == 429
    });
    assert!(unfinished.len() < 200, "it was the number of requests that was refused");
    drop(unfinished);
    wait_until("there is room again", || status() == 200);
}

#[test]
fn the_page_takes_pictures_in_chromium() {
    let (engine, (listener, client)) = (seeing_engine(), listen());
    let (mut config, handle) = (ServerConfig::default(), engine.clone());
    (config.api_key, config.max_tokens) = (Some("sesame".into()), Some(TOKENS));
    let server = std::thread::spawn(|| redraft::server::serve(engine, config, listener));
    run_python("page_pictures.py", &format!("http://{}", client.0));
    handle.close();
    server.join().unwrap().unwrap();
}
