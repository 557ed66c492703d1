//! A lost device, and a drain that does not finish.

use std::time::Duration;

use redraft::ErrorKind;
use redraft::server::{ServerConfig, serve};
use serde_json::json;

use crate::http::CHAT;
use crate::*;

/// The prompt takes one pass and gives the first token, and each further pass gives another.
fn failing_after_three_tokens() -> Engine {
    scripted_engine(|builder| builder.prefix_cache_bytes(0).fail_at_pass(4))
}

#[test]
fn a_lost_device_gives_503_with_the_partial_text() {
    let server = Server::start(failing_after_three_tokens(), |_| {});
    let error = server.client.post(CHAT, &ask(".", json!({}))).error(503);
    assert_eq!((&error["code"], &error["partial_text"]), (&json!("device_lost"), &json!("Cold 🥶 in 東京")));
    assert_eq!(server.client.get("/health").error(503)["code"], "device_lost");
    assert_eq!(server.client.metric("healthy"), 0.0);
    server.client.post(CHAT, &ask(".", json!({"stream": true}))).error(503);
}

#[test]
fn a_lost_device_ends_the_stream_and_then_the_server_with_an_error() {
    let (engine, (listener, client)) = (failing_after_three_tokens(), listen());
    let server = std::thread::spawn(|| serve(engine, ServerConfig::default(), listener));
    client.get("/health").json(200);
    client.get("/v2").error(404);

    let stream = client.post(CHAT, &ask(".", json!({"stream": true})));
    client.get("/health").error(503);
    assert_eq!(
        (stream.streamed("/delta/content"), stream.streamed("/finish_reason")),
        ("Cold 🥶 in 東京".into(), "".into())
    );
    assert_eq!(stream.events().last().unwrap()["error"]["code"], "device_lost");
    assert_eq!(server.join().unwrap().unwrap_err().kind(), ErrorKind::DeviceLost);
}

#[test]
fn a_drain_that_takes_too_long_is_cut_off() {
    let (engine, (listener, client)) = (scripted_engine(|builder| builder), listen());
    let mut config = ServerConfig::default();
    config.drain_timeout = Duration::from_millis(50);
    let handle = engine.clone();
    let server = std::thread::spawn(|| serve(engine, config, listener));
    let mut endless = client.begin(CHAT, &ask("x", json!({"stream": true})));
    endless.read_until("data:");
    handle.shutdown();
    assert_eq!(server.join().unwrap().unwrap_err().kind(), ErrorKind::ShutDown);
    assert!(endless.finish().is_err(), "a cut stream must not look whole");
}
