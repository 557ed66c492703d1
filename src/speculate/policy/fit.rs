//! Fits the constants of `tuning.rs` to one half of the replies and seeds, and judges them on the other.
//!
//! A scene is one way in which `auto` is used or tried. Its speed is over that of plain decoding, as a geometric mean
//! over devices and drafters.

use serde_json::{Value, json};

use super::simulation::{
    CALM, CLIFFS, COMPUTE_BOUND, HARD_PASSAGES, MEASURED, Process, RECORDED_REPLIES, World, worlds,
};
use crate::speculate::tuning::{FITTED, Tuning};

/// A term that gains less than this in every scene is not worth its code.
const LEAST_WORTH: f64 = 0.01;
/// The factors by which the search moves a constant, from sweep to sweep.
const STEPS: [f64; 2] = [1.5, 1.2];
/// A move must gain this much on average. Smaller gains do not carry over to the other half.
const LEAST_GAIN: f64 = 0.0005;

/// The replies in each made-up world, by [`Half`]. A term's worth needs more of them than the search can afford.
const SEEDS: [u32; 2] = [4, 12];

#[derive(Clone, Copy)]
enum Half {
    Fitted,
    HeldBack,
}

/// A tuning, and what it is tried on.
#[derive(Clone, Copy)]
struct Trial {
    tuning: &'static Tuning,
    half: Half,
}

