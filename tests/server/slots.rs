//! Several clients at once.

use std::time::Duration;

use serde_json::json;

use crate::http::{CHAT, COMPLETIONS, Exchange, wait_until};
use crate::*;

/// An SSE comment at the start of an HTTP chunk.
const KEEP_ALIVE: &str = "\r\n:";

#[test]
fn concurrent_clients_get_their_solo_replies() {
    let server = Server::demo();
    let body = |n: usize| {
        ask(&format!("Write the {n} times table up to 9."), json!({"temperature": 1, "seed": n, "max_tokens": 60}))
    };
    let together: Vec<Exchange> =
        (2..10).map(|n| server.client.begin(CHAT, &with(body(n), json!({"stream": true})))).collect();
    let alone = Server::demo();
    for (n, exchange) in (2..).zip(together) {
        assert_eq!(
            exchange.finish().unwrap().streamed("/delta/content"),
            content(&alone.client.post(CHAT, &body(n)).json(200))
        );
    }
}

#[test]
fn a_full_queue_gets_429_and_a_client_that_leaves_frees_its_place() {
    for stream in [false, true] {
        let server = Server::start(scripted_engine(|builder| builder.slots(1).queue(1)), |_| {});
        let (client, endless) = (server.client, ask("x", json!({"stream": stream})));
        let reach = |name, count| wait_until(name, || client.metric(name) == count);
        let running = client.begin(CHAT, &endless);
        reach("slots_active", 1.0);
        let waiting = client.begin(CHAT, &endless);
        reach("requests_queued", 1.0);
        let refused = client.post(CHAT, &endless);
        assert_eq!((&refused.error(429)["code"], refused.header("retry-after")), (&json!("queue_full"), Some("1")));

        drop(waiting);
        reach("requests_queued", 0.0);
        let next = client.begin(CHAT, &ask(".", json!({})));
        reach("requests_queued", 1.0);
        drop(running);
        assert_eq!(content(&next.finish().unwrap().json(200)), ANSWER);
        reach("requests_total{outcome=\"cancelled\"}", 2.0);
    }
}

#[test]
fn a_stream_is_kept_alive_in_a_long_prefill_and_in_the_queue() {
    let server =
        Server::start(scripted_engine(|builder| builder), |config| config.keep_alive = Duration::from_millis(20));
    let client = server.client;
    let mut prefilling = client.begin(COMPLETIONS, &json!({"prompt": vec![0; scripted::CONTEXT - 1], "stream": true}));
    prefilling.read_until(KEEP_ALIVE);
    let mut waiting = client.begin(CHAT, &ask(".", json!({"stream": true})));
    waiting.read_until(KEEP_ALIVE);
    let of_agent = |path, body| client.begin(path, &with(body, json!({"stream": true, "model": "any"})));
    of_agent(http::MESSAGES, ask(".", json!({"max_tokens": 9}))).read_until("event: ping");
    of_agent(http::RESPONSES, json!({"input": "."})).read_until("\"sequence_number\":2");
    assert_eq!(client.metric("generated_tokens_total"), 0.0);
    drop(prefilling);
    assert_eq!(waiting.finish().unwrap().streamed("/delta/content"), ANSWER);
}

#[test]
fn a_client_that_does_not_read_stalls_nobody() {
    let server = Server::start(scripted_engine(|builder| builder.slots(1)), |_| {});
    // Megabytes of events: more than the sockets hold.
    let body = ask("x", json!({"stream": true, "max_tokens": 4000, "logprobs": true, "top_logprobs": 20}));
    let mut stalled = server.client.begin(CHAT, &body);
    stalled.read_until("data:");
    assert_eq!(content(&server.client.post(CHAT, &ask(".", json!({}))).json(200)), ANSWER);
    assert_eq!(stalled.finish().unwrap().streamed("/delta/content").len(), 4000);
}

#[test]
fn what_waits_for_slow_readers_is_bounded() {
    let server = Server::start(scripted_engine(|builder| builder), |config| config.unread_limit = 14 << 20);
    // 10 MB, of which the sockets take a few.
    let large = |fields| ask("x", with(json!({"max_tokens": 8000, "logprobs": true, "top_logprobs": 20}), fields));
    let mut unread = server.client.begin(CHAT, &large(json!({})));
    unread.read_until("200 OK");
    assert_eq!(server.client.post(CHAT, &large(json!({}))).error(503)["code"], "too_much_unread");
    let stream = server.client.begin(CHAT, &large(json!({"stream": true, "max_tokens": -1})));
    let count = "requests_total{outcome=\"error\"}";
    wait_until("the stream is ended", || server.client.metric(count) == 2.0);
    assert_eq!(content(&server.client.post(CHAT, &ask(".", json!({}))).json(200)), ANSWER);
    let body = stream.finish().unwrap().body;
    assert!(body.trim_end().lines().last().unwrap().contains("too_much_unread"));
    assert_eq!(unread.finish().unwrap().status, 200);
    assert_eq!(server.client.post(CHAT, &large(json!({}))).status, 200);
}
