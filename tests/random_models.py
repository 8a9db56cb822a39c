#!/usr/bin/env python3
"""Short random models, at the published widths and in the published formats, against transformers.

Hadal samples the end of a random text and then scores the whole, so one pass of transformers in
float32 checks both decoding and prefill. The error is the mean difference of log-probabilities.
On a fast back end it may be 1.5 times what the same rounding causes in PyTorch.

PyTorch uses the GPU if there is one. To save time, run one process for each model.
"""

import argparse
import functools
import importlib
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from harness.report import Check, require, run_checks
from harness.server import ROOT, add_server_arguments, serve
from oracle.configs import CONFIGS, Config, shrink
from oracle.rounding import attention_in_blocks, simulated_rounding
from oracle.scoring import mean_difference, score
from oracle.weights import SavedModel, randomize_and_save

MAX_ERROR_RATIO = 1.5
MAX_REFERENCE_ERROR = 0.002  # Only the order of float32 sums differs.
CACHES = ("bf16", "fp8_e4m3")


def build(
    args: argparse.Namespace, config: Config, folder: Path
) -> tuple[torch.nn.Module, SavedModel]:
    torch.manual_seed(args.seed)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = importlib.import_module("network").backbone(config).float().eval()
    (tensors,) = importlib.import_module("checkpoint").published_names(config, model, None)
    return model, randomize_and_save(config, tensors, folder)


def run_hadal(
    args: argparse.Namespace, folder: Path, vocab_size: int, flags: list[str]
) -> tuple[list[int], dict[str, list[float]]]:
    """The text, and the log-probabilities of its last tokens from each phase."""
    prompt = random.Random(args.seed).choices(range(vocab_size), k=args.tokens - args.decoded)
    # Leaves the rest of the GPU to PyTorch and to other processes.
    limits = ["--context-length", str(2 * args.tokens), "--max-total-tokens", str(4 * args.tokens)]
    limits += ["--max-running-requests", "2", "--disable-radix-cache"]
    with serve(args.binary, folder, limits + flags + args.flags) as server:
        choice = server.generate(
            "/v1/completions",
            prompt=prompt,
            max_tokens=args.decoded,
            temperature=1,
            seed=args.seed,
            ignore_eos=True,
            logprobs=1,
            return_token_ids=True,
        )
        tokens = prompt + choice["token_ids"]
        require(len(tokens) == args.tokens, f"it generated {len(choice['token_ids'])} tokens")
        prefill = server.score(tokens)
    return tokens, {"prefill": prefill, "decode": choice["logprobs"]["token_logprobs"]}


def check_model(
    args: argparse.Namespace, model: torch.nn.Module, saved: SavedModel, device: str, cache: str
) -> str:
    flags = ["--device", device, "--kv-cache-dtype", cache]
    tokens, phases = run_hadal(args, saved.folder, model.config.vocab_size, flags)
    with attention_in_blocks(model):
        exact = score(model, tokens)
        with simulated_rounding(model, saved.fp8_block_weights, packed_caches=cache == "fp8_e4m3"):
            rounded = score(model, tokens)

    figures, passed = [], True
    for phase, found in phases.items():
        error = mean_difference(found, exact[-len(found) :])
        simulated = mean_difference(rounded[-len(found) :], exact[-len(found) :])
        limit = MAX_REFERENCE_ERROR if device == "reference" else MAX_ERROR_RATIO * simulated
        passed &= error <= limit
        figures.append(f"{phase} {error:.3g} ({error / simulated:.2f} x PyTorch's {simulated:.3g})")
    require(passed, ", ".join(figures))
    return ", ".join(figures)


def list_checks(args: argparse.Namespace) -> Iterator[Check]:
    for name in args.models:
        config = shrink(CONFIGS[name]) if args.tiny else CONFIGS[name]
        # Only the models with an indexer were trained with packed caches.
        caches = args.caches if "index_topk" in config else ["bf16"]
        with tempfile.TemporaryDirectory() as folder:
            model, saved = build(args, config, Path(folder))
            for device in args.devices:
                for cache in ["auto"] if device == "reference" else caches:
                    check = functools.partial(check_model, args, model, saved, device, cache)
                    yield f"{name} on {device}, {cache} cache", check


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["reference", "cpu"])
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=CONFIGS)
    parser.add_argument("--caches", nargs="+", choices=CACHES, default=CACHES)
    parser.add_argument("--tiny", action="store_true", help="shrink the models and the text")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--tools",
        type=Path,
        default=ROOT / "../shared/minis/tools",
        help="the miniatures' tools, which know the published tensor names",
    )
    args = parser.parse_args()
    if not (args.tools / "checkpoint.py").exists():
        parser.error(f"{args.tools} does not hold the miniatures' tools")
    sys.path.append(str(args.tools))
    args.tokens, args.decoded = (600, 300) if args.tiny else (3000, 600)
    torch.set_grad_enabled(False)
    return run_checks(list_checks(args))


if __name__ == "__main__":
    sys.exit(main())
