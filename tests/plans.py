#!/usr/bin/env python3
"""`hadal inspect` plans R1 for several GPUs from its config alone. Standard library only."""

import argparse
import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.report import require, run_checks
from harness.server import ROOT, Json

H100_GIB, H200_GIB = "78", "139"
GROUPS = ["--dp", "8", "--ep", "8", "--enable-dp-attention"]
# The layout that AMD's Quark writes, with attention and the drafter left in BF16.
MXFP4 = {
    "quant_method": "quark",
    "exclude": ["lm_head", "re:.*mlp.gate$", "re:.*self_attn.*", "re:model.layers.61.*"],
    "export": {"pack_method": "reorder", "weight_format": "real_quantized"},
    "global_quant_config": {
        "weight": {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    },
}


def inspect(binary: Path, config: Json, flags: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        result = subprocess.run([binary, "inspect", folder, *flags], capture_output=True, text=True)
    return result.stdout + result.stderr


def check_fits(binary: Path, config: Json, flags: list[str], least: float, most: float) -> str:
    """A rank has from `least` to `most` GiB of weights, and room for the whole context."""
    output = inspect(binary, config, flags)
    facts = dict(re.findall(r"^ *([a-z ]+?)  +(\S.*)$", output, re.M))
    require(facts.get("longest context") == "163840 tokens", output)
    require(least <= float(facts["weights"].removesuffix(" GiB")) <= most, output)
    require("replicate" not in output, output)
    return f"weights {facts['weights']}, cache {facts['cache']}, reads {facts['one token reads']}"


def check_does_not_fit(binary: Path, config: Json, flags: list[str]) -> str:
    output = inspect(binary, config, flags)
    require("The weights alone do not fit" in output, output)
    return "the weights do not fit"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "build/hadal")
    parser.add_argument(
        "--config", type=Path, default=ROOT / "../shared/spec/configs/DeepSeek-R1.json"
    )
    args = parser.parse_args()
    fp8 = json.loads(args.config.read_text())
    mxfp4 = fp8 | {"quantization_config": MXFP4}
    if "has no CUDA support" in inspect(args.binary, fp8, ["--gpu-memory", H200_GIB]):
        print("Skipped the plans for GPUs: this build has no CUDA support.")
        return 0

    fits = functools.partial(functools.partial, check_fits, args.binary)
    too_large = functools.partial(functools.partial, check_does_not_fit, args.binary)
    eight, four = (["--tp", tp, "--gpu-memory", H200_GIB] for tp in ("8", "4"))
    # With their drafters the two have 638 and 372 GiB. A rank has its share of that, plus what is
    # replicated: under 4 GiB, or with a group for each rank the 14 GiB of attention and head too.
    return run_checks(
        [
            ("FP8 on 8 H200s", fits(fp8, eight, 638 / 8, 638 / 8 + 4)),
            ("FP8 on 8 H200s in groups", fits(fp8, eight + GROUPS, 638 / 8, 638 / 8 + 18)),
            ("MXFP4 on 4 H200s", fits(mxfp4, four, 372 / 4, 372 / 4 + 4)),
            ("FP8 on 8 H100s", too_large(fp8, ["--tp", "8", "--gpu-memory", H100_GIB])),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
