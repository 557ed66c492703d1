//! A cache folder under real processes. Whatever happens to it costs only time.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir, tempdir};

use crate::child::{redraft, replica};
use crate::fixtures::fixture;
use crate::http::{CHAT, wait_until};
use crate::*;

/// A folder to work in, with a copy of a hybrid model.
struct Desk(TempDir);

/// What a process gave: its rows of logits, its cached tokens, and its warnings.
struct Generated {
    logits: Vec<u8>,
    cached: u64,
    log: String,
}

const PROMPT_TOKENS: u64 = 150;

impl Desk {
    fn new() -> Self {
        let desk = Self(tempdir().unwrap());
        fs::create_dir(desk.path("model")).unwrap();
        for file in fs::read_dir(fixture("pair/target")).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), desk.path("model").join(file.file_name())).unwrap();
        }
        desk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Runs `generate`, and gives its logits as stdout. With anything in `before`, it runs from a shell that has done
    /// that, and the logits go to a pipe, which no limit on files binds.
    fn spawn(&self, before: &str, seed: u64, options: &str) -> Output {
        let ids: Vec<String> = (0..PROMPT_TOKENS).map(|at| ((at * at + 37 * seed) % 700).to_string()).collect();
        let common = "generate -m model -d copy -n 12 --ignore-eos --backend cpu --threads 1";
        let arguments = format!("{common} --prompt-ids {} {options} --dump-logits", ids.join(","));
        if before.is_empty() {
            let logits = NamedTempFile::new().unwrap().into_temp_path();
            let output = redraft(arguments.split_whitespace()).arg(&logits).current_dir(&self.0).output().unwrap();
            return Output { stdout: fs::read(logits).unwrap(), ..output };
        }
        let script = format!("{before} exec \"$0\" {arguments} /dev/fd/3 3>&1 >/dev/null");
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_redraft")]).current_dir(&self.0).output().unwrap()
    }

    fn generate(&self, before: &str, seed: u64, options: &str) -> Generated {
        let Output { status, stdout: logits, stderr } = self.spawn(before, seed, options);
        let log = String::from_utf8(stderr).unwrap();
        assert!(status.success() && !logits.is_empty(), "{status}: {log}");
        let cached =
            log.split_once(" cached)").map_or(0, |(start, _)| start.rsplit('(').next().unwrap().parse().unwrap());
        Generated { logits, cached, log }
    }

    /// A run with the folder, which must have the bits of one without.
    #[track_caller]
    fn as_cold(&self, before: &str, seed: u64) -> Generated {
        let warm = self.generate(before, seed, "--cache-dir cache");
        assert!(warm.logits == self.generate("", seed, "").logits, "{}", warm.log);
        warm
    }

    /// The next run fills the folder again, and the one after it hits.
    #[track_caller]
    fn assert_recovers(&self) {
        assert_eq!([(); 2].map(|()| self.as_cold("", 0).cached), [0, PROMPT_TOKENS - 1]);
    }

    fn files(&self, extension: &str) -> Vec<PathBuf> {
        let mut paths = paths_in(&self.path("cache"));
        paths.retain(|path| path.extension().is_some_and(|it| it == extension));
        paths.sort();
        paths
    }
}

fn paths_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| paths_in(&path).into_iter().chain([path])).collect()
}

/// In a shell's blocks of 512 or 1,024 bytes. A lesson is smaller, and a state larger.
#[cfg(target_os = "linux")]
const FILE_LIMIT: &str = "ulimit -c 0; ulimit -f 64;";

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_costs_only_time() {
    let desk = Desk::new();
    // With the signal ignored, a write past the limit fails as one to a full disk does.
    let full = desk.as_cold(&format!("trap '' XFSZ; {FILE_LIMIT}"), 0);
    assert_eq!(full.log.matches("not all is saved").count(), 1, "{}", full.log);
    assert!(desk.files("part").is_empty() && desk.files("state").is_empty());
    desk.assert_recovers();
}

#[cfg(target_os = "linux")]
#[test]
fn a_kill_in_the_middle_of_a_write_costs_only_time() {
    use std::os::unix::process::ExitStatusExt;

    let desk = Desk::new();
    // The system kills a process at the moment that a file reaches the limit.
    assert!(desk.spawn(FILE_LIMIT, 0, "--cache-dir cache").status.signal().is_some());
    let [unfinished] = &desk.files("part")[..] else { panic!("{:?}", paths_in(&desk.path("cache"))) };
    assert!(unfinished.metadata().unwrap().len() > 0);
    fs::File::open(unfinished).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    desk.assert_recovers();
    assert!(!unfinished.exists());
}

