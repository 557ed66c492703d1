//! Redraft's C interface. Options, requests and replies cross it as JSON, in the library's `serde` forms.
//!
//! `include/redraft.h` is made from this crate. It starts with the rules for pointers, which every caller must keep.

mod boundary;
mod engine;
mod error;
mod stream;
mod strings;
