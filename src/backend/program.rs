//! A pass whose operations each belong to one of several backends.

use std::ops::{Deref, DerefMut, Index};

use super::{Buffer, Op, Pass, Results};

/// An index into the list of backends: GPUs, the CPU beside them, and workers on other machines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Side(pub usize);

impl Side {
    /// The one that holds the head, the logits and the drafter.
    pub const MAIN: Self = Self(0);
}

/// Words to take along from one side's buffer to the other's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Carry {
    pub from: Buffer,
    pub to: Buffer,
    pub len: usize,
}

/// Finds the words of one read in the [`Results`] of its program: `results[ticket]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    start: usize,
    len: usize,
}

impl Index<Ticket> for Results {
    type Output = [u32];

    fn index(&self, ticket: Ticket) -> &[u32] {
        &self.words[ticket.start..][..ticket.len]
    }
}

#[derive(Clone, Copy, Debug)]
struct Switch {
    before_op: usize,
    side: Side,
    carry: Option<Carry>,
}

/// A program starts on the main side.
#[derive(Debug, Default)]
pub(crate) struct Program {
    pass: Pass,
    switches: Vec<Switch>,
    words_read: usize,
}

impl Program {
    pub fn side(&self) -> Side {
        self.switches.last().map_or(Side::MAIN, |switch| switch.side)
    }

    /// Records the operations that follow on `side`.
    pub fn switch(&mut self, side: Side, carry: Option<Carry>) {
        if side != self.side() {
            self.switches.push(Switch { before_op: self.pass.ops.len(), side, carry });
        }
    }

    /// Records a read of `len` words from a buffer on the current side.
    pub fn read(&mut self, buffer: Buffer, part: usize, offset: usize, len: usize) -> Ticket {
        self.pass.push(Op::Read { buffer, part, offset, len });
        self.words_read += len;
        Ticket { start: self.words_read - len, len }
    }

    pub fn clear(&mut self) {
        self.pass.clear();
        self.switches.clear();
        self.words_read = 0;
    }

    pub(super) fn stays_on_main(&self) -> bool {
        self.switches.is_empty()
    }

    /// Each run of operations, with its side and what is carried over after it.
    pub fn runs(&self) -> impl Iterator<Item = (Side, &[Op], Option<Carry>)> {
        let end = Switch { before_op: self.pass.ops.len(), side: Side::MAIN, carry: None };
        self.switches.iter().copied().chain([end]).scan((Side::MAIN, 0), |(side, start), next| {
            let run = (*side, &self.pass.ops[*start..next.before_op], next.carry);
            (*side, *start) = (next.side, next.before_op);
            Some(run)
        })
    }
}

impl Deref for Program {
    type Target = Pass;

    fn deref(&self) -> &Pass {
        &self.pass
    }
}

impl DerefMut for Program {
    fn deref_mut(&mut self) -> &mut Pass {
        &mut self.pass
    }
}
