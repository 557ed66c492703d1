use super::*;

/// A processor that lacks `isa` runs the checks on its best path.
fn backend(isa: Isa, threads: usize) -> CpuBackend {
    let isa = Isa::available().contains(&isa).then_some(isa);
    CpuBackend::new(&Options { threads: Some(threads), isa }).unwrap()
}

mod avx512_on_nine_threads {
    crate::backend::check::conformance_tests!(super::backend(super::Isa::Avx512Vnni, 9));
}

mod avx2_on_two_threads {
    crate::backend::check::conformance_tests!(super::backend(super::Isa::Avx2, 2));
}

mod portable_on_one_thread {
    crate::backend::check::conformance_tests!(super::backend(super::Isa::Portable, 1));
}
