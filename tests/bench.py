#!/usr/bin/env python3
"""`hadal bench --mode agent|users` measures what it says, on a model and on a server's URL.

Standard library only. No time is held to a limit.
"""

import argparse
import functools
import json
import subprocess
import sys

from harness.report import require, run_checks
from harness.server import ROOT, Json, add_server_arguments, serve

EXAMPLE = ROOT / "examples/toy-v4"
SIZES = (
    *("--batch-size", "1,3", "--input-len", "40", "--output-len", "12,6"),
    *("--long-input-len", "300", "--turn-len", "300,10,20", "--turn-output-len", "4"),
)


def run_bench(args: argparse.Namespace, *words: str) -> subprocess.CompletedProcess[str]:
    command = [str(args.binary), "bench", *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def measure(args: argparse.Namespace, *words: str) -> Json:
    result = run_bench(args, *words, "--json")
    require(result.returncode == 0, result.stderr)
    report: Json = json.loads(result.stdout)
    return report


def check_bare_config(args: argparse.Namespace) -> str:
    flags = ("--load-format", "dummy", "--device", args.devices[0], *args.flags)
    report = measure(args, str(EXAMPLE / "config.json"), "--mode", "users,agent", *SIZES, *flags)
    rows = report["results"]
    found = [(r["scenario"], r["users"], r["input_tokens"], r["output_tokens"]) for r in rows]
    expected = [
        ("at once", 1, 40, 12),
        ("at once", 3, 40, 6),
        ("long prompt", 1, 300, 8),
        ("short behind", 1, 100, 8),
        ("reader", 1, 100, rows[4]["output_tokens"]),
        ("start", 1, 300, 4),
        ("turn +10", 1, 314, 4),
        ("turn +20", 1, 338, 4),
    ]
    require(found == expected, f"it measured {found}")
    require(all(row["first_token_seconds"] > 0 for row in rows), f"{rows}")
    require(rows[5]["cached_tokens"] == 0 < rows[6]["cached_tokens"], f"{rows[5:]}")
    return f"{len(rows)} rows"


def check_url(args: argparse.Namespace) -> str:
    flags = ("--device", args.devices[0], "--context-length", "256", *args.flags)
    with serve(args.binary, EXAMPLE, flags) as server:
        report = measure(args, server.url + "/v1/", "--mode", "agent")
        no_mode = run_bench(args, server.url)
    last = report["results"][-1]
    require(len(report["results"]) == 7, f"{report}")
    require(200 < last["input_tokens"] + last["output_tokens"] <= 256, f"{last}")
    require(any("shortened" in note for note in report["notes"]), f"{report['notes']}")
    require(report["simulated"] == [], f"{report['simulated']}")
    require(no_mode.returncode > 0 and "--mode agent" in no_mode.stderr, no_mode.stderr)
    return "the conversation is fitted to the context"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["auto"])
    args = parser.parse_args()
    checks = {"a bare config": check_bare_config, "a URL": check_url}
    return run_checks((name, functools.partial(check, args)) for name, check in checks.items())


if __name__ == "__main__":
    sys.exit(main())
