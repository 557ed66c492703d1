//! Penalties, masks, and the ranking of logits.

use super::compare::{Expected, best, close, first_fault, log_sum_exp, pick, same_bits, widen};
use super::rig::Rig;
use crate::Result;
use crate::backend::{Adjust, FORBIDDEN, Forbid, MAX_RANKED, Op, Rank, gumbel};

pub fn adjust(rig: &mut Rig) -> Result<()> {
    for (len, count) in [(5, 1), (9000, 3001)] {
        rig.begin(format!("Adjust of {count} in {len} logits"));
        let logits = rig.random.values(len, 5.0);
        let mut expected: Vec<_> = widen(&logits).into_iter().map(|value| Expected { value, slack: 0.0 }).collect();
        let mut entries = Vec::new();
        for &index in &rig.random.permutation(len)[..count] {
            let [positive, negative, bias] =
                [(0.5, 1.0), (1.0, 2.0), (-3.0, 3.0)].map(|(a, b)| rig.random.between(a, b));
            entries.extend([index, positive.to_bits(), negative.to_bits(), bias.to_bits()]);
            let logit = f64::from(logits[index as usize]);
            let value = logit * f64::from(if logit > 0.0 { positive } else { negative }) + f64::from(bias);
            expected[index as usize] = Expected { value, slack: 4e-6 };
        }
        let (region, entries) = (rig.filled(&logits)?, rig.pass.add_words(entries));
        rig.pass.push(Op::Adjust(Adjust { logits: region.buffer, entries }));
        let got = rig.read(region)?;
        close(&rig.case, &got, &expected, len)?;
    }
    Ok(())
}

