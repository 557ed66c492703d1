//! Hub names, against a stand-in for the hub on the loopback address.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use serde_json::json;

use super::edit::Scratch;
use super::*;
use crate::weights::hub::Hub;
use crate::weights::opened::Progress;

/// The one repository, `me/tiny`.
#[derive(Default)]
struct Repository {
    files: BTreeMap<String, Vec<u8>>,
    gated: bool,
    ignores_ranges: bool,
    commit: u32,
    /// The next large download breaks off after this many bytes.
    break_after: Option<usize>,
    requests: Vec<String>,
    closed: bool,
}

impl Repository {
    fn answer(&mut self, request: &[String]) -> Vec<u8> {
        let path = request[0].split(' ').nth(1).unwrap();
        let header = |name| request.iter().find_map(|line| line.strip_prefix(name));
        let reply = |status: &str, headers: &str, body: &[u8]| {
            let head =
                format!("HTTP/1.1 {status}\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n", body.len());
            [head.as_bytes(), body].concat()
        };
        self.requests.push(request[0].clone());
        if path == "/api/models/me/tiny/revision/main" {
            let siblings: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
            let listing = json!({"sha": format!("c{}", self.commit), "siblings": siblings});
            return reply("200 OK", "", listing.to_string().as_bytes());
        }
        // Like the hub, it sends small files on to one of its own paths, and large ones to a full URL.
        if let Some(name) = path.strip_prefix(&format!("/me/tiny/resolve/c{}/", self.commit)) {
            if self.gated && header("Authorization: ") != Some("Bearer letmein") {
                return reply("401 Unauthorized", "X-Error-Code: GatedRepo\r\n", b"");
            }
            let (host, etag, size) = (header("Host: ").unwrap(), name.replace('/', "-"), self.files[name].len());
            let headers = match size {
                ..100_000 => format!("Location: /store/{name}\r\n"),
                _ => format!(
                    "Location: http://{host}/store/{name}\r\nX-Linked-Etag: {etag}\r\nX-Linked-Size: {size}\r\n"
                ),
            };
            return reply("302 Found", &headers, b"");
        }
        let Some((name, bytes)) = path.strip_prefix("/store/").and_then(|name| self.files.get_key_value(name)) else {
            return reply("401 Unauthorized", "X-Error-Code: RepoNotFound\r\n", b"");
        };
        let mut answer = match header("Range: bytes=").filter(|_| !self.ignores_ranges) {
            Some(range) => reply("206 Partial Content", "", &bytes[range.trim_end_matches('-').parse().unwrap()..]),
            None => reply("200 OK", &format!("ETag: W/\"{name}\"\r\n"), bytes),
        };
        if request[0].starts_with("HEAD") {
            answer.truncate(answer.len() - bytes.len());
        }
        if let Some(len) = self.break_after.take_if(|len| *len < answer.len()) {
            answer.truncate(len);
        }
        answer
    }
}

struct Mock {
    repository: Arc<Mutex<Repository>>,
    address: SocketAddr,
    server: Option<JoinHandle<()>>,
    home: Scratch,
}

impl Mock {
    fn new(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let repository = Arc::new(Mutex::new(Repository { files: files.into_iter().collect(), ..Default::default() }));
        let (address, shared) = (listener.local_addr().unwrap(), repository.clone());
        let server = std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap).take_while(|_| !shared.lock().closed) {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
                let answer = shared.lock().answer(&request);
                stream.write_all(&answer).unwrap();
            }
        });
        Self { repository, address, server: Some(server), home: Scratch::folder() }
    }

    fn serving(folder: impl AsRef<Path>) -> Self {
        let entries = fs::read_dir(&folder).unwrap().map(Result::unwrap);
        Self::new(entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())))
    }

    fn open_with(&self, name: &str, variables: &[(&str, &str)], progress: Progress) -> Result<TargetWeights> {
        let endpoint = format!("http://{}/", self.address);
        let standard = [("HF_ENDPOINT", &*endpoint), ("HF_HOME", self.home.as_ref().to_str().unwrap())];
        let variable = |name: &str| variables.iter().chain(&standard).find(|it| it.0 == name).map(|it| it.1.into());
        Hub::new(&variable)?.open(name, progress)?.target()
    }

    fn open(&self, name: &str) -> Result<TargetWeights> {
        self.open_with(name, &[], &quiet)
    }

    /// How many requests since the last call had `part` in their first line.
    fn requests(&self, part: &str) -> usize {
        self.repository.lock().requests.drain(..).filter(|path| path.contains(part)).count()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.repository.lock().closed = true;
        if TcpStream::connect(self.address).is_ok() {
            drop(self.server.take().unwrap().join());
        }
    }
}

