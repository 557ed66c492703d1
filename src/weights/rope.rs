//! Rotary position embeddings, and their scaling as each format states it.

use std::f64::consts::TAU;

use super::gguf::fields::Section;
use super::limits;
use super::settings::{Settings, unsupported};
use crate::error::{Result, ensure};

/// The old name and the new one. Where a config has both, the first counts.
const JSON_SECTIONS: [&str; 2] = ["rope_scaling", "rope_parameters"];

/// How a layer's queries and keys turn with their position. Nothing in it depends on a sequence's length.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    /// Radians per position of each rotated pair, with any scaling applied. A layer without RoPE has none.
    pub frequencies: Vec<f32>,
    /// Pair i is (2i, 2i + 1), as in a Llama GGUF, and not (i, i + pairs).
    pub adjacent_pairs: bool,
    /// What YaRN multiplies the rotated elements by.
    pub gain: f32,
    /// A further gain for the queries, all of whose elements are then rotated.
    pub temperature: Option<Temperature>,
    /// The positions that YaRN stretches the model to, or 0.
    pub yarn_context: usize,
    /// In a model that takes images, the pairs take turns by a token's time, row and column, and these are the most
    /// that go by its row and by its column. The others go by its time.
    pub sections: Option<[usize; 2]>,
}

/// The gain `1 + slope * ln(1 + floor(position / interval))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Temperature {
    pub slope: f64,
    pub interval: usize,
}

/// YaRN keeps the pairs that turn `fast_turns` times or more in the original `context`, slows by `factor` those that
/// turn `slow_turns` times or less, and blends between them.
#[derive(Clone, Copy, Debug)]
struct Yarn {
    factor: f64,
    context: f64,
    fast_turns: Option<f64>,
    slow_turns: Option<f64>,
    /// The blend begins and ends at whole pairs.
    truncate: Option<bool>,
    /// The gain is that of the first strength over that of the second.
    strengths: Option<[f64; 2]>,
}

/// What a `config.json` says of RoPE, as far as a GGUF file must say it too.
#[derive(Clone, Debug)]
pub(super) struct RopeStatement {
    pub base: f64,
    pub rotated: usize,
    scaling: Scaling,
}

#[derive(Clone, Copy, Debug)]
enum Scaling {
    None,
    Linear(f64),
    Yarn(Yarn),
    /// GGUF has no setting for it, but a tensor with a divisor for each pair.
    ByPair,
}

impl Rope {
    pub const NONE: Self = Self {
        frequencies: Vec::new(),
        adjacent_pairs: false,
        gain: 1.0,
        temperature: None,
        yarn_context: 0,
        sections: None,
    };

    /// Rotates the first `rotated` elements of each head.
    pub(super) fn new(head_dim: usize, rotated: usize, base: f64) -> Result<Self> {
        ensure!(
            (2..=head_dim).contains(&rotated) && rotated.is_multiple_of(2),
            Load,
            "RoPE cannot rotate {rotated} elements of a head of {head_dim}"
        );
        ensure!(base >= 1.0, Load, "the RoPE base {base} is below 1");
        let frequencies = (0..rotated / 2).map(|i| base.powf(-2.0 * i as f64 / rotated as f64) as f32).collect();
        Ok(Self { frequencies, ..Self::NONE })
    }

    /// The cosine and sine of each pair's angle, times the gains. A text token's time, row and column are equal.
    pub fn rotation(&self, place @ [time, ..]: [usize; 3]) -> impl Iterator<Item = [f32; 2]> {
        let warmth = self.temperature.map_or(0.0, |it| it.slope * ((time / it.interval) as f64).ln_1p());
        let gain = f64::from(self.gain) * (1.0 + warmth);
        let [rows, cols] = self.sections.unwrap_or_default();
        self.frequencies.iter().enumerate().map(move |(pair, frequency)| {
            let position = if pair / 3 < [0, rows, cols][pair % 3] { place[pair % 3] } else { time };
            let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
            [(gain * cos) as f32, (gain * sin) as f32]
        })
    }

