#!/usr/bin/env python3
"""Times Redraft and llama.cpp on one GGUF file, and prints a Markdown table of the two.

Run it with the Python that install_peer sets up, after `cargo build --release`. The sides take turns, and each keeps
its best time, because a timing on a shared machine can move by 30% between runs.
"""

import argparse
import json
import math
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
COLOURS = {"Redraft": "#0b7a53", "llama.cpp": "#c2571a"}


@dataclass
class Timing:
    prefill_tok_s: float
    step_ms: dict[int, float]

    def best(self, other: "Timing") -> "Timing":
        steps = {rows: min(ms, other.step_ms[rows]) for rows, ms in self.step_ms.items()}
        return Timing(max(self.prefill_tok_s, other.prefill_tok_s), steps)


def measure(command: list[str]) -> Timing:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    report = json.loads(done.stdout)
    return Timing(report["prefill_tok_s"], {int(rows): ms for rows, ms in report["step_ms"].items()})


def table(ours: Timing, peer: Timing) -> str:
    lines = ["| | Redraft | llama.cpp | Speed-up |", "|---|---:|---:|---:|"]
    for rows, ms in ours.step_ms.items():
        label, theirs = "1 row" if rows == 1 else f"{rows} rows", peer.step_ms[rows]
        lines.append(f"| {label} | {ms:,.1f} ms | {theirs:,.1f} ms | {theirs / ms:.2f}x |")
    rate, theirs = ours.prefill_tok_s, peer.prefill_tok_s
    lines.append(f"| Prefill | {rate:,.1f} tok/s | {theirs:,.1f} tok/s | {rate / theirs:.2f}x |")
    return "\n".join(lines)


def chart(title: str, sides: dict[str, Timing]) -> str:
    """Step time against rows, both on linear axes from zero."""
    left, right, top, bottom = 70, 530, 50, 310
    widths = sorted(sides["Redraft"].step_ms)
    slowest = max(max(side.step_ms.values()) for side in sides.values())
    power = 10.0 ** math.floor(math.log10(slowest / 5))
    tick = next(power * factor for factor in (1, 2, 5, 10) if slowest <= 6 * power * factor)
    ticks = math.ceil(slowest / tick)

    def x(rows: int) -> float:
        return round(left + (right - left) * rows / widths[-1], 1)

    def y(ms: float) -> float:
        return round(bottom - (bottom - top) * ms / (ticks * tick), 1)

    def text(at_x: float, at_y: float, words: str, anchor: str = "middle", colour: str = "#333") -> str:
        escaped = words.replace("&", "&amp;").replace("<", "&lt;")
        return f'<text x="{at_x}" y="{at_y}" text-anchor="{anchor}" fill="{colour}">{escaped}</text>'

    parts = ['<rect width="640" height="360" fill="white"/>', text(320, 26, title)]
    for ms in (index * tick for index in range(ticks + 1)):
        parts.append(f'<path d="M{left} {y(ms)}H{right}" stroke="#ddd"/>')
        parts.append(text(left - 8, y(ms) + 4, f"{ms:,g}", "end"))
    parts += [text(x(rows), bottom + 18, str(rows)) for rows in widths]
    parts.append(text((left + right) / 2, bottom + 40, "rows in the pass"))
    for name, side in sides.items():
        points = [(x(rows), y(side.step_ms[rows])) for rows in widths]
        line = " ".join(f"{at_x},{at_y}" for at_x, at_y in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{COLOURS[name]}" stroke-width="2"/>')
        parts += [f'<circle cx="{at_x}" cy="{at_y}" r="3" fill="{COLOURS[name]}"/>' for at_x, at_y in points]
        parts.append(text(right + 10, points[-1][1] + 4, name, "start", COLOURS[name]))
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 360" font-family="sans-serif" font-size="13">'
    return "\n".join([opening, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--backend", choices=["vulkan", "cpu"], required=True)
    parser.add_argument("--turns", type=int, default=3, help="runs of each side")
    parser.add_argument("--repeats", type=int, default=5, help="passes of each width in a run")
    parser.add_argument("--rows", default="1,2,4,8,16")
    parser.add_argument("--prefill", type=int, default=128, help="tokens in the prefill")
    parser.add_argument("--redraft", type=Path, default=HERE.parent / "target" / "release" / "redraft")
    parser.add_argument("--chart", type=Path, help="also write an SVG of step time by width")
    args = parser.parse_args()
    if args.turns < 1:
        parser.error("--turns must be at least 1")
    if not args.redraft.exists():
        parser.error(f"{args.redraft} does not exist: run `cargo build --release`")

    options = [f"--{name}={getattr(args, name)}" for name in ("backend", "rows", "repeats", "prefill")]
    commands = {
        "Redraft": [str(args.redraft), "bench", "--json", "--only=prefill,steps", f"--model={args.model}", *options],
        "llama.cpp": [sys.executable, str(HERE / "peer_bench.py"), str(args.model), *options],
    }
    sides: dict[str, Timing] = {}
    for turn in range(1, args.turns + 1):
        for name, command in commands.items():
            timing = measure(command)
            print(f"turn {turn}, {name}: {timing}", file=sys.stderr)
            sides[name] = timing.best(sides.get(name, timing))
    print(table(sides["Redraft"], sides["llama.cpp"]))
    if args.chart:
        args.chart.write_text(chart(f"Milliseconds per pass: {args.model.name}, {args.backend}", sides), "utf-8")


if __name__ == "__main__":
    main()
