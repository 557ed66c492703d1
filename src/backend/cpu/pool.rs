//! Threads that share the tasks of one operation.
//!
//! Each thread works through a run of neighbouring tasks, and then takes from the ends of the others' runs. The caller
//! works too and waits only for tasks that have begun, so a sleeping or descheduled worker holds nothing up.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::memory::Memory;
use crate::Result;
use crate::error::{ensure, error};

/// The floats of private memory that a task may use.
pub(super) const SCRATCH_WORDS: usize = 272 << 10;
/// Work of fewer cycles than this is done sooner than it is handed over.
const SHARED_CYCLES: usize = 16_000;
/// How often a waiting thread checks before it starts to offer its core to others.
const SPINS: u32 = 100;
/// How long an idle worker stays awake: enough to bridge the steps that run on one thread.
const AWAKE: Duration = Duration::from_micros(200);

type Task<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);
type ChunkTask<'a, T> = &'a (dyn Fn(usize, &mut [T], &mut [f32]) + Sync);

/// Keeps a value off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

#[derive(Default)]
struct Shared {
    /// Each thread's unclaimed tasks: the first in the low half, the end in the high half.
    runs: Box<[Padded<AtomicU64>]>,
    unfinished: Padded<AtomicUsize>,
    /// Points to a [`Task`] while `unfinished` is above zero.
    task: AtomicPtr<()>,
    jobs: AtomicUsize,
    failed: AtomicBool,
    closed: AtomicBool,
}

pub(super) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: RefCell<Memory>,
}

impl Pool {
    pub fn new(threads: usize) -> Result<Self> {
        let scratch = || Memory::new("a thread's scratch", 4 * SCRATCH_WORDS);
        let shared = Arc::new(Shared { runs: (0..threads).map(|_| Padded::default()).collect(), ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), scratch: RefCell::new(scratch()?) };
        for index in 1..threads {
            let (shared, mut scratch) = (pool.shared.clone(), scratch()?);
            let worker = thread::Builder::new()
                .name(format!("redraft-cpu-{index}"))
                .spawn(move || shared.serve(index, scratch.view_mut()))
                .map_err(|cause| error!(OutOfMemory, "cannot start {threads} threads: {cause}"))?;
            pool.workers.push(worker);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.runs.len()
    }

    /// Calls `task(index, scratch)` once for each index below `count`. `cycles` is a rough cost of them all.
    pub fn run(&self, count: usize, cycles: usize, task: Task) -> Result<()> {
        ensure!(u32::try_from(count).is_ok(), Internal, "an operation has {count} tasks");
        let mut scratch = self.scratch.borrow_mut();
        match self.threads().min(count).min(1 + cycles / SHARED_CYCLES) {
            ..=1 => (0..count).for_each(|index| self.shared.call(task, index, scratch.view_mut())),
            threads => self.share(threads, count, task, scratch.view_mut()),
        }
        ensure!(!self.shared.failed.swap(false, Relaxed), Internal, "a CPU kernel panicked");
        Ok(())
    }

    /// Calls `task(index, chunk, scratch)` for each whole chunk of `len` elements.
    pub fn run_chunks<T: Send>(&self, elements: &mut [T], len: usize, cycles: usize, task: ChunkTask<T>) -> Result<()> {
        let (count, elements) = (elements.len().checked_div(len).unwrap_or(0), Disjoint::new(elements));
        self.run(count, cycles, &|index, scratch| {
            // SAFETY: each index is run once, and has its own chunk.
            task(index, unsafe { elements.part(span(index * len, len)) }, scratch);
        })
    }

    fn share(&self, threads: usize, count: usize, task: Task, scratch: &mut [f32]) {
        let shared = &*self.shared;
        shared.task.store((&raw const task).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(count, Relaxed);
        for (thread, run) in shared.runs[..threads].iter().enumerate() {
            let bound = |thread: usize| count as u64 * thread as u64 / threads as u64;
            run.0.store(bound(thread) | bound(thread + 1) << 32, Release);
        }
        shared.jobs.fetch_add(1, Release);
        self.workers[..threads - 1].iter().for_each(|worker| worker.thread().unpark());
        shared.work(0, scratch);
        let mut spins = 0;
        while shared.unfinished.0.load(Acquire) != 0 {
            pause(&mut spins);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A worker catches the panics of its tasks, so it has nothing to report.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, thread: usize, scratch: &mut [f32]) {
        let (mut seen, mut spins, mut idle_since) = (0, 0, Instant::now());
        while !self.closed.load(Acquire) {
            let jobs = self.jobs.load(Acquire);
            if jobs != seen {
                self.work(thread, scratch);
                (seen, spins, idle_since) = (jobs, 0, Instant::now());
            } else if spins < SPINS || idle_since.elapsed() < AWAKE {
                pause(&mut spins);
            } else {
                thread::park();
            }
        }
    }

    fn work(&self, thread: usize, scratch: &mut [f32]) {
        let mut finished = 0;
        for owner in (thread..self.runs.len()).chain(0..thread) {
            while let Some(index) = self.claim(owner, owner == thread) {
                // SAFETY: the claim shows that `share` has stored the pointer, and it keeps the task alive until
                // `unfinished` is zero, which it cannot be before this thread has counted the claim below.
                let task = unsafe { *self.task.load(Relaxed).cast::<Task>() };
                self.call(task, index, scratch);
                finished += 1;
            }
        }
        if finished > 0 {
            self.unfinished.0.fetch_sub(finished, Release);
        }
    }

    /// A panic must not unwind past `share` while other threads still use its task.
    fn call(&self, task: Task, index: usize, scratch: &mut [f32]) {
        if catch_unwind(AssertUnwindSafe(|| task(index, scratch))).is_err() {
            self.failed.store(true, Relaxed);
        }
    }

    fn claim(&self, owner: usize, from_front: bool) -> Option<usize> {
        let bounds = |run: u64| (run as u32, (run >> 32) as u32);
        let shorten = |run| {
            let (first, end) = bounds(run);
            (first < end).then(|| if from_front { run + 1 } else { run - (1 << 32) })
        };
        let (first, end) = bounds(self.runs[owner].0.fetch_update(AcqRel, Acquire, shorten).ok()?);
        Some(if from_front { first } else { end - 1 } as usize)
    }
}

fn pause(spins: &mut u32) {
    if *spins < SPINS {
        *spins += 1;
        std::hint::spin_loop();
    } else {
        thread::yield_now();
    }
}

/// A slice of which several tasks each write their own parts.
pub(super) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: each element is used by one thread at a time, as `part` demands.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// Panics unless the range lies within the slice.
    ///
    /// # Safety
    /// No other part that overlaps `range` may be in use while this one is.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is within the borrowed slice, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

/// The range of `len` elements from `start`.
#[inline(always)]
pub(super) fn span(start: usize, len: usize) -> Range<usize> {
    start..start + len
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_in_every_job() {
        let (pool, mut counts) = (Pool::new(5).unwrap(), [0usize; 40]);
        for job in 0..4000 {
            pool.run_chunks(&mut counts[..=job % 40], 1, usize::MAX, &|_, count, _| count[0] += 1).unwrap();
        }
        assert_eq!(counts, std::array::from_fn(|index| 100 * (40 - index)));
    }

    #[test]
    fn a_panic_is_an_error_and_the_pool_lives_on() {
        let pool = Pool::new(3).unwrap();
        assert!(pool.run(9, usize::MAX, &|index, _| assert_ne!(index, 7)).is_err());
        assert!(pool.run(9, usize::MAX, &|_, _| ()).is_ok());
    }
}
