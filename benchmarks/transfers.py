#!/usr/bin/env python3
"""What the disk cache saves and costs, and what a split server's transfer adds to the first token.

The servers load random weights, and times are a client's. Standard library only.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness.replies import metric, wait_until_nothing_is_held
from harness.report import CheckError, require
from harness.server import Json, Server, free_port, serve
from programs import add_hadal_arguments, positive, read_config

PARTS = ("resume", "decode", "start", "split")
STORED_PAGES = 100_000


class Bench:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args = args
        self.folder = folder
        self.vocab_size = read_config(args.model)["vocab_size"]

    def serve(self, *flags: str) -> AbstractContextManager[Server]:
        common = ["--load-format", "dummy", "--speculative-num-steps", "0", *self.args.flags]
        return serve(self.args.binary, self.args.model, [*common, *flags])

    def request(self, seed: int, length: int, max_tokens: int = 1) -> Json:
        prompt = random.Random(seed).choices(range(self.vocab_size), k=length)
        return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "seed": seed}

    def warm_up(self, server: Server) -> None:
        seconds(server, self.request(random.getrandbits(32), 300, 8))

    def decode_rate(self, server: Server) -> float:
        """After the first token. The first round only warms the server up."""
        rates: list[float] = []
        for seed in range(self.args.rounds + 1):
            before = metric(server, "vllm:time_to_first_token_seconds_sum")
            whole = seconds(server, self.request(1000 + seed, 1000, self.args.output_len))
            first = metric(server, "vllm:time_to_first_token_seconds_sum") - before
            rates.append((self.args.output_len - 1) / (whole - first))
        return statistics.median(rates[1:])

    def disk(self, parts: Sequence[str]) -> None:
        """Three starts at most, since a large model's takes long."""
        cache = ["--disk-cache", str(self.folder / "cache")]
        if "decode" in parts:
            with self.serve() as server:
                without = self.decode_rate(server)
        request = self.request(0, self.args.resume_len)
        with self.serve(*cache) as server:
            empty_start = server.startup_s
            if "decode" in parts:
                rate = self.decode_rate(server)
                print(f"decode: {without:.1f} tok/s without the disk cache, {rate:.1f} with it")
                print(f"  a change of {100 * (rate / without - 1):+.1f}%", flush=True)
            if "resume" in parts:
                self.warm_up(server)
                cold = seconds(server, request)
                wait_until_nothing_is_held(server)
        if "resume" not in parts and "start" not in parts:
            return
        forget_files(self.folder / "cache")
        for number in range(STORED_PAGES if "start" in parts else 0):
            (self.folder / f"cache/v1/{number:064x}.page").touch()
        with self.serve(*cache) as server:
            if "start" in parts:
                print(f"start: {empty_start:.2f} s with an empty folder", end="")
                print(f", {server.startup_s:.2f} s with {STORED_PAGES:,} pages", flush=True)
            if "resume" not in parts:
                return
            self.warm_up(server)
            resumed = seconds(server, request)
            tokens = metric(server, "hadal_disk_cache_hit_tokens_total")
            read = metric(server, "hadal_disk_cache_moved_bytes_total", "read")
            in_memory = seconds(server, request)
        print(f"resume: {self.args.resume_len} tokens in {cold:.2f} s when computed")
        print(f"  {resumed:.3f} s after a restart, {cold / resumed:.1f} times sooner", end="")
        print(f" ({tokens:.0f} tokens and {read / 1e6:.0f} MB from the disk)")
        print(f"  {in_memory:.3f} s from memory", flush=True)

    def split(self) -> None:
        """A prompt that the decode server already has takes all but the transfer."""
        port = free_port()
        mode = [*self.args.split_flags, "--disaggregation-mode"]
        with (
            self.serve(*mode, "prefill", "--disaggregation-bootstrap-port", str(port)) as prefill,
            self.serve(*mode, "decode") as decode,
            ThreadPoolExecutor(2) as pool,
        ):

            def paired(seed: int, length: int) -> Json:
                address = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port}
                return self.request(seed, length) | address | {"bootstrap_room": seed}

            def at_once(request: Json) -> tuple[float, float]:
                first, second = pool.map(seconds, (prefill, decode), (request, request))
                return first, second

            at_once(paired(1, 1000))
            for name in ("at once, as sglang-router asks", "in turn, as vllm-router asks"):
                request = paired(len(name), self.args.split_len)
                before = metric(decode, "hadal_transfer_bytes_total")
                if name.startswith("at once"):
                    computing, total = at_once(request)
                else:
                    computing = seconds(prefill, request)
                    total = computing + seconds(decode, request)
                moved = metric(decode, "hadal_transfer_bytes_total") - before
                require(metric(decode, "hadal_transfer_failures_total") == 0, "a transfer failed")
                last_page = seconds(decode, self.request(len(name), self.args.split_len))
                transfer = total - computing - last_page
                print(f"split, {name}: {self.args.split_len} tokens, {moved / 1e6:.0f} MB")
                print(f"  first token {total:.3f} s = prefill {computing:.3f}", end="")
                print(f" + last page {last_page:.3f} + transfer {transfer:.3f}", end="")
                print(f" ({100 * transfer / total:.1f}%)", flush=True)


def seconds(server: Server, request: Json) -> float:
    began = time.monotonic()
    json.loads(server.request("/v1/completions", request))
    return time.monotonic() - began


def forget_files(folder: Path) -> None:
    """So that they are read from the disk itself, and not from the system's memory."""
    for path in folder.glob("v*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_hadal_arguments(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: TMPDIR)")
    parser.add_argument("--resume-len", type=positive, default=131_072)
    parser.add_argument("--output-len", type=positive, default=600)
    parser.add_argument("--rounds", type=positive, default=3, help="of decoding")
    parser.add_argument("--split-len", type=positive, default=32_768)
    parser.add_argument(
        "--split-flags", type=str.split, default=[], help="with which two servers fit the machine"
    )
    args = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            bench = Bench(args, Path(folder))
            if set(args.parts) != {"split"}:
                bench.disk(args.parts)
            if "split" in args.parts:
                bench.split()
    except (CheckError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
