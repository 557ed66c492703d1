//! Requests within the limits, at a server whose memory is capped, and connections at a worker with few descriptors.

use std::io::Read;
use std::net::TcpStream;
use std::process::Command;

use serde_json::json;

use crate::child::{Process, redraft};
use crate::http::{CHAT, COMPLETIONS, Client, wait_until};
use crate::*;

/// The binary on one CPU thread, under an option of `ulimit`.
fn limited(limit: &str, arguments: &str) -> Process {
    let script = format!("ulimit {limit} && exec \"$0\" {arguments} --port 0 --backend cpu --threads 1");
    let mut command = Command::new("sh");
    command.args(["-c", &script, env!("CARGO_BIN_EXE_redraft")]);
    command.env_remove("REDRAFT_API_KEY").env_remove("REDRAFT_API_KEYS").env("REDRAFT_WORKER_KEY", "open sésame");
    Process::spawn(&mut command)
}

#[test]
fn a_small_request_is_answered_beside_any_other_in_bounded_memory() {
    let mut process = limited("-v 2097152", "serve --context 16384");
    let client = Client(([127, 0, 0, 1], process.port_after("http://127.0.0.1:")).into());
    let small = || content(&client.post(CHAT, &ask(STORY, json!({"temperature": 0}))).json(200)).to_owned();
    let expected = small();

    let schema = json!({"type": "string", "pattern": format!("^[xy]z{}", "a?".repeat(50_000))});
    let refused = client.post(CHAT, &ask(STORY, json!({"structured_outputs": {"json": schema}})));
    assert!(refused.error(400)["message"].as_str().unwrap().contains("optional parts"));

    let stops = Vec::from_iter((0..64).map(|at| format!("{at:04096}")));
    let endless = json!({"stream": true, "ignore_eos": true, "n": 128});
    for (path, body) in [
        (COMPLETIONS, json!({"prompt": vec!["Ada"; 8], "stop": stops})),
        (CHAT, ask(STORY, json!({"structured_outputs": {"grammar": "start: s\ns: s s | /./"}}))),
        (CHAT, ask(STORY, json!({}))),
    ] {
        let mut hog = client.begin(path, &with(body, endless.clone()));
        hog.read_until("data:");
        wait_until("it has every slot", || client.metric("slots_active") == client.metric("slots"));
        assert_eq!(small(), expected);
        assert!(client.metric("requests_queued") >= 100.0);
        drop(hog);
        wait_until("it has left", || client.metric("slots_active") == 0.0);
    }
    process.assert_running();
}

#[test]
fn silent_connections_keep_no_client_from_a_worker() {
    let mut process = limited("-n 128", "worker");
    let address = format!("127.0.0.1:{}", process.port_after("listening on 127.0.0.1:"));
    let silent = Vec::from_iter((0..140).map(|_| TcpStream::connect(&address).unwrap()));
    let remote = format!("--remote=layers:0-3@{address}");
    let output = redraft(["generate", "--backend=cpu", "--threads=1", "-n", "3", &remote, STORY]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(process.log().contains("closed to make room"));
    for mut connection in silent {
        connection.set_read_timeout(Some(std::time::Duration::from_secs(120))).unwrap();
        connection.read_to_end(&mut Vec::new()).unwrap();
    }
}
