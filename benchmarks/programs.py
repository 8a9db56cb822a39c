"""What the benchmarks share: their arguments, and running the programs that they compare."""

import argparse
import json
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.report import CheckError, require
from harness.server import ROOT, Json


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, found {text}")
    return int(text)


def add_hadal_arguments(
    parser: argparse.ArgumentParser, model: str = "a config file, or a folder with config.json"
) -> None:
    parser.add_argument("model", type=Path, help=model)
    parser.add_argument("--binary", type=Path, default=ROOT / "build/hadal")
    parser.add_argument(
        "--flags", type=shlex.split, default=[], help='more flags for Hadal, as --flags="--a 1"'
    )


def read_config(model: Path) -> Json:
    path = model / "config.json" if model.is_dir() else model
    require(path.suffix.lower() != ".gguf", f"{path}: give a config, since this takes no GGUF")
    try:
        config: Json = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise CheckError(f"{path}: {error}") from None
    require(isinstance(config, dict) and "vocab_size" in config, f"{path}: has no vocab_size")
    return config


def run_for_json(command: Sequence[object]) -> Any:
    """Raises CheckError, with the end of the program's log, if it fails."""
    result = subprocess.run(
        [str(word) for word in command], stdin=subprocess.DEVNULL, capture_output=True
    )
    tail = "\n".join(result.stderr.decode(errors="replace").splitlines()[-8:])
    require(result.returncode == 0, f"{command[0]} exited with status {result.returncode}:\n{tail}")
    return json.loads(result.stdout)


def hadal_bench(
    binary: Path, model: Path, batch: int, input_lens: list[int], output_len: int, flags: list[str]
) -> Json:
    lengths = ",".join(map(str, input_lens))
    work = ["--batch-size", batch, "--input-len", lengths, "--output-len", output_len]
    report: Json = run_for_json([binary, "bench", model, "--json", *work, *flags])
    return report
