#!/usr/bin/env python3
"""The perplexity of pretrained weights on a short text is within 1% of transformers' in float32."""

import argparse
import functools
import math
import statistics
import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.report import require, run_checks
from harness.server import PRETRAINED_MODEL, add_server_arguments, serve
from oracle.scoring import mean_difference, score

TOLERANCE = 0.01

# Written for this check, so that no model has learnt it by heart.
TEXT = """\
The deepest parts of the ocean lie in long, narrow trenches, where one plate of the Earth's crust \
bends and slides beneath another. No sunlight reaches them. The water stays a degree or two above \
freezing, and at 10,000 metres it presses on every surface about a thousand times harder than the \
air does at sea level. For a long time naturalists assumed that nothing could live there.

They were wrong. Traps lowered from research ships come back full of small, pale crustaceans, and \
cameras have filmed snailfish swimming calmly at more than 8,000 metres. Most of their food falls \
from above: dead plankton, scraps of fish and, once in a while, the body of a whale. Because a \
trench is shaped like a funnel, earthquakes shake this material down its walls, so the bottom is \
often richer than the plains around it.

To estimate the pressure at a given depth, a student might write:

def pressure(depth_m, density=1025.0, gravity=9.81):
    return 101_325 + density * gravity * depth_m

The answer is slightly too low, since water itself is compressed and grows denser on the way down.
"""


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


def check_perplexity(
    args: argparse.Namespace, device: str, tokens: list[int], expected: list[float]
) -> str:
    with serve(args.binary, args.model, ["--device", device, *args.flags]) as server:
        found = server.score(tokens)
    ours, theirs = perplexity(found), perplexity(expected)
    figures = (
        f"{ours:.4f} against {theirs:.4f} ({ours / theirs - 1:+.3%}) on {len(tokens)} tokens, "
        f"mean difference {mean_difference(found, expected):.2g}"
    )
    require(abs(ours / theirs - 1) <= TOLERANCE, figures)
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["reference", "cpu"])
    parser.add_argument("--model", default=PRETRAINED_MODEL, help="a Hub id or a folder")
    parser.add_argument("--text", type=Path, help="a file to score in place of the built-in text")
    args = parser.parse_args()

    transformers.logging.disable_progress_bar()
    text = args.text.read_text() if args.text else TEXT
    tokens = AutoTokenizer.from_pretrained(args.model).encode(text)
    expected = score(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), tokens)
    return run_checks(
        (f"perplexity on {d}", functools.partial(check_perplexity, args, d, tokens, expected))
        for d in args.devices
    )


if __name__ == "__main__":
    sys.exit(main())
