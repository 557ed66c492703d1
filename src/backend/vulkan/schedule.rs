//! A list of commands, with barriers where ranges collide and a new submission where enough work has gathered.

use std::ops::Range;

use ash::vk;
use smallvec::SmallVec;

use super::kernel::Variant;

/// The bindings of the one descriptor set layout.
pub const BINDINGS: usize = 11;
/// The words of push constants that every device has.
pub const PUSH_WORDS: usize = 32;
/// What moving a word costs, in multiply-adds.
pub const WORD_WORK: usize = 64;

pub type Bindings = SmallVec<[vk::Buffer; BINDINGS]>;

#[derive(Clone, Debug)]
pub struct Dispatch {
    pub variant: Variant,
    pub bindings: Bindings,
    /// The first two are the range of group numbers.
    pub parameters: SmallVec<[u32; PUSH_WORDS]>,
    pub grid: [u32; 3],
}

/// `count` runs of `len` words, which lie `stride` apart on both sides.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub from: (vk::Buffer, usize),
    pub to: (vk::Buffer, usize),
    pub len: usize,
    pub count: usize,
    pub stride: usize,
}

impl Transfer {
    pub fn new(from: (vk::Buffer, usize), to: (vk::Buffer, usize), len: usize) -> Self {
        Self { from, to, len, count: 1, stride: 0 }
    }
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)]
pub enum Command {
    Dispatch(Dispatch),
    Copy(Transfer),
    Fill {
        buffer: vk::Buffer,
        words: usize,
        word: u32,
    },
    Barrier,
    /// Orders kernels only. It is there to be timed beside the other.
    ShaderBarrier,
    Timestamp,
    /// Ends a submission. The end of the list does too.
    Submit,
}

/// What the time up to a timestamp was spent on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stamp {
    /// Anything that nobody asked about.
    Other,
    Mark,
    Kernel(Variant),
}

#[derive(Clone, Debug)]
pub struct Access {
    pub buffer: vk::Buffer,
    pub words: Range<usize>,
    pub writes: bool,
}

impl Access {
    /// A kernel counts as using all of a bound buffer, as it does for the validation layer.
    pub fn whole(buffer: vk::Buffer, writes: bool) -> Self {
        Self { buffer, words: 0..usize::MAX, writes }
    }

    fn collides(&self, other: &Self) -> bool {
        self.buffer == other.buffer
            && (self.writes || other.writes)
            && self.words.start < other.words.end
            && other.words.start < self.words.end
    }
}

pub struct Schedule {
    pub commands: Vec<Command>,
    pub stamps: Vec<Stamp>,
    /// The work in all, and the most in any one submission.
    pub total_work: u64,
    pub largest_submission: u64,
    /// Times each dispatch, and keeps it apart from the others.
    pub profile: bool,
    submission_work: u64,
    exact_marks: bool,
    since_barrier: Vec<Access>,
    /// The work in the submission at hand.
    work: u64,
    workgroup_count: u32,
}

impl Schedule {
    pub fn new(submission_work: u64, workgroup_count: u32) -> Self {
        Self {
            commands: Vec::new(),
            stamps: Vec::new(),
            total_work: 0,
            largest_submission: 0,
            profile: false,
            exact_marks: false,
            since_barrier: Vec::new(),
            work: 0,
            submission_work,
            workgroup_count,
        }
    }

    /// No kernel runs across a mark.
    pub fn with_exact_marks(self) -> Self {
        Self { exact_marks: true, ..self }
    }

    /// Drops the commands, which have been submitted. Those that follow still get their barriers.
    pub fn go_on(&mut self) {
        self.commands.clear();
        self.work = 0;
    }

    /// `accesses` are in the order of the bindings, and `group_work` is one group's cost in multiply-adds.
    /// What is too much for one submission, or for the three axes together, is cut into ranges of groups.
    pub fn dispatch(
        &mut self,
        variant: Variant,
        accesses: &[Access],
        parameters: &[u32],
        groups: usize,
        group_work: usize,
    ) {
        let (axis, group_work) = (self.workgroup_count as usize, group_work.max(1) as u64);
        let most = (self.submission_work / group_work).clamp(1, (axis as u64).saturating_pow(3).min(1 << 30)) as usize;
        for first in (0..groups).step_by(most) {
            let count = most.min(groups - first);
            let z = count.div_ceil(axis.saturating_mul(axis));
            let y = count.div_ceil(z).div_ceil(axis);
            let dispatch = Dispatch {
                variant,
                bindings: accesses.iter().map(|access| access.buffer).collect(),
                parameters: [first as u32, (first + count) as u32].iter().chain(parameters).copied().collect(),
                grid: [count.div_ceil(y * z), y, z].map(|size| size as u32),
            };
            if self.profile {
                self.barrier();
            }
            self.push(Command::Dispatch(dispatch), accesses, count as u64 * group_work);
            if self.profile {
                self.stamp(Stamp::Kernel(variant));
            }
        }
    }

