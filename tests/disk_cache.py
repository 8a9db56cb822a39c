#!/usr/bin/env python3
"""Prefixes on disk: restarts, the stored format, whose pages they are, faults and kills.

The miniatures are checked only with --minis. Standard library only.
"""

import argparse
import functools
import hashlib
import http.client
import math
import os
import random
import resource
import shutil
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from harness.processes import start, wait_until
from harness.replies import (
    CHUNK_FLAGS,
    Reply,
    ask,
    long_requests,
    metric,
    wait_until_nothing_is_held,
)
from harness.report import Check, require, run_checks
from harness.server import ROOT, Json, Server, add_server_arguments, free_port, serve
from miniatures import CHECKS, expected_file, flags_for_checks, path_of

TOY = ROOT / "examples/toy-v4"
SAMPLE = ROOT / "tests/data/disk-cache"
SAMPLE_FLAGS = ["--num-layers", "2", "--kv-cache-dtype", "fp8", "--speculative-num-steps", "0"]
SAMPLE_LAYOUT = """layers 2
drafter none
lookahead 0
pool entry-fp8 32 x 584
pool index-fp4 32 x 68
ring entry-fp8 127 x 584
ring entry-fp8 127 x 584
ring f32 4 x 8192
ring f32 4 x 2048
"""
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
SAMPLE_PROMPT = [2 + 7 * i % 2000 for i in range(140)]


def toy_request(seed: int, length: int = 400) -> Json:
    return {"prompt": random.Random(seed).choices(range(2, 2000), k=length), "max_tokens": 4}


def serve_toy(
    args: argparse.Namespace, folder: Path, *flags: str, model: Path = TOY
) -> AbstractContextManager[Server]:
    return serve(args.binary, model, [*toy_flags(args, folder), *flags])


def toy_flags(args: argparse.Namespace, folder: Path) -> list[str]:
    flags = ["--device", args.devices[0], "--speculative-num-steps", "1", *args.flags]
    return [*flags, "--disk-cache", str(folder / "cache")]


def from_disk(server: Server, request: Json) -> Reply:
    wait_until_nothing_is_held(server)
    server.request("/flush_cache")
    return ask(server, request)


