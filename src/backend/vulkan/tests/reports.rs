//! Tables for people. They are tests only in order to reach the backend's insides.

use std::time::Instant;

use super::network::matrix;
use super::*;
use crate::backend::{Activations, MatMul, Norm, Op};

#[test]
#[ignore = "a benchmark"]
fn speed_by_type() {
    const EDGE: usize = 4096;
    const WIDTHS: [usize; 4] = [1, 4, 8, 16];
    let mut backend = VulkanBackend::new(&Options::default()).unwrap();
    let [source, values, quantized, output] = [(); 4].map(|()| backend.alloc("rows", 1, 4 * 16 * EDGE).unwrap());
    let (input, mut pass, mut results) =
        (Activations { values, quantized: Some(quantized) }, Pass::default(), Results::default());
    pass.write(source, (0..16 * EDGE as u32).map(|index| (crate::backend::mix(index) as i32 as f32).to_bits()));
    pass.push(Op::Norm(Norm {
        input: source,
        gather: None,
        weight: None,
        eps: 0.0,
        rows: 16,
        width: EDGE,
        output: input,
    }));
    backend.execute(&pass, &mut results).unwrap();

    let mut times =
        DType::ALL.map(|dtype| (backend.load(&[matrix(dtype, EDGE, EDGE, 0)]).unwrap(), [f64::MAX; WIDTHS.len()]));
    // The types take turns, so that a slow spell of the machine falls on all alike.
    for _ in 0..5 {
        for (index, rows) in WIDTHS.into_iter().enumerate() {
            for (weights, ms) in &mut times {
                pass.clear();
                pass.push(Op::MatMul(MatMul { weights: *weights, input, rows, accumulate: false, output }));
                let start = Instant::now();
                backend.execute(&pass, &mut results).unwrap();
                ms[index] = ms[index].min(start.elapsed().as_secs_f64() * 1e3);
            }
        }
    }

    println!("\n{}: ms for {EDGE} x {EDGE} weights at {WIDTHS:?} rows", backend.capabilities().name);
    let costs = |dtype: DType| [times[dtype as usize].1[0] / dtype.row_bytes(EDGE) as f64, times[dtype as usize].1[2]];
    for dtype in DType::ALL {
        let [per_byte, per_weight] = [0, 1].map(|index| costs(dtype)[index] / costs(DType::Q4_K)[index]);
        let (name, ms) = (format!("{dtype:?}"), times[dtype as usize].1);
        println!(
            "{name:7}{ms:7.2?}; of Q4_K's: {per_byte:.2} per byte at one row, {per_weight:.2} per weight at eight"
        );
    }
}
