#!/usr/bin/env python3
"""A prompt in one very large chunk scores as it does in small ones, at the published widths.

At this size a step's tensors pass 2^31 bytes. The models have a few layers and random weights.
It needs a GPU. Standard library only.
"""

import argparse
import functools
import random
import statistics
import sys
from pathlib import Path

from harness.report import require, run_checks
from harness.server import ROOT, add_server_arguments, serve

MODELS = {"DeepSeek-V4-Flash-0731": 4, "DeepSeek-V4-Pro": 3, "DeepSeek-V4.1-Flash": 3}
FLAGS = "--load-format dummy --speculative-num-steps 0 --language-model-only --disable-radix-cache"
SIZES = "--context-length 40000 --max-total-tokens 40000 --max-running-requests 1"
TOKENS = 32768
STRETCH = 2048
# Two small sizes show what other kernels' rounding does. A stretch may differ this many times more.
MOST_RATIO = 2


def score(args: argparse.Namespace, name: str, device: str, chunk: int) -> list[float]:
    flags = ["--device", device, *FLAGS.split(), *SIZES.split(), *args.flags]
    flags += ["--num-layers", str(MODELS[name]), "--chunked-prefill-size", str(chunk)]
    with serve(args.binary, args.configs / f"{name}.json", flags) as server:
        return server.score(random.Random(1).choices(range(1000, 100000), k=TOKENS))


def worst_stretch(ours: list[float], theirs: list[float]) -> float:
    errors = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    return max(statistics.mean(errors[i : i + STRETCH]) for i in range(0, len(errors), STRETCH))


def check_model(args: argparse.Namespace, name: str, device: str) -> str:
    small, usual, whole = (score(args, name, device, chunk) for chunk in (500, 8192, TOKENS))
    rounding, found = worst_stretch(usual, small), worst_stretch(whole, small)
    figures = f"{found:.4f} from chunks of 500, where those of 8,192 are {rounding:.4f}"
    require(found <= MOST_RATIO * rounding, figures)
    return f"{figures}; the scores vary by {statistics.stdev(small):.2f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["cuda"])
    parser.add_argument("--configs", type=Path, default=ROOT / "../shared/spec/configs")
    args = parser.parse_args()
    return run_checks(
        (f"{name} on {device}", functools.partial(check_model, args, name, device))
        for name in MODELS
        for device in args.devices
    )


if __name__ == "__main__":
    sys.exit(main())