def bytes_on_disk(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total


def check_restart(args: argparse.Namespace, name: str, device: str, folder: Path) -> str:
    """With drafts and chunks. The disk must give exactly what computing and memory gave."""
    requests = long_requests(expected_file(args.minis, name))
    flags = ["--device", device, "--disk-cache", str(folder), *CHUNK_FLAGS]
    flags += [*flags_for_checks(args, name, list(CHECKS[name])), *args.flags]
    with serve(args.binary, path_of(args, name), flags) as server:
        cold = [ask(server, request) for request in requests]
        accepted_cold = metric(server, ACCEPTED)
        warm = [ask(server, request) for request in requests]
    require(not any(reply.cached_tokens for reply in cold), "a new prompt hit the cache")
    with serve(args.binary, path_of(args, name), flags) as server:
        stored = [ask(server, request) for request in requests]
        accepted = metric(server, ACCEPTED)
        loaded = metric(server, "hadal_disk_cache_hit_tokens_total")
    wanted = sum(reply.reusable_tokens for reply in cold)
    require(loaded == wanted, f"{loaded:.0f} of {wanted} tokens came from the disk")
    for first, second, third in zip(cold, warm, stored, strict=True):
        require(
            (third.tokens, third.logprobs) == (first.tokens, first.logprobs),
            f"cold {first}, from the disk {third}",
        )
        # Later, a reply's own pages give way to those in memory, which other steps have rounded.
        require(
            third.logprobs[:4] == second.logprobs[:4],
            f"from memory {second}, from the disk {third}",
        )
    # A drafter with a wrong state changes no token, but guesses worse.
    require(accepted == accepted_cold, f"{accepted:.0f} drafts were kept, cold {accepted_cold:.0f}")
    return f"{len(requests)} requests, {wanted} tokens from the disk, {accepted:.0f} drafts kept"


def sample_key() -> bytes:
    """As docs/disk-cache.md defines it."""

    def sha256(data: bytes) -> bytes:
        return hashlib.sha256(data).digest()

    files = [*TOY.glob("*.safetensors"), TOY / "config.json", TOY / "tokenizer.json"]
    digests = sorted(sha256(sha256(path.read_bytes())).hex() for path in files)
    identity = f"weights {sha256(''.join(digests).encode()).hex()}\n{SAMPLE_LAYOUT}"
    root = sha256(sha256(identity.encode()))
    return sha256(root + struct.pack("<128i", *SAMPLE_PROMPT[:128]))


def check_sample(args: argparse.Namespace, folder: Path) -> str:
    """Files that an earlier build wrote on the reference back end."""
    key = sample_key()
    for kind, ending in enumerate(("page", "snapshot"), 1):
        stored = (SAMPLE / "v1" / f"{key.hex()}.{ending}").read_bytes()
        fields = b"HADALKV\n" + struct.pack("<IIQ", 1, kind, len(stored) - 88) + key
        header = fields + hashlib.sha256(fields + stored[88:]).digest()
        require(stored[:88] == header, f"the sample's {ending} is not as documented")
    shutil.copytree(SAMPLE, folder / "cache")
    with serve_toy(args, folder, *SAMPLE_FLAGS) as server:
        loaded = ask(server, {"prompt": SAMPLE_PROMPT, "max_tokens": 1})
        cold = ask(server, {"prompt": SAMPLE_PROMPT, "max_tokens": 1, "cache_salt": "cold"})
    require((loaded.cached_tokens, cold.cached_tokens) == (128, 0), f"{loaded}, and cold {cold}")
    # Another back end rounded the stored entries. This is the miniatures' limit for that.
    difference = abs(loaded.logprobs[0] - cold.logprobs[0])
    require(loaded.tokens == cold.tokens and difference < 0.12, f"{loaded}, but cold {cold}")
    return f"128 tokens, and a log-probability within {difference:.4f} of a cold start"


def check_owners(args: argparse.Namespace, folder: Path) -> str:
    """A copy of the model hits. Another salt, cache format or weight does not."""
    model = Path(shutil.copytree(TOY, folder / "copy"))
    request = toy_request(0) | {"cache_salt": "ours"}

    def hit(*flags: str, model: Path = TOY) -> int:
        with serve_toy(args, folder, *flags, model=model) as server:
            return ask(server, request).cached_tokens

    with serve_toy(args, folder) as server:
        ask(server, request)
        others: list[Json] = [
            {"cache_salt": "theirs"},
            {"cache_salt": None},
            {"extra_key": "theirs"},
        ]
        for other in others:
            require(ask(server, request | other).cached_tokens == 0, f"{other} got a hit")
    modes = {path.stat().st_mode & 0o777 for path in (folder / "cache").glob("**/*")}
    require(modes == {0o600, 0o700}, f"the files have modes {list(map(oct, modes))}")
    require(hit(model=model) == 384, "a copy of the model got no hit")
    other_format = "fp8" if args.devices[0] == "reference" else "bf16"
    require(hit("--kv-cache-dtype", other_format) == 0, "another cache format got a hit")
    shard = max(model.glob("*.safetensors"), key=lambda path: path.stat().st_size)
    before = shard.stat()
    flip_byte(shard, before.st_size // 2)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    require(hit(model=model) == 0, "changed weights got a hit")
    return "a copy hits; three salts, a format and one changed bit miss"


def flip_byte(path: Path, offset: int) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        value = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([value ^ 1]))


def check_faults(args: argparse.Namespace, folder: Path) -> str:
    def by_age(ending: str) -> list[Path]:
        """The end of a prefix counts as the oldest."""
        return sorted((folder / "cache/v1").glob(f"*.{ending}"), key=lambda p: p.stat().st_mtime_ns)

    faults: list[tuple[str, Callable[[], object]]] = [
        ("is damaged", lambda: flip_byte(by_age("page")[1], 5000)),
        ("is damaged", lambda: flip_byte(by_age("snapshot")[-1], 5000)),
        ("is damaged", lambda: os.truncate(by_age("page")[0], 1000)),
        ("is missing", lambda: by_age("page")[1].unlink()),
        ("a snapshot only after", lambda: by_age("snapshot")[-1].unlink()),
        ("", lambda: shutil.rmtree(folder / "cache")),
    ]
    request = toy_request(1)
    with serve_toy(args, folder) as server:

        def require_miss(line: str) -> None:
            lines = server.log.read_text().count(line)
            reply = from_disk(server, request)
            require(reply.tokens == cold.tokens and reply.cached_tokens < 384, f"{line}: {reply}")
            wait_until(lambda: server.log.read_text().count(line) > lines, f"it logs '{line}'", 20)

        cold = ask(server, request)
        for line, fault in faults:
            require(from_disk(server, request).cached_tokens == 384, f"no hit before '{line}'")
            wait_until_nothing_is_held(server)
            fault()
            require_miss(line)
        # As on a full disk, writes now stop part of the way. The log is shorter than a page.
        wait_until_nothing_is_held(server)
        shutil.rmtree(folder / "cache")
        usual = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (30_000, usual[1]))
        require_miss("cannot write it")
        wait_until_nothing_is_held(server)
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, usual)
        from_disk(server, request)
        require(from_disk(server, request).cached_tokens == 384, "no hit once there was room")
    return f"{len(faults) + 1} faults each cost a miss, and were mended"