#[test]
fn a_folder_is_fetched_with_progress_and_then_needs_no_hub() {
    let folder = Scratch::copy("models/llama").sharded(&["a.safetensors", "b.safetensors"]);
    folder.write("pytorch_model.bin", "not needed");
    let (hub, last) = (Mock::serving(&folder), RefCell::new(BTreeMap::new()));
    let progress = |file: &str, done, total| _ = last.borrow_mut().insert(file.to_string(), (done, total));
    let fetched = hub.open_with("me/tiny", &[], &progress).unwrap();
    let plain = target(fixture("models/llama"));
    assert_eq!((digest(&fetched), format!("{:?}", fetched.text)), (digest(&plain), format!("{:?}", plain.text)));
    assert_eq!(fetched.name, "me/tiny");
    let size = fs::metadata(folder.join("b.safetensors")).unwrap().len();
    assert_eq!(last.borrow()["b.safetensors"], (size, size));
    assert_eq!(hub.requests("pytorch"), 0);

    assert!(hub.home.join("hub/models--me--tiny/snapshots/c0/config.json").exists());
    hub.open("me/tiny").unwrap();
    hub.open_with("me/tiny/config.json", &[("HF_HUB_OFFLINE", "1")], &quiet).unwrap();
    assert_eq!(hub.requests(""), 0);
}

#[test]
fn a_gguf_is_fetched_by_file_or_by_subfolder_with_all_its_parts() {
    let file = |(name, inner): (&str, &str)| (format!("{inner}{name}"), fs::read(fixture("gguf").join(name)).unwrap());
    let (first, second) = ("target-q2_k-00001-of-00002.gguf", "target-q2_k-00002-of-00002.gguf");
    let hub = Mock::new([("qwen3-bf16.gguf", ""), (first, "Q2_K/"), (second, "Q2_K/")].map(file));
    assert!(
        hub.open("me/tiny").err().unwrap().to_string().starts_with("it holds 2 models, so name one of them: Q2_K/")
    );
    assert_eq!(hub.open("me/tiny/qwen3-bf16.gguf").unwrap().architecture, "qwen3");
    assert_eq!(hub.requests("q2_k"), 0);
    assert_eq!(hub.open("me/tiny/Q2_K").unwrap().architecture, "qwen35");
}

#[test]
fn a_broken_download_resumes_or_starts_again() {
    for ignores_ranges in [false, true] {
        let hub = Mock::serving(fixture("models/llama"));
        hub.repository.lock().break_after = Some(300_000);
        hub.repository.lock().ignores_ranges = ignores_ranges;
        assert!(hub.open("me/tiny").err().unwrap().to_string().contains("the next try will resume it"));
        let first = RefCell::new(None);
        let resumed = hub.open_with("me/tiny", &[], &|_, done, _| _ = first.borrow_mut().get_or_insert(done)).unwrap();
        assert_eq!(first.take().unwrap() > 290_000, !ignores_ranges);
        assert_eq!(digest(&resumed), digest(&target(fixture("models/llama"))));
    }
}

#[cfg(unix)]
#[test]
fn a_new_commit_does_not_fetch_the_same_bytes_again() {
    let hub =
        Mock::new(["a.gguf", "b.gguf"].map(|name| (name.into(), fs::read(fixture("gguf/qwen3-bf16.gguf")).unwrap())));
    hub.open("me/tiny/a.gguf").unwrap();
    hub.repository.lock().commit = 1;
    hub.open("me/tiny/b.gguf").unwrap();
    hub.open("me/tiny/a.gguf").unwrap();
    assert_eq!(hub.requests("GET /store/a.gguf"), 1);
}

#[test]
fn the_token_and_the_cache_follow_the_standard_variables() {
    let hub = Mock::serving(fixture("models/llama"));
    hub.repository.lock().gated = true;
    let cache = hub.home.join("elsewhere");
    hub.open_with("me/tiny", &[("HF_TOKEN", "letmein"), ("HF_HUB_CACHE", cache.to_str().unwrap())], &quiet).unwrap();
    assert!(cache.join("models--me--tiny").exists() && hub.open("me/tiny").is_err());
    hub.home.write("token", "letmein\n");
    hub.open("me/tiny").unwrap();
}

#[test]
fn failures_name_their_cause() {
    let hub = Mock::serving(Scratch::copy("models/llama").config(&json!({"model_type": "gpt2"})));
    let mut report = Report::default();
    let failure = |name, variables: &[_]| hub.open_with(name, variables, &quiet).err().unwrap().to_string();
    report.add("offline", failure("me/tiny", &[("HF_HUB_OFFLINE", "true")]));
    report.add("a broken token", failure("me/tiny", &[("HF_TOKEN", "let\nmein")]));
    report.add("a broken endpoint", failure("me/tiny", &[("HF_ENDPOINT", "no address")]));
    hub.repository.lock().gated = true;
    report.add("gated", failure("me/tiny", &[]));
    hub.repository.lock().gated = false;
    for name in ["tiny", "../tiny", "me/tiny/../../x", "me/other", "me/tiny/absent.gguf", "me/tiny"] {
        report.add(name, failure(name, &[]));
    }
    assert_eq!(hub.requests("safetensors"), 0);
    insta::assert_snapshot!(report.0);
}
