#!/usr/bin/env python3
"""Runs clang-tidy on every .cc file of the build, except those unchanged since they last passed.

A file counts as unchanged when its flags, its text, every header that it includes, .clang-tidy and
clang-tidy itself are. The place of the checkout does not count, so clones share their results.

Most of clang-tidy's time goes to system headers, so neighbouring files with the same flags are read
as one. If that fails, as it does when two use the same private name, each half is tried alone.
"""

import argparse
import functools
import hashlib
import json
import shlex
import subprocess
import sys
from collections import defaultdict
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
    command: tuple[str, ...]  # Without the input and the output.


def list_sources() -> list[Source]:
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    sources = {}
    for entry in entries:
        path, command = Path(entry["file"]), shlex.split(entry["command"])
        if path.suffix == ".cc" and path.is_relative_to(ROOT / "src"):
            flags = tuple(command[: command.index("-o")])
            sources[path] = Source(path, Path(entry["directory"]), flags)
    return list(sources.values())


@functools.cache
def hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def describe_tool() -> str:
    version = subprocess.check_output([TIDY, "--version"], text=True).splitlines()[0]
    return version + hash_file(ROOT / ".clang-tidy")


def cache_key(source: Source) -> str:
    command = [*source.command, str(source.path)]
    rule = subprocess.check_output([*command, "-M"], cwd=source.folder, text=True)
    inputs = shlex.split(rule.replace("\\\n", " "))[1:]
    parts = [describe_tool(), *command, *(hash_file(source.folder / name) for name in inputs)]
    return hashlib.sha256("\n".join(parts).replace(str(ROOT), "").encode()).hexdigest()


def make_batches(sources: list[Source]) -> list[list[Source]]:
    batches = defaultdict(list)
    for source in sources:
        batches[source.path.parent, source.command].append(source)
    return sorted(batches.values(), key=len, reverse=True)


def find_clean(batch: list[Source]) -> list[Source]:
    """Prints the findings of the others."""
    *others, last = batch
    # GCC's flags include warnings that Clang does not know.
    extra = ["-Wno-unknown-warning-option", *(f"-include{other.path}" for other in others)]
    command = [TIDY, "-p", str(BUILD), "--quiet", *(f"--extra-arg={flag}" for flag in extra)]
    result = subprocess.run([*command, str(last.path)], capture_output=True, text=True)
    if result.returncode == 0:
        return batch
    if others:
        half = len(batch) // 2
        return find_clean(batch[:half]) + find_clean(batch[half:])
    print(result.stdout + result.stderr, flush=True)
    return []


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
        keys = dict(zip(sources, pool.map(cache_key, sources), strict=True))
        changed = [source for source in sources if not (args.cache / keys[source]).exists()]
        passed = len(sources) - len(changed)
        for clean in pool.map(find_clean, make_batches(changed)):
            passed += len(clean)
            for source in clean:
                (args.cache / keys[source]).touch()
    print(f"clang-tidy: {passed} of {len(sources)} files are clean")
    return 0 if passed == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main())
