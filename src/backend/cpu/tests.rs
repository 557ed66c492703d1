use std::io::Write;

use super::*;
use crate::ErrorKind;
use crate::backend::check::conformance_tests;
use crate::backend::{
    Activations, Attention, DeltaState, HeadTransform, KvCache, KvFormat, MatMul, Norm, PAGE, Segment, StoreKv, SwiGlu,
};
use crate::weights::DeltaShape;

fn backend(isa: Isa, threads: usize) -> CpuBackend {
    CpuBackend::new(&Options { threads: Some(threads), isa: Some(isa) }).unwrap()
}

mod every_path {
    super::conformance_tests!(super::EveryPath::new());
}

/// The portable path on one thread, and beside it each path of this processor, on other numbers of threads. All run
/// every pass, and must read back the same bits.
struct EveryPath {
    portable: CpuBackend,
    others: Vec<CpuBackend>,
}

impl EveryPath {
    fn new() -> Self {
        let available = Isa::available();
        // Where there is no other path, the thread count is still put to the test.
        let others = available[..(available.len() - 1).max(1)].iter().zip([9, 2, 5, 3]);
        Self {
            portable: backend(Isa::Portable, 1),
            others: others.map(|(&isa, threads)| backend(isa, threads)).collect(),
        }
    }

    /// Each backend hands out the same handles, since it gets the same calls.
    fn on_all<T>(&mut self, mut call: impl FnMut(&mut CpuBackend) -> Result<T>) -> Result<T> {
        self.others.iter_mut().try_for_each(|other| call(other).map(drop))?;
        call(&mut self.portable)
    }
}

impl Backend for EveryPath {
    fn execute(&mut self, pass: &Pass, results: &mut Results) -> Result<()> {
        self.portable.execute(pass, results)?;
        let is_nan = |word: u32| f32::from_bits(word).is_nan();
        for other in &mut self.others {
            let mut theirs = Results::default();
            other.execute(pass, &mut theirs)?;
            assert_eq!(theirs.words.len(), results.words.len());
            for (index, (&got, &expected)) in theirs.words.iter().zip(&results.words).enumerate() {
                let name = &other.capabilities.name;
                // In 8-bit rows, such a path keeps a centring as two halves of the same total.
                let total = bytemuck::cast::<_, [i16; 2]>(got).map(i32::from).iter().sum::<i32>();
                let is_split = other.path.sums_in_16_bits() && total == expected as i32;
                assert!(
                    got == expected || is_split || is_nan(got) && is_nan(expected),
                    "{name}: word {index} is {got:#x}, not {expected:#x}"
                );
            }
        }
        Ok(())
    }

    fn capabilities(&self) -> &Capabilities {
        self.portable.capabilities()
    }

    fn weight_bytes(&self, shape: WeightShape) -> u64 {
        self.portable.weight_bytes(shape)
    }

    fn workspace_bytes(&self, pass: &Pass) -> u64 {
        self.portable.workspace_bytes(pass)
    }

    fn load(&mut self, stack: &[Matrix]) -> Result<Weights> {
        self.on_all(|backend| backend.load(stack))
    }

    fn alloc(&mut self, label: &str, parts: usize, part_bytes: usize) -> Result<Buffer> {
        self.on_all(|backend| backend.alloc(label, parts, part_bytes))
    }

    fn prepare(&mut self, pass: &Pass) -> Result<()> {
        self.on_all(|backend| backend.prepare(pass))
    }

    fn counters(&self) -> Counters {
        self.portable.counters()
    }

    fn profile(&mut self, on: bool) -> Vec<KernelTime> {
        self.portable.profile(on)
    }

    fn measure_bandwidth(&mut self) -> Result<f64> {
        self.portable.measure_bandwidth()
    }
}

#[test]
fn a_path_is_forced_by_its_word_or_refused() {
    for (word, isa) in ["avx512", "avx512bw", "avx-vnni", "AVX2", "neon", "portable"].into_iter().zip(Isa::ALL) {
        assert_eq!(Isa::from_word(word).unwrap(), isa);
        match CpuBackend::new(&Options { threads: Some(1), isa: Some(isa) }) {
            Ok(backend) => assert_eq!(backend.capabilities.name, format!("CPU ({isa}, 1 thread)")),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::NoDevice);
                // Past the test harness, which would hide it.
                writeln!(std::io::stderr(), "note: the path for {isa} is not tested: this processor lacks it").unwrap();
            }
        }
    }
    assert!(CpuBackend::new(&Options::default()).is_ok(), "REDRAFT_CPU names a path that this processor lacks");
    assert_eq!(Isa::from_word("").unwrap(), Isa::available()[0]);
    assert_eq!(
        Isa::from_word("sse").unwrap_err().to_string(),
        "REDRAFT_CPU holds \"sse\"; the known words are avx512, avx512bw, avx-vnni, avx2, neon, portable"
    );
}

