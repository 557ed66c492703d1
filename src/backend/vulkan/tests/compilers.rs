//! What a GPU's compiler makes of the kernels. This is a test only in order to reach the backend's insides.

use std::collections::{BTreeSet, HashMap};

use ash::{khr, vk};

use super::assembly::InnerLoop;
use super::attention::widest;
use super::workgroups::{missed_workgroups, shape};
use super::*;
use crate::backend::KvFormat;
use crate::backend::vulkan::cache::Cache;
use crate::backend::vulkan::context::Context;
use crate::backend::vulkan::kernel::{Kernel, Reach, Variant};
use crate::backend::vulkan::pipelines::Pipelines;
use crate::backend::vulkan::tuning::{Task, Tuning};
use crate::weights::DeltaShape;

/// Every candidate for the commonest types, the likeliest for the others, and all other kernels.
fn variants(tuning: &Tuning) -> BTreeSet<Variant> {
    let mut all = BTreeSet::new();
    for dtype in DType::ALL {
        let shape = shape(dtype, (4096, 4096));
        let tasks = [(1, false), (16, false), (512, false), (1, true), (16, true), (512, true)];
        all.extend(tasks.map(|(rows, routed)| tuning.choose(Task::product(shape, rows, routed))));
        all.extend([1, 16].map(|rows| tuning.choose(Task::gated(shape, rows))));
        // These have the fewest registers to spare.
        all.extend([8, 16].into_iter().flat_map(|rows| tuning.candidates(Task::gated(shape, rows))));
        all.insert(Variant::new(Kernel::Embed, &Layout::new(dtype, shape.cols).constants(), 1));
        if matches!(dtype, DType::Q4_K | DType::Q6_K) {
            let narrow = WeightShape { rows: 2560, ..shape };
            let widest = [Task::product(shape, 512, false), Task::product(narrow, 16, false), Task::gated(shape, 16)];
            let experts = [(512, 2048), (2048, 512)].map(|(rows, cols)| WeightShape { rows, cols, ..shape });
            let widest = widest.into_iter().chain(experts.map(|shape| Task::product(shape, 512, true)));
            all.extend(widest.flat_map(Task::and_narrower).flat_map(|task| tuning.candidates(task)));
        }
    }
    for format in [KvFormat::F16, KvFormat::Q8_0] {
        let sizes = [4, 6].into_iter().flat_map(|ratio| widest(format, 256, ratio).and_narrower());
        all.extend(sizes.flat_map(|task| tuning.candidates(task)));
        all.insert(Variant::new(Kernel::StoreKv, &[format as usize], 1));
    }
    for head_dim in [32, 64, 128] {
        let shape = DeltaShape { key_heads: 16, value_heads: 32, head_dim, tiled_heads: true };
        all.extend(tuning.candidates(Task::delta(shape, 1)));
    }
    let covered: Vec<Kernel> = all.iter().map(|variant| variant.kernel).collect();
    let rest = Kernel::ALL.iter().filter(|kernel| !covered.contains(kernel) && !kernel.name().starts_with("matmul"));
    all.extend(rest.map(|&kernel| Variant::from(kernel)));
    all
}

struct Compiled {
    registers: u64,
    spills: u64,
    inner_loop: Option<InnerLoop>,
}

fn inspect(context: &Context, pipeline: vk::Pipeline) -> Compiled {
    let api = khr::pipeline_executable_properties::Device::new(&context.instance.raw, &context.device);
    let info = vk::PipelineExecutableInfoKHR::default().pipeline(pipeline);
    // SAFETY: the extension is enabled, and the pipeline kept its statistics, which in Mesa are all integers, and its
    // listings, of which the last is the assembly. That one is given a buffer of the size that the driver asked for.
    let (figures, listing): (HashMap<String, u64>, _) = unsafe {
        let all = api.get_pipeline_executable_statistics(&info).unwrap();
        let mut listings = api.get_pipeline_executable_internal_representations(&info).unwrap();
        let (mut count, assembly) = (listings.len() as u32, listings.last_mut().unwrap());
        let mut text = vec![0u8; assembly.data_size];
        assembly.p_data = text.as_mut_ptr().cast();
        let fill = api.fp().get_pipeline_executable_internal_representations_khr;
        fill(context.device.handle(), &info, &mut count, listings.as_mut_ptr()).result().unwrap();
        (all.iter().map(|one| (one.name_as_c_str().unwrap().to_string_lossy().into(), one.value.u64)).collect(), text)
    };
    let either = |amd: &str, nvidia: &str| *figures.get(amd).unwrap_or_else(|| &figures[nvidia]);
    Compiled {
        registers: either("VGPRs", "Number of GPRs"),
        spills: either("Spilled VGPRs", "Spills to memory"),
        inner_loop: InnerLoop::find(&String::from_utf8_lossy(&listing)),
    }
}

