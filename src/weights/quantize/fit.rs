//! Finds the evenly spaced levels that best stand for a group of weights.
//!
//! Eight groups are fitted at once, one in each lane, so that the compiler vectorises the loops and no sum crosses
//! lanes. Everything is `#[inline(always)]` to be compiled with its caller's instructions.

use std::ops::RangeInclusive;

pub(super) const LANES: usize = 8;
pub(super) type Lanes = [f32; LANES];

/// How far the outermost levels are tried inside a group's extremes, in steps.
const AFFINE_TRIMS: [f32; 3] = [-0.25, 0.1, 0.45];
const CENTRED_TRIMS: [f32; 8] = [0.0, -0.3, 0.3, -0.6, 0.6, -1.0, -1.5, -2.0];

#[inline(always)]
pub(super) fn each(lane: impl Fn(usize) -> f32) -> Lanes {
    let mut lanes = [0.0; LANES];
    for (index, value) in lanes.iter_mut().enumerate() {
        *value = lane(index);
    }
    lanes
}

/// Zero where `divisor` is too small to divide by.
#[inline(always)]
pub(super) fn ratio(value: f32, divisor: f32) -> f32 {
    if divisor.abs() >= f32::MIN_POSITIVE { value / divisor } else { 0.0 }
}

/// The nearest whole number within `range`.
#[inline(always)]
pub(super) fn nearest(value: f32, range: &RangeInclusive<f32>) -> f32 {
    // Adding this drops the fraction, which vectorises on every CPU.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    let value = if value > *range.start() { value } else { *range.start() };
    let value = if value < *range.end() { value } else { *range.end() };
    value + ROUNDER - ROUNDER
}

/// A code stands for `origin + step * code`.
#[derive(Clone, Copy, Default)]
pub(super) struct Levels {
    pub origin: Lanes,
    pub step: Lanes,
}

/// Sums over a group, each term times its importance. They give the error of any levels with these codes.
#[derive(Default)]
struct Moments {
    code: Lanes,
    code_squared: Lanes,
    code_by_value: Lanes,
}

/// Eight groups of `LEN` weights, and the codes that they may take.
pub(super) struct Groups<const LEN: usize> {
    values: [Lanes; LEN],
    importance: [Lanes; LEN],
    codes: RangeInclusive<f32>,
    total_importance: Lanes,
    total_value: Lanes,
    /// The extremes, which include zero.
    least: Lanes,
    greatest: Lanes,
}

impl<const LEN: usize> Groups<LEN> {
    /// Groups that `weights` lacks are zero.
    #[inline(always)]
    pub fn new(weights: &[f32], codes: RangeInclusive<f32>) -> Self {
        let mut values = [[0.0; LANES]; LEN];
        for (lane, group) in (0..LANES).zip(weights.as_chunks::<LEN>().0) {
            for (lanes, weight) in values.iter_mut().zip(group) {
                lanes[lane] = *weight;
            }
        }
        let [mut least, mut greatest, mut squares, mut total_importance, mut total_value] = [[0.0; LANES]; 5];
        for value in &values {
            least = each(|i| if value[i] < least[i] { value[i] } else { least[i] });
            greatest = each(|i| if value[i] > greatest[i] { value[i] } else { greatest[i] });
            squares = each(|i| squares[i] + value[i] * value[i]);
        }
        // Large weights matter more to a model's output than their share of the squared error says.
        let per_deviation = each(|i| ratio(1.0, (squares[i] / LEN as f32).sqrt()));
        let mut importance = values;
        for (importance, value) in importance.iter_mut().zip(&values) {
            *importance = each(|i| 1.0 + value[i].abs() * per_deviation[i]);
            total_importance = each(|i| total_importance[i] + importance[i]);
            total_value = each(|i| total_value[i] + importance[i] * value[i]);
        }
        Self { values, importance, codes, total_importance, total_value, least, greatest }
    }

    /// The nearest code of each weight, by its place in the group and then by group.
    #[inline(always)]
    pub fn codes(&self, levels: Levels) -> [Lanes; LEN] {
        let (per_step, mut codes) = (each(|i| ratio(1.0, levels.step[i])), self.values);
        for lanes in &mut codes {
            *lanes = each(|i| nearest((lanes[i] - levels.origin[i]) * per_step[i], &self.codes));
        }
        codes
    }

