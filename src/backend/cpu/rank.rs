//! From logits to tokens.

use super::context::Context;
use super::pool::{Disjoint, span};
use super::simd::{Floats, LANES, Lanes, Path, Simd, vectorized};
use crate::Result;
use crate::backend::{Adjust, FORBIDDEN, Forbid, MAX_RANKED, Rank, Score, Select, Spread, gumbel, mix};
use crate::error::ensure;

/// The highest scores so far, best first. Ids are offered in rising order, so ties go to the lowest.
pub(super) struct Best {
    scores: [f32; MAX_RANKED],
    ids: [u32; MAX_RANKED],
    len: usize,
    keep: usize,
}

impl Best {
    pub fn new(keep: usize) -> Self {
        Self { scores: [f32::NEG_INFINITY; MAX_RANKED], ids: [0; MAX_RANKED], len: 0, keep }
    }

    /// What a score must exceed, once the list is full.
    fn bar(&self) -> Option<f32> {
        (self.len == self.keep).then(|| self.scores[self.keep - 1])
    }

    /// NaN counts as the lowest score.
    pub fn offer(&mut self, score: f32, id: u32) {
        let score = score.max(f32::NEG_INFINITY);
        if self.bar().is_some_and(|bar| score <= bar) {
            return;
        }
        let place = self.scores[..self.len].partition_point(|&other| other >= score);
        self.len = self.keep.min(self.len + 1);
        self.scores.copy_within(place..self.len - 1, place + 1);
        self.ids.copy_within(place..self.len - 1, place + 1);
        (self.scores[place], self.ids[place]) = (score, id);
    }

    pub fn ids(&self) -> &[u32] {
        &self.ids[..self.len]
    }
}

pub(super) fn adjust(cx: &Context, op: &Adjust) -> Result<()> {
    let entries = cx.words(op.entries)?.as_chunks::<4>().0;
    let mut logits = cx.write::<f32>(op.logits)?;
    for entry in entries {
        let (logit, [_, positive, negative, bias]) = (&mut logits[entry[0] as usize], entry.map(f32::from_bits));
        *logit = logit.mul_add(if *logit > 0.0 { positive } else { negative }, bias);
    }
    Ok(())
}

pub(super) fn spread(cx: &Context, op: &Spread) -> Result<()> {
    let (&Spread { width, vocabulary, .. }, rows) = (op, cx.words(op.rows)?);
    let base = cx.read::<f32>(op.base)?;
    let bias = cx.read_optional(op.bias)?;
    let places = op.places.map(|places| cx.read::<u32>(places)).transpose()?;
    let mut output = cx.write::<f32>(op.output)?;
    for (index, (output, &row)) in output.chunks_mut(vocabulary).zip(rows).enumerate() {
        let (base, bias) = (&base[row as usize * width..][..width], bias.as_ref().map(|bias| &bias[index * width..]));
        let (listed, rest) = output.split_at_mut(if places.is_some() { vocabulary } else { width.min(vocabulary) });
        rest.fill(FORBIDDEN);
        for (token, logit) in listed.iter_mut().enumerate() {
            let place = places.as_ref().map_or(token, |places| places[token] as usize);
            *logit = base.get(place).map_or(FORBIDDEN, |&base| bias.map_or(base, |bias| base + bias[place]));
        }
    }
    Ok(())
}

pub(super) fn score(cx: &Context, op: &Score) -> Result<()> {
    let (path, Score { first, count, first_row, rows, width, vocabulary, .. }) = (cx.path, *op);
    let (table, ids, input) = (&*cx.read::<f32>(op.table)?, &*cx.read::<u32>(op.ids)?, &*cx.read::<f32>(op.input)?);
    let output = &mut cx.write::<f32>(op.output)?[first_row * vocabulary..][..rows * vocabulary];
    cx.pool.run_chunks(output, vocabulary, rows * count * width / LANES, &|row, logits, _| {
        let hidden = input[(first_row + row) * width..][..width].as_chunks::<LANES>().0;
        for entry in first..first + count {
            let Some(logit) = logits.get_mut(ids[entry] as usize) else { continue };
            let weights = table[entry * width..][..width].as_chunks::<LANES>().0;
            *logit = vectorized!(path, |s| {
                let mut sums = s.splat(0.0);
                for (weights, hidden) in weights.iter().zip(hidden) {
                    sums = s.load(weights).mul_add(s.load(hidden), sums);
                }
                sums.sum()
            });
        }
    })
}