#[test]
fn a_damaged_file_costs_only_time() {
    let desk = Desk::new();
    desk.assert_recovers();
    type Damage = fn(Vec<u8>) -> Vec<u8>;
    let damages: [(&str, Damage); 4] = [
        ("state", |bytes| bytes[..bytes.len() - 4].into()),
        ("state", |_| Vec::new()),
        ("page", |bytes| [&bytes[..500], &[!bytes[500]], &bytes[501..]].concat()),
        ("page", |bytes| vec![0; bytes.len()]),
    ];
    for (extension, damage) in damages {
        for path in desk
            .files(extension)
            .into_iter()
            .filter(|path| path.file_name().unwrap().to_string_lossy().starts_with("149-"))
        {
            fs::write(&path, damage(fs::read(&path).unwrap())).unwrap();
        }
        desk.assert_recovers();
    }

    // A power cut may leave every file empty.
    ["state", "page"].iter().flat_map(|kind| desk.files(kind)).for_each(|path| fs::write(path, "").unwrap());
    desk.assert_recovers();

    // A whole file under another's name is damaged too.
    let pages = desk.files("page");
    fs::copy(pages.last().unwrap(), &pages[0]).unwrap();
    desk.assert_recovers();

    desk.files("lesson").iter().for_each(|path| fs::write(path, "milk").unwrap());
    let studied = desk.as_cold("", 0);
    assert!(studied.cached > 0 && studied.log.contains(".lesson: it is damaged"), "{}", studied.log);
}

#[test]
fn other_weights_under_the_same_name_cost_only_time() {
    let desk = Desk::new();
    let before = desk.as_cold("", 0).logits;
    let path = desk.path("model/model.safetensors");
    let (mut bytes, modified) = (fs::read(&path).unwrap(), path.metadata().unwrap().modified().unwrap());
    let (header, metadata) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let (start, end) = metadata.info("model.layers.0.mlp.down_proj.weight").unwrap().data_offsets;
    // One weight changes its sign, and the file keeps its size and time.
    bytes[8 + header + (start + end) / 2 + 1] ^= 0x80;
    fs::write(&path, bytes).unwrap();
    fs::File::options().write(true).open(path).unwrap().set_modified(modified).unwrap();
    desk.assert_recovers();
    assert!(desk.as_cold("", 0).logits != before);
}

#[test]
fn processes_share_a_folder_that_is_too_small_for_them() {
    let desk = Desk::new();
    let cold = [0, 1, 2].map(|seed| desk.generate("", seed, "").logits);
    let run = |turn: usize| {
        let warm = desk.generate("", turn as u64 / 2 % 3, "--cache-dir cache --cache-dir-mib 2");
        assert!(warm.logits == cold[turn / 2 % 3] && !warm.log.contains("damaged"), "{}", warm.log);
        warm.cached
    };
    let cached: u64 = std::thread::scope(|scope| {
        let processes = [0, 0, 1].map(|first| scope.spawn(move || (first..first + 8).map(run).sum::<u64>()));
        processes.map(|process| process.join().unwrap()).iter().sum()
    });
    assert!(cached > 0);
}

#[test]
fn a_killed_server_has_saved_each_key_apart_and_in_private() {
    let folder = tempdir().unwrap();
    let (cache, notes) = (folder.path().to_str().unwrap(), folder.path().join("notes.txt"));
    fs::write(&notes, "milk").unwrap();
    let start = |keys: [&str; 2]| replica(&["--cache-dir", cache, "--api-key", keys[0], "--api-key", keys[1]]);
    let tell = |client: Client, key: &str| {
        let (headers, body) =
            (format!("{}authorization: Bearer {key}\r\n", http::JSON), ask(STORY, json!({"temperature": 0})));
        let reply =
            client.send("POST", CHAT, &headers, body.to_string().as_bytes()).unwrap().finish().unwrap().json(200);
        let usage = |pointer| reply["usage"].pointer(pointer).unwrap().as_u64().unwrap();
        (content(&reply).to_owned(), usage("/prompt_tokens_details/cached_tokens"), usage("/total_tokens"))
    };
    let cache_command = |option| redraft(["cache", cache].into_iter().chain(option)).output().unwrap();
    let listed = || serde_json::from_slice::<Value>(&cache_command(Some("--json")).stdout).unwrap()["entries"].take();

    let (server, client) = start(["sesame", "other"]);
    let (story, _, total) = tell(client, "sesame");
    wait_until("the reply and its lesson are saved", || {
        let has = |field: &str, value: u64| listed().as_array().unwrap().iter().any(|entry| entry[field] == value);
        has("longest_prefix", total - 1) && has("lessons", 1)
    });
    drop(server);

    let (server, client) = start(["other", "sesame"]);
    let [other, same] = ["other", "sesame"].map(|key| tell(client, key));
    assert!(other.0 == story && same.0 == story && other.1 == 0 && same.1 > 0, "{other:?}, {same:?}");
    drop(server);

    for path in paths_in(folder.path()).into_iter().filter(|path| *path != notes) {
        #[cfg(unix)]
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o077, 0, "{path:?}");
        let bytes = [path.to_str().unwrap().as_bytes(), &fs::read(&path).unwrap_or_default()].concat();
        assert!(!bytes.windows(6).any(|window| window == b"sesame"), "{path:?}");
    }
    let table = String::from_utf8(cache_command(None).stdout).unwrap();
    assert!(
        table.contains(&format!("prompts of up to {} tokens", total - 1)) && table.contains("drafts from"),
        "{table}"
    );
    assert!(cache_command(Some("--clear")).status.success());
    assert_eq!((listed(), fs::read_to_string(notes).unwrap()), (json!([]), "milk".into()));
}