    #[inline(always)]
    fn moments(&self, levels: Levels) -> Moments {
        let (per_step, mut sums) = (each(|i| ratio(1.0, levels.step[i])), Moments::default());
        for (value, importance) in self.values.iter().zip(&self.importance) {
            let code = each(|i| nearest((value[i] - levels.origin[i]) * per_step[i], &self.codes));
            let weighted = each(|i| importance[i] * code[i]);
            sums.code = each(|i| sums.code[i] + weighted[i]);
            sums.code_squared = each(|i| sums.code_squared[i] + weighted[i] * code[i]);
            sums.code_by_value = each(|i| sums.code_by_value[i] + weighted[i] * value[i]);
        }
        sums
    }

    /// The weighted squared error, less a term that depends on the weights alone.
    #[inline(always)]
    fn loss(&self, Levels { origin, step }: Levels, sums: &Moments) -> Lanes {
        each(|i| {
            let of_step = step[i] * (step[i] * sums.code_squared[i] - 2.0 * sums.code_by_value[i]);
            let of_origin = origin[i] * (origin[i] * self.total_importance[i] - 2.0 * self.total_value[i]);
            of_step + of_origin + 2.0 * step[i] * origin[i] * sums.code[i]
        })
    }

    /// The loss of exactly these levels.
    #[inline(always)]
    pub fn judge(&self, levels: Levels) -> Lanes {
        self.loss(levels, &self.moments(levels))
    }

    /// Levels for codes from zero up, with an origin that is not positive.
    #[inline(always)]
    pub fn fit_affine(&self) -> Levels {
        let mut best = Best::default();
        for low in AFFINE_TRIMS {
            for high in AFFINE_TRIMS {
                let step = each(|i| (self.greatest[i] - self.least[i]) / (self.codes.end() + low + high));
                let sums = self.moments(Levels { origin: each(|i| self.least[i] + low * step[i]), step });
                // Least squares, with the codes that those levels gave.
                let origin = each(|i| {
                    let determinant = self.total_importance[i] * sums.code_squared[i] - sums.code[i] * sums.code[i];
                    let origin = sums.code_squared[i] * self.total_value[i] - sums.code[i] * sums.code_by_value[i];
                    let is_level = determinant <= 1e-3 * self.total_importance[i] * self.total_importance[i];
                    if is_level { self.least[i] } else { (origin / determinant).min(0.0) }
                });
                let step = each(|i| ratio(sums.code_by_value[i] - origin[i] * sums.code[i], sums.code_squared[i]));
                best.offer(Levels { origin, step }, self.loss(Levels { origin, step }, &sums));
            }
        }
        best.levels
    }

    /// Levels through zero. The negative codes reach one further, so they go to the side of the largest weight.
    #[inline(always)]
    pub fn fit_centred(&self) -> Levels {
        let largest = each(|i| if self.greatest[i] > -self.least[i] { self.greatest[i] } else { self.least[i] });
        let (origin, mut best) = ([0.0; LANES], Best::default());
        for trim in CENTRED_TRIMS {
            let sums = self.moments(Levels { origin, step: each(|i| largest[i] / (self.codes.start() - trim)) });
            let levels = Levels { origin, step: each(|i| ratio(sums.code_by_value[i], sums.code_squared[i])) };
            best.offer(levels, self.loss(levels, &sums));
        }
        best.levels
    }
}

/// For each group, the first of the levels with the least loss so far.
pub(super) struct Best {
    pub levels: Levels,
    loss: Lanes,
}

impl Default for Best {
    fn default() -> Self {
        Self { levels: Levels::default(), loss: [f32::INFINITY; LANES] }
    }
}

impl Best {
    #[inline(always)]
    pub fn offer(&mut self, levels: Levels, loss: Lanes) {
        let (old, old_loss) = (self.levels, self.loss);
        self.levels.origin = each(|i| if loss[i] < old_loss[i] { levels.origin[i] } else { old.origin[i] });
        self.levels.step = each(|i| if loss[i] < old_loss[i] { levels.step[i] } else { old.step[i] });
        self.loss = each(|i| if loss[i] < old_loss[i] { loss[i] } else { old_loss[i] });
    }
}
