//! What a pass of each width has cost on this device.

use std::collections::BTreeMap;

/// The share of a one-row pass that each further row is assumed to add, until two widths have been timed.
const ASSUMED_SLOPE: f32 = 0.06;
/// A width not timed in this many passes is forgotten, so that a wrong figure cannot keep it out of use.
const MEMORY: u64 = 1000;
const STALE: u64 = 8;

#[derive(Clone, Copy, Debug)]
struct Timing {
    seconds: f32,
    /// The first timing of a width, until there is a second. It may include compiling or cold caches.
    unconfirmed: Option<f32>,
    pass: u64,
}

/// Seconds by rows. Drivers have cliffs, so each width keeps its own figure and only the gaps are interpolated.
#[derive(Clone, Debug, Default)]
pub(super) struct Timings {
    timings: BTreeMap<usize, Timing>,
    passes: u64,
}

impl Timings {
    pub fn is_empty(&self) -> bool {
        self.timings.is_empty()
    }

    pub fn knows(&self, rows: usize) -> bool {
        self.timings.contains_key(&rows)
    }

    pub fn record(&mut self, rows: usize, seconds: f32) {
        self.passes += 1;
        let pass = self.passes;
        let seconds = seconds.max(1e-9);
        let timing = match self.timings.get(&rows) {
            None if self.is_empty() => Timing { seconds, unconfirmed: Some(seconds), pass },
            None => Timing { seconds: seconds.min(self.estimate(rows) * 1.1), unconfirmed: Some(seconds), pass },
            Some(&Timing { unconfirmed: Some(first), .. }) => {
                Timing { seconds: seconds.min(first), unconfirmed: None, pass }
            }
            // An old figure may date from a busy moment, and is rarely put to the test.
            Some(old) if pass - old.pass > STALE && seconds < old.seconds => {
                Timing { seconds, unconfirmed: None, pass }
            }
            Some(&Timing { seconds: old, .. }) => {
                // Other programs only ever add time, so a figure rises more slowly than it falls.
                let change = 1.0 + 0.3 * ((seconds / old).min(1.2) - 1.0);
                // A longer context or a busy machine slows the other widths too.
                self.timings.values_mut().for_each(|other| other.seconds *= change.powf(0.75));
                Timing { seconds: old * change, unconfirmed: None, pass }
            }
        };
        self.timings.insert(rows, timing);
        self.timings.retain(|_, timing| pass - timing.pass < MEMORY);
    }

    /// 0 until something has been timed.
    pub fn estimate(&self, rows: usize) -> f32 {
        let point = |(&rows, timing): (&usize, &Timing)| (rows as f32, timing.seconds);
        let below = self.timings.range(..=rows).next_back().map(point);
        let above = self.timings.range(rows..).next().map(point);
        let at = rows as f32;
        let (near_rows, near) = match (below, above) {
            (Some((x0, y0)), Some((x1, y1))) if x0 < x1 => return y0 + (y1 - y0) * (at - x0) / (x1 - x0),
            (Some(nearest), _) | (None, Some(nearest)) => nearest,
            (None, None) => return 0.0,
        };
        let ends = self.timings.first_key_value().map(point).zip(self.timings.last_key_value().map(point));
        let slope = match ends {
            Some(((x0, y0), (x1, y1))) if x1 >= 2.0 * x0 => ((y1 - y0) / (x1 - x0)).clamp(0.0, near / near_rows),
            _ => near * ASSUMED_SLOPE / (1.0 + ASSUMED_SLOPE * (near_rows - 1.0)),
        };
        near + slope * (at - near_rows)
    }
}
