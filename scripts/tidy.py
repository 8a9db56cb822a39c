#!/usr/bin/env python3
"""Runs clang-tidy on every .cc file of the build, except those unchanged since they last passed.

A file counts as unchanged when its flags, its text, every header that it includes, .clang-tidy and
clang-tidy itself are. The place of the checkout does not count, so clones share their results.
"""

import argparse
import functools
import hashlib
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
TIDY = "clang-tidy-19"


@dataclass(frozen=True)
class Source:
    path: Path
    folder: Path
    command: list[str]


def list_sources() -> list[Source]:
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    return [
        Source(Path(entry["file"]), Path(entry["directory"]), shlex.split(entry["command"]))
        for entry in entries
        if entry["file"].endswith(".cc") and Path(entry["file"]).is_relative_to(ROOT / "src")
    ]


@functools.cache
def hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def describe_tool() -> str:
    version = subprocess.check_output([TIDY, "--version"], text=True).splitlines()[0]
    return version + hash_file(ROOT / ".clang-tidy")


def cache_key(source: Source) -> str:
    output = source.command.index("-o")
    command = source.command[:output] + source.command[output + 2 :]
    rule = subprocess.check_output([*command, "-M"], cwd=source.folder, text=True)
    inputs = shlex.split(rule.replace("\\\n", " "))[1:]
    parts = [describe_tool(), *command, *(hash_file(source.folder / name) for name in inputs)]
    return hashlib.sha256("\n".join(parts).replace(str(ROOT), "").encode()).hexdigest()


def check(source: Source, cache: Path) -> bool:
    record = cache / cache_key(source)
    if record.exists():
        return True
    # GCC's flags include warnings that Clang does not know.
    command = [TIDY, "-p", str(BUILD), "--quiet", "--extra-arg=-Wno-unknown-warning-option"]
    result = subprocess.run([*command, str(source.path)], capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
        return False
    record.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="files or folders (default: all)")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/hadal/tidy")
    args = parser.parse_args()

    args.cache.mkdir(parents=True, exist_ok=True)
    wanted = [path.resolve() for path in args.paths] or [ROOT]
    sources = [s for s in list_sources() if any(s.path.is_relative_to(path) for path in wanted)]
    if not sources:
        parser.error("the build has no such sources")
    with ThreadPoolExecutor(args.jobs) as pool:
        passed = sum(pool.map(functools.partial(check, cache=args.cache), sources))
    print(f"clang-tidy: {passed} of {len(sources)} files are clean")
    return 0 if passed == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main())
