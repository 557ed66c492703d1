//! A request's sampling settings.

use std::collections::BTreeMap;

use crate::Result;
use crate::error::ensure;

const MAX_LOGPROBS: usize = 20;
const MAX_BIASES: usize = 1024;
/// Below this a temperature is greedy; its inverse could overflow.
const LEAST_TEMPERATURE: f32 = 1e-5;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Sampling {
    pub temperature: f32,
    /// 0 keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub seed: u64,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// How many of the last tokens the three penalties count. `None` is all.
    pub repeat_last_n: Option<usize>,
    pub logit_bias: BTreeMap<u32, f32>,
    pub logprobs: Option<usize>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repeat_last_n: None,
            logit_bias: BTreeMap::new(),
            logprobs: None,
        }
    }
}

impl Sampling {
    pub fn validate(&self, vocabulary: usize) -> Result<()> {
        let biases = self.logit_bias.values().map(|&bias| ("logit_bias", bias, -100.0, 100.0));
        let ranges = [
            ("temperature", self.temperature, 0.0, 100.0),
            ("top_p", self.top_p, 0.0, 1.0),
            ("min_p", self.min_p, 0.0, 1.0),
            ("repetition_penalty", self.repetition_penalty, 0.01, 100.0),
            ("presence_penalty", self.presence_penalty, -100.0, 100.0),
            ("frequency_penalty", self.frequency_penalty, -100.0, 100.0),
        ];
        for (name, value, least, most) in ranges.into_iter().chain(biases) {
            ensure!(
                (least..=most).contains(&value),
                InvalidInput,
                "{name} is {value}; it must be from {least} to {most}"
            );
        }
        if let Some(&id) = self.logit_bias.keys().next_back() {
            ensure!(
                (id as usize) < vocabulary,
                InvalidInput,
                "logit_bias names token {id}; the vocabulary has {vocabulary}"
            );
        }
        ensure!(self.logit_bias.len() <= MAX_BIASES, InvalidInput, "logit_bias may name at most {MAX_BIASES} tokens");
        let logprobs = self.logprobs.unwrap_or(0);
        ensure!(
            logprobs <= MAX_LOGPROBS,
            InvalidInput,
            "{logprobs} logprobs were asked for; the most is {MAX_LOGPROBS}"
        );
        Ok(())
    }

    pub fn is_greedy(&self) -> bool {
        self.temperature < LEAST_TEMPERATURE || self.top_k == 1
    }

    /// Whether the choice needs the leading tokens, and not only the best under the noise.
    pub fn truncates(&self) -> bool {
        !self.is_greedy() && (self.top_k > 0 || self.top_p < 1.0 || self.min_p > 0.0)
    }
}