/// Random inputs never come near the limits of sums in 16 bits.
#[test]
fn the_largest_codes_overflow_no_sum() {
    const ROWS: usize = 3;
    let backend = &mut EveryPath::new();
    let [source, values, quantized, output] = [(); 4].map(|()| backend.alloc("buffer", 1, 1 << 16).unwrap());
    let input = Activations { values, quantized: Some(quantized) };
    for dtype in DType::ALL.into_iter().filter(|dtype| dtype.is_integer()) {
        // Every byte of a row is the same, except that its factors are 1.
        let factors: &[usize] = match dtype {
            DType::Q4_1 | DType::Q5_1 | DType::Q4_K | DType::Q5_K => &[0, 2],
            DType::Q2_K => &[80, 82],
            DType::Q3_K => &[108],
            DType::Q6_K => &[208],
            DType::MXFP4 | DType::NVFP4 => &[],
            _ => &[0],
        };
        let (block_len, block_bytes) = dtype.block();
        let row = |byte: u8| {
            let mut block = vec![byte; block_bytes];
            factors.iter().for_each(|&at| block[at..at + 2].copy_from_slice(&half::f16::ONE.to_le_bytes()));
            match dtype {
                DType::Q6_K => block[192..208].fill(1),
                DType::MXFP4 => block[0] = 128,
                DType::NVFP4 => block[..4].fill(0x40),
                _ => {}
            }
            block.repeat(256 / block_len)
        };
        let data = [0x00, 0xff, 0x7f, 0x80].map(row).concat().into();
        let scales = vec![1.0; Matrix::scale_count(dtype, 4, 256)];
        let matrix = Matrix { name: "extremes".into(), dtype, rows: 4, cols: 256, data, scales };
        let weights = backend.load(std::slice::from_ref(&matrix)).unwrap();
        for (rows, x) in [(1, 127f32), (1, -127.0), (ROWS, 127.0), (ROWS, -127.0)] {
            let (mut pass, mut results) = (Pass::default(), Results::default());
            pass.write(source, vec![x.to_bits(); rows * 256]);
            pass.push(Op::Norm(Norm {
                input: source,
                gather: None,
                weight: None,
                eps: 0.0,
                rows,
                width: 256,
                output: input,
            }));
            pass.push(Op::MatMul(MatMul { weights, input, rows, accumulate: false, output }));
            pass.push(Op::Read { buffer: output, part: 0, offset: 0, len: rows * 4 });
            backend.execute(&pass, &mut results).unwrap();
            for (index, &word) in results.words.iter().enumerate() {
                let mut row = [0.0; 256];
                matrix.dequantize_row(index % 4, &mut row);
                approx::assert_relative_eq!(f32::from_bits(word), x * row.iter().sum::<f32>(), max_relative = 1e-6);
            }
        }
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
    let backend = &mut backend(Isa::available()[0], 4);
    let [keys, values, input, output] = [(); 4].map(|()| backend.alloc("buffer", 1, PAGES * PAGE * 64).unwrap());
    let cache = KvCache { keys, values, format: KvFormat::F16, kv_heads: 1, head_dim: 32, max_positions: PAGES * PAGE };
    let transform = HeadTransform { norm: None, eps: 0.0, rotation: input, pairs: 0, adjacent_pairs: false };
    let output = Activations { values: output, quantized: None };
    let pass = |position: usize, rows: u32, first_page: u32| {
        let mut pass = Pass::default();
        let pages = pass.add_words(first_page..first_page + PAGES as u32);
        let batch = pass.add_segments([Segment { rows, position: position as u32, pages, ..Segment::default() }]);
        pass.push(Op::StoreKv(StoreKv { keys: input, values: input, transform, cache, batch }));
        pass.push(Op::Attention(Attention::plain(input, 3, cache, batch, output)));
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