    pub fn copy(&mut self, transfer: Transfer) {
        let Transfer { from, to, len, count, stride } = transfer;
        if len == 0 {
            return;
        }
        let access =
            |(buffer, start), writes| Access { buffer, words: start..start + (count - 1) * stride + len, writes };
        self.push(Command::Copy(transfer), &[access(from, false), access(to, true)], (count * len * WORD_WORK) as u64);
    }

    /// Fills the first `words`, of which there must be some.
    pub fn fill(&mut self, buffer: vk::Buffer, words: usize, word: u32) {
        self.push(Command::Fill { buffer, words, word }, &[Access::whole(buffer, true)], (words * WORD_WORK) as u64);
    }

    pub fn dispatches(&self) -> impl Iterator<Item = &Dispatch> {
        self.commands.iter().filter_map(|command| match command {
            Command::Dispatch(dispatch) => Some(dispatch),
            _ => None,
        })
    }

    pub fn stamp(&mut self, stamp: Stamp) {
        if self.exact_marks {
            self.barrier();
        }
        self.commands.push(Command::Timestamp);
        self.stamps.push(stamp);
    }

    pub fn barrier(&mut self) {
        self.commands.push(Command::Barrier);
        self.since_barrier.clear();
    }

    fn push(&mut self, command: Command, accesses: &[Access], work: u64) {
        if self.work > 0 && self.work + work > self.submission_work {
            self.commands.push(Command::Submit);
            self.work = 0;
        }
        self.work += work;
        self.total_work += work;
        self.largest_submission = self.largest_submission.max(self.work);
        if self.since_barrier.iter().any(|earlier| accesses.iter().any(|access| access.collides(earlier))) {
            self.barrier();
        }
        self.since_barrier.extend_from_slice(accesses);
        self.commands.push(command);
    }
}

#[cfg(test)]
mod tests {
    use ash::vk::Handle;

    use super::*;
    use crate::backend::vulkan::kernel::Kernel;

    /// The barriers between copies of 10 words, each from and to a (buffer, word).
    fn barriers(copies: &[[(u64, usize); 2]]) -> usize {
        let mut schedule = Schedule::new(u64::MAX, u32::MAX);
        for copy in copies {
            let [from, to] = copy.map(|(buffer, word)| (vk::Buffer::from_raw(buffer), word));
            schedule.copy(Transfer::new(from, to, 10));
        }
        schedule.commands.iter().filter(|command| matches!(command, Command::Barrier)).count()
    }

    #[test]
    fn order_follows_ranges() {
        let first = [(1, 0), (2, 0)];
        assert_eq!(barriers(&[first, [(2, 9), (3, 0)]]), 1, "read after write");
        assert_eq!(barriers(&[first, [(3, 0), (1, 9)]]), 1, "write after read");
        assert_eq!(barriers(&[first, [(3, 0), (2, 9)]]), 1, "write after write");
        assert_eq!(barriers(&[first, [(1, 0), (3, 0)]]), 0, "read after read");
        assert_eq!(barriers(&[first, [(2, 10), (1, 10)]]), 0, "neighbouring ranges");
        assert_eq!(barriers(&[first, [(1, 0), (3, 0)], [(2, 0), (4, 0)], [(3, 0), (5, 0)]]), 1, "a shared barrier");
    }

    #[test]
    fn exact_marks_follow_a_barrier() {
        let mut schedule = Schedule::new(u64::MAX, u32::MAX).with_exact_marks();
        schedule.stamp(Stamp::Mark);
        assert!(matches!(schedule.commands[..], [Command::Barrier, Command::Timestamp]));
    }

    #[test]
    fn groups_are_covered_once_within_the_limits() {
        for groups in (1..300).chain([1000, 4097]) {
            let mut schedule = Schedule::new(1000, 5);
            schedule.dispatch(Kernel::Norm.into(), &[], &[], groups, 1 + groups % 20);
            let mut next = 0;
            for Dispatch { parameters, grid, .. } in schedule.dispatches() {
                assert_eq!(parameters[0], next);
                next = parameters[1];
                assert!(grid.iter().all(|&size| size <= 5) && grid.iter().product::<u32>() >= next - parameters[0]);
            }
            assert_eq!(next as usize, groups);
            assert!(schedule.largest_submission <= 1000);
        }
    }
}
