//! The workgroups that the published shapes start on the device at hand, for `cargo xtask compilers`.

use super::attention::{record, workgroups};
use super::*;
use crate::backend::vulkan::kernel::{Kernel, Variant};
use crate::backend::vulkan::probe::Probe;
use crate::backend::vulkan::schedule::Schedule;
use crate::backend::vulkan::tuning::{BLOCK_ROWS, Task, Tuning};
use crate::backend::{Norm, Op, Segment, SwiGlu};
use crate::weights::DeltaShape;

/// The (outputs, inputs) of Qwen3.5's matrices of over 4M weights, short of the output matrix.
const SHAPES_4B: [(usize, usize); 5] = [(8192, 2560), (4096, 2560), (2560, 4096), (9216, 2560), (2560, 9216)];
const SHAPES_27B: [(usize, usize); 7] =
    [(10240, 5120), (6144, 5120), (12288, 5120), (1024, 5120), (5120, 6144), (17408, 5120), (5120, 17408)];
const ROWS: [usize; 6] = [1, 2, 4, 8, 16, 512];
/// The name, the hidden and the FFN's width, and the heads of attention and of the delta net.
const MODELS: [(&str, usize, usize, usize, usize); 2] = [("4B", 2560, 9216, 16, 32), ("27B", 5120, 17408, 24, 48)];

pub fn shape(dtype: DType, (rows, cols): (usize, usize)) -> WeightShape {
    WeightShape { dtype, rows, cols, experts: 1 }
}

/// Prints them all, and returns the targets that are missed.
pub fn missed_workgroups() -> Vec<String> {
    let (mut backend, mut missed) = (VulkanBackend::new(&Options::default()).unwrap(), Vec::new());
    let tuning = &backend.runtime.tuning;
    println!("\n| Q4_K | Workgroups at {ROWS:?} rows, before timing | The most that are timed | Lanes busy |");
    println!("|---|---|---|---|");
    for size in SHAPES_4B.into_iter().chain(SHAPES_27B) {
        let (shape, layout) = (shape(DType::Q4_K, size), Layout::new(DType::Q4_K, size.1));
        let busy = 100 * shape.cols / (layout.segments() * layout.segment_steps() * layout.step_cols());
        let is_gate = MODELS.iter().any(|&(_, hidden, ffn, ..)| size == (ffn, hidden));
        for gated in [false].into_iter().chain(is_gate.then_some(true)) {
            let all = ROWS.map(|rows| of_candidates(tuning, shape, rows, gated));
            let (first, most) = (all.each_ref().map(|all| all[0]), all.map(|all| all.into_iter().max().unwrap()));
            let name = format!("{} x {}{}", shape.rows, shape.cols, if gated { ", gated" } else { "" });
            println!("| {name} | {first:?} | {most:?} | {busy}% |");
            if busy < 95 || SHAPES_4B.contains(&size) && (first[0] < 256 || most.iter().any(|&count| count < 256)) {
                missed.push(format!("{name}: 256 workgroups, and 95% of the lanes busy"));
            }
        }
    }

    println!("\n| Up to 1,024 keys | A layer's other dispatches, and their workgroups |\n|---|---|");
    for (name, hidden, ffn, heads, value_heads) in MODELS {
        for rows in [1, 16, 512] {
            let attention = record(&mut backend, heads, &[(rows, 1024 - rows)]);
            let others = other_kernels(&mut backend, rows, [hidden, ffn], value_heads).unwrap();
            let dispatches = attention.dispatches().chain(others.dispatches());
            let counts = dispatches.map(|one| format!("{}: {}", one.variant, one.parameters[1] - one.parameters[0]));
            println!("| {name}, {rows} rows | {} |", Vec::from_iter(counts).join("; "));
            if workgroups(&attention).1 < 64 {
                missed.push(format!("{name}: 64 workgroups of attention at {rows} rows"));
            }
        }
    }
    missed
}

/// A gated product that runs apart counts with the most that one of its two products can start.
fn of_candidates(tuning: &Tuning, shape: WeightShape, rows: usize, gated: bool) -> Vec<usize> {
    let is_fused = gated && rows <= BLOCK_ROWS;
    let task = if is_fused { Task::gated(shape, rows) } else { Task::product(shape, rows, false) };
    let started = |variant: Variant| match variant.kernel {
        Kernel::SwiGlu => of_candidates(tuning, shape, rows, false).into_iter().max().unwrap(),
        _ => shape.rows.div_ceil(variant.outputs()) * rows.div_ceil(variant.width),
    };
    tuning.candidates(task).into_iter().map(started).collect()
}

/// A norm, the delta net and a SwiGLU on its own, recorded but not run.
fn other_kernels(
    backend: &mut VulkanBackend,
    rows: usize,
    [hidden, ffn]: [usize; 2],
    value_heads: usize,
) -> Result<Schedule> {
    let mut probe = Probe::new(&mut backend.runtime);
    let (input, output) = (probe.buffer(rows * ffn)?, probe.activations(rows, ffn)?);
    let shape = DeltaShape { key_heads: 16, value_heads, head_dim: 128, tiled_heads: true };
    let delta_net = probe.delta_net(shape, &[Segment { rows: rows as u32, position: 1, ..Segment::default() }])?;
    probe.pass.ops.extend([
        Op::Norm(Norm { input, gather: None, weight: None, eps: 0.0, rows, width: hidden, output }),
        Op::DeltaNet(delta_net),
        Op::SwiGlu(SwiGlu { gate: input, up: input, rows, width: ffn, output }),
    ]);
    let lowered = probe.runtime.lower(&probe.pass)?;
    lowered.fault.map_or(Ok(lowered.schedule), Err)
}
