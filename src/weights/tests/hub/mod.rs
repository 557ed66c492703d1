//! Hub names, against a stand-in for the hub.

mod cache;
mod mock;
mod names;
mod network;
mod removal;

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::mock::{Files, Mock, commit, files_of};
use super::edit::Scratch;
use super::*;

const QWEN3: &str = "gguf/qwen3-bf16.gguf";
const LLAMA: &str = "gguf/llama-bf16.gguf";
const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];

/// A hub, and a user with an empty cache whose pauses take no time.
struct Setup {
    mock: Mock,
    home: Scratch,
    pauses: Arc<Mutex<Vec<Duration>>>,
}

/// Each file's name on the hub, and the fixture that it holds.
fn files<const N: usize>(names: [(&str, &str); N]) -> Files {
    names.map(|(name, content)| (name.into(), fs::read(fixture(content)).unwrap())).into()
}

fn size(name: &str) -> usize {
    fixture(name).metadata().unwrap().len() as usize
}

impl Setup {
    fn new(files: Files) -> Self {
        Self { mock: Mock::new(files), home: Scratch::folder(), pauses: Arc::default() }
    }

    fn hub(&self, variables: &[(&str, &str)]) -> Result<Hub> {
        let (endpoint, pauses) = (self.mock.endpoint(), self.pauses.clone());
        let standard = [("HF_ENDPOINT", &*endpoint), ("HF_HOME", self.home.as_ref().to_str().unwrap())];
        let variable = |name: &str| variables.iter().chain(&standard).find(|it| it.0 == name).map(|it| it.1.into());
        Hub::new(&variable, Box::new(move |pause| pauses.lock().push(pause)))
    }

    fn open_with(&self, name: &str, variables: &[(&str, &str)]) -> Result<TargetWeights> {
        self.hub(variables)?.open(name, DownloadScope::Weights, &quiet)?.target()
    }

    fn open(&self, name: &str) -> Result<TargetWeights> {
        self.open_with(name, &[])
    }

    fn failure(&self, name: &str, variables: &[(&str, &str)]) -> String {
        self.open_with(name, variables).err().expect("it should fail").to_string()
    }

    fn pull(&self, name: &str) -> Result<PathBuf> {
        self.hub(&[])?.pull(name, &quiet)
    }

    /// The seconds of each pause since the last call.
    fn pauses(&self) -> Vec<f64> {
        self.pauses.lock().drain(..).map(|pause| pause.as_secs_f64()).collect()
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.join("hub/models--me--tiny").join(path)
    }

    fn snapshot(&self, index: usize, file: &str) -> PathBuf {
        self.cached(&format!("snapshots/{}/{file}", commit(index)))
    }

    /// Leaves the cache as the Python client, or version 0.1, would have filled it.
    fn forget_notes(&self) {
        fs::remove_dir_all(self.cached("redraft")).unwrap();
    }
}

#[track_caller]
fn assert_is(opened: Result<TargetWeights>, name: &str) {
    assert_eq!(digest(&opened.unwrap()), digest(&target(fixture(name))));
}