type Scene = (&'static str, fn(Trial) -> f64);

const SCENES: [Scene; 20] = [
    ("recorded first replies, by steps", |trial| trial.recorded(&[(0.05, true), (0.13, true)], false)),
    ("recorded later replies, by steps", |trial| trial.recorded(&[(0.05, true), (0.13, true)], true)),
    ("recorded first replies, in blocks", |trial| trial.recorded(&[(0.15, false), (0.4, false)], false)),
    ("recorded later replies, in blocks", |trial| trial.recorded(&[(0.15, false), (0.4, false)], true)),
    ("an excellent drafter", |trial| trial.first_replies(worlds(|_| 0.95), 300, |_| ())),
    ("a good drafter", |trial| trial.first_replies(worlds(|_| 0.85), 300, |_| ())),
    ("a fair drafter", |trial| trial.first_replies(worlds(|_| 0.65), 300, |_| ())),
    ("a good drafter, where rows are dear", |trial| trial.first_replies(dear_rows(|_| 0.85), 300, |_| ())),
    ("a fair drafter, where rows are dear", |trial| trial.first_replies(dear_rows(|_| 0.65), 300, |_| ())),
    ("a drafter that is always wrong", |trial| trial.first_replies(worlds(|_| 0.0), 400, |_| ())),
    ("hard passages", |trial| trial.first_replies(worlds(HARD_PASSAGES), 300, |_| ())),
    ("text that turns predictable", |trial| trial.first_replies(worlds(|at| f32::from(at >= 200)), 500, |_| ())),
    ("short requests, all hard", |trial| trial.short_requests(|_| |_| 0.0)),
    ("short requests, hard and easy", |trial| trial.short_requests(|at| if at % 4 < 2 { |_| 0.2 } else { |_| 0.9 })),
    ("a driver's cliffs", |trial| {
        trial.first_replies(worlds(|_| 0.85).take(3).map(|world| World { verify: CLIFFS, ..world }), 2000, |_| ())
    }),
    ("a free guess, seldom right", |trial| {
        trial.first_replies(worlds(|_| 0.1).step_by(3).map(|world| World { draft: 1e-4, ..world }), 400, |_| ())
    }),
    ("a context that grows", |trial| {
        trial.first_replies(
            worlds(|_| 0.85).skip(2).take(1).map(|world| World { attention: 5e-5, ..world }),
            8000,
            |_| (),
        )
    }),
    ("a machine whose speed swings", |trial| {
        trial.first_replies(worlds(|_| 0.65).skip(9).take(3).map(|world| World { swing: 0.25, ..world }), 4000, |_| ())
    }),
    ("after a busy moment", |trial| trial.first_replies(worlds(|_| 0.85), 500, Process::spoil_timings)),
    ("after a slow first draft", |trial| trial.first_replies(worlds(|_| 0.85), 300, Process::spoil_first_draft)),
];

/// Where drafting nearly pays, or barely does, luck decides much, so these worlds come six times each.
fn dear_rows(chance: fn(usize) -> f32) -> impl Iterator<Item = World> {
    worlds(chance).map(|world| World { verify: COMPUTE_BOUND[2], ..world })
}

/// The terms that can be switched off, each with the values that do so.
fn terms() -> Vec<Value> {
    vec![
        json!({"opening_depths": [99, 99]}),
        json!({"likely": 9.0}),
        json!({"allowance": 0.0}),
        json!({"first_reserve": 0.0, "most_reserve": 0.0}),
        json!({"most_debt": 1e9}),
        json!({"bend_spread": 0.0}),
        json!({"tiling": 0.0, "tiling_spread": 0.0}),
        json!({"drift": 0.0}),
        json!({"skew": 0.0}),
        json!({"curve_memory": 1e9}),
        json!({"surprise": 1e9}),
        json!({"level_blame": 0.0}),
        json!({"optimism": 0.0}),
        json!({"gain_after_hit": 0.0}),
        json!({"trust": 1e9}),
    ]
}

impl Trial {
    fn seeds(self, count: u32) -> impl Iterator<Item = u32> + Clone {
        (0..count).map(move |index| 1000 + 2 * index + self.half as u32)
    }

    fn recorded(self, drafters: &[(f32, bool)], in_one_process: bool) -> f64 {
        let pairs = MEASURED.into_iter().flat_map(|verify| drafters.iter().map(move |&drafter| (verify, drafter)));
        mean(pairs.map(|(verify, (draft, is_stepwise))| {
            let world = World { tuning: self.tuning, verify, draft, is_stepwise, noise: 0.15, ..CALM };
            let replies = RECORDED_REPLIES.lines().skip(self.half as usize).step_by(2).zip(self.seeds(u32::MAX));
            let mut process = world.process();
            speed(replies.map(|(reply, seed)| {
                let (world, tokens) = (World { recorded: reply.as_bytes(), seed, ..world }, reply.len());
                (tokens, if in_one_process { world.run_next(&mut process, tokens) } else { world.run(tokens) }.seconds)
            }))
        }))
    }

    fn first_replies(self, worlds: impl Iterator<Item = World>, tokens: usize, prepare: fn(&mut Process)) -> f64 {
        mean(worlds.zip(0..).map(|(world, index)| {
            speed(self.seeds(SEEDS[self.half as usize]).map(|seed| {
                let world = World { tuning: self.tuning, seed: seed + 100 * index, ..world };
                let mut process = world.process();
                prepare(&mut process);
                (tokens, world.run_in(&mut process, tokens).seconds)
            }))
        }))
    }

    fn short_requests(self, chance_in: fn(usize) -> fn(usize) -> f32) -> f64 {
        mean(worlds(|_| 0.0).map(|world| {
            let world = World { tuning: self.tuning, ..world };
            let mut process = world.process();
            let request =
                |(at, seed)| World { seed, chance: chance_in(at), ..world }.run_next(&mut process, 60).seconds;
            speed(self.seeds(20).enumerate().map(request).map(|seconds| (60, seconds)))
        }))
    }
}

/// Tokens for each plain step's time.
fn speed(replies: impl Iterator<Item = (usize, f32)>) -> f64 {
    let (tokens, seconds) = replies.fold((0, 0.0), |sums, reply| (sums.0 + reply.0, sums.1 + reply.1));
    tokens as f64 / f64::from(seconds)
}

fn mean(speeds: impl IntoIterator<Item = f64>) -> f64 {
    let logarithms: Vec<f64> = speeds.into_iter().map(f64::ln).collect();
    (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp()
}

fn speeds(constants: &Value, half: Half) -> [f64; SCENES.len()] {
    let tuning = Box::leak(serde_json::from_value(constants.clone()).unwrap());
    SCENES.map(|(_, scene)| scene(Trial { tuning, half }))
}

fn changed(constants: &Value, changes: &Value) -> Value {
    let mut constants = constants.clone();
    changes.as_object().unwrap().iter().for_each(|(name, value)| constants[name] = value.clone());
    constants
}

/// The neighbours of a constant. A share stays under 1.
fn neighbours(value: &Value, step: f64) -> Vec<Value> {
    let moved = |value: f64, by: f64| if value < 1.0 { value * by / (1.0 - value + value * by) } else { value * by };
    let rounded = |value: f64| json!(format!("{value:.1e}").parse::<f64>().unwrap());
    match value.as_u64() {
        Some(count) => vec![json!((count - 1).max(1)), json!(count + 1)],
        None => value.as_f64().iter().flat_map(|&it| [step, 1.0 / step].map(|by| rounded(moved(it, by)))).collect(),
    }
}

#[test]
#[ignore = "takes minutes; run it after a change to the policy"]
fn fit_the_constants() {
    let first = json!(FITTED);
    let (mut best, first_speeds) = (first.clone(), speeds(&first, Half::Fitted));
    // No scene may pay for the others' gains.
    let score = |constants: &Value| {
        let ratios: Vec<f64> = speeds(constants, Half::Fitted).iter().zip(first_speeds).map(|(a, b)| a / b).collect();
        mean(ratios.iter().map(|&ratio| ratio.min(ratio.powi(4))))
    };
    let mut best_score = 1.0;
    for step in STEPS {
        for name in first.as_object().unwrap().keys() {
            for value in neighbours(&best[name], step) {
                let tried = changed(&best, &json!({ name: value }));
                let score = score(&tried);
                if score > best_score + LEAST_GAIN {
                    (best, best_score) = (tried, score);
                    break;
                }
            }
        }
    }
    for (name, value) in best.as_object().unwrap().iter().filter(|&(name, value)| first[name] != *value) {
        println!("{name}: {value},");
    }
    let (before, after) = (speeds(&first, Half::HeldBack), speeds(&best, Half::HeldBack));
    for (index, (scene, _)) in SCENES.iter().enumerate() {
        println!("held back, {scene}: {:.3}x, and {:.3}x with those", before[index], after[index]);
    }
    assert!(mean(after) < mean(before) * (1.0 + LEAST_WORTH), "the constants above are better than those in use");
}

#[test]
#[ignore = "takes a minute; run it after a change to the policy"]
fn each_term_earns_its_place() {
    let (constants, mut idle) = (json!(FITTED), Vec::new());
    let with = speeds(&constants, Half::HeldBack);
    for term in terms() {
        let without = speeds(&changed(&constants, &term), Half::HeldBack);
        let gains = (0..SCENES.len()).map(|index| (with[index] / without[index] - 1.0, SCENES[index].0));
        let (gain, scene) = gains.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        println!(
            "{term}: {:+.1}% on average; {:+.1}% for {scene}",
            100.0 * (mean(with) / mean(without) - 1.0),
            100.0 * gain
        );
        idle.extend((gain < LEAST_WORTH).then_some(term.to_string()));
    }
    assert!(idle.is_empty(), "worth under 1% in every scene: {idle:?}");
}
