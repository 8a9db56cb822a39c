#!/usr/bin/env python3
"""Many streams at once, a tenth of them dropped: no wrong reply, leaked page or growth in memory.

The model is a very small V4 with random weights, so that requests turn over quickly. A reply is
right if it equals what the idle server gave. Standard library only.
"""

import argparse
import asyncio
import functools
import json
import os
import random
import re
import resource
import shutil
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from harness.report import require, run_checks
from harness.server import ROOT, Json, Server, add_server_arguments, serve
from harness.streams import PROTOCOLS, Connection, Protocol

DROPPED_SHARE = 0.1
# Batches of other sizes round differently, so a case is used only if every token leads by this.
MIN_LEAD = 0.02
# From the second quarter of the run to the last. The first fills caches and the allocator's pools.
MAX_GROWTH = 0.03
STALL_S = 600  # For the last streams to end, even under a sanitizer on a busy machine.
WORDS = ["deep", "trench", "water", "cold", "dark", "fish", "plate", "light", "ship", "sand"]

# Every expert and every index entry is chosen, so that rounding cannot turn those choices either.
SHRINK = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "compress_ratios": [4, 128, 0],
    "num_attention_heads": 2,
    "q_lora_rank": 32,
    "o_lora_rank": 32,
    "index_n_heads": 8,
    "index_topk": 128,
    "sliding_window": 16,
    "moe_intermediate_size": 32,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "num_hash_layers": 0,
    "quantization_config": None,
}


@dataclass
class Case:
    messages: list[Json]
    length: int
    answer: str = ""

    def body(self, protocol: Protocol) -> Json:
        return {
            protocol.messages_field: self.messages,
            protocol.length_field: self.length,
            "thinking": {"type": "disabled"},
            "temperature": 0,
            "ignore_eos": True,
            # The store of responses is bounded, but would take far longer than the run to fill.
            **({"store": False} if protocol.path == "/v1/responses" else {}),
        }


@dataclass
class Load:
    server: Server
    cases: list[Case]
    end_s: float
    completed: int = 0
    dropped: int = 0
    resident_mib: list[float] = field(default_factory=list)
    most_running: int = 0
    most_in_engine: int = 0


def write_model(folder: Path) -> None:
    toy = ROOT / "examples/toy-v4"
    for file in toy.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((toy / "config.json").read_text()) | SHRINK
    (folder / "config.json").write_text(json.dumps(config))


def make_case(chance: random.Random, topic: int) -> Case:
    """Cases of one topic share their start, which for most topics fills a page or nearly does."""
    start = random.Random(topic)
    words = start.choices(WORDS, k=start.randrange(70)) + chance.choices(WORDS, k=4)
    return Case([{"role": "user", "content": " ".join(words)}], chance.randrange(4, 32))


def record_cases(server: Server, count: int) -> list[Case]:
    chance = random.Random(0)
    cases: dict[str, Case] = {}  # By answer, so that a reply sent to the wrong client shows.
    for attempt in range(100 * count):
        case, chat = make_case(chance, topic=attempt % 16), PROTOCOLS[0]
        choice = server.generate(chat.path, **case.body(chat), logprobs=True, top_logprobs=2)
        tops = (token["top_logprobs"] for token in choice["logprobs"]["content"])
        if all(first["logprob"] - second["logprob"] > MIN_LEAD for first, second in tops):
            case.answer = choice["message"]["content"]
            cases[case.answer] = case
        if len(cases) == count:
            break
    require(len(cases) == count, f"only {len(cases)} prompts have a clear and distinct answer")
    return list(cases.values())


def read_metrics(server: Server) -> dict[str, float]:
    samples = re.findall(r"(?m)^vllm:(\w+)\{.*\} (\S+)$", server.request("/metrics").decode())
    return {name: float(value) for name, value in samples}


def count_descriptors(server: Server) -> int:
    return len(os.listdir(f"/proc/{server.pid}/fd"))


