//! Prompts with images give transformers' logits, and the same bits however they are drafted, cut or cached.

#[path = "../../fixtures/pictures.rs"]
mod pictures;

use std::path::Path;

use redraft::{Backend, Draft, Drafter, Engine, EngineBuilder, ErrorKind, Event, Image, Message, Request};
use safetensors::SafeTensors;
use serde_json::json;

use self::pictures::{chat_of, expected_pictures, picture};
use crate::cache::as_cold;
use crate::reference::{UNQUANTISED, ids, row_error};
use crate::support::*;

on_both_backends!(logits_are_those_of_transformers; every_drafter_is_exact);

const GGUF: &str = "gguf/vision/vision-bf16.gguf";
const MMPROJ: &str = "gguf/vision/mmproj-vision-bf16.gguf";
const PAD: u32 = 762;

fn vision() -> EngineBuilder {
    target(Backend::Cpu, "models/vision")
}

fn cached(builder: EngineBuilder) -> Engine {
    builder.prefix_cache_bytes(64 << 20).build().unwrap()
}

fn about(image: Image, question: &str) -> Message {
    Message::user("").with_image(image).with_text(question)
}

fn show(file: &str) -> Request {
    exactly(Request::chat([about(picture(file), "What is this?")]), 12)
}

fn several() -> Request {
    exactly(Request::chat(chat_of(&expected_pictures("vision").0["cases"]["several"])), 24)
}

fn grey(side: u32) -> Image {
    Image::from_rgb(side, side, vec![128; (3 * side * side) as usize]).unwrap()
}

fn logits_are_those_of_transformers(backend: Backend) {
    let all = ["one", "twin", "several", "turns"];
    // An `mmproj` file does not state the fixture's least size, which the other cases meet.
    let models =
        [("models/vision", "vision", &all[..]), ("models/vision-moe", "vision-moe", &all), (GGUF, "vision", &all[..2])];
    for (model, name, cases) in models {
        let (engine, (expected, tensors)) = (target(backend, model).build().unwrap(), expected_pictures(name));
        let (tensors, step) = (SafeTensors::deserialize(&tensors).unwrap(), expected["logit_step"].as_u64().unwrap());
        for &name in thorough_or(backend, cases, &cases[cases.len() - 1..]) {
            let (case, tokens) = (&expected["cases"][name], ids(&expected["cases"][name]["tokens"]));
            let actual = plain(&engine, exactly(Request::chat(chat_of(case)), tokens.len()));
            assert_eq!(
                (actual.reply.prompt_ids, actual.reply.tokens),
                (ids(&case["prompt"]), tokens),
                "{model}, {name}"
            );
            let rows: Vec<f32> =
                bytemuck::pod_collect_to_vec(tensors.tensor(&format!("{name}.logits")).unwrap().data());
            for (actual, expected) in actual.logits.iter().step_by(step as usize).zip(rows.chunks(768)) {
                let error = row_error(actual, expected);
                assert!(error <= UNQUANTISED, "{model}, {name}: {error}");
            }
        }
    }
}

