//! A drafter that nobody has named gives way to the target.

use std::sync::Arc;

use super::*;
use crate::DraftSource;
use crate::backend::vulkan::{Fault, Faults, Limits};

#[test]
fn it_takes_neither_the_targets_memory_nor_its_context() {
    let plan = |source, heap_size| {
        let mut builder = diagnostics::grown("4b", None).backend(Backend::Vulkan).draft_source(source);
        builder.vulkan.limits = Limits { heap_size, ..Limits::default() };
        builder.plan().unwrap()
    };
    let notes = [3_600_000_000, 4_800_000_000, 9_000_000_000].map(|heap_size| {
        let (alone, found) = (plan(DraftSource::None, heap_size), plan(DraftSource::OnDisk, heap_size));
        assert!(found.fits() && found.context == alone.context, "{found}\n{alone}");
        found.notes.into_iter().find(|note| note.contains("drafting with")).unwrap()
    });
    assert!(notes[..2].iter().all(|note| note.ends_with("it does not fit beside the model")), "{notes:?}");
    assert!(notes[2].starts_with("drafting with"), "{notes:?}");
}

#[test]
fn a_load_that_fails_with_it_is_done_again_without() {
    let build = |source| {
        let mut builder = Engine::demo().backend(Backend::Vulkan).context(64).draft_source(source);
        builder.vulkan.fault = Some(Arc::new(Faults::new(3, Fault::Timeout)));
        builder.build()
    };
    assert!(build(DraftSource::Copy).is_err());
    let engine = build(DraftSource::OnDisk).unwrap();
    assert_eq!(engine.info().drafter.as_deref(), Some("copy"));
    assert!(engine.info().notes.concat().contains("the load failed with"), "{:?}", engine.info().notes);
}