def read_resident_mib(server: Server) -> float:
    pages = int(Path(f"/proc/{server.pid}/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 2**20


async def run_client(load: Load, chance: random.Random) -> None:
    connection = await Connection.open(load.server.port)
    while time.monotonic() < load.end_s:
        protocol = chance.choice(PROTOCOLS)
        if chance.random() < DROPPED_SHARE:
            # A new topic, so that the prefix cache keeps turning over.
            case = make_case(chance, topic=chance.getrandbits(32))
            await connection.abandon(protocol, case.body(protocol), chance)
            load.dropped += 1
            connection = await Connection.open(load.server.port)
        else:
            case = chance.choice(load.cases)
            answer = await connection.stream(protocol, case.body(protocol))
            require(answer == case.answer, f"{protocol.path} gave {answer!r} for {case}")
            load.completed += 1
    connection.close()


async def watch(load: Load) -> None:
    while time.monotonic() < load.end_s:
        load.resident_mib.append(read_resident_mib(load.server))
        metrics = await asyncio.to_thread(read_metrics, load.server)
        running, waiting = (int(metrics[f"num_requests_{s}"]) for s in ("running", "waiting"))
        load.most_running = max(load.most_running, running)
        load.most_in_engine = max(load.most_in_engine, running + waiting)
        await asyncio.sleep(1)


async def run_load(load: Load, streams: int) -> None:
    clients = (run_client(load, random.Random(seed)) for seed in range(streams))
    limit_s = load.end_s - time.monotonic() + STALL_S
    await asyncio.wait_for(asyncio.gather(watch(load), *clients), limit_s)


def require_nothing_held(server: Server, idle_descriptors: int) -> None:
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    for _ in range(60):
        extra = count_descriptors(server) - idle_descriptors
        held = {name: value for name, value in read_metrics(server).items() if name in gauges}
        if extra <= 0 and all(held[name] == 0 for name in gauges):
            return
        time.sleep(0.5)
    require(False, f"the idle server still has {extra} more descriptors, and {held}")


def early_and_late(samples: list[float]) -> tuple[float, float]:
    quarter = len(samples) // 4
    return statistics.median(samples[quarter : 2 * quarter]), statistics.median(samples[-quarter:])


def soak(args: argparse.Namespace, device: str) -> str:
    # Pages become resident as they are first used. These few all are within the first quarter,
    # and from then on prefixes are evicted and spill.
    flags = (
        f"--device {device} --load-format dummy --kv-cache-dtype bf16 --context-length 512 "
        f"--max-running-requests {args.streams} --max-total-tokens {max(1024, 8 * args.streams)} "
        "--hicache-size 0.002 --speculative-num-steps 2"
    )
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        with serve(args.binary, folder, [*flags.split(), *args.flags]) as server:
            cases = record_cases(server, args.cases)
            idle_descriptors = count_descriptors(server)
            load = Load(server, cases, time.monotonic() + args.seconds)
            asyncio.run(run_load(load, args.streams))
            require_nothing_held(server, idle_descriptors)
            totals = read_metrics(server)
    require(load.completed > 0 and load.dropped > 0, "the run was too short to show anything")
    figures = (
        f"{load.completed:,} replies right, {load.dropped:,} dropped; up to "
        f"{load.most_in_engine:,} requests in the engine, {load.most_running:,} running; "
        f"{totals['generation_tokens_total']:,.0f} tokens generated, "
        f"{totals['prefix_cache_hits_total']:,.0f} from the cache, "
        f"{totals['spec_decode_num_draft_tokens_total']:,.0f} drafted; "
        f"{totals['num_preemptions_total']:,.0f} preemptions"
    )
    if not args.sanitized:
        early, late = early_and_late(load.resident_mib)
        figures += f"; {early:.1f} MiB resident in the second quarter and {late:.1f} in the last"
        require(late <= early * (1 + MAX_GROWTH), figures)
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["cpu"])
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--cases", type=int, default=24, help="distinct prompts with answers")
    parser.add_argument(
        "--sanitized", action="store_true", help="ignore resident memory, which a sanitizer grows"
    )
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return run_checks((f"soak on {d}", functools.partial(soak, args, d)) for d in args.devices)


if __name__ == "__main__":
    sys.exit(main())
