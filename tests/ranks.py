#!/usr/bin/env python3
"""Runs one server as two "machines" on the loopback interface, and kills or stops its ranks.

With `--device cuda` both use the first GPU, and NCCL is told that they are different hosts.
Standard library only.
"""

import argparse
import functools
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.processes import Process, open_stream, start, wait_until
from harness.report import Check, require, run_checks
from harness.server import ROOT, Server, add_server_arguments, free_port, serve
from miniatures import (
    ALL_CHECKS,
    CHECKS,
    TIERS,
    checks_of,
    flags_for_checks,
    path_of,
    require_tiers_used,
    run_checker,
)

TOY = ROOT / "examples/toy-v4"
LIMIT_S = 30  # From a rank's failure until every process has exited.
LOOPBACK = "0100007F"
GROUPS = ["--dp", "2", "--ep", "2", "--enable-dp-attention"]


@dataclass
class Cluster:
    port: int
    nodes: list[Process]

    @property
    def server(self) -> Server:
        return Server(self.port, self.nodes[0].log_path)

    def wait_until_ready(self) -> None:
        def is_ready() -> bool:
            require(all(node.popen.poll() is None for node in self.nodes), "a machine has exited")
            return self.server.is_ready()

        wait_until(is_ready, "the server is ready")

    def statuses(self, timeout_s: float = LIMIT_S) -> list[int]:
        wait_until(lambda: all(n.has_ended() for n in self.nodes), "all have exited", timeout_s)
        return [node.popen.returncode for node in self.nodes]


@contextmanager
def launch(
    args: argparse.Namespace,
    device: str,
    model: Path,
    flags: Sequence[str],
    second_only: Sequence[str] = (),
) -> Iterator[Cluster]:
    port = free_port()
    command = [str(args.binary), "serve", str(model), "--device", device, "--threads", "1"]
    command += ["--port", str(port), "--nnodes", "2", "--dist-timeout", "60"]
    command += ["--dist-init-addr", f"127.0.0.1:{free_port()}", *flags, *args.flags]
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                start(
                    [*command, "--node-rank", str(node), *(second_only if node else ())],
                    {"NCCL_HOSTID": f"node{node}", "NCCL_IB_DISABLE": "1"},
                )
            )
            for node in range(2)
        ]
        yield Cluster(port, nodes)


def require_clean_stop(cluster: Cluster, device: str) -> None:
    """Until then, nothing may listen beyond the addresses given."""
    addresses = set().union(*(node.listening() for node in cluster.nodes))
    if device == "cuda":  # NCCL keeps ports of its own.
        addresses = {address for address in addresses if not address.startswith(LOOPBACK)}
    require(addresses <= {f"{LOOPBACK}:{cluster.port:04X}"}, f"they listen on {addresses}")
    # As a terminal or a service manager would, to the first machine's processes together.
    os.killpg(cluster.nodes[0].popen.pid, signal.SIGTERM)
    statuses = cluster.statuses()
    require(statuses == [0, 0], f"after SIGTERM the machines exited with {statuses}")


def check_reply(args: argparse.Namespace, device: str, flags: list[str]) -> str:
    body = {"messages": [{"role": "user", "content": "Hello!"}], "temperature": 0}
    with serve(args.binary, TOY, ["--device", device]) as alone:
        expected = alone.generate("/v1/chat/completions", **body)["message"]
    with launch(args, device, TOY, flags) as cluster:
        cluster.wait_until_ready()
        found = cluster.server.generate("/v1/chat/completions", **body)["message"]
        require(found == expected, f"{found}, but one rank says {expected}")
        require_clean_stop(cluster, device)
    return repr(found["content"])


def check_miniature(args: argparse.Namespace, device: str, name: str, flags: list[str]) -> str:
    checks = checks_of(args, name)
    flags = [*flags, *flags_for_checks(args, name, checks), *TIERS[args.tiers]]
    with launch(args, device, path_of(args, name), flags) as cluster:
        cluster.wait_until_ready()
        figures = run_checker(cluster.server, args.minis, name, checks)
        figures += require_tiers_used(cluster.server, name, device, args.tiers)
        require_clean_stop(cluster, device)
    return figures


