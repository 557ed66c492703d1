//! All of these run under the validation layer.

use super::*;
use crate::backend::check::conformance_tests;

fn backend(options: Options) -> VulkanBackend {
    VulkanBackend::new(&Options { validate: true, ..options }).unwrap()
}

mod as_found {
    use super::*;
    conformance_tests!(backend(Options::default()));
}

mod gpu_tiles {
    use super::*;
    conformance_tests!(backend(Options { gpu_tiles: true, ..Options::default() }));
}
