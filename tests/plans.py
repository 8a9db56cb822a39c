#!/usr/bin/env python3
"""`hadal inspect` reads the published checkpoints' inventories, and plans them for some machines.

Standard library only.
"""

import argparse
import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.report import Check, require, run_checks
from harness.server import ROOT, Json

H200_GIB = "139"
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


def run_inspect(binary: Path, folder: str, flags: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run([binary, "inspect", folder, *flags], capture_output=True, text=True)


def inspect(binary: Path, config: Json, flags: list[str], status: int = 0) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        result = run_inspect(binary, folder, flags)
    require(result.returncode == status, f"status {result.returncode}: {result.stderr}")
    return result.stdout


def machine(gpu_gib: int, host_gib: int) -> list[str]:
    return ["--gpu-memory", str(gpu_gib), "--host-memory", str(host_gib), "--json"]


def check_fits(binary: Path, config: Json, flags: list[str], least: float, most: float) -> str:
    """A rank has from `least` to `most` GiB of weights, and room for the whole context."""
    output = inspect(binary, config, flags)
    facts = dict(re.findall(r"^ *([a-z ]+?)  +(\S.*)$", output, re.M))
    require(facts.get("longest context") == "163840 tokens", output)
    require(least <= float(facts["weights"].removesuffix(" GiB")) <= most, output)
    require("replicate" not in output, output)
    return f"weights {facts['weights']}, cache {facts['cache']}, reads {facts['one token reads']}"


def check_workstation(
    binary: Path, config: Json, gpu_gib: int, host_gib: int, context: int, disk: bool = False
) -> str:
    plan = json.loads(inspect(binary, config, machine(gpu_gib, host_gib)))
    require(plan["fits"] and plan["context_length"] >= context, str(plan))
    require(plan["gpu_bytes"] <= gpu_gib << 30 and plan["host_bytes"] <= host_gib << 30, str(plan))
    require((plan["disk_bytes"] > 0) == disk, str(plan))
    return f"{plan['context_length']} tokens, about {plan['decode_tokens_per_s']:.0f} a second"


def check_second_card(binary: Path, config: Json) -> str:
    """At least three quarters of it go to experts that were in RAM."""
    one, two = (
        json.loads(inspect(binary, config, [*machine(48, 256), "--tp", tp])) for tp in ("1", "2")
    )
    require(two["host_bytes"] < one["host_bytes"] - (36 << 30), f"{one}, {two}")
    return f"{one['host_bytes'] >> 30} and {two['host_bytes'] >> 30} GiB of RAM"


def check_chunks(binary: Path, config: Json) -> str:
    """They grow only with experts on the disk, as far as the GPU has room."""
    for flags, tokens in (
        (machine(78, 256), 8192),
        (machine(78, 64), 32768),
        (machine(48, 64), 16384),
        (machine(24, 64), 8192),
        ([*machine(78, 64), "--context-length", "8192"], 8192),
        ([*machine(78, 64), "--chunked-prefill-size", "4096"], 4096),
    ):
        plan = json.loads(inspect(binary, config, flags))
        require(plan["chunked_prefill_size"] == tokens, f"{flags}: {plan}")
    return "8192 to 32768 tokens"


def check_does_not_fit(binary: Path, config: Json, flags: list[str], cause: str) -> str:
    plan = json.loads(inspect(binary, config, flags, status=1))
    require(not plan["fits"] and cause in plan["reason"], str(plan))
    return cause


def check_inventory(binary: Path, shared: Path, inventory: Path, flags: list[str]) -> str:
    """Its config line names a file, and perhaps keys to change."""
    line = next(x for x in inventory.read_text().splitlines() if x.startswith("# config:"))
    config = json.loads((shared / "spec/configs" / line.split()[2]).read_text())
    config |= {key: json.loads(value) for key, value in re.findall(r'"(\w+)": (\S+)', line)}
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile("w") as file:
        json.dump(config, file)
        file.flush()
        writer = inventory.with_name("sparse.py")
        subprocess.run([sys.executable, writer, inventory, file.name, folder], check=True)
        result = run_inspect(binary, folder, flags)
    require(result.returncode == 0, result.stdout + result.stderr)
    return f"{json.loads(result.stdout)['context_length']} tokens"


def list_plans(binary: Path, configs: Path) -> list[Check]:
    fp8, flash, v41 = (
        json.loads((configs / f"DeepSeek-{name}.json").read_text())
        for name in ("R1", "V4-Flash-0731", "V4.1-Flash")
    )
    mxfp4 = fp8 | {"quantization_config": MXFP4}
    fits = functools.partial(functools.partial, check_fits, binary)
    runs = functools.partial(functools.partial, check_workstation, binary)
    too_large = functools.partial(functools.partial, check_does_not_fit, binary)
    eight, four = (["--tp", tp, "--gpu-memory", H200_GIB] for tp in ("8", "4"))
    # With their drafters the two have 638 and 372 GiB. A rank has its share of that, plus what is
    # replicated: under 4 GiB, or with a group for each rank the 14 GiB of attention and head too.
    return [
        ("R1 on 8 H200s", fits(fp8, eight, 638 / 8, 638 / 8 + 4)),
        ("R1 on 8 H200s in groups", fits(fp8, eight + GROUPS, 638 / 8, 638 / 8 + 18)),
        ("R1 in MXFP4 on 4 H200s", fits(mxfp4, four, 372 / 4, 372 / 4 + 4)),
        ("R1 on 24 GiB", runs(fp8, 24, 768, 16384)),
        ("R1 on 12 GiB", too_large(fp8, machine(12, 768), "The weights alone do not fit")),
        ("V4-Flash on 16 GiB", runs(flash, 16, 192, 131072)),
        ("V4-Flash on 24 GiB with little RAM", runs(flash, 24, 64, 131072, True)),
        ("V4-Flash with no RAM to speak of", too_large(flash, machine(24, 2), "host memory")),
        ("V4-Flash on two cards", functools.partial(check_second_card, binary, flash)),
        ("V4-Flash's chunks", functools.partial(check_chunks, binary, flash)),
        ("V4.1-Flash on 96 GiB", runs(v41, 96, 128, 131072, True)),
        ("V4.1-Flash on 32 GiB", runs(v41, 32, 256, 131072, True)),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "build/hadal")
    parser.add_argument("--shared", type=Path, default=ROOT / "../shared")
    args = parser.parse_args()
    flags = machine(139, 1024)
    checks: list[Check] = []
    if "has no CUDA" in run_inspect(args.binary, str(ROOT / "examples/toy-v4"), flags).stderr:
        print("Skipped the plans for GPUs: this build has no CUDA support.")
        flags = ["--device", "cpu", "--host-memory", "1024", "--json"]
    else:
        checks += list_plans(args.binary, args.shared / "spec/configs")
    for inventory in sorted(args.shared.glob("data/inventories/*.tsv")):
        check = functools.partial(check_inventory, args.binary, args.shared, inventory, flags)
        checks.append((inventory.stem, check))
    return run_checks(checks)


if __name__ == "__main__":
    sys.exit(main())
