//! Quantised matrices that are kept between starts.

use std::cell::Cell;
use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use super::edit::Scratch;
use super::*;

struct User {
    home: Scratch,
}

impl User {
    fn new() -> Self {
        Self { home: Scratch::folder() }
    }

    fn store(&self) -> Store {
        Store::at(self.home.join("kept"))
    }

    /// Whether the start had to write. It must give what quantising in memory does.
    fn starts(&self, model: TargetWeights, recipe: Recipe) -> bool {
        let expected = digest(&quantize_target(model.clone(), recipe, None).unwrap());
        let (kept, has_written) = (quantize_and_keep(model, recipe, Some(3), self.store()).unwrap(), Cell::new(false));
        assert!(kept.keeper.as_ref().unwrap().keep(&|_, _| has_written.set(true)));
        assert_eq!(digest(&kept), expected);
        has_written.get()
    }

    fn writes(&self, model: impl AsRef<Path>) -> bool {
        self.starts(target(model), Recipe::Q8_0)
    }

    fn only_file(&self) -> PathBuf {
        let [kept] = &self.store().list()[..] else { panic!("{:?}", self.store().list()) };
        kept.path.clone()
    }
}

#[test]
fn a_second_start_takes_the_first_ones_matrices() {
    let user = User::new();
    let names = [
        "pair/target",
        "models/moe-fp8",
        "models/gemma3-text",
        "models/gpt-oss-unquantized",
        "gguf/qwen3-next-bf16.gguf",
    ];
    for (recipe, name) in [Recipe::Q4_K_M, Recipe::Q8_0].into_iter().flat_map(|recipe| names.map(|name| (recipe, name)))
    {
        assert!(user.starts(target(fixture(name)), recipe) && !user.starts(target(fixture(name)), recipe), "{name}");
    }
    assert_eq!(user.store().list().len(), 10);
}

#[test]
fn nothing_is_written_for_a_plan_or_a_built_in_model() {
    let user = User::new();
    let planned = quantize_and_keep(target(fixture("models/qwen2")), Recipe::Q8_0, None, user.store()).unwrap();
    let demo =
        quantize_and_keep(open_target(&Source::DEMO, &quiet).unwrap(), Recipe::Q8_0, None, user.store()).unwrap();
    assert!(planned.keeper.is_some() && demo.keeper.is_none() && !user.home.join("kept").exists());
}

#[test]
fn one_changed_weight_is_noticed_even_with_the_files_size_and_time_as_they_were() {
    let (user, folder) = (User::new(), Scratch::copy("models/qwen2"));
    assert!(user.writes(&folder));
    let path = folder.join("model.safetensors");
    let (mut bytes, time) = (fs::read(&path).unwrap(), path.metadata().unwrap().modified().unwrap());
    bytes[20_001] ^= 0x01;
    fs::write(&path, bytes).unwrap();
    File::options().write(true).open(&path).unwrap().set_modified(time).unwrap();
    assert!(user.store().list()[0].is_stale);
    assert!(user.writes(&folder) && !user.writes(folder.join("config.json")));
    user.only_file();
}

#[test]
fn each_adapter_has_its_own_file_and_a_model_keeps_three() {
    let user = User::new();
    let writes = |adapter: &Scratch| {
        user.starts(merge_adapter(target(fixture("models/qwen2")), adapter.as_ref(), None).unwrap(), Recipe::Q8_0)
    };
    let adapters = ["dora", "biases", "dora"].map(|name| Scratch::copy(&format!("adapters/{name}")));
    assert!(user.writes(fixture("models/qwen2")) && writes(&adapters[0]) && !writes(&adapters[0]));
    // Training goes on in the same folder.
    adapters[0].copy_into("adapters/biases", "");
    assert!(writes(&adapters[0]) && user.store().list().len() == 2);
    assert!(writes(&adapters[1]) && !user.writes(fixture("models/qwen2")) && writes(&adapters[2]));
    assert!(user.store().list().len() == 3 && !user.writes(fixture("models/qwen2")) && writes(&adapters[0]));
}

#[test]
fn damage_anywhere_costs_only_time() {
    let (user, model) = (User::new(), fixture("models/qwen2"));
    assert!(user.writes(&model));
    let (path, whole) = (user.only_file(), fs::read(user.only_file()).unwrap());
    let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat();
    let last = whole.len() - 1;
    for damaged in [flipped(0), flipped(9), flipped(30), flipped(last / 2), flipped(last), whole[..last].into(), vec![]]
    {
        fs::write(&path, damaged).unwrap();
        // Damage to a matrix shows only when it is loaded, and is mended by the start after that.
        assert!(user.writes(&model) || user.writes(&model));
        assert!(fs::read(&path).unwrap() == whole);
    }
}

#[test]
fn a_matrix_that_several_threads_check_has_the_checksum_that_was_written() {
    let (user, rows) = (User::new(), 70_000);
    let folder = Scratch::copy("models/qwen2").config(&serde_json::json!({"vocab_size": rows})).tensors(|table| {
        table.insert("model.embed_tokens.weight".into(), edit::floats(&[rows, 64], 0.5));
    });
    assert!(user.writes(&folder) && !user.writes(&folder));
}

#[test]
fn a_start_removes_what_is_stale_or_long_unused_and_nothing_else() {
    let (user, gone) = (User::new(), Scratch::copy("models/qwen2"));
    assert!(user.writes(fixture("models/granite")));
    let long_ago = SystemTime::now() - Duration::from_secs(31 * 24 * 60 * 60);
    let (unused, other) = (user.only_file(), user.home.write("kept/notes.txt", "mine"));
    assert!(user.writes(&gone) && user.writes(fixture("models/smollm3")));
    File::options().write(true).open(unused).unwrap().set_modified(long_ago).unwrap();
    drop(gone);
    assert!(user.writes(fixture("models/llama")) && other.exists());
    let names: Vec<String> = user.store().list().into_iter().map(|kept| kept.name).collect();
    assert!(
        names.len() == 2 && names[0].starts_with("quantized:llama-q8_0-") && names[1].contains("smollm3"),
        "{names:?}"
    );
}

#[test]
fn a_start_does_not_wait_for_another_that_is_writing() {
    let (user, model) = (User::new(), fixture("models/qwen2"));
    assert!(user.writes(&model));
    let path = user.only_file();
    fs::remove_file(&path).unwrap();
    let other = unfinished::Unfinished::begin(&path, true).unwrap();
    let kept = quantize_and_keep(target(&model), Recipe::Q8_0, None, user.store()).unwrap();
    assert!(!kept.keeper.as_ref().unwrap().keep(&|_, _| panic!("it writes")));
    assert_eq!(digest(&kept), digest(&quantize_target(target(&model), Recipe::Q8_0, None).unwrap()));
    other.finish().unwrap();
}
