//! Compute pipelines, and the cache that keeps them between runs.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Cursor};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ash::vk;

use super::context::Context;
use super::kernel::Variant;
use super::schedule::{BINDINGS, PUSH_WORDS};
use crate::Result;
use crate::error::error;

/// A cache file past this size is started afresh: it is mostly the kernels of earlier versions.
const LARGEST_CACHE_BYTES: u64 = 64 << 20;

pub struct Pipelines {
    /// All kernels share one layout.
    pub set_layout: vk::DescriptorSetLayout,
    pub layout: vk::PipelineLayout,
    pub flags: vk::PipelineCreateFlags,
    made: HashMap<Variant, vk::Pipeline>,
    cache: vk::PipelineCache,
    cache_file: Option<PathBuf>,
    /// The pipelines that there were when the cache was last saved, and its size then.
    saved: (usize, usize),
    context: Arc<Context>,
}

impl Pipelines {
    pub fn new(context: &Arc<Context>, cache_folder: Option<&Path>) -> Result<Self> {
        let properties = &context.adapter.properties;
        let (vendor, model) = (properties.vendor_id, properties.device_id);
        let build = u128::from_be_bytes(properties.pipeline_cache_uuid);
        let cache_file = cache_folder.map(|folder| folder.join(format!("{vendor:x}-{model:x}-{build:032x}.pipelines")));
        let cached = cache_file.as_deref().and_then(read_cache).unwrap_or_default();
        let mut pipelines = Self {
            set_layout: Default::default(),
            layout: Default::default(),
            flags: Default::default(),
            made: HashMap::new(),
            cache: Default::default(),
            cache_file,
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
        let (context, device) = (&self.context, &self.context.device);
        let failed = |result| context.failure(&format!("compiling {variant}"), result);
        let code = ash::util::read_spv(&mut Cursor::new(variant.kernel.spirv()))
            .map_err(|cause| error!(Internal, "{variant} is not SPIR-V: {cause}"))?;
        // SAFETY: the code is valid SPIR-V, and uses only the features that `Tuning` found enabled.
        let module = unsafe { device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None) }
            .map_err(failed)?;
        let entries: Vec<_> = (0..variant.constants.len() as u32)
            .map(|constant_id| vk::SpecializationMapEntry { constant_id, offset: 4 * constant_id, size: 4 })
            .collect();
        let constants =
            vk::SpecializationInfo::default().map_entries(&entries).data(bytemuck::cast_slice(&variant.constants));
        let stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main")
            .specialization_info(&constants);
        let info = vk::ComputePipelineCreateInfo::default().flags(self.flags).stage(stage).layout(self.layout);
        // SAFETY: all that `info` names is alive, and a module may go once its pipeline is made.
        let created = unsafe {
            let created = device.create_compute_pipelines(self.cache, &[info], None);
            device.destroy_shader_module(module, None);
            created
        };
        let pipeline = created.map_err(|(_, result)| failed(result))?[0];
        context.name(pipeline, variant);
        context.counters.lock().pipelines_created += 1;
        self.made.insert(variant, pipeline);
        Ok(pipeline)
    }

    /// Writes the cache if it has grown. Without it the next start is only slower, so a failure is no error.
    pub fn save(&mut self) {
        let Some(file) = self.cache_file.as_deref().filter(|_| self.made.len() > self.saved.0) else { return };
        // SAFETY: the cache is alive.
        let Ok(data) = (unsafe { self.context.device.get_pipeline_cache_data(self.cache) }) else { return };
        if data.len() != self.saved.1
            && let Err(cause) = write_cache(file, &data)
        {
            tracing::debug!("the pipeline cache {} was not written: {cause}", file.display());
        }
        self.saved = (self.made.len(), data.len());
    }
}

/// Drivers check a cache's header, but may crash on damage after it.
fn checksum(data: &[u8]) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    hasher.write(data);
    hasher.finish().to_le_bytes()
}

pub fn read_cache(file: &Path) -> Option<Vec<u8>> {
    let bytes = (file.metadata().ok()?.len() <= LARGEST_CACHE_BYTES).then(|| std::fs::read(file).ok())??;
    let (sum, data) = bytes.split_first_chunk()?;
    (*sum == checksum(data)).then(|| data.to_vec())
}

/// Other processes see the old file or the new one.
fn write_cache(file: &Path, data: &[u8]) -> io::Result<()> {
    std::fs::create_dir_all(file.parent().unwrap_or(file))?;
    let temporary = file.with_extension(format!("{}-{:x}", std::process::id(), data.as_ptr().addr()));
    std::fs::write(&temporary, [&checksum(data), data].concat())
        .and_then(|()| std::fs::rename(&temporary, file))
        .inspect_err(|_| drop(std::fs::remove_file(&temporary)))
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        let device = &self.context.device;
        // SAFETY: the queue is idle, and null handles are allowed.
        unsafe {
            self.made.values().for_each(|&pipeline| device.destroy_pipeline(pipeline, None));
            device.destroy_pipeline_cache(self.cache, None);
            device.destroy_pipeline_layout(self.layout, None);
            device.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}
