//! Tables for people. They are tests only in order to reach the backend's insides.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use ash::{khr, vk};

use super::network::matrix;
use super::*;
use crate::backend::vulkan::context::Context;
use crate::backend::vulkan::kernel::{Kernel, Variant};
use crate::backend::vulkan::pipelines::Pipelines;
use crate::backend::vulkan::tuning::Tuning;
use crate::backend::{Activations, KvFormat, MatMul, Norm, Op};
use crate::weights::DType;

const MATRIX_KERNELS: [Kernel; 4] = [Kernel::MatMul, Kernel::MatMulDot, Kernel::MatMulTiled, Kernel::MatMulTiledDot];

/// Every pipeline that a model of real size can use.
fn variants(tuning: &Tuning) -> BTreeSet<Variant> {
    let mut all = BTreeSet::new();
    for dtype in DType::ALL {
        let shape = WeightShape { dtype, rows: 4096, cols: 4096, experts: 1 };
        all.extend(tuning.matrix_family(shape, false));
        all.extend(tuning.matrix_family(WeightShape { cols: 512, ..shape }, true));
        all.extend(tuning.matrix_family(shape, true));
        all.insert(Variant::new(Kernel::Embed, &Layout::new(dtype, shape.cols).constants(), 1));
    }
    for format in [KvFormat::F16, KvFormat::Q8_0] {
        all.extend(tuning.attention_family(format));
        all.insert(Variant::new(Kernel::StoreKv, &[format as usize], 1));
    }
    all.extend([32, 64, 128].map(|head_dim| tuning.recurrence(head_dim)));
    let covered: Vec<Kernel> = all.iter().map(|variant| variant.kernel).chain(MATRIX_KERNELS).collect();
    all.extend(Kernel::ALL.iter().filter(|kernel| !covered.contains(kernel)).map(|&kernel| Variant::from(kernel)));
    all
}

#[test]
#[ignore = "needs Mesa's AMD driver: run `cargo xtask amd`"]
fn amd_compiler_table() {
    let amd = devices().unwrap().into_iter().find(|device| device.driver.contains("radv"));
    let options = Options { device: Some(amd.expect("Mesa's AMD driver is installed").index), ..Options::default() };
    let context = Context::new(&options, true).unwrap();
    let mut pipelines = Pipelines::new(&context, None).unwrap();
    pipelines.flags = vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR;
    let api = khr::pipeline_executable_properties::Device::new(&context.instance.raw, &context.device);

    let columns =
        ["VGPRs", "SGPRs", "Spilled VGPRs", "Spilled SGPRs", "Scratch size", "LDS size", "Subgroups per SIMD"];
    println!("\n| {} | {} | Instructions |\n|{}", context.adapter.device.name, columns.join(" | "), "---|".repeat(9));
    let mut faults = Vec::new();
    let without_dot = Context::new(&Options { no_optional_features: true, ..options }, false).unwrap();
    for variant in &variants(&Tuning::new(&context, true)) | &variants(&Tuning::new(&without_dot, true)) {
        let info = vk::PipelineExecutableInfoKHR::default().pipeline(pipelines.get(variant).unwrap());
        // SAFETY: the extension is enabled and the pipeline kept its statistics, which in this driver are all integers.
        let figures: HashMap<String, u64> = unsafe {
            let all = api.get_pipeline_executable_statistics(&info).unwrap();
            all.iter().map(|one| (one.name_as_c_str().unwrap().to_string_lossy().into(), one.value.u64)).collect()
        };
        let row = columns.map(|column| figures[column]);
        println!("| {variant} | {} | {} |", row.map(|figure| figure.to_string()).join(" | "), figures["Instructions"]);
        let shared_memory = row[5] <= Limits::minimal().shared_memory.into();
        if row[2..5] != [0; 3] || !shared_memory || MATRIX_KERNELS.contains(&variant.kernel) && row[6] < 8 {
            faults.push(variant.to_string());
        }
    }
    assert!(faults.is_empty(), "spills, too much shared memory or too few subgroups: {faults:?}");
}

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
