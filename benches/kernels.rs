//! The time of one matrix product for each weight type, at one row and at eight.
//!
//!     cargo bench --bench kernels -- cpu
//!     cargo bench --bench kernels -- vulkan::one_row::Q4_K
//!
//! One row is bound by memory, so it counts bytes; eight are bound by arithmetic, so they count weights.

use divan::Bencher;
use divan::counter::{BytesCount, ItemsCount};
use redraft::diagnostics::MatMulBench;
use redraft::{Backend, Engine};

const WIDTH: usize = 4096;

fn main() {
    divan::main();
}

fn product(bencher: Bencher, backend: Backend, weight_type: &str, rows: usize) {
    // The CPU's matrix is larger than most caches. A software device would take too long over that.
    let outputs = if backend == Backend::Cpu { 32768 } else { 16384 };
    let builder = Engine::demo().backend(backend);
    let mut product = MatMulBench::new(&builder, weight_type, outputs, WIDTH, rows).expect("the matrix loads");
    let bencher = match rows {
        1 => bencher.counter(BytesCount::new(product.bytes)),
        _ => bencher.counter(ItemsCount::new(outputs * WIDTH)),
    };
    bencher.bench_local(|| product.run().expect("the product runs"));
}

macro_rules! benchmarks {
    ($name:ident, $backend:expr) => {
        #[divan::bench_group(sample_count = 7, sample_size = 1)]
        mod $name {
            use super::*;

            #[divan::bench(args = MatMulBench::types())]
            fn one_row(bencher: Bencher, weight_type: &str) {
                product(bencher, $backend, weight_type, 1);
            }

            #[divan::bench(args = MatMulBench::types())]
            fn eight_rows(bencher: Bencher, weight_type: &str) {
                product(bencher, $backend, weight_type, 8);
            }
        }
    };
}

benchmarks!(cpu, Backend::Cpu);
benchmarks!(vulkan, Backend::Vulkan);