pub(super) fn forbid(cx: &Context, op: &Forbid) -> Result<()> {
    let masks = cx.words(op.masks)?.chunks_exact(op.mask_words());
    let mut logits = cx.write::<f32>(op.logits)?;
    let bits: [u32; 32] = std::array::from_fn(|bit| 1 << bit);
    for mask in masks {
        let row = &mut logits[mask[0] as usize * op.vocabulary..][..op.vocabulary];
        for (logits, &allowed) in row.chunks_mut(32).zip(&mask[1..]).filter(|(_, allowed)| **allowed != u32::MAX) {
            // With no branch and no shift, this vectorises on any processor.
            for (logit, bit) in logits.iter_mut().zip(bits) {
                *logit = if (allowed & bit == 0) & logit.is_finite() { FORBIDDEN } else { *logit };
            }
        }
    }
    Ok(())
}

pub(super) fn rank(cx: &Context, op: &Rank) -> Result<()> {
    let (path, Rank { vocabulary, keep, .. }) = (cx.path, *op);
    ensure!((1..=MAX_RANKED.min(vocabulary)).contains(&keep), Internal, "cannot rank {keep} of {vocabulary} tokens");
    let queries = cx.words(op.queries)?.as_chunks::<4>().0;
    let logits = &*cx.read::<f32>(op.logits)?;
    let ids = &mut *cx.write::<u32>(op.ids)?;
    let values = &mut *cx.write::<f32>(op.values)?;
    let log_sums = &mut *cx.write::<f32>(op.log_sums)?;
    let (ids, values, log_sums) = (Disjoint::new(ids), Disjoint::new(values), Disjoint::new(log_sums));
    cx.pool.run(queries.len(), queries.len() * vocabulary, &|query, _| {
        let ([row, scale, noisy, key], own) = (queries[query], span(query * keep, keep));
        let (logits, scale) = (&logits[row as usize * vocabulary..][..vocabulary], f32::from_bits(scale));
        // SAFETY: each task writes the results of its own query.
        let (ids, values, log_sum) =
            unsafe { (ids.part(own.clone()), values.part(own), log_sums.part(span(query, 1))) };
        let mut best = Best::new(keep);
        offer_all(path, logits, scale, (noisy != 0).then_some(key), &mut best);
        ids.copy_from_slice(best.ids());
        values.iter_mut().zip(best.ids()).for_each(|(value, &id)| *value = logits[id as usize]);
        log_sum[0] = vectorized!(path, |s| log_sum_exp(s, logits, scale));
    })
}

/// Offers every token that might rank, and so spares most of them the logarithms of their noise.
fn offer_all(path: Path, logits: &[f32], scale: f32, key: Option<u32>, best: &mut Best) {
    let offer = |best: &mut Best, first: usize, logits: &[f32]| {
        for (logit, token) in logits.iter().zip(first as u32..) {
            best.offer(logit.mul_add(scale, key.map_or(0.0, |key| gumbel(key, token))), token);
        }
    };
    let (vectors, rest) = logits.as_chunks::<LANES>();
    vectorized!(path, |s| {
        for (index, logits) in vectors.iter().enumerate() {
            let noise = match key {
                Some(key) => s.load(&noise_bounds(key, (index * LANES) as u32)),
                None => s.splat(0.0),
            };
            match best.bar() {
                Some(bar) if !s.load(logits).mul_add(s.splat(scale), noise).any_above(s.splat(bar)) => {}
                _ => offer(best, index * LANES, logits),
            }
        }
        offer(best, vectors.len() * LANES, rest);
    });
}

