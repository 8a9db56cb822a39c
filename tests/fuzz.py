#!/usr/bin/env python3
"""Runs the libFuzzer programs, each from fresh seeds. Standard library only.

An input that fails is saved beside the programs. To repeat it, give it to its program as the only
argument, in the root of the repository.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.report import require, run_checks
from harness.seeds import TARGETS
from harness.server import ROOT

MAX_INPUT_BYTES = 8192
HANG_S = 120  # Of wall time, so it leaves room for a busy machine.
REPORT_LINES = 60


def fuzz(args: argparse.Namespace, name: str) -> str:
    program = args.build.resolve() / f"{name}_fuzz"
    with tempfile.TemporaryDirectory() as scratch:
        corpus = args.corpus.resolve() / name if args.corpus else Path(scratch, "corpus")
        corpus.mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(TARGETS[name].seeds()):
            (corpus / f"seed-{index}").write_bytes(seed)
        dictionary = Path(scratch, "dictionary")
        dictionary.write_text(TARGETS[name].dictionary())
        flags = {
            "runs": args.runs or -1,
            "max_total_time": 0 if args.runs else args.seconds,
            "seed": args.seed,
            "dict": dictionary,
            "keep_seed": 1,  # Without coverage, no seed would count as interesting.
            "max_len": MAX_INPUT_BYTES,
            "timeout": HANG_S,
            "artifact_prefix": f"{program}-",
            "print_final_stats": 1,
        }
        result = subprocess.run(
            [program, corpus, *(f"-{flag}={value}" for flag, value in flags.items())],
            cwd=ROOT,
            env=os.environ | {"TMPDIR": scratch},
            capture_output=True,
            text=True,
            errors="replace",
        )
    report = [line for line in result.stderr.splitlines() if not re.match(r"#\d|\t|stat:", line)]
    require(result.returncode == 0, "\n".join(report[-REPORT_LINES:]))
    runs, seconds = re.findall(r"Done (\d+) runs in (\d+)", result.stderr)[-1]
    edges = re.findall(r"cov: (\d+)", result.stderr)
    coverage = f"{int(edges[-1]):,} edges" if edges else "no coverage in this build"
    return f"{int(runs):,} inputs in {seconds} s, {coverage}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build/address")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--runs", type=int, help="inputs for each target, in place of --seconds")
    parser.add_argument("--seed", type=int, default=0, help="0 takes a random one")
    parser.add_argument("--corpus", type=Path, help="a folder that keeps inputs between runs")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    checks = [(name, functools.partial(fuzz, args, name)) for name in args.targets]
    return run_checks(checks, args.jobs)


if __name__ == "__main__":
    sys.exit(main())
