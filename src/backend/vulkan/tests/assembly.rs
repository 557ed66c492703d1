//! Reads the inner loop from the listings of Mesa's AMD and NVIDIA compilers.

use std::collections::HashMap;

#[derive(Debug, PartialEq)]
pub struct InnerLoop {
    pub instructions: usize,
    /// Those from global memory that each lane makes for itself.
    pub loads: usize,
    /// The most that a lane has asked for and not yet waited for.
    pub loads_in_flight: usize,
    pub bytes_in_flight: usize,
}

/// The label that a line starts.
fn label(line: &str) -> Option<&str> {
    if line.starts_with("block") { line.split_whitespace().nth(2) } else { line.strip_suffix(':') }
}

fn code(line: &str) -> &str {
    line.split(';').next().unwrap().split("//").next().unwrap().trim()
}

/// The bytes that a load from global memory gives a lane.
fn loaded_bytes(line: &str) -> Option<usize> {
    let load = |word: &&str| ["buffer_load", "global_load", "ld.global"].iter().any(|name| word.starts_with(name));
    let size = code(line).split_whitespace().find(load)?.rsplit(['_', '.']).next()?;
    match size.strip_prefix("dword") {
        Some(count) => Some(4 * count.strip_prefix('x').map_or(1, |digits| digits.parse().unwrap())),
        // No kernel loads by a format, but gfx1201's listings have the odd `buffer_load_format_x`.
        None => (size != "x").then(|| size[1..].parse::<usize>().unwrap() / 8),
    }
}

/// What follows `marker`, up to the first character that cannot be in a number.
fn after<'a>(line: &'a str, marker: &str) -> Option<&'a str> {
    line.split_once(marker)?.1.split(|c: char| !c.is_ascii_hexdigit()).next()
}

impl InnerLoop {
    /// The innermost loop with the most float multiply-adds, of which there must be some.
    pub fn find(listing: &str) -> Option<Self> {
        let lines: Vec<&str> = listing.lines().collect();
        let labels: HashMap<_, _> =
            lines.iter().enumerate().filter_map(|(at, line)| Some((label(line)?, at))).collect();
        let mut loops: HashMap<usize, usize> = HashMap::new();
        for (at, line) in lines.iter().enumerate().filter(|(_, line)| line.contains("bra")) {
            let target = code(line).split_whitespace().last().and_then(|word| labels.get(word));
            loops.extend(target.filter(|&&start| start < at).map(|&start| (start, at + 1)));
        }
        let innermost = loops.iter().filter(|&(start, end)| !loops.keys().any(|other| start < other && other < end));
        let products = |body: &&[&str]| body.iter().filter(|line| line.contains("fma")).count();
        let body =
            innermost.map(|(&start, &end)| &lines[start..end]).max_by_key(|body| (products(body), body.len()))?;
        (products(&body) > 0).then(|| Self::of(body))
    }

    fn of(body: &[&str]) -> Self {
        let instructions = body.iter().filter(|line| label(line).is_none() && !line.starts_with('}')).count();
        let loads = body.iter().filter_map(|line| loaded_bytes(line)).count();
        // Each load's bytes and, on NVIDIA, its scoreboard. The second turn sees the loads that cross the loop's end.
        let (mut flying, mut loads_in_flight, mut bytes_in_flight) = (Vec::<(usize, u32)>::new(), 0, 0);
        for line in body.iter().chain(body) {
            if let Some(mask) = after(line, "wt=") {
                flying.retain(|&(_, board)| u32::from_str_radix(mask, 2).unwrap() >> board & 1 == 0);
            }
            let hexadecimal = |digits| usize::from_str_radix(digits, 16).unwrap();
            let left = (after(line, "vmcnt(").map(|digits| digits.parse().unwrap()))
                .or(after(line, "s_wait_loadcnt 0x").map(hexadecimal))
                .or(after(line, "s_wait_loadcnt_dscnt 0x").map(|digits| hexadecimal(digits) >> 8));
            flying.drain(..flying.len().saturating_sub(left.unwrap_or(usize::MAX)));
            let board = after(line, "wr:").map_or(0, |digits| digits.parse().unwrap());
            flying.extend(loaded_bytes(line).map(|bytes| (bytes, board)));
            loads_in_flight = loads_in_flight.max(flying.len().min(loads));
            bytes_in_flight = bytes_in_flight.max(flying.iter().rev().take(loads).map(|&(bytes, _)| bytes).sum());
        }
        Self { instructions, loads, loads_in_flight, bytes_in_flight }
    }
}

#[test]
fn the_inner_loop_is_found_in_both_dialects() {
    let amd = "BB0:\n v_fma_f32 v0\nBB1:\n buffer_load_b128 v[4:7] ; c4\n buffer_load_b32 v8\n s_waitcnt vmcnt(1)\n \
        s_buffer_load_b256 s[0:7]\n buffer_load_b64 v[2:3]\n s_wait_loadcnt 0x0\n v_fmac_f32 v0\n s_branch BB1 ; bf\n \
        s_cbranch_scc1 BB0";
    assert_eq!(
        InnerLoop::find(amd),
        Some(InnerLoop { instructions: 8, loads: 3, loads_in_flight: 2, bytes_in_flight: 20 })
    );
    let nvidia = "block.u 1 L4 [0] -> {\n r0 = ld.global.a64.b128 [r4] // wr:0\n r8 = ld.global.a64.b128 [r4] // wr:1\n \
        r0 = ffma r0 // wt=000001\n r9 = ld.global.a64.b32 [r4] // wr:0\n bra pT L4 // wt=000011\n} -> [1]";
    let expected = InnerLoop { instructions: 5, loads: 3, loads_in_flight: 2, bytes_in_flight: 32 };
    assert_eq!(InnerLoop::find(nvidia), Some(expected));
    assert_eq!(["buffer_load_dword v1", "buffer_load_dwordx3 v[1:3]"].map(loaded_bytes), [Some(4), Some(12)]);
    assert_eq!(InnerLoop::find("BB1:\n v_add_f32 v0\n s_branch BB1"), None);
}