/// Values above the [`gumbel`] noise of 16 tokens: `-ln(-ln(u))` is below `-ln(1 - u)`, and that below what the
/// exponent of `1 - u` alone gives.
#[inline(always)]
fn noise_bounds(key: u32, first: u32) -> Lanes {
    let mut bounds = [0.0; LANES];
    for (lane, bound) in bounds.iter_mut().enumerate() {
        let complement = !mix(mix(first.wrapping_add(lane as u32) ^ key).wrapping_add(key)) >> 9;
        let exponent = ((complement as i32 as f32 + 0.5).to_bits() >> 23) as i32 as f32;
        *bound = (150.1 - exponent) * std::f32::consts::LN_2;
    }
    bounds
}

#[inline(always)]
fn log_sum_exp<S: Simd>(s: S, logits: &[f32], scale: f32) -> f32 {
    let (vectors, rest) = logits.as_chunks::<LANES>();
    // `faults` stays zero unless a logit is NaN or infinite.
    let (mut largest, mut faults) = (s.splat(f32::NEG_INFINITY), s.splat(0.0));
    for logits in vectors {
        let logits = s.load(logits);
        (largest, faults) = (logits.max(largest), faults + logits * s.splat(0.0));
    }
    let largest = rest.iter().copied().fold(largest.largest(), f32::max);
    let mut sums = faults;
    for logits in vectors {
        sums = sums + s.exp((s.load(logits) - s.splat(largest)) * s.splat(scale));
    }
    let rest: f32 = rest.iter().map(|logit| ((logit - largest) * scale).exp() + logit * 0.0).sum();
    largest * scale + (sums.sum() + rest).ln()
}

pub(super) fn select(cx: &Context, op: &Select) -> Result<()> {
    let ((segments, _), Select { candidates, rank, .. }) = (cx.batch(op.batch)?, *op);
    ensure!((1..=MAX_RANKED).contains(&candidates), Internal, "cannot select among {candidates} candidates");
    let ids = cx.read::<u32>(op.ids)?;
    let values = cx.read::<f32>(op.values)?;
    let gates = cx.read::<f32>(op.gate)?;
    let anchors = cx.read::<f32>(op.anchors)?;
    let predecessors = cx.read::<f32>(op.predecessors)?;
    let successors = cx.read::<f32>(op.successors)?;
    let mut output = cx.write::<[u32; 2]>(op.output)?;
    for (index, segment) in segments.iter().enumerate() {
        let mut previous = &anchors[index * rank..][..rank];
        for row in span(segment.first_row as usize, segment.rows as usize) {
            let (mut scores, mut best) = ([0.0; MAX_RANKED], Best::new(1));
            for (candidate, score) in scores[..candidates].iter_mut().enumerate() {
                let entry = row * candidates + candidate;
                let terms = previous.iter().zip(&gates[row * rank..]).zip(&successors[entry * rank..]);
                *score = values[entry] + terms.map(|((p, gate), successor)| p * gate * successor).sum::<f32>();
                best.offer(*score, candidate as u32);
            }
            let choice = best.ids()[0] as usize;
            let total: f32 = scores[..candidates].iter().map(|score| (score - scores[choice]).exp()).sum();
            output[row] = [ids[row * candidates + choice], total.recip().to_bits()];
            previous = &predecessors[(row * candidates + choice) * rank..][..rank];
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_noise_bounds_are_bounds_and_close() {
        for first in (0..1 << 20).step_by(LANES) {
            for (bound, token) in noise_bounds(7, first).into_iter().zip(first..) {
                let noise = gumbel(7, token);
                assert!(bound > noise && bound < noise.max(0.0) + 1.3, "{bound} for {noise}");
            }
        }
    }
}
