//! Compute pipelines, and the cache that keeps them between runs.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Cursor;
use std::sync::Arc;

use ash::util::read_spv;
use ash::{khr, vk};

use super::cache::Cache;
use super::context::Context;
use super::kernel::{Kernel, Variant};
use super::schedule::{BINDINGS, PUSH_WORDS};
use crate::Result;
use crate::error::error;
use crate::weights::{for_each_chunk, threads_or_all};

/// The id of `WIDEN_HALVES_BY_HAND` in `common.glsl`.
const WIDEN_HALVES: u32 = 31;

pub struct Pipelines {
    /// All kernels share one layout.
    pub set_layout: vk::DescriptorSetLayout,
    pub layout: vk::PipelineLayout,
    /// Fails to compile, as if the driver refused it.
    #[cfg(test)]
    pub refused: Option<Variant>,
    made: HashMap<Variant, vk::Pipeline>,
    cache: vk::PipelineCache,
    widen_halves: bool,
    files: Cache,
    /// The pipelines that there were when the cache was last saved, and its size then.
    saved: (usize, usize),
    context: Arc<Context>,
}

impl Pipelines {
    pub fn new(context: &Arc<Context>, files: Cache) -> Result<Self> {
        let cached = files.read_pipelines().unwrap_or_default();
        let mut pipelines = Self {
            set_layout: Default::default(),
            layout: Default::default(),
            #[cfg(test)]
            refused: None,
            made: HashMap::new(),
            cache: Default::default(),
            widen_halves: false,
            files,
            saved: (0, cached.len()),
            context: context.clone(),
        };

        let (device, stage) = (&context.device, vk::ShaderStageFlags::COMPUTE);
        let failed = |result| context.failure("setting up pipelines", result);
        let bindings: [_; BINDINGS] = std::array::from_fn(|binding| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(binding as u32)
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .descriptor_count(1)
                .stage_flags(stage)
        });
        let push = [vk::PushConstantRange { stage_flags: stage, offset: 0, size: 4 * PUSH_WORDS as u32 }];
        // SAFETY: each description outlives its call, and the cached data is what this driver build gave out.
        unsafe {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            pipelines.set_layout = device.create_descriptor_set_layout(&info, None).map_err(failed)?;
            let sets = [pipelines.set_layout];
            let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets).push_constant_ranges(&push);
            pipelines.layout = device.create_pipeline_layout(&info, None).map_err(failed)?;
            let info = vk::PipelineCacheCreateInfo::default();
            let info = if cached.is_empty() { info } else { info.initial_data(&cached) };
            pipelines.cache = device.create_pipeline_cache(&info, None).map_err(failed)?;
        }
        Ok(pipelines)
    }

    pub fn get(&mut self, variant: Variant) -> Result<vk::Pipeline> {
        if let Some(&pipeline) = self.made.get(&variant) {
            return Ok(pipeline);
        }
        let pipeline = self.compile(variant)?;
        self.made.insert(variant, pipeline);
        Ok(pipeline)
    }

    /// Compiles those that are missing, on all cores.
    pub fn make_all(&mut self, variants: impl IntoIterator<Item = Variant>) -> Result<()> {
        let missing: BTreeSet<_> = variants.into_iter().filter(|variant| !self.made.contains_key(variant)).collect();
        let mut compiled: Vec<_> = missing.into_iter().map(|variant| (variant, Ok(vk::Pipeline::null()))).collect();
        for_each_chunk(&mut compiled, 1, threads_or_all(None), |_, one| one[0].1 = self.compile(one[0].0));
        // All that were made are kept, even after a failure, so that they are destroyed in the end.
        let mut outcome = Ok(());
        for (variant, pipeline) in compiled {
            outcome = outcome.and(pipeline.map(|pipeline| self.made.extend([(variant, pipeline)])));
        }
        outcome
    }

    /// Has all kernels convert subnormal f16 numbers themselves. The queue must be idle.
    pub fn widen_halves_by_hand(&mut self) {
        self.widen_halves = true;
        self.destroy_pipelines();
    }

    fn destroy_pipelines(&mut self) {
        for (_, pipeline) in self.made.drain() {
            // SAFETY: the queue is idle, as it is between any two passes.
            unsafe { self.context.device.destroy_pipeline(pipeline, None) };
        }
        self.saved.0 = 0;
    }

    fn compile(&self, variant: Variant) -> Result<vk::Pipeline> {
        let (context, device) = (&self.context, &self.context.device);
        let failed = |result| context.failure(&format!("compiling {variant}"), result);
        #[cfg(test)]
        if self.refused == Some(variant) {
            return Err(failed(vk::Result::ERROR_INITIALIZATION_FAILED));
        }
        let code = self.code(variant.kernel)?;
        // SAFETY: the code is valid SPIR-V, and uses only the features that `Tuning` found enabled. For a module from
        // a folder, whoever named the folder vouches for that.
        let module = unsafe { device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None) }
            .map_err(failed)?;
        let ids = (0..variant.constants.len() as u32).chain([WIDEN_HALVES]);
        let values = [&variant.constants[..], &[self.widen_halves.into()]].concat();
        let entry = |(constant_id, index)| vk::SpecializationMapEntry { constant_id, offset: 4 * index, size: 4 };
        let entries: Vec<_> = ids.zip(0u32..).map(entry).collect();
        let constants = vk::SpecializationInfo::default().map_entries(&entries).data(bytemuck::cast_slice(&values));
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main")
            .specialization_info(&constants);
        let mut subgroup = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
        if let Some(size) = variant.subgroup() {
            subgroup.required_subgroup_size = size;
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS);
            if context.features.sizes_vary {
                stage = stage.push_next(&mut subgroup);
            }
        }
        let mut info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(self.layout);
        if context.keeps_statistics {
            info.flags = vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR;
        }
        // SAFETY: all that `info` names is alive, and a module may go once its pipeline is made.
        let created = unsafe {
            let created = device.create_compute_pipelines(self.cache, &[info], None);
            device.destroy_shader_module(module, None);
            created
        };
        let pipeline = created.map_err(|(_, result)| failed(result))?[0];
        context.name(pipeline, variant);
        context.counters.lock().pipelines_created += 1;
        Ok(pipeline)
    }

    fn code(&self, kernel: Kernel) -> Result<Vec<u32>> {
        let name = format!("{}.spv", kernel.name());
        let file = self.context.options.spirv.as_ref().map(|folder| folder.join(&name)).filter(|file| file.exists());
        let read = match file {
            Some(file) => File::open(file).and_then(|mut file| read_spv(&mut file)),
            None => read_spv(&mut Cursor::new(kernel.spirv())),
        };
        let mut code = read.map_err(|cause| error!(InvalidInput, "{name} cannot be read as SPIR-V: {cause}"))?;
        if self.context.features.keeps_special_values {
            keep_special_values(&mut code).ok_or_else(|| error!(InvalidInput, "{name} has no entry point"))?;
        }
        Ok(code)
    }

    /// What the driver says about a pipeline's registers, and about memory that it uses in their place.
    pub fn statistics(&self, variant: Variant) -> Vec<(String, u64)> {
        const OF_INTEREST: [&str; 6] = ["gpr", "register", "spill", "scratch", "slm", "local memory"];
        let context = &self.context;
        let Some(&pipeline) = self.made.get(&variant).filter(|_| context.keeps_statistics) else { return Vec::new() };
        let api = khr::pipeline_executable_properties::Device::new(&context.instance.raw, &context.device);
        let info = vk::PipelineExecutableInfoKHR::default().pipeline(pipeline);
        // SAFETY: the extension is enabled, and the pipeline was made to keep its statistics.
        let all = unsafe { api.get_pipeline_executable_statistics(&info) }.unwrap_or_default();
        let integers = all.iter().filter(|one| one.format == vk::PipelineExecutableStatisticFormatKHR::UINT64);
        let named = integers.filter_map(|one| {
            // SAFETY: the format says that the value is a u64.
            let value = unsafe { one.value.u64 };
            Some((one.name_as_c_str().ok()?.to_string_lossy().into_owned(), value))
        });
        named.filter(|(name, _)| OF_INTEREST.iter().any(|word| name.to_lowercase().contains(word))).collect()
    }

    /// Writes the cache if it has grown.
    pub fn save(&mut self) {
        if self.made.len() <= self.saved.0 {
            return;
        }
        // SAFETY: the cache is alive.
        let Ok(data) = (unsafe { self.context.device.get_pipeline_cache_data(self.cache) }) else { return };
        if data.len() != self.saved.1 {
            self.files.write_pipelines(&data);
        }
        self.saved = (self.made.len(), data.len());
    }
}

