//! The kinds of device.

/// From the most preferred to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DeviceKind {
    Discrete,
    Integrated,
    Virtual,
    Other,
    Software,
}