pub fn forbid(rig: &mut Rig) -> Result<()> {
    for vocabulary in [37, 5000] {
        rig.begin(format!("Forbid among {vocabulary} logits"));
        let mut logits = rig.random.values(4 * vocabulary, 3.0);
        logits[3 * vocabulary + 2] = f32::INFINITY;
        let (mut expected, mut masks) = (logits.clone(), Vec::new());
        // Row 1 has no mask. With three tokens allowed, whole slices of a row are forbidden.
        for (row, count) in [(3, 1), (0, 3), (2, vocabulary / 2)] {
            let mut mask = vec![0; vocabulary.div_ceil(32)];
            for (place, token) in rig.random.permutation(vocabulary).into_iter().enumerate() {
                let logit = &mut expected[row * vocabulary + token as usize];
                mask[token as usize / 32] |= u32::from(place < count) << (token % 32);
                if place >= count && logit.is_finite() {
                    *logit = FORBIDDEN;
                }
            }
            masks.extend([row as u32].into_iter().chain(mask));
        }
        let (region, masks) = (rig.filled(&logits)?, rig.pass.add_words(masks));
        rig.pass.push(Op::Forbid(Forbid { logits: region.buffer, vocabulary, masks }));
        let got = rig.read(region)?;
        same_bits(&rig.case, &got, &expected, vocabulary)?;

        let queries = [(0, 0.01, Some(5)), (0, 1e5, None), (2, 1.0, Some(6))];
        let queries = queries.map(|(row, scale, noise)| Query { row, scale, noise });
        let ranked = run(rig, &got, vocabulary, &queries, 3)?;
        for (index, &query) in queries.iter().enumerate() {
            let row = &expected[query.row * vocabulary..][..vocabulary];
            check_query(&format!("{}, query {index}", rig.case), row, query, &ranked, index, 3)?;
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Query {
    row: usize,
    scale: f32,
    noise: Option<u32>,
}

struct Ranked {
    ids: Vec<usize>,
    values: Vec<f32>,
    log_sums: Vec<f32>,
}

/// The backend's answer, with its ids checked to be tokens.
fn run(rig: &mut Rig, logits: &[f32], vocabulary: usize, queries: &[Query], keep: usize) -> Result<Ranked> {
    let logits = rig.input(logits)?;
    let (ids, values) = (rig.output(queries.len() * keep)?, rig.output(queries.len() * keep)?);
    let log_sums = rig.output(queries.len())?;
    let words = |query: &Query| {
        [query.row as u32, query.scale.to_bits(), query.noise.is_some().into(), query.noise.unwrap_or(0xdead)]
    };
    let queries = rig.pass.add_words(queries.iter().flat_map(words));
    rig.pass.push(Op::Rank(Rank {
        logits,
        vocabulary,
        queries,
        keep,
        ids: ids.buffer,
        values: values.buffer,
        log_sums: log_sums.buffer,
    }));
    let ids: Vec<usize> = rig.read(ids)?.iter().map(|word| word.to_bits() as usize).collect();
    first_fault(&rig.case, ids.len(), keep, |index| ids[index] < vocabulary, |index| format!("id {}", ids[index]))?;
    Ok(Ranked { ids, values: rig.read(values)?, log_sums: rig.read(log_sums)? })
}

pub fn rank(rig: &mut Rig) -> Result<()> {
    const KEY: u32 = 0x5eed_1234;
    for &(vocabulary, keeps) in rig.depth.take(1, &[(248_320, [1, 20]), (1000, [16, MAX_RANKED]), (37, [1, 37])]) {
        rig.begin(format!("Rank of {vocabulary} logits"));
        let mut logits = rig.random.values(4 * vocabulary, 3.0);
        for token in 0..vocabulary {
            // Row 1 is full of ties. Row 2 cancels the noise, so that an error in any token's noise shows.
            logits[vocabulary + token] = (logits[vocabulary + token] - 20.0).round();
            logits[2 * vocabulary + token] = logits[2 * vocabulary + token] / 1000.0 - gumbel(KEY, token as u32);
        }
        // In row 3 the last token wins, and the exponential overflows.
        logits[4 * vocabulary - 1] = 7e4;
        let queries = [(1, 1.0, None), (0, 1.25, Some(77)), (2, 1.0, Some(KEY)), (0, 0.5, None), (3, 2.0, None)]
            .map(|(row, scale, noise)| Query { row, scale, noise });
        let mut log_sums = Vec::new();
        for keep in keeps {
            rig.step(&format!("keeping {keep}"), |rig| {
                let ranked = run(rig, &logits, vocabulary, &queries, keep)?;
                for (index, &query) in queries.iter().enumerate() {
                    let row = &logits[query.row * vocabulary..][..vocabulary];
                    check_query(&format!("{}, query {index}", rig.case), row, query, &ranked, index, keep)?;
                }
                log_sums.push(ranked.log_sums);
                Ok(())
            })?;
        }
        same_bits(&format!("{}, log_sums whatever is kept", rig.case), &log_sums[1], &log_sums[0], 1)?;
        let widths = if vocabulary <= 1000 { rig.depth.widths() } else { &[3] };
        rig.rows_are_independent(widths, queries.len(), |rig, rows| {
            let ranked = run(rig, &logits, vocabulary, &pick(&queries, 1, rows), keeps[0])?;
            let rows = ranked.ids.chunks(keeps[0]).zip(ranked.log_sums);
            Ok(rows.flat_map(|(ids, log_sum)| ids.iter().map(|&id| id as f32).chain([log_sum])).collect())
        })?;
        rig.step("logits that are not finite", |rig| faults_are_reported(rig, vocabulary, keeps))?;
    }
    Ok(())
}

fn check_query(case: &str, logits: &[f32], query: Query, ranked: &Ranked, index: usize, keep: usize) -> Result<()> {
    let scaled: Vec<f64> = logits.iter().map(|&logit| f64::from(logit) * f64::from(query.scale)).collect();
    let noise = |token: usize| query.noise.map_or(0.0, |key| f64::from(gumbel(key, token as u32)));
    let scores: Vec<f64> = scaled.iter().enumerate().map(|(token, score)| score + noise(token)).collect();
    let (got, expected) = (&ranked.ids[index * keep..][..keep], best(&scores, keep));
    // Logarithms differ in their last bits, so noisy scores that all but tie may swap.
    let all_but_ties = |place: usize| {
        (scores[got[place]] - scores[expected[place]]).abs() < 5e-5 && !got[..place].contains(&got[place])
    };
    let holds = |place: usize| if query.noise.is_some() { all_but_ties(place) } else { got[place] == expected[place] };
    first_fault(case, keep, keep, holds, |place| {
        let show = |id: usize| format!("id {id} (score {})", scores[id] as f32);
        format!("got {}, expected {}", show(got[place]), show(expected[place]))
    })?;
    same_bits(&format!("{case}, values"), &ranked.values[index * keep..][..keep], &pick(logits, 1, got), keep)?;
    let value = log_sum_exp(&scaled);
    let expected = Expected { value, slack: 1e-4 + 1e-6 * value.abs() };
    close(&format!("{case}, log_sums"), &ranked.log_sums[index..=index], &[expected], 1)
}

fn faults_are_reported(rig: &mut Rig, vocabulary: usize, keeps: [usize; 2]) -> Result<()> {
    let mut logits = rig.random.values(5 * vocabulary, 3.0);
    logits[..vocabulary].fill(f32::NAN);
    logits[2 * vocabulary - 1] = f32::NAN;
    logits[2 * vocabulary] = f32::INFINITY;
    logits[3 * vocabulary + vocabulary / 2] = f32::NEG_INFINITY;
    for (keep, noise) in keeps.into_iter().zip([None, Some(9)]) {
        let queries = [0, 1, 2, 3, 4].map(|row| Query { row, scale: 1.0, noise });
        let log_sums = run(rig, &logits, vocabulary, &queries, keep)?.log_sums;
        let holds = |row: usize| if row < 4 { log_sums[row].is_nan() } else { log_sums[row].is_finite() };
        first_fault(&rig.case, 5, 1, holds, |row| {
            format!("log_sums has {}, and NaN belongs in rows 0 to 3", log_sums[row])
        })?;
    }
    Ok(())
}
