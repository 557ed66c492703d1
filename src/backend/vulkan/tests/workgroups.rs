//! The workgroups that the published shapes start on the device at hand, for `cargo xtask compilers`.

use std::collections::BTreeSet;

use super::attention::{record_heads, started, workgroups};
use super::*;
use crate::backend::vulkan::kernel::{Kernel, Variant};
use crate::backend::vulkan::probe::Probe;
use crate::backend::vulkan::schedule::Schedule;
use crate::backend::vulkan::tuning::{BLOCK_ROWS, Task, Tuning};
use crate::backend::{
    Combine, ExpertMatMul, HeadTransform, KvCache, KvFormat, MatMul, Norm, Op, PAGE, Route, Routing, Segment, StoreKv,
    SwiGlu,
};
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

/// The (outputs, inputs) of a model's dense matrices. A router goes with the experts.
fn matrices([hidden, ffn, heads, kv_heads, value_heads]: [usize; 5]) -> BTreeSet<(usize, usize)> {
    let (values, queries) = (128 * value_heads, 256 * heads);
    let from_hidden =
        [4096 + values, values, value_heads, 2 * queries, 256 * kv_heads, ffn, 248_320].map(|rows| (rows, hidden));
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
    for (name, sizes @ [_, _, heads, kv_heads, _]) in MODELS {
        for rows in [1, 16, 512] {
            let attention = record_heads(&mut backend, [heads, kv_heads], &[(rows, 1024 - rows)]);
            let others = other_kernels(&mut backend, rows, sizes).unwrap();
            println!("| {name}, {rows} rows | {}; {} |", listed(&attention), listed(&others));
            // One for each page of each KV head, which makes 64 from 4B to 27B.
            let least = 1024 / PAGE * kv_heads;
            if (workgroups(&attention).1 as usize) < least {
                missed.push(format!("{name}: {least} workgroups of attention at {rows} rows"));
            }
        }
    }
    for rows in [1, 16, 512] {
        println!("| 35B-A3B's experts, {rows} rows | {} |", listed(&experts(&mut backend, rows).unwrap()));
    }
    missed
}

fn listed(schedule: &Schedule) -> String {
    let counts = schedule.dispatches().map(|one| format!("{}: {}", one.variant, started(one)));
    Vec::from_iter(counts).join("; ")
}

/// A gated product that runs apart counts with the most that one of its two products can start.
fn of_candidates(tuning: &Tuning, shape: WeightShape, rows: usize, gated: bool) -> Vec<usize> {
    let is_fused = gated && rows <= BLOCK_ROWS;
    let task = if is_fused { Task::gated(shape, rows) } else { Task::product(shape, rows, false) };
    let count = |variant: Variant| match variant.kernel {
        Kernel::SwiGlu => of_candidates(tuning, shape, rows, false).into_iter().max().unwrap(),
        _ => shape.rows.div_ceil(variant.outputs()) * rows.div_ceil(variant.width),
    };
    tuning.candidates(task).into_iter().map(count).collect()
}

/// A norm, the store of keys, the delta net and a SwiGLU on its own.
fn other_kernels(backend: &mut VulkanBackend, rows: usize, sizes: [usize; 5]) -> Result<Schedule> {
    let ([hidden, ffn, _, kv_heads, value_heads], mut probe) = (sizes, Probe::new(&mut backend.runtime));
    let (input, output) = (probe.buffer(rows * hidden.max(ffn))?, probe.activations(rows, hidden.max(ffn))?);
    let (format, head_dim) = (KvFormat::F16, 256);
    let keys = probe.runtime.alloc("test", kv_heads, format.page_words(head_dim))?;
    let cache = KvCache { keys, values: keys, format, kv_heads, head_dim, max_positions: 1024 };
    let transform = HeadTransform { norm: None, eps: 0.0, rotation: input, pairs: 0, adjacent_pairs: false };
    let pages = probe.pass.add_words([0; 1024 / PAGE]);
    let segment = Segment { rows: rows as u32, position: 1, pages, ..Segment::default() };
    let batch = probe.pass.add_segments([segment]);
    let shape = DeltaShape { key_heads: 16, value_heads, head_dim: 128, tiled_heads: true };
    let delta_net = probe.delta_net(shape, &[segment])?;
    probe.pass.ops.extend([
        Op::Norm(Norm { input, gather: None, weight: None, eps: 0.0, rows, width: hidden, output }),
        Op::StoreKv(StoreKv { keys: input, values: input, transform, cache, batch }),
        Op::DeltaNet(delta_net),
        Op::SwiGlu(SwiGlu { gate: input, up: input, rows, width: ffn, output }),
    ]);
    recorded(probe)
}

/// From the router to the sum, with one of the two products into the experts.
fn experts(backend: &mut VulkanBackend, rows: usize) -> Result<Schedule> {
    let (mut probe, [hidden, width, experts, chosen]) = (Probe::new(&mut backend.runtime), [2048, 512, 256, 8]);
    let (input, output) = (probe.activations(rows * chosen, hidden)?, probe.buffer(rows * chosen * hidden)?);
    let routing = Routing { buffer: probe.buffer(Routing::words(rows, experts, chosen))?, rows, experts, chosen };
    let router = probe.weights(shape(DType::F32, (experts, hidden)))?;
    let [up, down] = [(width, hidden), (hidden, width)].map(|size| WeightShape { experts, ..shape(DType::Q4_K, size) });
    let (up, down) = (probe.weights(up)?, probe.weights(down)?);
    probe.pass.ops.extend([
        Op::MatMul(MatMul { weights: router, input, rows, accumulate: false, output }),
        Op::Route(Route { logits: output, routing }),
        Op::ExpertMatMul(ExpertMatMul { weights: up, input, input_per_choice: false, routing, output }),
        Op::SwiGlu(SwiGlu { gate: output, up: output, rows: rows * chosen, width, output: input }),
        Op::ExpertMatMul(ExpertMatMul { weights: down, input, input_per_choice: true, routing, output }),
        Op::Combine(Combine { routed: output, routing, shared: None, width: hidden, output: input.values }),
    ]);
    recorded(probe)
}

/// Nothing is run.
fn recorded(probe: Probe) -> Result<Schedule> {
    let lowered = probe.runtime.lower(&probe.pass)?;
    lowered.fault.map_or(Ok(lowered.schedule), Err)
}