def wait_for_a_write(records: Path, count: int, is_answered: Callable[[], bool]) -> None:
    """Until the last of `count` new files has been begun, or no more will be."""

    def list_names() -> set[str]:
        return {".".join(name.split(".")[:2]) for name in os.listdir(records)}

    seen = list_names()
    deadline = math.inf
    while count > 0 and time.monotonic() < deadline:
        names = list_names()
        count -= len(names - seen)
        seen |= names
        if is_answered():
            deadline = min(deadline, time.monotonic() + 0.05)


def check_kills(args: argparse.Namespace, folder: Path) -> str:
    """Two servers share a folder that is too small, and one is killed again and again."""
    limit_bytes = 2_000_000
    size = ["--disk-cache-size", str(limit_bytes / 1e9)]
    requests = [toy_request(seed, 270) for seed in range(5)]
    records = folder / "cache/v1"
    choose = random.Random(args.seed)
    hits = drafts = most_bytes = 0

    def ask_unless_killed(server: Server, request: Json) -> Reply | None:
        with suppress(OSError, http.client.HTTPException):
            return ask(server, request)
        return None

    with serve_toy(args, folder, *size) as survivor, ThreadPoolExecutor(1) as pool:
        cold = [ask(survivor, request).tokens for request in requests]
        for kill in range(args.kills):
            port, index = free_port(), choose.randrange(len(requests))
            request = requests[index] | {"cache_salt": str(kill)}
            command = [str(args.binary), "serve", str(TOY), "--port", str(port), *size]
            with start([*command, *toy_flags(args, folder)]) as victim:
                server = Server(port, victim.log_path)
                wait_until(server.is_ready, "the server is ready")
                asked = pool.submit(ask_unless_killed, server, request)
                # Two pages and a snapshot.
                wait_for_a_write(records, choose.randint(1, 3), asked.done)
                victim.popen.kill()
                victim.popen.wait()
            drafts += any(records.glob("*.draft"))
            for reply in (asked.result(), ask(survivor, request), from_disk(survivor, request)):
                require(not reply or reply.tokens == cold[index], f"after kill {kill}: {reply}")
                hits += bool(reply and reply.cached_tokens)
            wait_until_nothing_is_held(survivor)
            most_bytes = max(most_bytes, bytes_on_disk(folder / "cache"))
            require(most_bytes <= limit_bytes, f"after kill {kill} the folder has {most_bytes}")
        require(hits >= args.kills, f"only {hits} requests hit")
        require(metric(survivor, "hadal_disk_cache_evictions_total") > 0, "nothing was evicted")
        require("is damaged" not in survivor.log.read_text(), "a kill left a damaged file")
    return (
        f"{args.kills} kills, {drafts} with a file half written, {hits} hits; "
        f"at most {most_bytes} of {limit_bytes} bytes"
    )


def in_folder(check: Callable[[Path], str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        return check(Path(folder))


def list_checks(args: argparse.Namespace) -> Iterator[Check]:
    checks: dict[str, Callable[[Path], str]] = {
        check.__name__.removeprefix("check_"): functools.partial(check, args)
        for check in (check_kills, check_faults, check_owners, check_sample)
    }
    for device in args.devices if args.minis else []:
        for name in args.models:
            checks[f"restart {name} {device}"] = functools.partial(
                check_restart, args, name, device
            )
    for name, check in checks.items():
        if name.split()[0] in args.checks:
            yield name, functools.partial(in_folder, check)


def main() -> int:
    names = ["kills", "faults", "owners", "sample", "restart"]
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["cpu"])
    parser.add_argument("--minis", type=Path)
    parser.add_argument("--models", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--checks", nargs="+", choices=names, default=names)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="checks at a time")
    args = parser.parse_args()
    return run_checks(list_checks(args), args.jobs)


if __name__ == "__main__":
    sys.exit(main())
