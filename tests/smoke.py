#!/usr/bin/env python3
"""The built program with the bundled model: it answers, and it refuses damaged copies by name.

Standard library only.
"""

import argparse
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness.report import Check, require, run_checks
from harness.server import ROOT, add_server_arguments, free_port, serve

EXAMPLE = ROOT / "examples/toy-v4"
SHARD = "model-00001-of-00002.safetensors"

Change = Callable[[Path], object]


def set_config(**fields: Any) -> Change:
    def change(folder: Path) -> None:
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | fields))

    return change


def rename_tensor(folder: Path) -> None:
    shard = folder / SHARD
    shard.write_bytes(shard.read_bytes().replace(b'"head.weight"', b'"tail.weight"', 1))


def save_as_on_windows(folder: Path) -> None:
    for file in folder.glob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))


# What is done to the model, and the words that the refusal must hold.
DAMAGE: dict[str, tuple[Change, str]] = {
    "a truncated shard": (lambda f: os.truncate(f / SHARD, 1 << 20), f"{SHARD}: is truncated"),
    "a missing shard": (lambda f: (f / SHARD).unlink(), f"{SHARD}: this shard is missing"),
    "a missing tensor": (rename_tensor, "head.weight: this tensor is missing"),
    "a misshapen tensor": (set_config(vocab_size=4096), "expected shape [4096, "),
    "a config that is not JSON": (lambda f: (f / "config.json").write_text("{"), "config.json"),
    "an unknown architecture": (
        set_config(model_type="mamba", architectures=["MambaForCausalLM"]),
        "mamba",
    ),
}


def check_answers(args: argparse.Namespace, device: str, model: Path) -> str:
    with serve(args.binary, model, ["--device", device, *args.flags]) as server:
        choice = server.generate(
            "/v1/chat/completions",
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=100,
        )
    answer = choice["message"]["content"]
    require(answer == "The capital of France is Paris.", f"it answered {choice}")
    return f"ready in {server.startup_s:.2f} s, {answer!r}"


def check_refuses(args: argparse.Namespace, words: str, model: Path) -> str:
    command = [str(args.binary), "serve", str(model), "--port", str(free_port()), *args.flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    require(result.returncode > 0, f"the exit status is {result.returncode}: {result.stderr}")
    require(words.lower() in result.stderr.lower(), f"{words!r} is not in: {result.stderr}")
    return repr(words)


def on_changed_copy(change: Change, check: Callable[[Path], str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        model = shutil.copytree(EXAMPLE, Path(folder) / "model", copy_function=shutil.copyfile)
        change(model)
        return check(model)


def list_checks(args: argparse.Namespace) -> Iterator[Check]:
    for device in args.devices:
        yield f"answers on {device}", functools.partial(check_answers, args, device, EXAMPLE)
    answers = functools.partial(check_answers, args, args.devices[0])
    yield "accepts BOM and CRLF", functools.partial(on_changed_copy, save_as_on_windows, answers)
    for name, (change, words) in DAMAGE.items():
        refuses = functools.partial(check_refuses, args, words)
        yield f"refuses {name}", functools.partial(on_changed_copy, change, refuses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["auto", "reference"])
    return run_checks(list_checks(parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
