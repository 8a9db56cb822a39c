#!/usr/bin/env python3
"""Experts that come and go in a GPU's idle memory change no log-probability.

A few layers of V4-Flash, with random weights, are served twice: with a fixed placement, and short
of memory with experts moving at every step. It needs a GPU. Standard library only.
"""

import argparse
import functools
import json
import random
import sys
from pathlib import Path

from harness.report import require, run_checks
from harness.server import ROOT, Server, add_server_arguments, serve
from miniatures import expert_counts

# The CPU would round differently. Steps have the same sizes in both servers.
FLAGS = "--load-format dummy --num-layers 6 --host-expert-workers gpu --speculative-num-steps 0"
SIZES = "--context-length 65536 --chunked-prefill-size 32768 --max-running-requests 32"
# Long prompts take back the working memory and the pages, and many choices the requests' state.
PROMPTS_AND_CHOICES = [(20, 1), (5000, 1), (300, 1), (10, 24), (40000, 1), (1500, 1), (40, 1)]


def converse(server: Server) -> list[list[float]]:
    ids = random.Random(1)
    scores = []
    for length, choices in PROMPTS_AND_CHOICES:
        prompt = [ids.randrange(1000, 100000) for _ in range(length)]
        body = {"prompt": prompt, "n": choices, "max_tokens": 100 // choices}
        body |= {"logprobs": 1, "seed": 1, "ignore_eos": True}
        reply = json.loads(server.request("/v1/completions", body))
        if choices == 1:  # How several are batched depends on timing.
            scores.append(reply["choices"][0]["logprobs"]["token_logprobs"])
    return scores


def check_loans(args: argparse.Namespace, device: str) -> str:
    flags = ["--device", device, *FLAGS.split(), *SIZES.split(), *args.flags]
    fixed = ["--host-expert-share", "0.5", "--expert-swap-interval", "0"]
    with serve(args.binary, args.config, flags + fixed) as server:
        expected = converse(server)
    lending = ["--mem-fraction-static", str(args.fraction), "--expert-churn"]
    with serve(args.binary, args.config, flags + lending) as server:
        found = converse(server)
        counts = expert_counts(server)
    require(counts["host"] > 0 and counts["to_host"] > 0, f"lower --fraction: {counts}")
    for reply, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        require(ours == theirs, f"reply {reply} begins {ours[:4]}, and not {theirs[:4]}")
    return f"the same {sum(map(len, found))} log-probabilities"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["cuda"])
    config = ROOT / "../shared/spec/configs/DeepSeek-V4-Flash-0731.json"
    parser.add_argument("--config", type=Path, default=config)
    parser.add_argument("--fraction", type=float, default=0.17, help="of the GPU: about 13 GiB")
    args = parser.parse_args()
    return run_checks((d, functools.partial(check_loans, args, d)) for d in args.devices)


if __name__ == "__main__":
    sys.exit(main())
