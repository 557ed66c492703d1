//! The tower's output, and the drafters' logits after images, against their references.

#[path = "../../../fixtures/pictures.rs"]
mod pictures;

use std::sync::Arc;

use self::pictures::{chat_of, expected_pictures, picture};
use super::drafter::{assert_worst_row_is_within_the_limit, logits_of_drafts, row_errors};
use super::*;
use crate::model::Embeddings;
use crate::{DrafterType, Image, Message, Request};

/// Takes the request's prompt in, and hands its sequence and its images' embeddings to `task`.
fn after_prompt<T: Send + 'static>(
    engine: &Engine,
    request: Request,
    task: impl FnOnce(&mut Decoder, &mut Sequence, Vec<Arc<Embeddings>>) -> crate::Result<T> + Send + 'static,
) -> T {
    let prepared = engine.preparer().prepare(request).unwrap();
    let (mut prompt, mut viewing) = (prepared.ids, prepared.viewing.unwrap());
    let read = move |decoder: &mut Decoder| {
        decoder.model.poison_memory();
        let (images, limit) = (viewing.name_rows(&mut prompt), prompt.len() + 1);
        let mut embeddings = vec![None; images.all.len()];
        let mut sequence = decoder.open(0, (prompt, images), limit, (drafts(4), Sampling::default()), &cached());
        while !sequence.is_decoding() {
            viewing.supply(&mut sequence, None, 0)?;
            for (seen, image) in embeddings.iter_mut().zip(&sequence.state.images.all) {
                *seen = seen.take().or(image.embeddings.clone());
            }
            let rows_left = sequence.prompt_len - sequence.state.position();
            sequence.prefill_rows = rows_left.min(sequence.state.rows_at_hand()).min(100);
            match sequence.prefill_rows {
                0 => std::thread::yield_now(),
                _ => drop(round(decoder, std::slice::from_mut(&mut sequence))),
            }
        }
        let result = task(decoder, &mut sequence, embeddings.into_iter().map(Option::unwrap).collect());
        decoder.close(sequence);
        result
    };
    engine.with_decoder(read).unwrap()
}

fn the_tower_gives_the_rows_of_transformers(backend: Backend) {
    for model in ["vision", "vision-moe"] {
        let (engine, (expected, tensors)) =
            (builder(backend, &format!("models/{model}")).build().unwrap(), expected_pictures(model));
        for (file, stated) in expected["pictures"].as_object().unwrap() {
            let request = Request::chat([Message::user("").with_image(picture(file))]);
            let (grid, rows) = after_prompt(&engine, request, |_, sequence, embeddings| {
                Ok((sequence.state.images.all[0].grid, embeddings[0].target.clone()))
            });
            assert_eq!(stated["grid"], serde_json::json!([1, 2 * grid.rows, 2 * grid.cols]), "{file}");
            let step = expected["tower_step"].as_u64().unwrap() as usize;
            let sample: Vec<f32> = rows.chunks(rows.len() / grid.tokens()).step_by(step).flatten().copied().collect();
            let errors = row_errors(&sample, &tensors, &format!("tower.{}", file.trim_end_matches(".png")));
            assert_worst_row_is_within_the_limit(errors, &format!("{file} in {model} on {backend}"));
        }
    }
}

fn drafters_give_their_authors_logits(backend: Backend) {
    let blind = tempfile::tempdir().unwrap();
    for file in fixture("models/vision-small").read_dir().unwrap().flatten() {
        let bytes = std::fs::read(file.path()).unwrap();
        let renamed = |text: String| text.replace("\"vision_config\"", "\"unused\"").into_bytes();
        let bytes = String::from_utf8(bytes).map_or_else(|error| error.into_bytes(), renamed);
        std::fs::write(blind.path().join(file.file_name()), bytes).unwrap();
    }
    let (expected, tensors) = expected_pictures("vision");
    for (name, drafter, depths, rows) in [
        ("mtp", "mtp".into(), vec![1, 2, 3, 4], 1),
        ("vision-dflash", fixture("models/vision-dflash"), vec![4], 4),
        ("vision-small", fixture("models/vision-small"), vec![1, 2, 3, 4], 1),
        ("vision-small-blind", blind.path().into(), vec![1, 2, 3, 4], 1),
    ] {
        let engine = builder(backend, "models/vision").drafter(drafter).drafter_type(DrafterType::File);
        let (engine, mut logits) = (engine.build().unwrap(), Vec::new());
        // A recurrent drafter takes its anchor in once, so each depth gets a sequence of its own.
        for depth in depths {
            let request = Request::chat(chat_of(&expected["cases"]["several"]));
            let draft = move |decoder: &mut Decoder, it: &mut Sequence, _| logits_of_drafts(decoder, it, depth, rows);
            logits.extend(after_prompt(&engine, request, draft));
        }
        let errors = row_errors(&logits, &tensors, &format!("several.{name}.first_logits"));
        assert_worst_row_is_within_the_limit(errors, &format!("{name} on {backend}"));
    }
}

#[test]
fn the_tower_on_the_cpu() {
    the_tower_gives_the_rows_of_transformers(Backend::Cpu);
}

#[test]
fn the_tower_on_vulkan() {
    the_tower_gives_the_rows_of_transformers(Backend::Vulkan);
}

#[test]
fn drafters_on_the_cpu() {
    drafters_give_their_authors_logits(Backend::Cpu);
}

#[test]
#[ignore = "slow on lavapipe: run `scripts/test drivers` when kernels change"]
fn drafters_on_vulkan() {
    drafters_give_their_authors_logits(Backend::Vulkan);
}
