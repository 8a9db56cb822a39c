#!/usr/bin/env python3
"""Hadal beside an installed llama.cpp, on the same GGUF.

The two run in turns, with the same threads. As is llama-bench's custom, both prefill and decode
start from an empty context.
"""

import argparse
import shlex
import shutil
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness.report import CheckError, require
from programs import add_hadal_arguments, hadal_bench, positive, run_for_json


@dataclass
class Run:
    description: str
    weight_bytes: int
    prefill_rate: float
    decode_rate: float

    def __str__(self) -> str:
        return f"prefill {self.prefill_rate:.1f}, decode {self.decode_rate:.1f}"


def run_llama(args: argparse.Namespace) -> Run:
    """Where its flags list several settings, each rate is that of the best."""
    work = ["-p", args.input_len, "-n", args.output_len, "-t", args.threads, "-r", 1]
    work += ["-ngl", 0 if args.device == "cpu" else 999]
    tests = run_for_json(
        [args.llama_bench, "-m", args.model, "-o", "json", *work, *args.llama_flags]
    )
    first = tests[0]
    return Run(
        f"build {first['build_number']} ({first['backends']}) on {first['cpu_info']}",
        first["model_size"],
        max(test["avg_ts"] for test in tests if test["n_prompt"] > 0),
        max(test["avg_ts"] for test in tests if test["n_gen"] > 0),
    )


def run_hadal(args: argparse.Namespace) -> Run:
    flags = ["--device", args.device, "--threads", str(args.threads), *args.flags]
    report = hadal_bench(args.binary, args.model, 1, [args.input_len, 1], args.output_len, flags)
    require(len(report["results"]) == 2, "the prompt does not fit Hadal's context")
    prompted, unprompted = report["results"]
    return Run(
        f"{report['device_description']}, at {unprompted['share_of_bound']:.0%} of "
        f"{report['read_bytes_per_second'] / 1e9:.1f} GB/s in decode",
        report["memory"]["weight_bytes"],
        prompted["prefill_tokens_per_second"],
        unprompted["decode_tokens_per_second"],
    )


def print_rates(title: str, ours: list[float], theirs: list[float]) -> None:
    def spread(rates: list[float]) -> str:
        return f"{statistics.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})"

    ratio = statistics.median(ours) / statistics.median(theirs)
    print(f"{title:<14}{spread(ours):<28}{spread(theirs):<28}{ratio:.2f}x")


def compare(args: argparse.Namespace) -> None:
    require(shutil.which(args.llama_bench), f"{args.llama_bench}: not found; install llama.cpp")
    require(args.binary.is_file(), f"{args.binary}: not found; run make")
    ours: list[Run] = []
    theirs: list[Run] = []
    for number in range(1, args.rounds + 1):
        theirs.append(run_llama(args))
        ours.append(run_hadal(args))
        print(f"round {number:<8}Hadal: {ours[-1]}; llama.cpp: {theirs[-1]}", flush=True)
    for name, run in (("Hadal", ours[-1]), ("llama.cpp", theirs[-1])):
        print(f"{name:<14}{run.weight_bytes / 1e9:.2f} GB, {run.description}")
    print(f"\ntokens/s: the median of {args.rounds} rounds, and their range")
    print(f"{'':<14}{'Hadal':<28}{'llama.cpp':<28}ratio")
    both = (ours, theirs)
    print_rates(f"prefill {args.input_len}", *([run.prefill_rate for run in runs] for runs in both))
    print_rates(f"decode {args.output_len}", *([run.decode_rate for run in runs] for runs in both))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_hadal_arguments(parser, model="a GGUF file")
    parser.add_argument("--llama-bench", default="llama-bench", help="the program to run")
    parser.add_argument(
        "--llama-flags", type=shlex.split, default=[], help='such as --llama-flags="-fa on,off"'
    )
    parser.add_argument("--threads", type=positive, required=True)
    parser.add_argument("--device", choices=("cpu", "cuda", "hip"), default="cpu")
    parser.add_argument("--input-len", type=positive, default=512)
    parser.add_argument("--output-len", type=positive, default=64)
    parser.add_argument("--rounds", type=positive, default=3)
    try:
        compare(parser.parse_args())
    except (CheckError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
