//! Work divided between a device and the host.

use std::ops::{Deref, DerefMut};

use super::{Backend, Buffer, Op, Pass, Results};
use crate::Result;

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

#[derive(Clone, Copy, Debug)]
struct Switch {
    before_op: usize,
    side: Side,
    carry: Option<Carry>,
}

/// A pass whose operations each belong to a side. It starts on the device, and reads results from there only.
#[derive(Debug, Default)]
pub(crate) struct Program {
    pass: Pass,
    switches: Vec<Switch>,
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

    pub fn clear(&mut self) {
        self.pass.clear();
        self.switches.clear();
    }

    /// Each run of operations, with its side and what is carried over after it.
    fn runs(&self) -> impl Iterator<Item = (Side, &[Op], Option<Carry>)> {
        let end = Switch { before_op: self.pass.ops.len(), side: Side::Device, carry: None };
        self.switches.iter().copied().chain([end]).scan((Side::Device, 0), |(side, start), next| {
            let run = (*side, &self.pass.ops[*start..next.before_op], next.carry);
            (*side, *start) = (next.side, next.before_op);
            Some(run)
        })
    }

    /// One side's operations and transfers, for sizing and preparing; the data that it receives is zeros.
    pub fn outline(&self, wanted: Side) -> Pass {
        let mut pass = Pass { ops: Vec::new(), ..self.pass.clone() };
        for (_, ops, _) in self.runs().filter(|(side, ..)| *side == wanted) {
            pass.ops.extend_from_slice(ops);
        }
        // One transfer each way is in flight at a time, so the longest stands for all.
        let longest = |leaving: bool| {
            let carries = self.runs().filter_map(|(side, _, carry)| carry.filter(|_| (side == wanted) == leaving));
            carries.max_by_key(|carry| carry.len)
        };
        if let Some(Carry { to, len, .. }) = longest(false) {
            pass.write(to, std::iter::repeat_n(0, len));
        }
        if let Some(Carry { from, len, .. }) = longest(true) {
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

/// The main backend and, where some weights stay on the host, a CPU backend beside it.
pub(crate) struct Split {
    device: Box<dyn Backend>,
    host: Option<Box<dyn Backend>>,
    queued: [Pass; 2],
    partial: Results,
}

impl Split {
    pub fn new(device: Box<dyn Backend>, host: Option<Box<dyn Backend>>) -> Self {
        Self { device, host, queued: Default::default(), partial: Results::default() }
    }

    pub fn sides(&self) -> &'static [Side] {
        if self.host.is_some() { &[Side::Device, Side::Host] } else { &[Side::Device] }
    }

    pub fn on(&mut self, side: Side) -> &mut dyn Backend {
        match (side, &mut self.host) {
            (Side::Host, Some(host)) => host.as_mut(),
            _ => self.device.as_mut(),
        }
    }

    /// A side runs only when the other needs its results, so an embedding on the host costs the device no wait.
    pub fn execute(&mut self, program: &Program, results: &mut Results) -> Result<()> {
        if program.switches.is_empty() {
            return self.device.execute(program, results);
        }
        results.words.clear();
        results.marks.clear();
        for pass in &mut self.queued {
            pass.ops.clear();
            pass.words.clone_from(&program.words);
            pass.segments.clone_from(&program.segments);
        }
        for (side, ops, carry) in program.runs() {
            self.queued[side as usize].ops.extend_from_slice(ops);
            if let Some(Carry { from, to, len }) = carry {
                self.queued[side as usize].push(Op::Read { buffer: from, part: 0, offset: 0, len });
                self.flush(side, program, results)?;
                let carried = results.words.drain(results.words.len() - len..);
                self.queued[1 - side as usize].write(to, carried);
            }
        }
        self.flush(Side::Host, program, results)?;
        self.flush(Side::Device, program, results)
    }

    fn flush(&mut self, side: Side, program: &Program, results: &mut Results) -> Result<()> {
        let pass = &mut self.queued[side as usize];
        if pass.ops.is_empty() {
            return Ok(());
        }
        let backend = self.host.as_mut().filter(|_| side == Side::Host).unwrap_or(&mut self.device);
        backend.execute(pass, &mut self.partial)?;
        pass.ops.clear();
        pass.words.truncate(program.words.len());
        results.words.extend_from_slice(&self.partial.words);
        results.marks.extend_from_slice(&self.partial.marks);
        Ok(())
    }
}
