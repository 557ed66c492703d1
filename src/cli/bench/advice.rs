//! What the timed replies say about a low speed-up, and what to set.

use std::time::Duration;

use redraft::{DraftLen, Reply, Stats};

use crate::cli::transcript::decode_speed;

const SHOWN_POSITIONS: usize = 7;
/// Within this share of the best, `auto` is the better setting, since it also follows the text and the load.
const NEARLY_BEST: f64 = 0.95;
const LOW_ACCEPTANCE: f64 = 0.5;
const HIGH_DRAFT_SHARE: f64 = 0.3;
/// In plain steps.
const DEAR_PASS: f64 = 2.0;

/// `replies` has those of each length. The first length is plain decoding.
pub(super) fn lines(lengths: &[DraftLen], replies: &[Vec<Reply>]) -> Vec<String> {
    let plain = decode_speed(&replies[0]).max(1e-9);
    let run = |(&length, replies): (_, &Vec<Reply>)| (length, decode_speed(replies) / plain, together(replies));
    let runs: Vec<_> =
        lengths.iter().zip(replies).skip(1).map(run).filter(|(_, _, stats)| stats.drafted() > 0).collect();
    let Some((length, speedup, best)) = runs.iter().max_by(|a, b| a.1.total_cmp(&b.1)) else {
        return vec!["Nothing was drafted: try longer replies (-n), another --prompt, or -d auto.".into()];
    };
    let share = |time: Duration| time.as_secs_f64() / best.decode_time.as_secs_f64().max(1e-9);
    let round_steps = best.decode_time.as_secs_f64() * plain / best.rounds.len() as f64;
    let [drafting, verifying, rollback] = [best.draft_time, best.verify_time, best.rollback_time].map(share);
    let mut lines = vec![format!(
        "With --draft {length}, a round gives {:.1} tokens in the time of {round_steps:.1} plain steps: {} drafting, \
         {} verifying, {} rolling back.",
        best.tokens_per_round(),
        percent(drafting),
        percent(verifying),
        percent(rollback),
    )];

    // `auto` verifies only the drafts that it trusts, so a fixed chain says more about the drafter.
    let fixed = runs.iter().filter(|(length, ..)| matches!(length, DraftLen::Fixed(_)));
    let (chain, _, stats) = fixed.max_by_key(|(_, _, stats)| stats.drafted()).unwrap_or(&runs[0]);
    let acceptance = stats.acceptance_by_position();
    let shown: Vec<_> = acceptance.iter().take(SHOWN_POSITIONS).copied().map(percent).collect();
    lines.push(format!("Drafts kept by position, with --draft {chain}: {}.", shown.join(", ")));

    let hints = [
        (
            acceptance[0] < LOW_ACCEPTANCE,
            "The drafter is often wrong: use one made for this very model, or --draft-window in a long context.",
        ),
        (drafting > HIGH_DRAFT_SHARE, "Drafting is dear: try a smaller drafter, or --drafter-type q5_0."),
        (
            verifying * round_steps > DEAR_PASS,
            "Rows are dear on this device, which keeps the speed-up under the tokens a round.",
        ),
    ];
    lines.extend(hints.into_iter().filter(|(applies, _)| *applies).map(|(_, hint)| hint.into()));
    let auto = runs.iter().find(|(length, ..)| *length == DraftLen::Auto).map(|(_, speedup, _)| *speedup);
    lines.push(match auto {
        _ if *speedup <= 1.0 => "Best: --draft 0. No draft length was faster than plain decoding.".into(),
        Some(auto) if *length != DraftLen::Auto && auto >= NEARLY_BEST * speedup => {
            format!(
                "Best: --draft {length} at {speedup:.2}x. The default, auto, is as good within noise at {auto:.2}x."
            )
        }
        _ => format!("Best: --draft {length} at {speedup:.2}x."),
    });
    lines
}

fn together(replies: &[Reply]) -> Stats {
    let mut all = Stats::default();
    for Reply { stats, .. } in replies {
        all.rounds.extend_from_slice(&stats.rounds);
        all.decode_time += stats.decode_time;
        all.draft_time += stats.draft_time;
        all.verify_time += stats.verify_time;
        all.rollback_time += stats.rollback_time;
    }
    all
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}
