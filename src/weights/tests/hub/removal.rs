//! Removing models from the cache.

use super::*;
use crate::weights::hub::Link;

impl Setup {
    fn remove(&self, name: &str) -> Result<Removed> {
        self.hub(OFFLINE)?.remove(name)
    }

    fn listed(&self) -> Vec<String> {
        self.hub(OFFLINE).unwrap().list().into_iter().map(|model| model.name).collect()
    }
}

fn with_folder(mut files: Files) -> Files {
    files.extend(files_of(fixture("models/qwen2")));
    files
}

#[test]
fn a_model_goes_with_its_blobs_and_the_last_takes_the_repository_along() {
    for links in [&[Link::Symbolic][..], &[Link::Hard], &[]].into_iter().skip(usize::from(cfg!(windows))) {
        let setup = Setup::new(with_folder(files([("a-Q8_0.gguf", QWEN3), ("deep/b-F16.gguf", LLAMA)])));
        let mut hub = setup.hub(&[]).unwrap();
        hub.links = links;
        for name in ["me/tiny", "me/tiny:Q8_0", "me/tiny:F16"] {
            hub.pull(name, &quiet).unwrap();
        }
        assert_eq!(setup.remove("me/tiny:f16").unwrap().bytes, size(LLAMA) as u64);
        let whole_folder: usize = with_folder(Files::new()).values().map(Vec::len).sum();
        assert_eq!(setup.remove("hf:me/tiny").unwrap().bytes, whole_folder as u64);
        assert_eq!(setup.listed(), ["hf:me/tiny/a-Q8_0.gguf"]);
        // The name still means the safetensors, though only a GGUF file is left.
        let again = setup.remove("hf:me/tiny").unwrap_err().to_string();
        assert_eq!(again, "it names no one model in the cache, which has hf:me/tiny/a-Q8_0.gguf");
        assert_is(setup.open_with("me/tiny:Q8_0", OFFLINE), QWEN3);

        setup.remove("hf:me/tiny/a-Q8_0.gguf").unwrap();
        assert!(!setup.cached("").exists());
        assert_eq!(setup.remove("me/tiny").unwrap_err().to_string(), "it is not in the cache");
    }
}

#[test]
fn weights_that_another_commit_has_stay() {
    let setup = Setup::new(files([("a.gguf", QWEN3)]));
    setup.pull("me/tiny").unwrap();
    setup.mock.state().commits.push(files([("a.gguf", QWEN3)]));
    setup.pull("me/tiny").unwrap();
    let (removed, earlier) = (setup.remove("me/tiny").unwrap(), format!("hf:me/tiny@{}/a.gguf", commit(0)));
    assert_eq!(setup.listed(), [&*earlier]);
    assert_is(setup.open_with(&earlier[3..], OFFLINE), QWEN3);
    assert!(removed.bytes == 0 && (cfg!(windows) || removed.shared_with == [&*earlier]));
    assert!(!setup.cached("refs/main").exists());
    assert_eq!(setup.remove(&earlier).unwrap().bytes, size(QWEN3) as u64);
}

#[test]
fn other_weights_in_the_folder_stay_with_the_config() {
    let setup = Setup::new(with_folder(Files::new()));
    setup.pull("me/tiny").unwrap();
    let others = ["pytorch_model.bin", "consolidated.safetensors"].map(|name| setup.snapshot(0, name));
    others.iter().for_each(|path| fs::write(path, "mine").unwrap());
    setup.remove("me/tiny").unwrap();
    assert!(others.iter().all(|path| path.exists()) && setup.snapshot(0, "config.json").exists());
    assert!(!setup.snapshot(0, "model.safetensors").exists());
}

#[test]
fn the_name_of_an_unfinished_download_removes_only_that() {
    let setup = Setup::new(files([("a.gguf", QWEN3)]));
    setup.pull("me/tiny").unwrap();
    fs::write(setup.cached("blobs/abc.partial"), "12345").unwrap();
    let lock = fs::File::create(setup.home.join("hub/.locks/models--me--tiny/abc.lock")).unwrap();
    lock.lock().unwrap();
    assert_eq!(setup.remove("hf:me/tiny").unwrap_err().to_string(), "another program is downloading it");
    drop(lock);
    assert_eq!(setup.remove("hf:me/tiny").unwrap().bytes, 5);
    assert_eq!(setup.listed(), ["hf:me/tiny/a.gguf"]);
}

#[test]
fn a_whole_model_outlasts_an_unfinished_download_of_its_name() {
    let setup = Setup::new(with_folder(Files::new()));
    setup.pull("me/tiny").unwrap();
    fs::write(setup.cached("blobs/abc.partial"), "12345").unwrap();
    let removed = setup.remove("hf:me/tiny").unwrap();
    assert!(removed.was_unfinished && removed.bytes == 5 && setup.listed() == ["hf:me/tiny"]);
    assert!(!setup.remove("hf:me/tiny").unwrap().was_unfinished && setup.listed().is_empty());
}

#[cfg(unix)]
#[test]
fn a_blob_in_the_python_clients_store_goes_with_its_last_link() {
    use std::os::unix::fs::symlink;

    for is_shared in [true, false] {
        let setup = Setup::new(files([("a.gguf", QWEN3)]));
        setup.pull("me/tiny").unwrap();
        let (blob, hash) = (setup.snapshot(0, "a.gguf").canonicalize().unwrap(), "ab".repeat(32));
        let own = format!("models--me--tiny/blobs/{}", blob.file_name().unwrap().display());
        let links = setup.home.write(format!("hub/blobs/ab/{hash}.refs"), format!("{own}\nmodels--me--other/link\n"));
        let (stored, other) = (links.with_extension(""), setup.home.write("hub/models--me--other/refs/main", ""));
        setup.home.write("hub/blobs/.huggingface-shared-blobs", "1\n");
        fs::rename(&blob, &stored).and_then(|()| symlink(&stored, &blob)).unwrap();
        if is_shared {
            symlink(&stored, other.ancestors().nth(2).unwrap().join("link")).unwrap();
        }
        let freed = if is_shared { 0 } else { size(QWEN3) as u64 };
        assert_eq!((setup.remove("me/tiny").unwrap().bytes, stored.exists()), (freed, is_shared));
    }
}

#[cfg(unix)]
#[test]
fn links_out_of_the_cache_are_not_followed() {
    let setup = Setup::new(files([("a.gguf", QWEN3)]));
    setup.pull("me/tiny").unwrap();
    fs::remove_dir_all(setup.cached("redraft")).unwrap();
    let own = setup.home.write("own/mine.gguf", "GGUF");
    std::os::unix::fs::symlink(&own, setup.snapshot(0, "link.gguf")).unwrap();
    std::os::unix::fs::symlink(own.parent().unwrap(), setup.snapshot(0, "folder")).unwrap();
    assert!(setup.remove("me/tiny/folder/mine.gguf").unwrap_err().to_string().contains("a link out of the cache"));
    assert!(setup.remove("me/tiny/../../own/mine.gguf").is_err() && setup.remove(own.to_str().unwrap()).is_err());
    assert_eq!(setup.remove("me/tiny/link.gguf").unwrap().bytes, 0);
    assert!(own.exists() && !setup.snapshot(0, "link.gguf").exists());
}
