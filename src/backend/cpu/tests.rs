use std::hash::{DefaultHasher, Hasher};

use super::*;
use crate::ErrorKind;
use crate::backend::check::{CHECKS, Depth, conformance_tests};
use crate::backend::{
    Activations, Attention, DeltaState, HeadTransform, KvCache, KvFormat, PAGE, Segment, StoreKv, SwiGlu,
};
use crate::weights::DeltaShape;

/// With `isa` if the processor has it, and else with its best path.
fn backend(isa: Isa, threads: usize) -> CpuBackend {
    let isa = Isa::available().contains(&isa).then_some(isa);
    CpuBackend::new(&Options { threads: Some(threads), isa }).unwrap()
}

mod avx512_or_best {
    super::conformance_tests!(super::backend(super::Isa::Avx512Vnni, 9));
}

mod avx2_or_best {
    super::conformance_tests!(super::backend(super::Isa::Avx2, 2));
}

mod portable {
    super::conformance_tests!(super::backend(super::Isa::Portable, 1));
}

/// Hashes everything that is read back, with all NaNs alike.
struct Hashing(CpuBackend, DefaultHasher);

impl Backend for Hashing {
    fn execute(&mut self, pass: &Pass, results: &mut Results) -> Result<()> {
        self.0.execute(pass, results)?;
        results.words.iter().for_each(|&word| self.1.write_u32(if f32::from_bits(word).is_nan() { !0 } else { word }));
        Ok(())
    }

    fn capabilities(&self) -> &Capabilities {
        self.0.capabilities()
    }

    fn weight_bytes(&self, shape: WeightShape) -> u64 {
        self.0.weight_bytes(shape)
    }

    fn workspace_bytes(&self, pass: &Pass) -> u64 {
        self.0.workspace_bytes(pass)
    }

    fn load(&mut self, stack: &[Matrix]) -> Result<Weights> {
        self.0.load(stack)
    }

    fn alloc(&mut self, label: &str, parts: usize, part_bytes: usize) -> Result<Buffer> {
        self.0.alloc(label, parts, part_bytes)
    }

    fn prepare(&mut self, pass: &Pass) -> Result<()> {
        self.0.prepare(pass)
    }

    fn counters(&self) -> Counters {
        self.0.counters()
    }

    fn profile(&mut self, on: bool) -> Vec<KernelTime> {
        self.0.profile(on)
    }

    fn measure_bandwidth(&mut self) -> Result<f64> {
        self.0.measure_bandwidth()
    }
}

#[test]
fn neither_the_thread_count_nor_the_x86_path_changes_a_bit() {
    for check in CHECKS {
        let [first, second] = [backend(Isa::Avx512Vnni, 1), backend(Isa::Avx2, 7)].map(|backend| {
            let mut hashing = Hashing(backend, DefaultHasher::new());
            (check.run)(&mut hashing, Depth::Quick).unwrap();
            hashing.1.finish()
        });
        assert_eq!(first, second, "{}", check.name);
    }
}

fn failure(backend: &mut CpuBackend, mut pass: Pass, op: Op) -> String {
    pass.push(op);
    let error = backend.execute(&pass, &mut Results::default()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Internal);
    error.to_string()
}

#[test]
fn bad_handles_and_sizes_are_errors() {
    let backend = &mut backend(Isa::Portable, 2);
    let [a, b] = ["a", "b"].map(|label| backend.alloc(label, 1, 256).unwrap());
    let swiglu = |up, rows, values| {
        Op::SwiGlu(SwiGlu { gate: a, up, rows, width: 32, output: Activations { values, quantized: None } })
    };
    for (op, message) in [
        (swiglu(Buffer(9), 2, b), "swiglu: there is no buffer 9"),
        (swiglu(a, 3, b), "swiglu: a holds 1 x 64 words, and an operation needs 1 x 96"),
        (swiglu(b, 2, b), "swiglu: an operation writes b and also uses it for something else"),
        (Op::Read { buffer: a, part: 1, offset: 0, len: 1 }, "a holds 1 x 64 words, and an operation needs 2 x 1"),
        (Op::Copy { buffer: a, from: 0, to: 60, len: 5 }, "a holds 1 x 64 words, and an operation needs 1 x 65"),
    ] {
        assert_eq!(failure(backend, Pass::default(), op), message);
    }
}

