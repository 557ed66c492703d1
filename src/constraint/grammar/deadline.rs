//! Waits for a thread's result until that thread has worked for some time.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// On Linux only the time on a processor counts, so that a busy machine refuses nothing that an idle one takes.
pub(super) fn receive<T>(result: &Receiver<T>, thread: &JoinHandle<()>, most: Duration) -> Result<T, RecvTimeoutError> {
    let began = Instant::now();
    loop {
        let left = most.saturating_sub(time_worked(thread, began));
        match result.recv_timeout(left) {
            Err(RecvTimeoutError::Timeout) if !left.is_zero() => {}
            outcome => return outcome,
        }
    }
}

/// Zero once the thread has ended.
#[cfg(target_os = "linux")]
fn time_worked(thread: &JoinHandle<()>, _began: Instant) -> Duration {
    use std::os::unix::thread::JoinHandleExt;
    let (mut clock, mut time) = (0, libc::timespec::default());
    // SAFETY: the borrowed handle keeps the thread from being joined or detached, and the calls write only to the locals.
    unsafe {
        if libc::pthread_getcpuclockid(thread.as_pthread_t() as libc::pthread_t, &mut clock) == 0 {
            libc::clock_gettime(clock, &mut time);
        }
    }
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[cfg(not(target_os = "linux"))]
fn time_worked(_thread: &JoinHandle<()>, began: Instant) -> Duration {
    began.elapsed()
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{TryRecvError, channel};

    use super::*;

    const MOST: Duration = Duration::from_millis(50);

    #[test]
    fn work_uses_the_time_up() {
        let ((_sender, result), (_keeps_going, stop)) = (channel::<()>(), channel::<()>());
        let thread = std::thread::spawn(move || while stop.try_recv() == Err(TryRecvError::Empty) {});
        assert_eq!(receive(&result, &thread, MOST), Err(RecvTimeoutError::Timeout));
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn waiting_does_not() {
        let (sender, result) = channel();
        let thread = std::thread::spawn(move || {
            std::thread::sleep(4 * MOST);
            sender.send(()).unwrap();
        });
        assert_eq!(receive(&result, &thread, MOST), Ok(()));
    }
}
