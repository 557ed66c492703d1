//! The workgroups that the published shapes start on the device at hand, for `cargo xtask compilers`.

use std::collections::BTreeSet;

use super::attention::{record, workgroups};
use super::*;
use crate::backend::vulkan::kernel::{Kernel, Variant};
use crate::backend::vulkan::probe::Probe;
use crate::backend::vulkan::schedule::Schedule;
use crate::backend::vulkan::tuning::{BLOCK_ROWS, Task, Tuning};
use crate::backend::{ExpertMatMul, Norm, Op, Route, Routing, Segment, SwiGlu};
use crate::weights::DeltaShape;

const ROWS: [usize; 6] = [1, 2, 4, 8, 16, 512];
/// Qwen3.5's: the name, the hidden and the FFN's width, and the heads of queries, of keys and of the delta net.
const MODELS: [(&str, [usize; 5]); 5] = [
    ("0.8B", [1024, 3584, 8, 2, 16]),
    ("4B", [2560, 9216, 16, 4, 32]),
    ("9B", [4096, 12288, 16, 4, 32]),
    ("27B", [5120, 17408, 24, 4, 48]),
    ("35B-A3B", [2048, 512, 16, 2, 32]),
];

/// The (outputs, inputs) of a model's dense matrices, short of the delta net's two tiny ones and the router.
fn matrices([hidden, ffn, heads, kv_heads, value_heads]: [usize; 5]) -> BTreeSet<(usize, usize)> {
    let (values, queries) = (128 * value_heads, 256 * heads);
    let from_hidden = [4096 + values, values, 2 * queries, 256 * kv_heads, ffn, 248_320].map(|rows| (rows, hidden));
    from_hidden.into_iter().chain([values, queries, ffn].map(|cols| (hidden, cols))).collect()
}

pub fn shape(dtype: DType, (rows, cols): (usize, usize)) -> WeightShape {
    WeightShape { dtype, rows, cols, experts: 1 }
}

/// Prints them all, and returns the targets that are missed.
pub fn missed_workgroups() -> Vec<String> {
    let (mut backend, mut missed) = (VulkanBackend::new(&Options::default()).unwrap(), Vec::new());
    let tuning = &backend.runtime.tuning;
    println!("\n| Q4_K | Workgroups at {ROWS:?} rows, before timing | The most that are timed | Lanes busy |");
    println!("|---|---|---|---|");
    let all = MODELS.into_iter().flat_map(|model| matrices(model.1).into_iter().map(move |size| (model, size)));
    for ((model, [hidden, ffn, ..]), size) in all {
        let (shape, layout) = (shape(DType::Q4_K, size), Layout::new(DType::Q4_K, size.1));
        let busy = 100 * shape.cols / (layout.segments() * layout.segment_steps() * layout.step_cols());
        let (is_gate, is_bounded) = (size == (ffn, hidden), model == "4B" && shape.rows * shape.cols > 4_000_000);
        for gated in [false].into_iter().chain(is_gate.then_some(true)) {
            let all = ROWS.map(|rows| of_candidates(tuning, shape, rows, gated));
            let (first, most) = (all.each_ref().map(|all| all[0]), all.map(|all| all.into_iter().max().unwrap()));
            let name = format!("{model}, {} x {}{}", shape.rows, shape.cols, if gated { ", gated" } else { "" });
            println!("| {name} | {first:?} | {most:?} | {busy}% |");
            if busy < 95 || is_bounded && (first[0] < 256 || most.iter().any(|&count| count < 256)) {
                missed.push(format!("{name}: 256 workgroups, and 95% of the lanes busy"));
            }
        }
    }

    println!("\n| Up to 1,024 keys | A layer's other dispatches, and their workgroups |\n|---|---|");
    for (name, [hidden, ffn, heads, _, value_heads]) in MODELS.into_iter().filter(|(_, sizes)| sizes[3] == 4) {
        for rows in [1, 16, 512] {
            let attention = record(&mut backend, heads, &[(rows, 1024 - rows)]);
            let others = other_kernels(&mut backend, rows, [hidden, ffn], value_heads).unwrap();
            println!("| {name}, {rows} rows | {}; {} |", listed(&attention), listed(&others));
            if workgroups(&attention).1 < 64 {
                missed.push(format!("{name}: 64 workgroups of attention at {rows} rows"));
            }
        }
    }
    for rows in [1, 16, 512] {
        println!("| 35B-A3B's experts, {rows} rows | {} |", listed(&experts(&mut backend, rows).unwrap()));
    }
    missed
}

fn listed(schedule: &Schedule) -> String {
    let counts = schedule.dispatches().map(|one| format!("{}: {}", one.variant, one.parameters[1] - one.parameters[0]));
    Vec::from_iter(counts).join("; ")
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

/// A norm, the delta net and a SwiGLU on its own.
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
    recorded(probe)
}

/// The routing, and the products into and out of the experts.
fn experts(backend: &mut VulkanBackend, rows: usize) -> Result<Schedule> {
    let (mut probe, experts, chosen) = (Probe::new(&mut backend.runtime), 256, 8);
    let (input, output) = (probe.activations(rows * chosen, 2048)?, probe.buffer(rows * chosen * 2048)?);
    let routing = Routing { buffer: probe.buffer(Routing::words(rows, experts, chosen))?, rows, experts, chosen };
    probe.pass.push(Op::Route(Route { logits: input.values, routing }));
    for (size, input_per_choice) in [((512, 2048), false), ((2048, 512), true)] {
        let weights = probe.weights(WeightShape { experts, ..shape(DType::Q4_K, size) })?;
        probe.pass.push(Op::ExpertMatMul(ExpertMatMul { weights, input, input_per_choice, routing, output }));
    }
    recorded(probe)
}

/// Nothing is run.
fn recorded(probe: Probe) -> Result<Schedule> {
    let lowered = probe.runtime.lower(&probe.pass)?;
    lowered.fault.map_or(Ok(lowered.schedule), Err)
}
