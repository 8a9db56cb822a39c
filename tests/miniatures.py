#!/usr/bin/env python3
"""Serves each miniature on each device and chunk size, and runs the miniatures' own checker.

A line gives the start-up time, then for scoring and decoding the mean difference of
log-probabilities and the share of best tokens that agree. Standard library only.
"""

import argparse
import functools
import itertools
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.report import Check, require, run_checks
from harness.server import ROOT, Server, add_server_arguments, serve

BASIC = ("scoring", "decoding", "chat")
CHECKS = {
    "v2-bf16": BASIC,
    "v3-fp8": (*BASIC, "tools", "drafts"),
    "r1-mxfp4": (*BASIC, "drafts"),
    "v32-fp8": (*BASIC, "tools", "cache", "drafts"),
    "v4-mtp": (*BASIC, "tools", "cache", "drafts"),
    "v4-nvfp4": (*BASIC, "tools", "cache", "drafts"),
    "v4-dspark": (*BASIC, "tools", "cache", "drafts"),
    "v41-flash": (*BASIC, "tools", "cache", "drafts", "images"),
    "gguf-v3": (*BASIC, "tools"),
    "gguf-v4": (*BASIC, "tools", "cache", "drafts"),
    "gguf-v41": (*BASIC, "tools", "cache", "drafts", "images"),
}
# Where a miniature's files or expected results do not have its name.
PATHS = {"gguf-v3": "gguf/v3-Q2_K_XL.gguf", "gguf-v4": "gguf/v4/Q2_K_XL", "gguf-v41": "gguf/v41"}
EXPECTED = {"gguf-v41": "v41-flash"}
# These do not hold the tool instructions that they were trained on.
TOOL_TEXTS = {"v3-fp8": "tools_v3.1.txt", "gguf-v3": "tools_v3.1.txt", "gguf-v41": "tools_v4.1.txt"}
WITH_DSPARK = {"v4-dspark", "v41-flash", "gguf-v4", "gguf-v41"}
ALL_CHECKS = CHECKS["v41-flash"]
GPUS = ("cuda", "hip")
DEFAULT_CHUNK = "default"
# Where the routed experts are. With churn they move at every step, whether that pays or not.
TIERS = {
    "device": [],
    "host": ["--host-expert-share", "1"],
    "both": ["--host-expert-share", "0.5", "--expert-churn"],
    "disk": ["--disk-expert-share", "0.5"],
    "all": ["--host-expert-share", "0.2", "--disk-expert-share", "0.5", "--expert-churn"],
}
# Memory always has room for one layer's experts, so these never read the disk.
ONE_LAYER_OF_EXPERTS = {"v2-bf16"}


def shorten(output: str) -> str:
    """The checker's report on one line."""
    for pattern, replacement in (
        (r"mean difference (\S+) .*agrees (\S+) .*", r"\1 \2"),
        (r"(\d+) of (\d+) .*", r"\1/\2"),
        (r"(\d+) conversations.*", r"\1"),
        (r"ok +(\w+):", r"\1"),
    ):
        output = re.sub(pattern, replacement, output)
    return ", ".join(output.splitlines()[:-1])


def expected_file(minis: Path, name: str) -> Path:
    return minis / "expected" / f"{EXPECTED.get(name, name)}.json"


