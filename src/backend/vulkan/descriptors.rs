//! Descriptor sets. Buffers are bound whole, so each list of buffers needs one set, written once.

use std::collections::HashMap;
use std::sync::Arc;

use ash::vk;

use super::context::Context;
use super::schedule::{BINDINGS, Bindings};
use crate::Result;

const POOL_SETS: usize = 256;

pub struct Descriptors {
    written: HashMap<Bindings, vk::DescriptorSet>,
    spare: Vec<vk::DescriptorSet>,
    pools: Vec<vk::DescriptorPool>,
    layout: vk::DescriptorSetLayout,
    context: Arc<Context>,
}

impl Descriptors {
    pub fn new(context: &Arc<Context>, layout: vk::DescriptorSetLayout) -> Self {
        Self { written: HashMap::new(), spare: Vec::new(), pools: Vec::new(), layout, context: context.clone() }
    }

    pub fn get(&mut self, buffers: &Bindings) -> Result<vk::DescriptorSet> {
        if let Some(&set) = self.written.get(buffers) {
            return Ok(set);
        }
        self.reserve(self.written.len() + 1)?;
        let set = self.spare.pop().expect("one was just reserved");
        // Some drivers look at unused bindings too, so none may be left naming a buffer that has gone.
        let infos: [_; BINDINGS] = std::array::from_fn(|binding| {
            vk::DescriptorBufferInfo::default().buffer(buffers[binding.min(buffers.len() - 1)]).range(vk::WHOLE_SIZE)
        });
        let write = vk::WriteDescriptorSet::default()
            .dst_set(set)
            .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
            .buffer_info(&infos);
        // SAFETY: no submitted work uses the set. The bindings are all alike, so one write may run through them.
        unsafe { self.context.device.update_descriptor_sets(&[write], &[]) };
        self.written.insert(buffers.clone(), set);
        Ok(set)
    }

    /// Makes sure that so many lists in all can be bound with no allocation.
    pub fn reserve(&mut self, sets: usize) -> Result<()> {
        let device = &self.context.device;
        while self.written.len() + self.spare.len() < sets {
            let descriptor_count = (POOL_SETS * BINDINGS) as u32;
            let sizes = [vk::DescriptorPoolSize { ty: vk::DescriptorType::STORAGE_BUFFER, descriptor_count }];
            let info = vk::DescriptorPoolCreateInfo::default().max_sets(POOL_SETS as u32).pool_sizes(&sizes);
            // SAFETY: the descriptions outlive the calls, and the pool is sized for exactly these sets.
            let sets = self.context.allocate("allocating descriptors", || unsafe {
                let pool = device.create_descriptor_pool(&info, None)?;
                self.pools.push(pool);
                let layouts = [self.layout; POOL_SETS];
                let info = vk::DescriptorSetAllocateInfo::default().descriptor_pool(pool).set_layouts(&layouts);
                device.allocate_descriptor_sets(&info)
            })?;
            self.spare.extend(sets);
        }
        Ok(())
    }

    /// Must follow the end of any buffer that was bound, since a new one may get its handle.
    pub fn forget(&mut self) {
        self.spare.extend(self.written.drain().map(|(_, set)| set));
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // SAFETY: the queue is idle.
        self.pools.iter().for_each(|&pool| unsafe { self.context.device.destroy_descriptor_pool(pool, None) });
    }
}
