//! Listing devices, and choosing one.

use std::sync::Arc;

use super::vision::OpenDevice;
use super::{Backend, EngineBuilder};
use crate::Result;
use crate::backend::cpu::{self, CpuBackend};
use crate::backend::vulkan::{self, DeviceKind, VulkanBackend};
use crate::backend::{self, Devices};
use crate::error::ensure;

const MAX_THREADS: usize = 1024;
/// The patches in one step of the tower, which is as long as a round has to wait for it.
const CPU_TILE_ROWS: usize = 128;
const GPU_TILE_ROWS: usize = 512;

/// A Vulkan device. See [`devices`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Device {
    /// What [`EngineBuilder::device`] takes.
    pub index: usize,
    /// The device's name.
    pub name: String,
    /// `discrete`, `integrated`, `virtual`, `software` or `other`.
    pub kind: &'static str,
    /// The driver's name and version.
    pub driver: String,
    /// The Vulkan version that it supports.
    pub api_version: String,
    /// The memory that can hold weights and caches.
    pub memory_bytes: u64,
    /// The lanes of a subgroup.
    pub subgroup_size: u32,
    /// Whether it has packed 8-bit dot products.
    pub integer_dot: bool,
    /// Why it cannot be used, if it cannot.
    pub unusable: Option<String>,
}

/// Lists the Vulkan devices. The CPU backend needs none.
///
/// ```
/// match redraft::devices() {
///     Ok(devices) => devices.iter().for_each(|device| println!("{}: {}", device.index, device.name)),
///     Err(error) => assert_eq!(error.kind(), redraft::ErrorKind::NoDevice),
/// }
/// ```
pub fn devices() -> Result<Vec<Device>> {
    let describe = |device: vulkan::Device| Device {
        index: device.index,
        name: device.name,
        kind: match device.kind {
            DeviceKind::Discrete => "discrete",
            DeviceKind::Integrated => "integrated",
            DeviceKind::Virtual => "virtual",
            DeviceKind::Software => "software",
            DeviceKind::Other => "other",
        },
        driver: device.driver,
        api_version: device.api_version,
        memory_bytes: device.memory_bytes,
        subgroup_size: device.subgroup_size,
        integer_dot: device.integer_dot,
        unusable: device.unusable,
    };
    Ok(vulkan::devices()?.into_iter().map(describe).collect())
}

pub(super) struct Started {
    pub backend: Box<dyn backend::Backend>,
    pub kind: Backend,
    /// Under `auto`: which was taken, and why.
    pub note: Option<String>,
}

pub(super) fn open(options: &EngineBuilder) -> Result<Started> {
    let on_vulkan =
        |note| Ok(Started { backend: Box::new(VulkanBackend::new(&options.vulkan)?), kind: Backend::Vulkan, note });
    let on_cpu = |note| Ok(Started { backend: open_cpu(options.threads)?, kind: Backend::Cpu, note });
    let is_gpu = |device: &vulkan::Device| device.kind != DeviceKind::Software;
    let why_not = match options.backend {
        Backend::Cpu => return on_cpu(None),
        Backend::Vulkan => return on_vulkan(None),
        Backend::Auto if options.vulkan.device.is_some() => return on_vulkan(None),
        Backend::Auto => match vulkan::devices().map(|all| all.into_iter().filter(is_gpu).collect::<Vec<_>>()) {
            Err(error) => format!("Vulkan did not start ({error})"),
            Ok(gpus) if gpus.iter().any(|gpu| gpu.unusable.is_none()) => {
                match on_vulkan(Some("using Vulkan: there is a hardware GPU".into())) {
                    Err(error) => format!("Vulkan did not start ({error})"),
                    opened => return opened,
                }
            }
            Ok(gpus) => match gpus.into_iter().find_map(|gpu| Some((gpu.name, gpu.unusable?))) {
                Some((name, reason)) => format!("{name} cannot be used ({reason})"),
                None => "there is no hardware GPU".into(),
            },
        },
    };
    on_cpu(Some(format!("using the CPU: {why_not}")))
}

/// For the tower: opens another backend on the device that [`open`] has found to be of this `kind`.
pub(super) fn opener(options: &EngineBuilder, kind: Backend) -> OpenDevice {
    let (vulkan, threads) = (options.vulkan.clone(), options.threads);
    Arc::new(move || match kind {
        Backend::Vulkan => Ok((Devices::new(Box::new(VulkanBackend::new(&vulkan)?)), GPU_TILE_ROWS)),
        _ => Ok((Devices::new(open_cpu(threads)?), CPU_TILE_ROWS)),
    })
}

pub(super) fn open_cpu(threads: Option<usize>) -> Result<Box<dyn backend::Backend>> {
    let is_valid = threads.is_none_or(|threads| (1..=MAX_THREADS).contains(&threads));
    ensure!(is_valid, InvalidInput, "threads must be from 1 to {MAX_THREADS}");
    Ok(Box::new(CpuBackend::new(&cpu::Options { threads, ..Default::default() })?))
}