def check_other_flags(args: argparse.Namespace, device: str) -> str:
    with launch(args, device, TOY, ["--tp", "2"], ["--chunked-prefill-size", "7"]) as cluster:
        statuses = cluster.statuses(60)
        cause = "rank 1 has --chunked-prefill-size 7"
        require(statuses == [1, 1], f"they exited with {statuses}")
        require(all(cause in node.log for node in cluster.nodes), "a log lacks the cause")
    return cause


def check_failure(
    args: argparse.Namespace, device: str, ranks: int, victim: int, how: signal.Signals
) -> str:
    """Sends the signal to a rank in the middle of a stream."""
    with launch(args, device, TOY, ["--tp", str(ranks)]) as cluster:
        cluster.wait_until_ready()
        node, local_rank = divmod(victim, ranks // 2)
        owner = cluster.nodes[node]
        pid = owner.children()[0] if local_rank else owner.popen.pid
        body = {"prompt": [5, 6, 7], "max_tokens": 16000, "ignore_eos": True}
        with open_stream(cluster.server.url + "/v1/completions", body, LIMIT_S) as stream:
            require(stream.readline().startswith(b"data: {"), "the stream did not begin")
            os.kill(pid, how)
            began = time.monotonic()
            if victim != 0:
                rest = stream.read()
                require(b'"error"' in rest, f"the stream ended with {rest[-200:]!r}")
            if how == signal.SIGSTOP and local_rank == 0:
                # It cannot exit while it is stopped, so it goes on once the other has.
                wait_until(cluster.nodes[1 - node].has_ended, "the other has exited", LIMIT_S)
                os.kill(pid, signal.SIGCONT)
            statuses = cluster.statuses()
        seconds = time.monotonic() - began
        require(0 not in statuses and seconds < LIMIT_S, f"{statuses} after {seconds:.0f} s")
        cause = f"rank {victim} has " + ("died" if how == signal.SIGKILL else "given no sign")
        # NCCL may notice first.
        logs = [other.log for other in cluster.nodes if other.popen.pid != pid]
        require(all(cause in log or "NCCL" in log for log in logs), f"a log lacks '{cause}'")
    return f"all had exited after {seconds:.1f} s"


def list_checks(args: argparse.Namespace) -> Iterator[Check]:
    for device in args.devices:
        # One GPU can stand for several machines, but not for several GPUs of one.
        ranks = 2 if device == "cuda" else 4
        tp = ["--tp", str(ranks)]
        fail = functools.partial(check_failure, args, device, ranks)
        checks = {
            "hung last rank": functools.partial(fail, ranks - 1, signal.SIGSTOP),
            "hung first rank": functools.partial(fail, 0, signal.SIGSTOP),
            "killed last rank": functools.partial(fail, ranks - 1, signal.SIGKILL),
            "killed first rank": functools.partial(fail, 0, signal.SIGKILL),
            "reply": functools.partial(check_reply, args, device, tp),
            "reply in groups": functools.partial(check_reply, args, device, tp + GROUPS),
            "other flags": functools.partial(check_other_flags, args, device),
        }
        for name in args.models:
            run = functools.partial(check_miniature, args, device, name)
            checks[name] = functools.partial(run, tp)
            checks[f"{name} in groups"] = functools.partial(run, tp + GROUPS)
        for name, check in checks.items():
            if not args.only or name in args.only:
                yield f"{device} {name}", check


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["cpu"])
    parser.add_argument("--only", nargs="+", metavar="NAME", help="such as 'killed last rank'")
    parser.add_argument("--minis", type=Path, default=ROOT / "../shared/minis")
    parser.add_argument("--models", nargs="+", choices=CHECKS, default=[], help="miniatures")
    parser.add_argument("--checks", nargs="+", choices=ALL_CHECKS, default=ALL_CHECKS)
    parser.add_argument("--tiers", choices=TIERS, default="device", help="for the miniatures")
    # A hung rank takes 15 s to show, in which nothing runs.
    parser.add_argument("--jobs", type=int, default=3, help="servers at a time")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that no server is left behind.
    return run_checks(list_checks(args), args.jobs)


if __name__ == "__main__":
    sys.exit(main())
