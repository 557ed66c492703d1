//! The times of single passes of the target.

use std::time::Duration;

use redraft::diagnostics::{self, KernelTime};
use serde_json::{Value, json};

use super::{Bench, Part, cells};
use crate::cli::failure::Outcome;
use crate::cli::terminal::{figure, milliseconds};

impl Bench {
    pub(super) fn passes(&mut self) -> Outcome {
        if self.args.runs(Part::Prefill) {
            self.prefill()?;
        }
        let one_row = if self.args.runs(Part::Steps) { self.steps()? } else { None };
        if self.args.runs(Part::Bandwidth) {
            self.bandwidth(one_row)?;
        }
        Ok(())
    }

    fn prefill(&mut self) -> Outcome {
        let tokens = self.args.prefill;
        self.meter.announce("timing the prefill");
        let run = |engine: &_| diagnostics::time_passes(engine, tokens, &[], 0, false).map(|times| times.prefill);
        let mut best = Duration::MAX;
        for _ in 0..self.args.repeats.min(2) {
            best = best.min(run(&self.engine)?);
        }
        let speed = tokens as f64 / best.as_secs_f64();
        self.report["prefill_tok_s"] = json!(speed);
        self.show(&format!("Prefill of {tokens} tokens: {} tok/s", figure(speed)), &[])?;
        self.profile("prefill", |engine| run(engine).map(drop))
    }

    /// Returns the time of one row, if that is among the widths.
    fn steps(&mut self) -> Outcome<Option<Duration>> {
        let (args, widths) = (&self.args, self.args.rows.clone());
        let depth = if args.depth == 0 && args.runs(Part::Prefill) { args.prefill } else { args.depth as usize };
        self.meter.announce(&format!("timing steps after {depth} tokens"));
        let times = diagnostics::time_passes(&self.engine, depth, &widths, args.repeats, args.profile)?;
        let experts = diagnostics::experts_read(&self.engine, &widths)?;
        if args.depth > 0 {
            let speed = depth as f64 / times.prefill.as_secs_f64();
            self.report["depth_prefill_tok_s"] = json!(speed);
            self.show(&format!("Prefill of {depth} tokens: {} tok/s", figure(speed)), &[])?;
        }
        let mut rows = vec![cells(["rows", "ms", "ms per row", "relative"])];
        for (width, &time) in widths.iter().zip(&times.steps) {
            let (ms, relative) = (milliseconds(time), time.div_duration_f64(times.steps[0]));
            self.report["step_ms"][width.to_string()] = json!(ms);
            rows.push(vec![width.to_string(), figure(ms), figure(ms / *width as f64), format!("{relative:.2}x")]);
        }
        for ((row, width), experts) in rows[1..].iter_mut().zip(&widths).zip(&experts) {
            self.report["experts_read"][width.to_string()] = json!(experts);
            row.push(figure(*experts));
        }
        rows[0].extend(experts.first().map(|_| "experts a layer".into()));
        if times.traffic.iter().any(|&[trips, _]| trips > 0) {
            rows[0].extend(cells(["round trips", "bytes"]));
            for ((row, width), [trips, bytes]) in rows[1..].iter_mut().zip(&widths).zip(&times.traffic) {
                self.report["remote"][width.to_string()] = json!({ "round_trips": trips, "bytes": bytes });
                row.extend([trips, bytes].map(u64::to_string));
            }
        }
        self.show(&format!("One pass with logits for every row, after {depth} tokens"), &rows)?;
        for (width, kernels) in widths.iter().zip(times.kernels) {
            self.show_kernels(&format!("step of {width}"), kernels)?;
        }
        Ok(widths.iter().position(|&width| width == 1).map(|index| times.steps[index]))
    }

    fn bandwidth(&mut self, one_row: Option<Duration>) -> Outcome {
        self.meter.announce("measuring the memory bandwidth");
        let measured = diagnostics::bandwidth(&self.engine)? / 1e9;
        let bytes = diagnostics::step_bytes(&self.engine)? as f64;
        let achieved = one_row.map(|time| bytes / 1e9 / time.as_secs_f64());
        self.report["bandwidth_gb_s"] = json!({ "measured": measured, "achieved": achieved });
        let mut line = format!("Memory bandwidth: {} GB/s measured", figure(measured));
        if let Some(achieved) = achieved {
            let share = 100.0 * achieved / measured;
            line += &format!("; a step of one row reads its weights at {} GB/s ({share:.0}%)", figure(achieved));
        }
        self.show(&line, &[])
    }

    /// With `--profile`, runs `work` once more with the timers on, which slow it down.
    pub(super) fn profile(
        &mut self,
        name: &str,
        work: impl FnOnce(&redraft::Engine) -> redraft::Result<()>,
    ) -> Outcome {
        if !self.args.profile {
            return Ok(());
        }
        self.meter.announce(&format!("profiling: {name}"));
        diagnostics::profile(&self.engine, true)?;
        work(&self.engine)?;
        let kernels = diagnostics::profile(&self.engine, false)?;
        self.show_kernels(name, kernels)
    }

    fn show_kernels(&mut self, name: &str, mut kernels: Vec<KernelTime>) -> Outcome {
        kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.time));
        let total: Duration = kernels.iter().map(|kernel| kernel.time).sum();
        let (mut rows, mut entries) = (vec![cells(["kernel", "calls", "ms", "share"])], Vec::new());
        for KernelTime { kernel, calls, time } in kernels {
            let (ms, share) = (milliseconds(time), 100.0 * time.div_duration_f64(total));
            entries.push(json!({ "kernel": kernel, "calls": calls, "ms": ms }));
            rows.push(vec![kernel, calls.to_string(), figure(ms), format!("{share:.1}%")]);
        }
        self.report["profile"][name] = Value::Array(entries);
        self.show(&format!("Kernels, {name}: {} ms", figure(milliseconds(total))), &rows)
    }
}