def run_checker(server: Server, minis: Path, name: str, arguments: list[str]) -> str:
    expected = expected_file(minis, name)
    command = [sys.executable, str(minis / "check.py"), server.url, str(expected), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    require(result.returncode == 0, "\n" + (result.stdout + result.stderr).rstrip())
    return shorten(result.stdout)


def expert_counts(server: Server) -> dict[str, int]:
    """Hits by tier, and bytes moved by direction."""
    metrics = server.request("/metrics").decode()
    found = re.findall(r'^hadal_expert_\w+{.*="(\w+)"} (\S+)$', metrics, re.M)
    return {label: int(float(count)) for label, count in found}


def require_tiers_used(server: Server, name: str, device: str, tiers: str) -> str:
    if not TIERS[tiers]:
        return ""
    counts = expert_counts(server)
    wanted = ["host"]
    if "--disk-expert-share" in TIERS[tiers]:
        if name in ONE_LAYER_OF_EXPERTS:
            require(counts["disk"] == 0, f"one layer's experts did not stay in memory: {counts}")
        else:
            wanted += ["disk"]
    if "--expert-churn" in TIERS[tiers] and device in GPUS:
        wanted += ["device", "to_device", "to_host"]
    require(all(counts[label] > 0 for label in wanted), f"a tier was never used: {counts}")
    return f", hits {counts['device']}/{counts['host']}/{counts['disk']}"


def path_of(args: argparse.Namespace, name: str) -> Path:
    return Path(args.minis, PATHS.get(name, name))


def checks_of(args: argparse.Namespace, name: str) -> list[str]:
    return [check for check in CHECKS[name] if check in args.checks]


def flags_for_checks(args: argparse.Namespace, name: str, checks: list[str]) -> list[str]:
    flags = []
    if name in TOOL_TEXTS and "tools" in checks:
        text = args.minis / "../data/chat/prompts" / TOOL_TEXTS[name]
        flags += ["--tool-instructions", str(text)]
    if name == "gguf-v41" and "images" in checks:
        flags += ["--image-max-tokens", "26"]
    if "drafts" in checks and "--speculative-num-steps" not in args.flags:
        flags += ["--speculative-num-steps", "5" if name in WITH_DSPARK else "1"]
    return flags


def check_miniature(
    args: argparse.Namespace, name: str, device: str, chunk: str, tiers: str
) -> str:
    checks = checks_of(args, name)
    flags = ["--device", device, *flags_for_checks(args, name, checks)]
    if chunk != DEFAULT_CHUNK:
        flags += ["--chunked-prefill-size", chunk]
    with serve(args.binary, path_of(args, name), flags + TIERS[tiers] + args.flags) as server:
        exact = ["--exact"] if device == "reference" else []
        figures = run_checker(server, args.minis, name, checks + exact)
        figures += require_tiers_used(server, name, device, tiers)
    return f"ready in {server.startup_s:.2f} s, {figures}"


def check_together(args: argparse.Namespace) -> str:
    """Chunking, batching and speculation, all at once, leave greedy output as it is."""
    cases = json.loads((args.minis / "expected/v32-fp8.json").read_text())["scoring"]
    # The replies lie before, across and beyond the indexer's 128 entries.
    prompts = [case["tokens"][:n] for case, n in zip(cases, (23, 101, 150, 259), strict=True)]

    def complete(server: Server, prompt: list[int]) -> list[int]:
        fields = {"max_tokens": 64, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return list(server.generate("/v1/completions", prompt=prompt, **fields)["token_ids"])

    model = args.minis / "v32-fp8"
    flags = ["--device", "reference", "--speculative-num-steps"]
    with serve(args.binary, model, [*flags, "0", "--disable-radix-cache"]) as server:
        alone = [complete(server, prompt) for prompt in prompts]
    with (
        serve(args.binary, model, [*flags, "1", "--chunked-prefill-size", "12"]) as server,
        ThreadPoolExecutor(len(prompts)) as pool,
    ):
        together = list(pool.map(functools.partial(complete, server), prompts))
    require(together == alone, f"together {together}, alone {alone}")
    return f"{len(prompts)} requests, the same {sum(map(len, alone))} tokens"


def list_checks(args: argparse.Namespace) -> Iterator[Check]:
    for device in args.devices:
        for name in args.models:
            if not checks_of(args, name):
                continue
            for chunk, tiers in itertools.product(args.chunks, args.tiers):
                check = functools.partial(check_miniature, args, name, device, chunk, tiers)
                where = f" experts {tiers:6}" if TIERS[tiers] else ""
                yield f"{name:9} {device} chunk {chunk:7}{where}", check
    if "reference" in args.devices and "v32-fp8" in args.models and "drafts" in args.checks:
        yield "v32-fp8 together against alone", functools.partial(check_together, args)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["reference", "cpu"])
    parser.add_argument("--minis", type=Path, default=ROOT / "../shared/minis")
    parser.add_argument("--models", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--only", choices=["safetensors", "gguf"], help="of those models")
    parser.add_argument("--chunks", nargs="+", default=[DEFAULT_CHUNK, "12", "100"])
    parser.add_argument("--checks", nargs="+", choices=ALL_CHECKS, default=ALL_CHECKS)
    parser.add_argument("--tiers", nargs="+", choices=TIERS, default=["device"])
    parser.add_argument("--jobs", type=int, default=1, help="servers at a time")
    args = parser.parse_args()
    if args.only:
        wants_gguf = args.only == "gguf"
        args.models = [name for name in args.models if name.startswith("gguf") == wants_gguf]
    if not (args.minis / "check.py").exists():
        parser.error(f"{args.minis} does not hold the miniatures")
    return run_checks(list_checks(args), args.jobs)


if __name__ == "__main__":
    sys.exit(main())
