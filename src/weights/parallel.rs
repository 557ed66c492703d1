//! Work at load, such as making a matrix's rows, on several threads. Their number changes no byte.
//!
//! Each piece of work has a pool of its own: rayon's global one would have no threads in the child of a fork.

use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

/// About how many weights a thread takes at a time.
const TASK_WEIGHTS: usize = 1 << 18;

/// The threads that were asked for, or else one for each processor.
pub(crate) fn threads_or_all(threads: Option<usize>) -> usize {
    threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
}

/// The bytes of a matrix of this shape. `fill` gets a row's index, room for `cols` values, and the row's bytes.
pub(super) fn make_rows(
    [rows, cols]: [usize; 2],
    row_bytes: usize,
    threads: usize,
    fill: impl Fn(usize, &mut [f32], &mut [u8]) + Sync,
) -> Vec<u8> {
    let (mut bytes, task_rows) = (vec![0; rows * row_bytes], TASK_WEIGHTS.div_ceil(cols));
    for_each_chunk(&mut bytes, task_rows * row_bytes, threads, |task, rows| {
        let mut values = vec![0.0; cols];
        for (row, out) in rows.chunks_mut(row_bytes).enumerate() {
            fill(task * task_rows + row, &mut values, out);
        }
    });
    bytes
}

/// Calls `task` with the index and the elements of each chunk of `len`.
pub(crate) fn for_each_chunk<T: Send>(
    all: &mut [T],
    len: usize,
    threads: usize,
    task: impl Fn(usize, &mut [T]) + Sync,
) {
    let (threads, task) =
        (threads.min(all.len().div_ceil(len)), |(index, chunk): (usize, &mut [T])| task(index, chunk));
    if !in_pool(threads, || all.par_chunks_mut(len).enumerate().for_each(task)) {
        all.chunks_mut(len).enumerate().for_each(task);
    }
}

/// Runs `work` on a pool of `threads`. Returns false, with nothing done, if there is only one or they cannot start.
fn in_pool(threads: usize, work: impl FnOnce() + Send) -> bool {
    let pool = (threads > 1).then(|| ThreadPoolBuilder::new().num_threads(threads).build());
    let Some(Ok(pool)) = pool else { return false };
    // A plain thread waits for the pool. The caller may be another pool's worker, which would take that pool's tasks
    // while it waits, and hang in one that reads the very bytes being made.
    std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, || pool.install(work)).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pool_has_the_threads_that_were_asked_for() {
        let mut threads = 0;
        assert!(in_pool(3, || threads = rayon::current_num_threads()));
        assert!(threads == 3 && !in_pool(1, || unreachable!()));
    }
}
