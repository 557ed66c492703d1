//! Failures for tests, at the places where the driver can fail.

use std::sync::atomic::{AtomicU64, Ordering};

use ash::prelude::VkResult;
use ash::vk;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    OutOfMemory,
    DeviceLost,
    Timeout,
}

/// Makes one allocation, submission or wait fail.
#[derive(Debug)]
pub(crate) struct Faults {
    nth: u64,
    fault: Fault,
    calls: AtomicU64,
}

impl Faults {
    /// The first call is number 1, so 0 only counts.
    pub fn new(nth: u64, fault: Fault) -> Self {
        Self { nth, fault, calls: AtomicU64::new(0) }
    }

    /// The allocations, submissions and waits so far.
    pub fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }

    /// What the driver is to have answered to the next call.
    pub(super) fn next(&self) -> VkResult<()> {
        if self.calls.fetch_add(1, Ordering::Relaxed) + 1 != self.nth {
            return Ok(());
        }
        Err(match self.fault {
            Fault::OutOfMemory => vk::Result::ERROR_OUT_OF_DEVICE_MEMORY,
            Fault::DeviceLost => vk::Result::ERROR_DEVICE_LOST,
            Fault::Timeout => vk::Result::TIMEOUT,
        })
    }
}