/// Sets the execution mode `SignedZeroInfNanPreserve` for f32. Without it, a compiler may assume that there are no such
/// values, and drop the tests for them. Not every device allows the mode, so the committed code lacks it.
fn keep_special_values(code: &mut Vec<u32>) -> Option<()> {
    const HEADER_WORDS: usize = 5;
    const OP_ENTRY_POINT: u32 = 15;
    const OP_EXECUTION_MODE: u32 = 16;
    const OP_CAPABILITY: u32 = 17;
    const MODE: u32 = 4461;
    const CAPABILITY: u32 = 4466;

    // An instruction's first word is its length and its opcode.
    let mut at = HEADER_WORDS;
    while code.get(at)? & 0xffff != OP_ENTRY_POINT {
        at += (code[at] as usize >> 16).max(1);
    }
    let after = at + (code[at] as usize >> 16);
    let entry_point = *code.get(at..after)?.get(2)?;
    code.splice(after..after, [4 << 16 | OP_EXECUTION_MODE, entry_point, MODE, 32]);
    code.splice(HEADER_WORDS..HEADER_WORDS, [2 << 16 | OP_CAPABILITY, CAPABILITY]);
    Some(())
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        self.destroy_pipelines();
        let device = &self.context.device;
        // SAFETY: the queue is idle, and null handles are allowed.
        unsafe {
            device.destroy_pipeline_cache(self.cache, None);
            device.destroy_pipeline_layout(self.layout, None);
            device.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}
