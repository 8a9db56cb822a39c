#!/usr/bin/env python3
"""What serving costs: many streamed completions, against `hadal bench` on the same work.

Both load random weights, read distinct random prompts and sample at temperature 1 without drafts.
A rate is output tokens over the whole time, prefill included. Standard library only.
"""

import argparse
import http.client
import io
import json
import random
import selectors
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import cast
from urllib.parse import urlsplit

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness.report import CheckError, require
from harness.server import TIMEOUT_S, Json, Server, serve
from programs import add_hadal_arguments, hadal_bench, positive, read_config


@dataclass
class Load:
    output_tokens: int
    events: int
    seconds: float
    client_cpu_seconds: float


class RecordedSocket:
    """Lets http.client parse a reply that has already arrived."""

    def __init__(self, received: bytes) -> None:
        self._received = received

    def makefile(self, _mode: str) -> io.BytesIO:
        return io.BytesIO(self._received)


def encode_request(server: Server, prompt: list[int], output_len: int) -> bytes:
    body = json.dumps(
        {
            "prompt": prompt,
            "max_tokens": output_len,
            "temperature": 1,
            "top_p": 1,
            "top_k": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )
    return (
        f"POST /v1/completions HTTP/1.1\r\nHost: {urlsplit(server.url).netloc}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        f"Connection: close\r\n\r\n{body}"
    ).encode()


def exchange(server: Server, requests: list[bytes]) -> list[bytearray]:
    """Sends all at once, and only collects bytes, so that the client keeps up with any server."""
    address = urlsplit(server.url)
    replies = [bytearray() for _ in requests]
    with selectors.DefaultSelector() as selector:
        for request, reply in zip(requests, replies, strict=True):
            connection = socket.create_connection((address.hostname, address.port))
            connection.sendall(request)
            selector.register(connection, selectors.EVENT_READ, (connection, reply))
        while selector.get_map():
            ready = selector.select(TIMEOUT_S)
            require(ready, f"the server sent nothing for {TIMEOUT_S} s")
            for key, _ in ready:
                connection, reply = key.data
                if received := connection.recv(1 << 16):
                    reply += received
                else:
                    selector.unregister(connection)
                    connection.close()
    return replies


def count_events(reply: bytes, output_len: int) -> int:
    """Raises CheckError unless the reply is whole and its prompt was computed."""
    response = http.client.HTTPResponse(cast(socket.socket, RecordedSocket(reply)))
    response.begin()
    body = response.read().decode()
    require(response.status == 200, f"HTTP {response.status}: {body[:300]}")
    events = [line[6:] for line in body.split("\n") if line.startswith("data: ")]
    require(events[-1:] == ["[DONE]"], f"a stream ended early: {body[-300:]}")
    usage: Json = json.loads(events[-2]).get("usage") or {}
    require(usage.get("completion_tokens") == output_len, f"a stream ended with {events[-2]}")
    require(usage["prompt_cache_hit_tokens"] == 0, "a prompt was served from the cache")
    return len(events)


def run_load(server: Server, prompts: list[list[int]], output_len: int) -> Load:
    requests = [encode_request(server, prompt, output_len) for prompt in prompts]
    started, cpu_started = time.monotonic(), time.process_time()
    replies = exchange(server, requests)
    seconds, cpu_seconds = time.monotonic() - started, time.process_time() - cpu_started
    events = sum(count_events(bytes(reply), output_len) for reply in replies)
    return Load(len(prompts) * output_len, events, seconds, cpu_seconds)


def compare(args: argparse.Namespace) -> None:
    vocabulary = range(read_config(args.model)["vocab_size"])
    generator = random.Random(0)
    warm_up, *prompts = (
        generator.choices(vocabulary, k=args.input_len) for _ in range(args.streams + 1)
    )
    flags = ["--load-format", "dummy", "--speculative-num-steps", "0"]
    flags += ["--max-running-requests", str(args.streams), *args.flags]

    with serve(args.binary, args.model, flags) as server:
        run_load(server, [warm_up], 1)  # As `hadal bench` does.
        load = run_load(server, prompts, args.output_len)
    http_rate = load.output_tokens / load.seconds
    print(f"work    {args.streams} streams, {args.input_len} tokens in and {args.output_len} out")
    print(
        f"HTTP    {http_rate:.1f} tokens/s in {load.seconds:.2f} s; {load.events} events took "
        f"{load.client_cpu_seconds / load.seconds:.0%} of a core in the client",
        flush=True,
    )

    report = hadal_bench(
        args.binary, args.model, args.streams, [args.input_len], args.output_len, flags
    )
    bench_rate = report["results"][0]["output_tokens_per_second"]
    print(
        f"bench   {bench_rate:.1f} tokens/s; {report['num_layers']} layers of random weights on "
        f"{report['device_description']}"
    )
    print(f"ratio   {http_rate / bench_rate:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_hadal_arguments(parser)
    parser.add_argument("--streams", type=positive, default=128)
    parser.add_argument("--input-len", type=positive, default=1024)
    parser.add_argument("--output-len", type=positive, default=1024)
    try:
        compare(parser.parse_args())
    except (CheckError, OSError, http.client.HTTPException) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
