"""Finds the fastest draft length for a pair, a device and a prompt, and plots the speed of each. It needs matplotlib.

python tune_draft_len.py [--model MODEL --drafter DRAFTER] [--output draft_len.png]
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import redraft


def speed(reply: redraft.Reply) -> float:
    # The first token comes from the prefill.
    return (len(reply.tokens) - 1) / reply.stats.decode_time


def plot(title: str, fixed: dict[int, redraft.Reply], auto: redraft.Reply) -> Figure:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    figure.suptitle(title)
    speeds, rounds = figure.subplots(1, 2)
    for axes, label, measure in [
        (speeds, "tokens per second", speed),
        (rounds, "tokens per round", lambda reply: reply.stats.tokens_per_round),
    ]:
        axes.plot(list(fixed), [measure(reply) for reply in fixed.values()], marker="o", label="fixed")
        axes.axhline(measure(auto), color="grey", linestyle="--", label="auto")
        axes.set(xlabel="draft length", ylabel=label, xticks=list(fixed), ylim=(0, None))
    speeds.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default, the built-in toy")
    parser.add_argument("--drafter")
    parser.add_argument("--prompt", default="Tell a story about Ada the fox in the forest.")
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--output", type=Path, default="draft_len.png")
    args = parser.parse_args()
    engine = redraft.Engine(args.model, args.drafter) if args.model else redraft.Engine.demo(args.drafter)

    def run(draft: int | str) -> redraft.Reply:
        # Without the cache, `auto` cannot copy the reply from an earlier run.
        reply = engine.generate(args.prompt, max_tokens=args.max_tokens, ignore_eos=True, draft=draft, cache=False)
        print(f"{draft:>6}{speed(reply):10.1f}{reply.stats.tokens_per_round:11.2f}")
        return reply

    print("length     tok/s  per round")
    fixed = {length: run(length) for length in (0, 1, 3, 7, 11, 15) if length <= engine.info.max_drafts}
    plot(f"{engine.info.model} on {engine.info.device}", fixed, run("auto")).savefig(args.output)
    print(f"The fastest fixed length is {max(fixed, key=lambda length: speed(fixed[length]))}; see {args.output}.")


if __name__ == "__main__":
    main()
