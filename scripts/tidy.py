#!/usr/bin/env python3
"""Runs clang-tidy on the build's units of host code, except those unchanged since they last passed.

A unit is a target's sources together, or one source outside a unity build. It counts as unchanged
when its flags, every file that it includes, .clang-tidy and clang-tidy itself are. The place of the
checkout does not count, so clones share their results.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONFIG = ROOT / ".clang-tidy"
CACHE = Path(os.environ.get("HADAL_CACHE", Path.home() / ".cache/hadal"), "tidy")
TIDY = "clang-tidy-22"


@dataclass(frozen=True)
class Unit:
    path: Path
    sources: tuple[Path, ...]
    build: Path
    command: tuple[str, ...]  # Without the input and the output.


def list_units(build: Path) -> list[Unit]:
    """The largest come first, so that the jobs end together."""
    units = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path, command = Path(entry["file"]), shlex.split(entry["command"])
        if path.parent.name == "Unity":
            sources = tuple(map(Path, re.findall(r'#include "(.+)"', path.read_text())))
        elif path.suffix == ".cc":
            sources = (path,)
        else:
            continue
        units[path] = Unit(path, sources, build, tuple(command[: command.index("-o")]))
    return sorted(units.values(), key=lambda unit: -sum(s.stat().st_size for s in unit.sources))


@functools.cache
def hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def describe_tool() -> str:
    version = subprocess.check_output([TIDY, "--version"], text=True).splitlines()[0]
    return version + hash_file(CONFIG)


def cache_key(unit: Unit) -> str:
    rule = subprocess.check_output([*unit.command, unit.path, "-M"], cwd=unit.build, text=True)
    inputs = {unit.build / name for name in shlex.split(rule.replace("\\\n", " "))[1:]}
    inputs = (inputs - {unit.path}) | set(unit.sources)
    parts = [describe_tool(), *unit.command, *sorted(map(hash_file, inputs))]
    return hashlib.sha256("\n".join(parts).replace(str(ROOT), "").encode()).hexdigest()


def is_clean(unit: Unit) -> bool:
    """Prints the findings, if there are any."""
    record = CACHE / cache_key(unit)
    if record.exists():
        return True
    # GCC's flags include warnings that Clang does not know. Deprecated names are left to the
    # compiler, since Clang reports one in libstdc++ 12's own stable_sort.
    silenced = ("unknown-warning-option", "deprecated-declarations")
    options = ["--quiet", f"--config-file={CONFIG}", *(f"--extra-arg=-Wno-{x}" for x in silenced)]
    result = subprocess.run(
        [TIDY, "-p", unit.build, *options, unit.path], capture_output=True, text=True
    )
    if result.returncode == 0:
        record.touch()
    else:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="files or folders (default: ours)")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()

    CACHE.mkdir(parents=True, exist_ok=True)
    wanted = [path.resolve() for path in args.paths] or [ROOT / "src", ROOT / "examples"]
    units = [
        unit
        for unit in list_units(args.build.resolve())
        if any(source.is_relative_to(path) for source in unit.sources for path in wanted)
    ]
    if not units:
        parser.error("the build has no such sources")
    with ThreadPoolExecutor(args.jobs) as pool:
        passed = sum(pool.map(is_clean, units))
    print(f"clang-tidy: {passed} of {len(units)} units are clean")
    return 0 if passed == len(units) else 1


if __name__ == "__main__":
    sys.exit(main())
