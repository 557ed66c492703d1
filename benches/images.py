#!/usr/bin/env python3
"""Times the vision tower of Redraft and of llama.cpp on the CPU, and prints a Markdown table of the two.

    images.py TEXT.gguf MMPROJ.gguf --sizes 512x384 1024x768

fixtures/make/tower_4b.py makes a tower at a published size. A tiny text model leaves the peak memory to the tower.
Build llama.cpp for this CPU: conda-forge's build has no AVX. The sides take turns, and each keeps its best figures.
"""

import argparse
import json
import os
import random
import re
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
MOST_TOKENS = 4096
PROMPT = "What is this?"
# The first is from older builds.
PEER_TIMES = [r"image slice encoded in (\d+) ms", r"batch encoding done in (\d+) ms"]


class Cost(NamedTuple):
    ms: float
    megabytes: float


def size(text: str) -> tuple[int, int]:
    width, height = map(int, text.split("x"))
    return width, height


def noise_png(width: int, height: int) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rng = random.Random(0)
    rows = b"".join(b"\0" + rng.randbytes(3 * width) for _ in range(height))
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]))


def run(*words: object) -> tuple[str, str, float]:
    """What the command wrote to stdout and to stderr, and its peak resident memory in MB."""
    command = [str(word) for word in words]
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        log.seek(0)
        stdout, stderr = (file.read().decode(errors="replace") for file in (out, log))
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{stderr[-2000:]}")
    return stdout, stderr, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def redraft(program: Path, shared: list[object]) -> Cost:
    options = f"--backend cpu -d none --image-tokens {MOST_TOKENS} --context {2 * MOST_TOKENS} --json".split()
    report, _, megabytes = run(program, "generate", *shared, *options, PROMPT)
    return Cost(json.loads(report)["image_ms"], megabytes)


def llama_cpp(program: Path, shared: list[object]) -> Cost:
    options = f"-ngl 0 --no-mmproj-offload --image-max-tokens {MOST_TOKENS} -c {2 * MOST_TOKENS} --jinja -v".split()
    # Its warm-up would reserve memory for a far larger picture.
    _, log, megabytes = run(program, *shared, *options, "--no-warmup", "-p", PROMPT)
    for pattern in PEER_TIMES:
        if found := re.search(pattern, log):
            return Cost(float(found[1]), megabytes)
    sys.exit(f"{program} did not log the tower's time")


def best(costs: tuple[Cost, ...]) -> Cost:
    return Cost(min(cost.ms for cost in costs), min(cost.megabytes for cost in costs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("mmproj", type=Path)
    parser.add_argument("--sizes", type=size, nargs="+", default=[(512, 384), (1024, 768)], metavar="WIDTHxHEIGHT")
    parser.add_argument("--redraft", type=Path, default=ROOT / "target/release/redraft")
    parser.add_argument("--peer", type=Path, default="llama-mtmd-cli")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print("| Picture | Redraft | llama.cpp | Speed-up | Redraft's peak memory | llama.cpp's |")
    print("|---|---:|---:|---:|---:|---:|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        picture = Path(folder) / "noise.png"
        shared = ["-m", args.model, "--mmproj", args.mmproj, "--image", picture, "--threads", args.threads, "-n", 1]
        for width, height in args.sizes:
            picture.write_bytes(noise_png(width, height))
            turns = [(redraft(args.redraft, shared), llama_cpp(args.peer, shared)) for _ in range(args.repeats)]
            ours, peer = map(best, zip(*turns, strict=True))
            print(
                f"| {width:,} x {height:,} | {ours.ms:,.0f} ms | {peer.ms:,.0f} ms | {peer.ms / ours.ms:.2f}x "
                f"| {ours.megabytes:,.0f} MB | {peer.megabytes:,.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