    /// As a `config.json` states it. `share` of a head is rotated, unless the config says otherwise and may.
    pub(super) fn of_json(config: &Settings, head_dim: usize, share: Share) -> Result<(Self, RopeStatement)> {
        let (sections, rope) = (JSON_SECTIONS.map(|key| config.get(key).unwrap_or_default()), json_settings(config));
        let kind = sections.iter().find_map(|section| section.get("rope_type").or(section.get("type")));
        let share = match share {
            Share::ByDefault(share) => rope.positive("partial_rotary_factor")?.unwrap_or(share),
            Share::WholeHeads => 1.0,
        };
        ensure!(share <= 1.0, Load, "the setting partial_rotary_factor is {share}, but must be at most 1");
        let (base, rotated) = (rope.positive("rope_theta")?.unwrap_or(10_000.0), (head_dim as f64 * share) as usize);
        let is_proportional = kind.is_some_and(|kind| kind == "proportional");
        let mut this = Self::new(head_dim, if is_proportional { head_dim } else { rotated }, base)?;
        let scaling = match kind.map(|kind| (kind, kind.as_str())) {
            None | Some((_, Some("default"))) => Scaling::None,
            Some((_, Some("linear"))) => {
                let factor = rope.required_positive("factor")?;
                this.divide(|_, _| factor as f32)?;
                Scaling::Linear(factor)
            }
            // The frequencies are those of a whole head, and the slow pairs stand still.
            Some((_, Some("proportional"))) => {
                let factor = rope.positive("factor")?.unwrap_or(1.0) as f32;
                this.divide(|pair, _| if pair < rotated / 2 { factor } else { f32::INFINITY })?;
                Scaling::ByPair
            }
            Some((_, Some("llama3"))) => this.scale_like_llama3(&rope).map(|()| Scaling::ByPair)?,
            Some((_, Some("yarn"))) => {
                let context = rope.positive("original_max_position_embeddings")?;
                let yarn = Yarn {
                    context: context.map_or_else(|| rope.required_positive("max_position_embeddings"), Ok)?,
                    factor: rope.required_positive("factor")?,
                    fast_turns: rope.positive("beta_fast")?,
                    slow_turns: rope.positive("beta_slow")?,
                    truncate: rope.flag("truncate")?,
                    strengths: rope.unless_zero("mscale")?.zip(rope.unless_zero("mscale_all_dim")?).map(Into::into),
                };
                this.apply_yarn(base, yarn)?;
                this.gain = rope.positive("attention_factor")?.map_or(this.gain, |gain| gain as f32);
                Scaling::Yarn(yarn)
            }
            Some((kind, _)) => return Err(unsupported("rope_type", kind)),
        };
        let statement = RopeStatement { base, rotated: 2 * this.frequencies.len(), scaling };
        Ok((this, statement))
    }

    /// As GGUF metadata states it.
    pub(super) fn of_gguf(settings: &Settings, head_dim: usize, share: Share) -> Result<Self> {
        const SCALING: &str = "rope.scaling.type";
        let rotated = match share {
            Share::ByDefault(_) => settings.integer("rope.dimension_count", 1..=limits::WIDTH)?,
            Share::WholeHeads => None,
        };
        let base = settings.positive("rope.freq_base")?.unwrap_or(10_000.0);
        let mut this = Self::new(head_dim, rotated.unwrap_or(head_dim), base)?;

        // The second key is the older name, and 0 stands for no scaling.
        let factor = ["rope.scaling.factor", "rope.scale_linear"].iter().find_map(|key| settings.get(key)?.as_f64());
        let factor = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
        settings.only(SCALING, &["none".into(), "linear".into(), "yarn".into()])?;
        match settings.text(SCALING)?.as_deref() {
            Some("none") => {}
            Some("yarn") => {
                settings.only("rope.scaling.yarn_attn_factor", &[])?;
                settings.only("rope.scaling.yarn_ext_factor", &[])?;
                let context = settings.positive("rope.scaling.original_context_length")?;
                let yarn = Yarn {
                    context: context.map_or_else(|| settings.required_positive("context_length"), Ok)?,
                    factor,
                    fast_turns: settings.positive("rope.scaling.yarn_beta_fast")?,
                    slow_turns: settings.positive("rope.scaling.yarn_beta_slow")?,
                    truncate: settings.flag("rope.scaling.yarn_truncate")?,
                    strengths: settings.unless_zero("rope.scaling.yarn_log_multiplier")?.map(|second| [1.0, second]),
                };
                this.apply_yarn(base, yarn)?;
            }
            _ => this.divide(|_, _| factor as f32)?,
        }
        this.gain *= settings.positive("rope.scaling.attn_factor")?.unwrap_or(1.0) as f32;
        Ok(this)
    }

