//! The delta rule for one head, strip by strip.

use super::MAX_HEAD_DIM;
use crate::backend::Visit;
use crate::backend::cpu::activations::{BLOCK, blocks, blocks_mut};
use crate::backend::cpu::pool::span;
use crate::backend::cpu::simd::{Floats, Lanes, Path, Simd, unrolled, vectorized};

pub(super) type Head = [f32; MAX_HEAD_DIM];

/// One row of one head, on its way through the recurrence.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Step {
    /// The query, key and value.
    pub inputs: [Head; 3],
    pub output: Head,
    /// The decay and the strength of the update, in the first two lanes.
    pub gates: Lanes,
}

/// One head's state.
pub(super) struct State<'a> {
    pub words: &'a mut [f32],
    pub dim: usize,
    /// What a restart goes back to. `None` is zeros.
    pub origin: Option<&'a [f32]>,
    /// The words hold nothing yet, so the first visit restarts too.
    pub is_fresh: bool,
}

/// Sums over the keys are kept in this many interleaved parts, to keep the multipliers busy.
const WAYS: usize = 2;

/// The rows of a strip, in sets of [`WAYS`].
type Strip = [[[Lanes; 2]; WAYS]];

/// Takes a step for each visit. The state's bits do not depend on `OUTPUT`.
pub(super) fn recur<const OUTPUT: bool>(path: Path, state: State, visits: &[Visit], steps: &mut [Step]) {
    let State { words: state, dim, origin, is_fresh } = state;
    let (strips, words) = (dim / BLOCK, dim * BLOCK);
    vectorized!(path, |s| for index in 0..strips {
        let own = span(index * words, words);
        let next = origin.filter(|_| is_fresh).unwrap_or(state)[own.end..].as_ptr();
        let mut recalled = [s.splat(0.0); 2];
        for (at, visit) in visits.iter().enumerate() {
            let restarts = visit.restarts || at == 0 && is_fresh;
            match origin {
                Some(origin) if restarts => state[own.clone()].copy_from_slice(&origin[own.clone()]),
                None if restarts => state[own.clone()].fill(0.0),
                _ => {}
            }
            let strip = blocks_mut(&mut state[own.clone()]).as_chunks_mut().0;
            let Step { inputs: [query, key, value], gates, .. } = &steps[at];
            if restarts || at == 0 {
                recalled = recall(s, strip, key);
            }
            let (decay, strength, value) = (s.splat(gates[0]), s.splat(gates[1]), &blocks(value)[index]);
            let change = [
                strength * (s.load(&value[0]) - decay * recalled[0]),
                strength * (s.load(&value[1]) - decay * recalled[1]),
            ];
            let vectors = [query, key, &steps[(at + 1).min(visits.len() - 1)].inputs[1]];
            let fetch = if at == 0 && index + 1 < strips { next.cast() } else { strip.as_ptr().cast() };
            let output;
            (output, recalled) = match OUTPUT && visit.is_leaf {
                true => update::<_, true, false>(s, strip, decay, change, vectors, fetch),
                false => update::<_, OUTPUT, true>(s, strip, decay, change, vectors, fetch),
            };
            blocks_mut(&mut steps[at].output)[index] = [output[0].to_array(), output[1].to_array()];
        }
    });
}

/// The strip's product with a key.
#[inline(always)]
fn recall<S: Simd>(s: S, strip: &Strip, key: &Head) -> [S::F; 2] {
    let mut sums = [[s.splat(0.0); 2]; WAYS];
    for (rows, key) in strip.iter().zip(key.as_chunks::<WAYS>().0) {
        for way in 0..WAYS {
            for half in 0..2 {
                sums[way][half] = s.load(&rows[way][half]).mul_add(s.splat(key[way]), sums[way][half]);
            }
        }
    }
    total(sums)
}

/// Decays the strip and adds `key * change`. In the same sweep it takes the products with the query and, in the order
/// of [`recall`], with the next key, and it asks for a strip's worth of memory from `fetch`. Without `ADVANCE`,
/// only the query sees the change.
#[inline(always)]
fn update<S: Simd, const OUTPUT: bool, const ADVANCE: bool>(
    s: S,
    strip: &mut Strip,
    decay: S::F,
    change: [S::F; 2],
    [query, key, next_key]: [&Head; 3],
    mut fetch: *const u8,
) -> ([S::F; 2], [S::F; 2]) {
    let (mut outputs, mut recalled) = ([[s.splat(0.0); 2]; WAYS], [[s.splat(0.0); 2]; WAYS]);
    unrolled!(for sweep in [0, 1] {
        // Where registers are few, the sums of both halves would spill, so each half has a sweep of its own.
        // Elsewhere the first sweep takes both, and the second is empty.
        let halves = if S::PAIRS { sweep..sweep + 1 } else { 2 * sweep..2 };
        let [query, key, next_key] = [query, key, next_key].map(|head| head.as_chunks::<WAYS>().0);
        for (rows, ((query, key), next_key)) in strip.iter_mut().zip(query.iter().zip(key).zip(next_key)) {
            for way in 0..WAYS {
                let (query, key, next_key) = (s.splat(query[way]), s.splat(key[way]), s.splat(next_key[way]));
                for half in halves.clone() {
                    s.prefetch(fetch);
                    fetch = fetch.wrapping_add(size_of::<Lanes>());
                    let old = s.load(&rows[way][half]);
                    let state = key.mul_add(change[half], decay * old);
                    if ADVANCE {
                        rows[way][half] = state.to_array();
                    }
                    recalled[way][half] = if ADVANCE { state } else { old }.mul_add(next_key, recalled[way][half]);
                    if OUTPUT {
                        outputs[way][half] = state.mul_add(query, outputs[way][half]);
                    }
                }
            }
        }
    });
    (total(outputs), total(recalled))
}

#[inline(always)]
fn total<F: Floats>([even, odd]: [[F; 2]; WAYS]) -> [F; 2] {
    [even[0] + odd[0], even[1] + odd[1]]
}