#[test]
fn segments_that_share_a_state_are_refused() {
    let backend = &mut backend(Isa::Portable, 2);
    let [matrices, windows, record] = [(); 3].map(|()| backend.alloc("state", 1, 1 << 16).unwrap());
    let shape = DeltaShape { key_heads: 1, value_heads: 1, head_dim: 32, tiled_heads: false };
    let mut pass = Pass::default();
    let batch = pass.add_segments([0, 1].map(|row| Segment { rows: 1, record: Some(row), ..Segment::default() }));
    let op = Op::DeltaReplay { state: DeltaState { shape, matrices, windows, record }, batch };
    assert_eq!(failure(backend, pass, op), "delta replay: two segments share a state or a record");
}

#[test]
fn prepared_attention_allocates_nothing_and_stays_within_its_pages() {
    const PAGES: usize = 40;
    let backend = &mut backend(Isa::Avx2, 4);
    let [keys, values, input, output] = [(); 4].map(|()| backend.alloc("buffer", 1, PAGES * PAGE * 64).unwrap());
    let cache = KvCache { keys, values, format: KvFormat::F16, kv_heads: 1, head_dim: 32, max_positions: PAGES * PAGE };
    let transform = HeadTransform { norm: None, eps: 0.0, rotation: input, pairs: 0, adjacent_pairs: false };
    let output = Activations { values: output, quantized: None };
    let pass = |position: usize, rows: u32, first_page: u32| {
        let mut pass = Pass::default();
        let pages = pass.add_words(first_page..first_page + PAGES as u32);
        let batch = pass.add_segments([Segment { rows, position: position as u32, pages, ..Segment::default() }]);
        let (heads, gated, causal, window) = (3, false, true, None);
        pass.push(Op::StoreKv(StoreKv { keys: input, values: input, transform, cache, batch }));
        pass.push(Op::Attention(Attention {
            queries: input,
            heads,
            gated,
            transform,
            cache,
            causal,
            window,
            batch,
            output,
        }));
        pass
    };
    let unprepared = backend.counters();
    backend.prepare(&pass(0, 64, 0)).unwrap();
    let prepared = backend.counters();
    assert_eq!(prepared.allocated_bytes - unprepared.allocated_bytes, backend.workspace_bytes(&pass(0, 64, 0)));
    backend.execute(&pass(PAGES * PAGE - 16, 16, 0), &mut Results::default()).unwrap();
    assert_eq!(backend.counters().allocations, prepared.allocations);
    for outside in [pass(PAGES * PAGE - 15, 16, 0), pass(PAGES * PAGE - 16, 16, 1)] {
        assert!(failure(backend, outside, Op::Mark).ends_with("have no pages in the cache"));
    }
}

#[test]
fn impossible_requests_have_their_own_kinds() {
    let no_threads = CpuBackend::new(&Options { threads: Some(0), isa: None });
    assert_eq!(no_threads.err().unwrap().kind(), ErrorKind::InvalidInput);
    for (parts, bytes) in [(1, usize::MAX / 4), (1, usize::MAX), (usize::MAX, 4096)] {
        assert_eq!(backend(Isa::Portable, 1).alloc("cache", parts, bytes).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}

#[test]
fn the_vector_exponential_keeps_its_promises() {
    for path in Isa::available().into_iter().filter_map(Path::new) {
        let exp = |x: f32| vectorized!(path, |s| s.exp(s.splat(x)).to_array()[0]);
        for x in (-8700..8800).map(|step| step as f32 / 100.0) {
            let error = (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs();
            assert!(error < 2.0 * f64::from(f32::EPSILON), "exp({x}) is off by {error}");
        }
        assert_eq!([f32::NEG_INFINITY, -87.8, 0.0, 100.0].map(exp), [0.0, 0.0, 1.0, f32::INFINITY]);
        assert!(exp(f32::NAN).is_nan());
    }
}
