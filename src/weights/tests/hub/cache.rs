//! Caches that are damaged, shared, old, or on a system without links.

use std::fs::File;
use std::time::SystemTime;

use super::*;
use crate::weights::hub::Link;

/// Changes the last byte, and sets the time of the change, which a coarse clock might not.
fn damage(path: &Path, modified: SystemTime) {
    let mut bytes = fs::read(path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(path, bytes).unwrap();
    File::options().write(true).open(path).unwrap().set_modified(modified).unwrap();
}

#[test]
fn damaged_weights_are_noticed_and_fetched_again_with_any_kind_of_link() {
    for links in [&[Link::Symbolic, Link::Hard][..], &[Link::Hard], &[]] {
        let setup = Setup::new(files([("Q8/x.gguf", QWEN3)]));
        let open = || {
            let mut hub = setup.hub(&[])?;
            hub.links = links;
            hub.open("me/tiny", DownloadScope::Weights, &quiet)?.target()
        };
        let file = setup.snapshot(0, "Q8/x.gguf");
        assert_is(open(), QWEN3);
        damage(&file, SystemTime::UNIX_EPOCH);
        assert!(setup.failure("me/tiny", OFFLINE).contains("Q8/x.gguf is damaged"));
        assert_is(open(), QWEN3);
        fs::write(&file, "GGUF").unwrap();
        assert_is(open(), QWEN3);
        assert_is(setup.open_with("me/tiny", OFFLINE), QWEN3);
        assert_eq!(setup.mock.sent(), 3 * size(QWEN3));
    }
}

#[test]
fn pull_finds_damage_that_left_the_time_alone() {
    let setup = Setup::new(files([("x.gguf", QWEN3)]));
    let file = setup.pull("hf:me/tiny").unwrap();
    setup.mock.sent();
    assert!(setup.pull("me/tiny").unwrap() == file && setup.mock.sent() < size(QWEN3) / 10);
    damage(&file, file.metadata().unwrap().modified().unwrap());
    assert!(
        fs::read(setup.pull("https://huggingface.co/me/tiny").unwrap()).unwrap() == fs::read(fixture(QWEN3)).unwrap()
    );
}

#[test]
fn a_small_file_may_be_edited_and_is_fetched_again_if_it_does_not_load() {
    let setup = Setup::new(files_of(fixture("models/llama")));
    setup.open("me/tiny").unwrap();
    setup.mock.sent();
    let config = setup.snapshot(0, "config.json");
    let text = fs::read_to_string(&config).unwrap();
    fs::write(&config, text.replace("4096", "8192")).unwrap();
    assert_eq!(setup.open("me/tiny").unwrap().max_context, 8192);
    fs::write(&config, text.replace('{', "[")).unwrap();
    assert_is(setup.open("me/tiny"), "models/llama");
    assert_eq!(setup.mock.sent(), 0);
}

#[test]
fn a_second_program_waits_and_then_takes_what_the_first_fetched() {
    let setup = Setup::new(files([("x.gguf", QWEN3)]));
    let bytes = fs::read(fixture(QWEN3)).unwrap();
    let hash = mock::hash(&bytes);
    let lock = File::open(setup.home.write(format!("hub/.locks/models--me--tiny/{hash}.lock"), "")).unwrap();
    lock.lock().unwrap();
    std::thread::scope(|scope| {
        let second = scope.spawn(|| setup.open("me/tiny"));
        while setup.pauses().is_empty() {
            assert!(!second.is_finished(), "it did not wait");
            std::thread::yield_now();
        }
        setup.home.write(setup.cached(&format!("blobs/{hash}")), &bytes);
        drop(lock);
        assert_is(second.join().unwrap(), QWEN3);
    });
    assert_eq!(setup.mock.sent(), 0);
}

#[test]
fn a_file_stays_usable_when_a_second_one_moves_the_branch_on() {
    let setup = Setup::new(files([("a.gguf", QWEN3), ("b.gguf", LLAMA)]));
    setup.open("me/tiny/a.gguf").unwrap();
    setup.mock.state().commits.push(files([("a.gguf", QWEN3), ("b.gguf", LLAMA)]));
    setup.open("me/tiny/b.gguf").unwrap();
    assert_is(setup.open_with("me/tiny/a.gguf", OFFLINE), QWEN3);
    setup.mock.state().silences = 1;
    assert_is(setup.open("me/tiny/a.gguf"), QWEN3);
    assert_is(setup.open("me/tiny/a.gguf"), QWEN3);
    assert!(setup.snapshot(1, "a.gguf").exists() && setup.pauses().is_empty());
    assert_eq!(setup.mock.sent(), size(QWEN3) + size(LLAMA));
}

#[test]
fn only_pull_updates_a_cached_copy() {
    let setup = Setup::new(files([("x.gguf", QWEN3)]));
    setup.open("me/tiny").unwrap();
    setup.mock.state().commits.push(files([("x.gguf", LLAMA)]));
    assert_is(setup.open("me/tiny"), QWEN3);
    assert_eq!(setup.pull("me/tiny").unwrap(), setup.snapshot(1, "x.gguf"));
    assert_is(setup.open("me/tiny"), LLAMA);
    for cached in setup.hub(&[]).unwrap().list() {
        let opened = setup.open_with(cached.name.strip_prefix("hf:").unwrap(), OFFLINE).unwrap();
        assert_eq!(Some(opened.architecture), cached.architecture);
    }
    assert_eq!(setup.hub(&[]).unwrap().list().len(), 2);
}

#[test]
fn a_cache_that_another_client_filled_needs_no_download() {
    for is_pinned in [false, true] {
        let setup = Setup::new(files([("x.gguf", QWEN3)]));
        setup.open(&if is_pinned { format!("me/tiny@{}", commit(0)) } else { "me/tiny".into() }).unwrap();
        setup.forget_notes();
        assert_eq!(setup.cached("refs/main").exists(), !is_pinned);
        assert_is(setup.open_with("me/tiny", OFFLINE), QWEN3);
        assert_is(Ok(target(setup.cached(""))), QWEN3);
        setup.mock.state().silences = 1;
        assert_is(setup.open("me/tiny"), QWEN3);
        assert_is(setup.open("me/tiny"), QWEN3);
        assert_eq!(setup.mock.sent(), size(QWEN3));
        setup.mock.requests("");
        assert_is(setup.open("me/tiny"), QWEN3);
        assert_eq!(setup.mock.requests(""), 0);
    }
}

#[test]
fn the_cache_is_where_the_python_client_has_it() {
    for (variable, value, place) in [
        ("HF_HUB_CACHE", "~/a", "a"),
        ("HUGGINGFACE_HUB_CACHE", "$HOME/b", "b"),
        ("HF_HOME", "~/hf", "hf/hub"),
        ("XDG_CACHE_HOME", "${HOME}/c", "c/huggingface/hub"),
        ("", "", ".cache/huggingface/hub"),
    ] {
        let setup = Setup::new(files([("x.gguf", QWEN3)]));
        let home = setup.home.as_ref().to_str().unwrap();
        setup
            .open_with("me/tiny", &[(variable, value), ("HOME", home), ("USERPROFILE", home), ("HF_HOME", "")])
            .unwrap();
        assert!(setup.home.join(place).join("models--me--tiny").exists(), "{variable}");
    }
}

// Only a symbolic link tells the hash of a file that another client fetched.
#[cfg(unix)]
#[test]
fn a_cached_model_is_hashed_with_progress_and_only_if_it_can_run() {
    let setup = Setup::new(files_of(fixture("models/hybrid")));
    setup.open("me/tiny").unwrap();
    setup.forget_notes();
    let open = || {
        let reports = std::cell::RefCell::new(Vec::new());
        let progress = |file: &str, done, _| reports.borrow_mut().push((file.to_owned(), done));
        (
            setup
                .hub(OFFLINE)
                .unwrap()
                .open("me/tiny", DownloadScope::Headers, &progress)
                .err()
                .map(|it| it.to_string()),
            reports.take(),
        )
    };
    for (file, from, to, cause) in
        [("config.json", "qwen3_5_text", "mamba", "mamba"), ("tokenizer.json", "\"BPE\"", "\"Other\"", "tokenizer")]
    {
        let (path, text) = (setup.snapshot(0, file), fs::read_to_string(setup.snapshot(0, file)).unwrap());
        fs::write(&path, text.replace(from, to)).unwrap();
        let (failure, reports) = open();
        assert!(failure.as_ref().is_some_and(|it| it.contains(cause)), "{failure:?}");
        assert_eq!(reports, []);
        fs::write(&path, text).unwrap();
    }
    let whole = size("models/hybrid/model.safetensors") as u64;
    assert_eq!(open(), (None, [1 << 20, 2 << 20, whole].map(|done| ("model.safetensors".into(), done)).into()));
    assert_eq!(open(), (None, vec![]));
}
