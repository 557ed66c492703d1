//! Runs a program on a device and, where some weights stay on the host, on a CPU backend beside it.

use std::time::{Duration, Instant};

use super::{Backend, Carry, Op, Pass, Program, Results, Side};
use crate::Result;

pub(crate) struct Devices {
    device: Box<dyn Backend>,
    host: Option<Box<dyn Backend>>,
    /// For each side, the operations that it has not run yet.
    queued: [Pass; 2],
    /// Those of one side's last submission, and of the whole program.
    partial: Results,
    results: Results,
    marked_time: Duration,
}

impl Devices {
    pub fn new(device: Box<dyn Backend>, host: Option<Box<dyn Backend>>) -> Self {
        let (queued, partial, results, marked_time) = Default::default();
        Self { device, host, queued, partial, results, marked_time }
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

    /// The time that both sides have spent on operations before an [`Op::Mark`], since the last call.
    pub fn take_marked_time(&mut self) -> Duration {
        std::mem::take(&mut self.marked_time)
    }

    /// A program has at most one mark.
    pub fn execute(&mut self, program: &Program) -> Result<&Results> {
        if program.stays_on_device() {
            self.device.execute(program, &mut self.results)?;
            self.marked_time += self.results.marks.iter().sum();
        } else {
            self.execute_on_both(program)?;
        }
        Ok(&self.results)
    }

    /// A side runs only when the other needs its results, so an embedding on the host costs the device no wait.
    fn execute_on_both(&mut self, program: &Program) -> Result<()> {
        self.results.words.clear();
        for pass in &mut self.queued {
            pass.ops.clear();
            pass.words.clone_from(&program.words);
            pass.segments.clone_from(&program.segments);
        }
        let mut before_mark = program.ops.contains(&Op::Mark);
        for (side, ops, carry) in program.runs() {
            let [own, other] = [side as usize, 1 - side as usize];
            self.queued[own].ops.extend_from_slice(ops);
            if before_mark && ops.contains(&Op::Mark) {
                before_mark = false;
                if !self.queued[other].ops.is_empty() {
                    self.queued[other].push(Op::Mark);
                }
            }
            if let Some(Carry { from, to, len }) = carry {
                self.queued[own].push(Op::Read { buffer: from, part: 0, offset: 0, len });
                let began = Instant::now();
                self.flush(side, program)?;
                if before_mark {
                    self.marked_time += began.elapsed();
                }
                let carried = self.results.words.drain(self.results.words.len() - len..);
                self.queued[other].write(to, carried);
            }
        }
        self.flush(Side::Host, program)?;
        self.flush(Side::Device, program)
    }

    fn flush(&mut self, side: Side, program: &Program) -> Result<()> {
        let pass = &mut self.queued[side as usize];
        if pass.ops.is_empty() {
            return Ok(());
        }
        let backend = self.host.as_mut().filter(|_| side == Side::Host).unwrap_or(&mut self.device);
        backend.execute(pass, &mut self.partial)?;
        pass.ops.clear();
        pass.words.truncate(program.words.len());
        self.results.words.extend_from_slice(&self.partial.words);
        self.marked_time += self.partial.marks.iter().sum();
        Ok(())
    }
}
