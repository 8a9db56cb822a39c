#!/usr/bin/env python3
"""A build for any vendor, on a machine with no GPU: it says why it takes the CPU, serves, refuses
a GPU that is asked for in one line, and links no other vendor's library.

Standard library only.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

from harness.report import Check, require, run_checks
from harness.server import ROOT, free_port, serve

TOY = ROOT / "examples/toy-v4"


def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input="", capture_output=True, text=True, timeout=60)


def serves_on_the_cpu(binary: Path) -> str:
    log = run(binary, "chat", TOY).stderr
    reasons = re.findall(r"using the CPU: (.*(?:NVIDIA|CUDA|AMD|HIP).*)", log)
    require(len(reasons) == 1, f"the log gives no reason: {log}")
    with serve(binary, TOY) as server:
        messages = [{"role": "user", "content": "What is the capital of Peru?"}]
        choice = server.generate("/v1/chat/completions", messages=messages, temperature=0)
    require("Lima" in choice["message"]["content"], f"it answered {choice}")
    return str(reasons[0])


def refuses(binary: Path, device: str, vendor: str) -> str:
    result = run(binary, "serve", TOY, "--device", device, "--port", str(free_port()))
    lines = result.stderr.splitlines()
    require(result.returncode == 1, f"the exit status is {result.returncode}: {lines}")
    require(len(lines) == 1 and re.search(vendor, lines[0]), f"it said {lines}")
    return lines[0]


def links_one_vendor(binary: Path) -> str:
    program = binary.read_bytes()
    vendors = [name for name in ("libcuda.so", "libamdhip64.so") if name.encode() in program]
    require(len(vendors) <= 1, f"it refers to {vendors}")
    return vendors[0] if vendors else "none"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "build/hadal")
    binary = parser.parse_args().binary
    # Hides the cards of a machine that has some.
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", HIP_VISIBLE_DEVICES="-1")
    checks: list[Check] = [
        ("serves on the CPU", functools.partial(serves_on_the_cpu, binary)),
        ("refuses --device cuda", functools.partial(refuses, binary, "cuda", "CUDA|NVIDIA")),
        ("refuses --device hip", functools.partial(refuses, binary, "hip", "HIP|AMD")),
        ("vendor's library", functools.partial(links_one_vendor, binary)),
    ]
    return run_checks(checks)


if __name__ == "__main__":
    sys.exit(main())
