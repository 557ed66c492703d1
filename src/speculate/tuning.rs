//! The constants of `auto` that are fitted. `policy/fit.rs` fits them, and says what each term is worth.

#[derive(Clone, Debug)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Tuning {
    // For `policy.rs`.
    /// The drafts that a drafter is tried with.
    pub trial_depth: usize,
    /// The most drafts for each sequence in a process's first passes. Nothing is timed yet, and a wide pass may be dear.
    pub opening_depths: [usize; 2],
    /// A draft with this chance is verified in a trial, whatever its row is thought to cost, in case that figure is wrong.
    pub likely: f32,
    /// The cost of drafting, in plain steps, until it has been timed.
    pub assumed_draft_cost: f32,

    // For `credit.rs`, in plain steps.
    /// The share of all time that is added to the balance.
    pub allowance: f32,
    pub first_balance: f32,
    pub first_reserve: f32,
    pub most_balance: f32,
    pub most_reserve: f32,
    pub most_debt: f32,
    /// The share of the reserve that goes to the balance in each round.
    pub payout: f32,

    // For `timings.rs`.
    /// What each row after the first is assumed to add, as a share of the first.
    pub slope: f64,
    /// The standard deviation of the logarithm of that slope.
    pub slope_spread: f64,
    /// The standard deviation of the curve's bend.
    pub bend_spread: f64,
    /// Kernels that work in tiles take as long for part of one as for all of it. This share of that is assumed.
    pub tiling: f64,
    /// The standard deviation of that share.
    pub tiling_spread: f64,
    /// The standard deviation of the logarithm of one timing.
    pub noise: f64,
    /// The standard deviation of the level's drift from one pass to the next.
    pub drift: f64,
    /// A slow timing is less telling than a quick one: this share of its excess is added to its noise.
    pub skew: f64,
    /// The passes over which the shape of the curve is forgotten.
    pub curve_memory: f64,
    /// A timing that is off by this many standard deviations is a surprise.
    pub surprise: f64,
    /// How much of a quick surprise at a new width is put down to the level.
    pub level_blame: f64,
    /// The standard deviations by which an optimistic time lies under the estimate.
    pub optimism: f64,

    // For `acceptance.rs`.
    /// The rate that a drafter is first assumed to have.
    pub first_rate: f32,
    /// The trials that this rate counts for.
    pub first_rate_weight: f32,
    /// The trials that the assumed rate of a place counts for.
    pub place_weight: f32,
    /// The trials that the assumed rate of a class of confidence counts for.
    pub class_weight: f32,
    /// The share of its misses that a drafter is assumed to avoid after a hit.
    pub gain_after_hit: f32,
    /// The trials after which one counts about a third.
    pub memory: f32,
    /// A confidence without a record is trusted up to this multiple of the drafter's usual rate.
    pub trust: f32,
}

pub(super) const FITTED: Tuning = Tuning {
    trial_depth: 3,
    opening_depths: [4, 7],
    likely: 0.84,
    assumed_draft_cost: 0.053,
    allowance: 0.005,
    first_balance: 1.8,
    first_reserve: 4.0,
    most_balance: 3.2,
    most_reserve: 24.0,
    most_debt: 4.1,
    payout: 0.056,
    slope: 0.24,
    slope_spread: 0.87,
    bend_spread: 0.15,
    tiling: 0.39,
    tiling_spread: 0.31,
    noise: 0.07,
    drift: 0.012,
    skew: 0.22,
    curve_memory: 2000.0,
    surprise: 3.6,
    level_blame: 0.2,
    optimism: 0.65,
    first_rate: 0.88,
    first_rate_weight: 0.62,
    place_weight: 11.0,
    class_weight: 3.8,
    gain_after_hit: 0.43,
    memory: 83.0,
    trust: 1.3,
};