    /// Divides each frequency by `divisor(pair, frequency)`.
    pub(super) fn divide(&mut self, divisor: impl Fn(usize, f32) -> f32) -> Result<()> {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let divisor = divisor(pair, *frequency);
            ensure!(divisor >= 1e-3, Load, "RoPE scaling divides a frequency by {divisor}");
            *frequency /= divisor;
        }
        Ok(())
    }

    /// Slows the long wavelengths by a factor, keeps the short ones, and blends between them.
    fn scale_like_llama3(&mut self, rope: &Settings) -> Result<()> {
        let factor = rope.required_positive("factor")?;
        let (low, high) = (rope.required_positive("low_freq_factor")?, rope.required_positive("high_freq_factor")?);
        let context = rope.required_positive("original_max_position_embeddings")?;
        self.divide(|_, frequency| blend(factor, (context * f64::from(frequency) / TAU - low) / (high - low)))
    }

    fn apply_yarn(&mut self, base: f64, yarn: Yarn) -> Result<()> {
        let (Yarn { factor, context, .. }, pairs) = (yarn, self.frequencies.len() as f64);
        let pair_with = |turns: f64| pairs * (context / (turns * TAU)).log(base);
        let (first, last) = (pair_with(yarn.fast_turns.unwrap_or(32.0)), pair_with(yarn.slow_turns.unwrap_or(1.0)));
        let (first, last) = if yarn.truncate.unwrap_or(true) { (first.floor(), last.ceil()) } else { (first, last) };
        let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        let [above, below] = yarn.strengths.unwrap_or([1.0, 0.0]).map(|it| 1.0 + 0.1 * it * factor.max(1.0).ln());
        self.gain = (above / below) as f32;
        self.yarn_context = ((context * factor) as usize).min(limits::CONTEXT);
        self.divide(|pair, _| blend(factor, 1.0 - (pair as f64 - first) / (last - first).max(1e-3)))
    }
}

impl RopeStatement {
    /// Writes the settings from which [`Rope::of_gguf`] makes `rope`, but for the [`divisors`](Self::divisors).
    pub fn write(&self, rope: &Rope, section: &mut Section) -> Result<()> {
        section.set("rope.freq_base", self.base as f32);
        section.set("rope.dimension_count", self.rotated);
        match self.scaling {
            Scaling::None | Scaling::ByPair => {}
            Scaling::Linear(factor) => {
                section.set("rope.scaling.type", "linear");
                section.set("rope.scaling.factor", factor as f32);
            }
            Scaling::Yarn(Yarn { factor, context, fast_turns, slow_turns, truncate, strengths }) => {
                section.set("rope.scaling.type", "yarn");
                section.set("rope.scaling.factor", factor as f32);
                section.set("rope.scaling.original_context_length", context as usize);
                section.set("rope.scaling.yarn_truncate", truncate.unwrap_or(true));
                section.set_some("rope.scaling.yarn_beta_fast", fast_turns.map(|turns| turns as f32));
                section.set_some("rope.scaling.yarn_beta_slow", slow_turns.map(|turns| turns as f32));
                // llama.cpp reads this key only for the family that has a temperature.
                let strength = strengths.filter(|_| rope.temperature.is_some()).map(|[_, second]| second as f32);
                section.set_some("rope.scaling.yarn_log_multiplier", strength);
                let rest = rope.gain / Rope::of_gguf(&section.settings(), self.rotated, Share::WholeHeads)?.gain;
                section.set_some("rope.scaling.attn_factor", Some(rest).filter(|rest| (rest - 1.0).abs() > 1e-6));
            }
        }
        Ok(())
    }

    /// What the plain frequencies are divided by to give those of `rope`, if no setting says it.
    pub fn divisors(&self, rope: &Rope) -> Option<Vec<f32>> {
        // A pair that stands still has this divisor in llama.cpp's files.
        const LARGEST: f32 = 1e30;
        let plain = Rope::new(self.rotated, self.rotated, self.base).ok()?.frequencies;
        let divisors = plain.iter().zip(&rope.frequencies).map(|(plain, scaled)| (plain / scaled).min(LARGEST));
        (matches!(self.scaling, Scaling::ByPair) && !rope.frequencies.is_empty()).then(|| divisors.collect())
    }
}

/// A config's settings, with those of its sections on RoPE in front.
pub(super) fn json_settings<'a>(config: &'a Settings) -> Settings<'a> {
    let sections = JSON_SECTIONS.into_iter().rev().filter_map(|key| config.get(key)?.as_object().cloned());
    config.overridden(sections.flatten().filter(|(_, value)| !value.is_null()).collect())
}

/// The share of each head that RoPE rotates.
#[derive(Clone, Copy)]
pub(super) enum Share {
    /// This share, unless the file states another.
    ByDefault(f64),
    /// The code of drafters and of many families rotates whole heads, whatever share the file states.
    WholeHeads,
}

/// The divisor of a frequency of which the share `kept` stays, while the rest is divided by `factor`.
fn blend(factor: f64, kept: f64) -> f32 {
    let kept = kept.clamp(0.0, 1.0);
    (1.0 / ((1.0 - kept) / factor + kept)) as f32
}
