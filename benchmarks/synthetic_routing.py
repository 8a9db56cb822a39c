#!/usr/bin/env python3
"""Makes up a routing trace for V4.1-Flash, for `hadal --routing-trace`, and prints its coverage.

In each layer the experts' popularity is log-normal. A choice is either drawn from that, or repeats
one of an earlier token, with a distance that follows a power law. The layers are independent.
"""

import argparse
import itertools
import math
import random
import statistics
import struct
from collections import Counter, OrderedDict
from pathlib import Path

LAYERS, EXPERTS, TOP_K = 40, 384, 6
RESIDENT_SHARES = (0.07, 0.13, 0.26, 0.39, 0.52)

# Fitted to a published table of V4.1's hit rates at those shares, over 10,760 tokens.
SPREAD = 1.35
REPEAT_CHANCE = 0.72
DISTANCE_EXPONENT = 0.4

Layer = list[list[int]]  # Each token's experts.


def make_layer(tokens: int, rng: random.Random) -> Layer:
    normal = statistics.NormalDist(0, SPREAD)
    weights = [math.exp(normal.inv_cdf((rank + 0.5) / EXPERTS)) for rank in range(EXPERTS)]
    rng.shuffle(weights)
    cumulative = list(itertools.accumulate(weights))
    layer: Layer = []
    for _ in range(tokens):
        chosen: list[int] = []
        while len(chosen) < TOP_K:
            distance = int(rng.paretovariate(DISTANCE_EXPONENT))
            if rng.random() < REPEAT_CHANCE and distance <= len(layer):
                expert = rng.choice(layer[-distance])
            else:
                expert = rng.choices(range(EXPERTS), cum_weights=cumulative)[0]
            if expert not in chosen:
                chosen.append(expert)
        layer.append(chosen)
    return layer


def static_hit_rate(layer: Layer, resident: int) -> float:
    counts = Counter(itertools.chain.from_iterable(layer))
    return sum(count for _, count in counts.most_common(resident)) / counts.total()


def lru_hit_rate(layer: Layer, resident: int, block: int) -> float:
    """A block of tokens asks once for each of its experts."""
    cache: OrderedDict[int, None] = OrderedDict()
    hits = requests = 0
    for first in range(0, len(layer), block):
        wanted = dict.fromkeys(itertools.chain.from_iterable(layer[first : first + block]))
        requests += len(wanted)
        hits += len(wanted.keys() & cache.keys())
        for expert in wanted:
            cache[expert] = None
            cache.move_to_end(expert)
        while len(cache) > resident:
            cache.popitem(last=False)
    return hits / requests


def coverage(layer: Layer) -> dict[str, list[float]]:
    sizes = [round(share * EXPERTS) for share in RESIDENT_SHARES]
    return {
        "the best fixed choice": [static_hit_rate(layer, size) for size in sizes],
        "LRU": [lru_hit_rate(layer, size, 1) for size in sizes],
        "LRU, six tokens at once": [lru_hit_rate(layer, size, 6) for size in sizes],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokens", type=int, default=10760)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be 1 or more")

    rng = random.Random(args.seed)
    layers = [make_layer(args.tokens, rng) for _ in range(LAYERS)]
    ids = [expert for token in zip(*layers, strict=True) for chosen in token for expert in chosen]
    args.output.write_bytes(bytes([0, LAYERS, TOP_K, 1]) + struct.pack(f"<{len(ids)}H", *ids))
    for name, rates in {"Resident, in layer 0": RESIDENT_SHARES, **coverage(layers[0])}.items():
        print(f"{name:<26}" + "".join(f"{rate:6.0%}" for rate in rates))


if __name__ == "__main__":
    main()
