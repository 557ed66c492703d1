//! Layers and FFNs on other machines, where a [`worker`](crate::worker) runs them.
//!
//! On equal hardware, the reply has the bits that it has on one machine.

pub(crate) mod backend;
pub(crate) mod link;
pub(crate) mod protocol;
mod share;

pub use share::Remote;
pub(crate) use share::attach;
