//! What a GPU's compiler makes of the kernels. This is a test only in order to reach the backend's insides.

use std::collections::BTreeSet;

use super::attention::widest;
use super::*;
use crate::backend::KvFormat;
use crate::backend::vulkan::cache::Cache;
use crate::backend::vulkan::context::Context;
use crate::backend::vulkan::fusion::Fusion;
use crate::backend::vulkan::pipelines::Pipelines;
use crate::backend::vulkan::tuning::Tuning;

/// Every candidate for the commonest types, the likeliest for the others, and all other kernels.
fn variants(tuning: &Tuning) -> BTreeSet<Variant> {
    let mut all = BTreeSet::new();
    for dtype in DType::ALL {
        let shape = WeightShape { dtype, rows: 8192, cols: 4096, experts: 1 };
        let tasks = [(1, false), (16, false), (512, false), (1, true), (16, true), (512, true)];
        all.extend(tasks.map(|(rows, routed)| tuning.choose(Task::product(shape, rows, routed))));
        // Gated variants have the fewest registers to spare.
        all.extend(
            [1, 8, 16].into_iter().flat_map(|rows| tuning.candidates(Task::together(shape, rows, Fusion::Gated))),
        );
        all.insert(Variant::new(Kernel::Embed, &Layout::new(dtype, shape.cols).constants(), 1));
        if matches!(dtype, DType::Q4_K | DType::Q6_K) {
            let narrow = WeightShape { rows: 2560, ..shape };
            let [gated, joined] = [Fusion::Gated, Fusion::Joined].map(|fusion| Task::together(shape, 16, fusion));
            let widest = [Task::product(shape, 512, false), Task::product(narrow, 16, false), gated, joined];
            let experts = [(512, 2048), (2048, 512)].map(|(rows, cols)| WeightShape { rows, cols, ..shape });
            let widest = widest.into_iter().chain(experts.map(|shape| Task::product(shape, 512, true)));
            all.extend(widest.flat_map(Task::and_narrower).flat_map(|task| tuning.candidates(task)));
        }
    }
    for format in [KvFormat::F16, KvFormat::Q8_0] {
        let sizes = [(256, 4), (256, 6), (512, 8)].map(|(head_dim, ratio)| widest(format, head_dim, ratio));
        all.extend(sizes.into_iter().flat_map(Task::and_narrower).flat_map(|task| tuning.candidates(task)));
        for kernel in [Kernel::StoreKv, Kernel::MoveKv, Kernel::AttentionQueries, Kernel::AttentionFold] {
            all.extend([256, 512].map(|head_dim| Variant::by_head(kernel, format, head_dim)));
        }
    }
    all.extend([32, 64, 128].map(|head_dim| tuning.recurrence(head_dim)));
    let covered: Vec<Kernel> = all.iter().map(|variant| variant.kernel).collect();
    let is_left = |kernel: &&Kernel| {
        !covered.contains(kernel) && !["matmul", "ladder"].iter().any(|kind| kernel.name().starts_with(kind))
    };
    all.extend(Kernel::ALL.iter().filter(is_left).map(|&kernel| Variant::from(kernel)));
    all
}

/// An array that a compiler keeps in memory costs as much as a spill, and is counted apart from those.
const OUT_OF_REGISTERS: [&str; 4] = ["Spilled VGPRs", "Scratch size", "Spills to memory", "SLM size"];

#[test]
#[ignore = "needs a GPU's compiler: run `cargo xtask compilers`"]
fn no_kernel_spills() {
    let context =
        Context::new(&Options { gpu_tiles: true, retime: true, ..Options::default() }.with_environment().unwrap())
            .unwrap();
    let (device, mut pipelines) = (&context.adapter.device, Pipelines::new(&context, Cache::default()).unwrap());
    assert_eq!(
        context.features.fragments.is_none(),
        device.name.contains("NAVI21"),
        "only RDNA 2 lacks cooperative matrices"
    );
    let (all, mut spilling) = (variants(&Tuning::new(&context)), Vec::new());
    pipelines.make_all(all.iter().copied()).unwrap();
    println!("\n{} ({})", device.name, device.driver);
    for variant in all {
        let statistics = pipelines.statistics(variant);
        let line = format!("{variant} {:?}: {statistics:?}", &variant.constants[5..12]);
        println!("{line}");
        let spills = Vec::from_iter(statistics.iter().filter(|(name, _)| OUT_OF_REGISTERS.contains(&name.as_str())));
        assert_eq!(spills.len(), 2, "{line}");
        // Mesa's NVIDIA compiler keeps this tile's 64 outputs in memory, and spills more if made to hold them.
        let allowed = |name| {
            if (variant.kernel, variant.width, name) == (Kernel::AttentionChunks, 16, "SLM size") { 256 } else { 0 }
        };
        spilling.extend(spills.iter().any(|(name, count)| *count > allowed(name.as_str())).then_some(line));
    }
    assert!(spilling.is_empty(), "{spilling:#?}");
}
