//! What a pass of each width costs on this device, learnt from the passes that run anyway.
//!
//! A Kalman filter over the logarithms of the times. Its prior says that all widths share one level and roughly one
//! slope, that neighbours are alike, and that kernels may work in tiles. So a few noisy timings tell of every width, a
//! busy machine or a longer context moves them all, and a driver's cliff still comes to show at its own width.

use super::tuning::Tuning;

pub(super) const TILE_ROWS: usize = 4;
/// The standard deviation of the logarithm of the level at first, which is to say that it is unknown.
const LEVEL_SPREAD: f64 = 10.0;

#[derive(Clone, Debug)]
pub(super) struct Timings {
    tuning: &'static Tuning,
    /// By rows, from one row on.
    log_seconds: Vec<f64>,
    /// This field and the next are square matrices over the widths.
    covariance: Vec<f64>,
    prior: Vec<f64>,
    /// The widths whose last timing was too slow to believe.
    doubted: Vec<bool>,
    /// The timings that each width has had.
    counts: Vec<usize>,
    /// The index of the last width timed.
    latest: usize,
    passes: usize,
}

impl Timings {
    /// Until a pass has been timed, one row is said to take a second.
    pub fn new(tuning: &'static Tuning, most_rows: usize) -> Self {
        let curve = |index: usize| (tuning.slope * index as f64).ln_1p();
        // How the curve moves with the logarithm of its slope.
        let by_slope = |index: usize| 1.0 - (-curve(index)).exp();
        let tiled = |index: usize| if index == 0 { 0.0 } else { curve(index | (TILE_ROWS - 1)) - curve(index) };
        let prior = |(a, b): (usize, usize)| {
            tuning.slope_spread.powi(2) * by_slope(a) * by_slope(b)
                + tuning.bend_spread.powi(2) * (a.min(b) as f64).ln_1p()
                + tuning.tiling_spread.powi(2) * tiled(a) * tiled(b)
        };
        let prior: Vec<f64> = (0..most_rows).flat_map(|a| (0..most_rows).map(move |b| (a, b))).map(prior).collect();
        Self {
            tuning,
            log_seconds: (0..most_rows).map(|index| curve(index) + tuning.tiling * tiled(index)).collect(),
            covariance: prior.iter().map(|shape| shape + LEVEL_SPREAD.powi(2)).collect(),
            prior,
            doubted: vec![false; most_rows],
            counts: vec![0; most_rows],
            latest: 0,
            passes: 0,
        }
    }

    pub fn passes(&self) -> usize {
        self.passes
    }

    fn index(&self, rows: usize) -> usize {
        rows.clamp(1, self.log_seconds.len()) - 1
    }

    fn covariance(&self, a: usize, b: usize) -> f64 {
        self.covariance[a * self.log_seconds.len() + b]
    }

    pub fn record(&mut self, rows: usize, seconds: f32) {
        let at = self.index(rows);
        let error = f64::from(seconds.max(1e-9)).ln() - self.log_seconds[at];
        let before = std::mem::replace(&mut self.latest, at);
        self.passes += 1;
        if self.passes == 1 {
            // A first timing may have met cold caches, so it only stands in until the next.
            return self.log_seconds.iter_mut().for_each(|log| *log += error);
        }
        self.grow_uncertain(self.tuning.drift.powi(2), 1.0 / self.tuning.curve_memory);
        let deviations = error / (self.covariance(at, at) + self.tuning.noise.powi(2)).sqrt();
        let (is_slow, was_slow) = (deviations > self.tuning.surprise, self.doubted[at] || self.doubted[before]);
        self.doubted[at] = is_slow;
        if is_slow && !was_slow {
            // One slow timing is ignored as noise.
            return;
        }
        let is_known = self.counts[at] >= 2;
        if deviations.abs() > self.tuning.surprise {
            self.make_room_for_surprise(at, error, is_known);
        }
        self.counts[at] += 1;
        self.update(at, error, self.tuning.noise + self.tuning.skew * error.clamp(0.0, 1.0));
        if is_slow && is_known {
            // A busy spell may end as suddenly as it began.
            self.grow_uncertain(error.powi(2), 0.0);
        }
    }

    fn make_room_for_surprise(&mut self, at: usize, error: f64, is_known: bool) {
        let (variance, widths) = (error.powi(2), self.log_seconds.len());
        if error < 0.0 {
            // What was learnt so far came from a busy spell, or the prior does not suit this device.
            self.grow_uncertain(
                if is_known { variance } else { self.tuning.level_blame * variance },
                variance.min(1.0),
            );
        } else if is_known {
            // The machine has got busy.
            self.grow_uncertain(variance, 0.0);
        } else {
            // A driver's cliff.
            self.covariance[at * widths + at] += variance;
        }
    }

    /// Adds a variance of the level, and a share of the prior's uncertainty about the shape.
    fn grow_uncertain(&mut self, level: f64, shape: f64) {
        self.covariance.iter_mut().zip(&self.prior).for_each(|(entry, prior)| *entry += level + shape * prior);
    }

    /// The filter's step, for a timing at index `at` that is off by `error`.
    fn update(&mut self, at: usize, error: f64, noise: f64) {
        let widths = self.log_seconds.len();
        let shared = self.covariance[at * widths..][..widths].to_vec();
        let variance = shared[at] + noise.powi(2);
        for ((log, row), own) in self.log_seconds.iter_mut().zip(self.covariance.chunks_mut(widths)).zip(&shared) {
            let gain = own / variance;
            *log += gain * error;
            row.iter_mut().zip(&shared).for_each(|(entry, other)| *entry -= gain * other);
        }
    }

    /// In seconds.
    pub fn estimate(&self, rows: usize) -> f32 {
        self.log_seconds[self.index(rows)].exp() as f32
    }

    /// The estimate, lowered by how unsure it is beside the width in use. So a width that might be better gets tried.
    pub fn optimistic_seconds(&self, rows: usize) -> f32 {
        let (at, latest) = (self.index(rows), self.latest);
        let variance = self.covariance(at, at) - self.covariance(latest, latest);
        (self.log_seconds[at] - self.tuning.optimism * variance.clamp(0.0, 0.25).sqrt()).exp() as f32
    }
}
