//! A pass whose operations each belong to a side: the device or the host.

use std::ops::{Deref, DerefMut, Index};

use super::{Buffer, Op, Pass, Results};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Side {
    /// The main backend, which is the CPU when there is no GPU.
    #[default]
    Device,
    /// The CPU backend beside a GPU.
    Host,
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

/// It starts on the device, and reads results from there only.
#[derive(Debug, Default)]
pub(crate) struct Program {
    pass: Pass,
    switches: Vec<Switch>,
    words_read: usize,
}

impl Program {
    pub fn side(&self) -> Side {
        self.switches.last().map_or(Side::Device, |switch| switch.side)
    }

    /// Records the operations that follow on `side`.
    pub fn switch(&mut self, side: Side, carry: Option<Carry>) {
        if side != self.side() {
            self.switches.push(Switch { before_op: self.pass.ops.len(), side, carry });
        }
    }

    /// Records a read of `len` words from a buffer on the device.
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

    pub(super) fn stays_on_device(&self) -> bool {
        self.switches.is_empty()
    }

    /// Each run of operations, with its side and what is carried over after it.
    pub(super) fn runs(&self) -> impl Iterator<Item = (Side, &[Op], Option<Carry>)> {
        let end = Switch { before_op: self.pass.ops.len(), side: Side::Device, carry: None };
        self.switches.iter().copied().chain([end]).scan((Side::Device, 0), |(side, start), next| {
            let run = (*side, &self.pass.ops[*start..next.before_op], next.carry);
            (*side, *start) = (next.side, next.before_op);
            Some(run)
        })
    }

    /// One side's operations and its largest transfers, for sizing and preparing. The data that it receives is zeros.
    pub fn outline(&self, wanted: Side) -> Pass {
        let mut pass = Pass { ops: Vec::new(), ..self.pass.clone() };
        // What a side receives waits in its queue until the side next sends something.
        let mut queues = vec![Vec::new()];
        let mut sent = Vec::new();
        for (side, ops, carry) in self.runs() {
            if side == wanted {
                pass.ops.extend_from_slice(ops);
                queues.extend(carry.map(|_| Vec::new()));
                sent.extend(carry);
            } else if let Some(queue) = queues.last_mut() {
                queue.extend(carry);
            }
        }
        let words = |queue: &Vec<Carry>| queue.iter().map(|carry| carry.len).sum::<usize>();
        for Carry { to, len, .. } in queues.into_iter().max_by_key(words).unwrap_or_default() {
            pass.write(to, std::iter::repeat_n(0, len));
        }
        if let Some(Carry { from, len, .. }) = sent.into_iter().max_by_key(|carry| carry.len) {
            pass.push(Op::Read { buffer: from, part: 0, offset: 0, len });
        }
        pass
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
