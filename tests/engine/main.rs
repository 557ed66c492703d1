//! The library as its users see it, on both backends. Vulkan runs under the validation layer.

mod api;
#[cfg(feature = "grammar")]
mod budgets;
mod cache;
mod cache_dir;
#[cfg(feature = "grammar")]
mod call_streams;
#[cfg(feature = "grammar")]
mod constraints;
mod custom;
mod drafters;
mod ending;
mod exactness;
mod families;
#[path = "../../fixtures/mod.rs"]
mod fixtures;
#[cfg(feature = "grammar")]
mod formats;
#[cfg(feature = "grammar")]
mod grammars;
#[cfg(feature = "images")]
mod images;
mod infill;
mod layers;
mod lookups;
mod memory;
mod published;
mod reference;
mod sampling;
mod serving;
mod slots;
#[cfg(feature = "remote")]
mod split;
mod support;
#[cfg(feature = "grammar")]
#[path = "../templates/mod.rs"]
mod templates;
#[cfg(feature = "grammar")]
mod tool_use;
mod trees;
mod turns;
mod vocabularies;
