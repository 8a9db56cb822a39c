#!/usr/bin/env python3
"""Draws docs/kernels.svg from the output of `hadal bench kernels --json` on standard input.

The peers' times in that are built in. An argument names a file of others, by family and row.
"""

import json
import statistics
import sys
from html import escape
from pathlib import Path
from typing import Any

# Each bar's families, and whether it compares summed times or takes the geometric mean.
BARS = (
    ("FP8 GEMM, 1 token", ("gemm-1",), True),
    ("FP8 GEMM, 16 tokens", ("gemm-16",), True),
    ("FP8 GEMM, 128 tokens", ("gemm-128",), True),
    ("FP8 GEMM, 4,096 tokens", ("gemm-4096",), True),
    ("FP8 experts, decode", ("experts-masked",), False),
    ("FP8 experts, prefill", ("experts-contiguous",), False),
    ("Attention, batch 1", ("mla-single", "sparse-single", "v4-single"), False),
    ("Attention, batch 16 and 128", ("mla-batch", "sparse-batch", "v4-batch"), False),
    ("Sparse prefill", ("sparse-prefill", "v4-prefill"), False),
    ("Indexer scores", ("index-scores",), False),
)
WIDTH, LEFT, TOP, ROW, UNIT = 640, 200, 56, 24, 220


def speedup(report: dict[str, Any], names: tuple[str, ...], summed: bool) -> float:
    rows = [
        row for family in report["families"] if family["name"] in names for row in family["rows"]
    ]
    if summed:
        return float(sum(row["peer_us"] for row in rows) / sum(row["us"] for row in rows))
    return statistics.geometric_mean(row["peer_us"] / row["us"] for row in rows)


def draw(report: dict[str, Any]) -> str:
    card = escape(report["device"].split(",")[0])
    bottom = TOP + ROW * len(BARS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="22" font-weight="bold">'
        "Hadal's kernels against DeepGEMM and FlashMLA</text>",
        f'<text x="12" y="40" fill="#555">Their time over ours, {card}. Longer is faster.</text>',
        f'<path d="M{LEFT + UNIT} {TOP - 4}V{bottom + 4}" stroke="#555" stroke-dasharray="3"/>',
        f'<text x="{LEFT + UNIT}" y="{bottom + 18}" text-anchor="middle">as fast</text>',
    ]
    for index, (title, names, summed) in enumerate(BARS):
        ratio, y = speedup(report, names, summed), TOP + ROW * index
        end, colour = LEFT + round(UNIT * ratio), "#1b5e9b" if ratio >= 1 else "#b45f21"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{title}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{end - LEFT}" height="19" fill="{colour}"/>',
            f'<text x="{end - 6}" y="{y + 14}" text-anchor="end" fill="white">{ratio:.2f}x</text>',
        ]
    return "\n".join([*parts, "</svg>"])


def main() -> None:
    report = json.load(sys.stdin)
    if sys.argv[1:]:
        peers = json.loads(Path(sys.argv[1]).read_text())
        for family in report["families"]:
            for row in family["rows"]:
                if "peer_us" in row:
                    row["peer_us"] = peers[family["name"]][row["shape"]]
    print(draw(report))


if __name__ == "__main__":
    main()
