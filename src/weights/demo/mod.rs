//! The small trained pair that is built in, as it is or grown to a published size.

mod grow;

pub(super) use self::grow::{grown_drafter, grown_target};
use super::files::Folder;
use super::{Bytes, DrafterWeights, TargetWeights, huggingface};
use crate::error::Result;

type Files = [(&'static str, &'static [u8])];

macro_rules! embed {
    ($folder:literal: $($file:literal),+) => {
        &[$(($file, include_bytes!(concat!("../../../fixtures/pair/", $folder, "/", $file)))),+]
    };
}

pub(super) static TARGET: &Files = embed!("target":
    "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "generation_config.json",
    "chat_template.jinja"
);
pub(super) static DRAFTER: &Files = embed!("dflash": "config.json", "model.safetensors");

fn folder(files: &Files) -> Folder<'static> {
    Folder::Memory(files.iter().map(|&(name, bytes)| (name, Bytes::embedded(bytes))).collect())
}

/// Opens the pair's two halves. Code that takes this as a value does not refer to their weights, so the linker drops
/// those from a program that never asks for [`PAIR`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pair {
    pub(super) target: fn() -> Result<TargetWeights>,
    pub(super) drafter: fn() -> Result<DrafterWeights>,
}

pub(super) const PAIR: Pair = Pair { target, drafter };

fn target() -> Result<TargetWeights> {
    huggingface::open(&folder(TARGET), None, "demo".into())?.target()
}

fn drafter() -> Result<DrafterWeights> {
    huggingface::open(&folder(DRAFTER), None, "demo-dflash".into())?.drafter()
}