fn every_drafter_is_exact(backend: Backend) {
    let model = || target(backend, "models/vision");
    let request = || several().repetition_penalty(1.2);
    let expected = plain(&model().build().unwrap(), request());
    let script = Script(whole(&expected.reply), |position| (position % 5 == 0).then_some(3));
    let builders = [
        model().custom_drafter(script),
        model().drafter("mtp"),
        model().drafter(fixture("models/vision-dflash")),
        model().drafter(fixture("models/vision-small")),
        model().drafter(fixture("models/vision")),
        model().drafter(fixture("models/llama")),
        model().drafter("copy"),
    ];
    for (case, (builder, chunk)) in builders.into_iter().zip([256, 7, 64, 33, 1, 100, 19]).enumerate() {
        let engine = cached(builder.prefill_chunk(chunk));
        for config in [drafts(4), redecoding(3), tree(12), Default::default()] {
            let actual = run(&engine, request().speculation(config));
            assert_same(&actual, &expected, &format!("{case}, {config:?}"));
            assert!(case > 0 || actual.reply.stats.accepted() > 0 && actual.reply.stats.rollbacks() > 0);
        }
    }
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right_after_images() {
    let engine = vision().drafter(fixture("models/vision")).drafter_type(redraft::DrafterType::File).build().unwrap();
    let stats = engine.generate(several().speculation(drafts(5))).unwrap().stats;
    assert!(stats.drafted() > 15 && stats.accepted() == stats.drafted(), "{stats:?}");
}

#[test]
fn drafters_see_only_tokens_of_the_vocabulary() {
    struct Watcher;
    impl Drafter for Watcher {
        fn propose(&mut self, context: &[u32], draft: &mut Draft) {
            draft.push(*context.iter().filter(|&&id| id == PAD || id > 767).max().unwrap(), 1.0);
        }
    }
    let reply = vision().custom_drafter(Watcher).build().unwrap().generate(show("tall.png").speculation(drafts(1)));
    assert_eq!(reply.unwrap().stats.rounds[0].draft, [PAD]);

    // After the mark that opens an image, a copy would go on with that image's rows.
    let forced = show("tall.png").logit_bias(760, 100.0).speculation(drafts(8)).prompt_logprobs(true);
    let reply = vision().drafter("copy").build().unwrap().generate(forced).unwrap();
    assert!(reply.stats.rounds.iter().flat_map(|round| &round.draft).all(|&id| id < 768));
    assert_eq!((reply.tokens, reply.prompt_logprobs.len()), (vec![760; 12], reply.prompt_ids.len() - 1));
}

#[test]
fn an_image_is_encoded_once_and_shares_nothing_with_another_of_its_size() {
    let engine = cached(vision().drafter("mtp"));
    let first = as_cold(&engine, show("plain.png"));
    assert_eq!((first.stats.encoded_images, first.stats.cached_tokens), (1, 0));
    let twin = as_cold(&engine, show("twin.png"));
    assert_eq!((&twin.prompt_ids, twin.stats.encoded_images), (&first.prompt_ids, 1));
    assert!(twin.stats.cached_tokens <= 4 && twin.tokens != first.tokens);

    let history = [about(picture("plain.png"), "What is this?"), Message::assistant("A picture.")];
    let turn = Request::chat(history.into_iter().chain([about(picture("tall.png"), "And this?")]));
    let second = as_cold(&engine, exactly(turn, 8));
    assert!(second.stats.cached_tokens > 84 && second.stats.encoded_images == 1, "{:?}", second.stats);

    // Another start leaves no checkpoint to resume from, and the embeddings are still there: but only in their scope.
    let moved = || exactly(Request::chat([Message::system("Be brief."), about(picture("plain.png"), "?")]), 4);
    assert_eq!(as_cold(&engine, moved()).stats.encoded_images, 0);
    assert_eq!(engine.generate(moved().cache_salt("other")).unwrap().stats.encoded_images, 1);
    assert_eq!(engine.generate(moved().cache(false)).unwrap().stats.encoded_images, 1);
}

#[test]
fn requests_side_by_side_get_the_bits_that_they_get_alone() {
    let engine = cached(vision().drafter(fixture("models/vision-dflash")).slots(4).prefill_chunk(50));
    let requests = [several(), show("plain.png"), exactly(ask(STORY), 20), show("twin.png"), show("plain.png")];
    let streams = engine.stream_batch(requests.clone().map(|request| request.logits(true)), 1).unwrap();
    let together: Vec<_> = streams.into_iter().map(collect).collect();
    assert_eq!(together.iter().map(|run| run.reply.stats.encoded_images).sum::<usize>(), 5);
    for (actual, request) in together.iter().zip(requests) {
        assert_same(actual, &plain(&engine, request), "in a batch");
    }
}

#[test]
fn a_later_engine_resumes_after_the_same_image_and_tower_alone() {
    let (folder, other_tower) = (tempfile::tempdir().unwrap(), folder_of(&["models/vision"]));
    let path = other_tower.path().join("preprocessor_config.json");
    let mut processor: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    processor["image_mean"][0] = 0.1.into();
    std::fs::write(path, processor.to_string()).unwrap();
    // The image starts two rows before the end of a page.
    let request = |file| exactly(Request::chat([Message::user("?".repeat(58)).with_image(picture(file))]), 8);
    let once = |model: &Path, file| {
        let builder = on(Backend::Cpu, Engine::builder(model)).drafter("mtp").cache_dir(folder.path());
        let reply = as_cold(&cached(builder), request(file));
        assert_eq!(reply.prompt_ids.iter().position(|&id| id == PAD), Some(62));
        (reply.stats.cached_tokens > 62, reply.stats.encoded_images)
    };
    let model = fixture("models/vision");
    assert_eq!(once(&model, "plain.png"), (false, 1));
    assert_eq!(once(&model, "plain.png"), (true, 0));
    assert_eq!(once(&model, "twin.png"), (false, 1));
    assert_eq!(once(other_tower.path(), "plain.png"), (false, 1));
}

#[test]
fn text_is_answered_while_the_tower_works_and_a_cancelled_image_is_given_up() {
    let engine = target(Backend::Cpu, GGUF).context(20_000).image_tokens(16_384).build().unwrap();
    // Its attention alone takes minutes, and it has to give up the one slot.
    let mut large = engine.stream(Request::chat([about(grey(4096), "?")])).unwrap();
    while !matches!(large.next().unwrap().unwrap(), Event::Prefill { done: 1.., .. }) {}
    assert_eq!(engine.generate(exactly(ask(STORY), 40)).unwrap().tokens.len(), 40);
    large.canceller().cancel();
    assert_eq!(large.wait().unwrap().stats.encoded_images, 0);
    assert_eq!(engine.generate(show("plain.png")).unwrap().stats.encoded_images, 1);
}

#[test]
fn a_reply_that_has_given_up_its_slot_for_the_tower_gets_the_same_bits() {
    for uses_cache in [true, false] {
        let engine = cached(target(Backend::Cpu, GGUF).context(4096).drafter("mtp"));
        let message = about(picture("plain.png"), "And ").with_image(grey(1200)).with_text("?");
        let request = exactly(Request::chat([message]), 8).cache(uses_cache);
        let seeing = engine.stream(request.clone().logits(true)).unwrap();
        engine.generate(exactly(ask(STORY), 4)).unwrap();
        assert_eq!(engine.status().active + engine.status().queued, 1, "the text has passed the image");
        assert_same(&collect(seeing), &plain(&engine, request), "after a pause");
    }
}

#[test]
fn a_processor_has_the_defaults_of_its_class_and_no_setting_is_passed_over() {
    let tokens_with = |processor: serde_json::Value| {
        let folder = folder_of(&["models/vision"]);
        std::fs::write(folder.path().join("preprocessor_config.json"), processor.to_string()).unwrap();
        let engine = on(Backend::Cpu, Engine::builder(folder.path())).build().unwrap();
        let ids = engine.tokenize(&Request::chat([about(grey(2000), "?")])).map_err(|error| error.to_string())?;
        Ok::<_, String>(ids.into_iter().filter(|&id| id == PAD).count())
    };
    assert_eq!(tokens_with(json!({})), Ok(31 * 31));
    assert_eq!(tokens_with(json!({"size": {"shortest_edge": 1024, "longest_edge": 9000}})), Ok(4));
    assert!(tokens_with(json!({"resample": 2})).unwrap_err().contains("resample"));
    assert!(tokens_with(json!({"rescale_factor": 0.0078})).unwrap_err().contains("rescale_factor"));
}

#[test]
fn the_limit_on_tokens_scales_an_image_down() {
    let count = |builder: EngineBuilder| {
        let ids = builder.build().unwrap().tokenize(&Request::chat([about(grey(3000), "?")])).unwrap();
        ids.into_iter().filter(|&id| id == PAD).count()
    };
    let gguf = || target(Backend::Cpu, GGUF);
    assert_eq!([gguf(), gguf().image_tokens(100), vision()].map(count), [4096, 100, 144]);
}

#[test]
fn a_tower_is_looked_for_when_the_first_image_comes() {
    let folder = tempfile::tempdir().unwrap();
    let (model, tower) = (folder.path().join("Tiny-BF16.gguf"), folder.path().join("mmproj-F16.gguf"));
    std::fs::copy(fixture(GGUF), &model).unwrap();
    let engine = on(Backend::Cpu, Engine::builder(&model)).build().unwrap();
    let lack = engine.generate(show("plain.png")).unwrap_err();
    assert!(!engine.sees_images() && lack.kind() == ErrorKind::Unsupported && lack.to_string().contains("--mmproj"));

    std::fs::write(&tower, &std::fs::read(fixture(MMPROJ)).unwrap()[..50_000]).unwrap();
    // A damaged tower is not passed over for one that may be another model's.
    std::fs::copy(fixture(MMPROJ), folder.path().join("mmproj-Q8_0.gguf")).unwrap();
    let damage = engine.generate(show("plain.png")).unwrap_err().to_string();
    assert!(damage.contains("mmproj-F16.gguf") && damage.contains("truncated"), "{damage}");

    std::fs::copy(fixture(MMPROJ), &tower).unwrap();
    assert!(engine.sees_images());
    let named = vision().mmproj(fixture(MMPROJ)).build().unwrap();
    assert_eq!(engine.generate(show("plain.png")).unwrap().tokens, named.generate(show("plain.png")).unwrap().tokens);
}

#[test]
fn a_written_file_takes_the_tower_of_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    let (path, original) = (folder.path().join("moe.gguf"), fixture("models/vision-moe"));
    Engine::builder(&original).write_gguf(&path).unwrap();
    let engine = on(Backend::Cpu, Engine::builder(path)).mmproj(original).build().unwrap();
    let case = &expected_pictures("vision-moe").0["cases"]["several"];
    let (request, tokens) = (Request::chat(chat_of(case)), ids(&case["tokens"]));
    assert_eq!(engine.generate(exactly(request, tokens.len())).unwrap().tokens, tokens);
}

#[test]
fn what_cannot_work_is_refused_with_the_cause_and_the_engine_goes_on() {
    let refusals = [
        (target(Backend::Cpu, "models/llama").mmproj(fixture(MMPROJ)), "only Qwen3.5"),
        (target(Backend::Cpu, "pair/target").mmproj(fixture(MMPROJ)), "a model of width 32"),
        (vision().mmproj(fixture(GGUF)), "no mmproj file"),
        (vision().mmproj(fixture("models/llama")), "has none"),
        (vision().mmproj("nowhere.gguf"), "nowhere.gguf: there is no such file"),
        (vision().image_tokens(15), "from 16 to 16384"),
    ];
    for (builder, cause) in refusals {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let engine = vision().context(100).build().unwrap();
    assert_eq!(engine.generate(show("wide.png")).unwrap_err().kind(), ErrorKind::TooLong);
    let cut = Image::from_bytes(&std::fs::read(fixture("pictures/tall.png")).unwrap()[..400]).unwrap();
    assert_eq!(engine.generate(Request::chat([about(cut, "?")])).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(engine.generate(show("tall.png")).unwrap().tokens.len(), 12);
}