/// The steps of weights that a lane decodes in one turn of a matrix kernel's inner loop.
fn steps_per_turn(variant: Variant) -> Option<usize> {
    match (variant.kernel, *variant.constants.first_chunk::<12>().unwrap()) {
        (Kernel::MatMul | Kernel::MatMulDot, [.., outputs, _, _, ahead, _, lanes, _]) => {
            Some((ahead * outputs / lanes) as usize)
        }
        (Kernel::MatMulCooperative, [.., outputs, _, invocations, teams, _, staged, depth]) => {
            Some((outputs * staged * depth / (invocations / teams)) as usize)
        }
        _ => None,
    }
}

/// The targets that a variant misses. Those for speed hold for Q4_K and Q6_K at up to 16 rows, and attention.
fn misses(variant: Variant, compiled: &Compiled, amd: bool) -> Vec<&'static str> {
    let mut misses = Vec::new();
    let mut target = |met: bool, name| misses.extend((!met).then_some(name));
    target(compiled.spills == 0, "no spills");
    if variant.kernel == Kernel::AttentionChunks {
        // Mesa's NVIDIA compiler has six scoreboards. Each load takes one, and one may guard the loads' addresses.
        let least = if amd { 8 } else { 5 };
        target(compiled.inner_loop.as_ref().is_some_and(|inner| inner.loads_in_flight >= least), "loads in flight");
    }
    if variant.kernel == Kernel::AttentionBlock {
        // Its loads are a slice ahead of the inner loop, which has 256 multiply-adds for a chunk and 128 for a page.
        let most = if variant.reach() == Reach::Page { 192 } else { 384 };
        let is_lean = |inner: &InnerLoop| inner.loads == 0 && inner.instructions <= most;
        target(compiled.inner_loop.as_ref().is_some_and(is_lean), "1.5 instructions for a multiply-add");
    }
    let Some(steps) = steps_per_turn(variant) else { return misses };
    let dtype = DType::ALL[variant.constants[0] as usize];
    if !matches!(dtype, DType::Q4_K | DType::Q6_K) || variant.width > 16 {
        return misses;
    }
    let Some(inner) = &compiled.inner_loop else { return vec!["a loop that can be found"] };
    // A listing does not tell weights from inputs, so the steps that the source fetches ahead are counted too.
    target(inner.bytes_in_flight >= 64 && steps >= 4, "64 bytes in flight");
    if variant.kernel == Kernel::MatMulCooperative {
        target(
            inner.instructions / steps <= if dtype == DType::Q4_K { 230 } else { 300 },
            "instructions for 32 weights",
        );
    } else if amd && (variant.width >= 8 || variant.outputs() >= 32) {
        target(inner.loads <= 4 * steps, "4 loads for 32 weights");
    }
    misses
}

#[test]
#[ignore = "needs a GPU's compiler: run `cargo xtask compilers`"]
fn compiler_table() {
    let context = Context::new(&Options::default().with_environment().unwrap(), true).unwrap();
    let (tuning, mut pipelines) = (Tuning::new(&context, true), Pipelines::new(&context, Cache::default()).unwrap());
    pipelines.flags =
        vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR | vk::PipelineCreateFlags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR;
    let is_rdna2 = context.adapter.device.name.contains("NAVI21");
    assert_eq!(context.features.fragments.is_none(), is_rdna2, "only RDNA 2 lacks cooperative matrices");
    let all = variants(&tuning);
    pipelines.make_all(all.iter().copied()).unwrap();

    let (device, mut missed) = (&context.adapter.device, Vec::new());
    let columns = "Constants | Registers | Spills | Inner loop | For a step | Loads | In flight | Bytes in flight";
    println!("\n| {} ({}) | {columns} |\n|{}", device.name, device.driver, "---|".repeat(9));
    for variant in all {
        let compiled = inspect(&context, pipelines.get(variant).unwrap());
        let inner = compiled.inner_loop.as_ref().map_or("| | | |".into(), |inner| {
            let InnerLoop { instructions, loads, loads_in_flight, bytes_in_flight } = inner;
            let per_step = steps_per_turn(variant).map_or(String::new(), |steps| (instructions / steps).to_string());
            format!("{instructions} | {per_step} | {loads} | {loads_in_flight} | {bytes_in_flight}")
        });
        let own = if variant.kernel.name().starts_with("matmul") { &variant.constants[5..12] } else { &[] };
        println!("| {variant} | {own:?} | {} | {} | {inner} |", compiled.registers, compiled.spills);
        let misses = misses(variant, &compiled, device.driver.contains("radv"));
        missed.extend(misses.iter().map(|target| format!("{variant} {own:?}: {target}")));
    }

    context.instance.check_messages().unwrap();
    missed.extend(missed_workgroups());
    assert!(missed.is_empty(), "targets missed: {missed:#?}");
}
