#!/usr/bin/env python3
"""Two servers behind the sglang-router package give a miniature's chats, and then one is killed.

Run it with a Python that has tests/requirements-router.txt.
"""

import argparse
import functools
import json
import re
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from harness.processes import start, wait_until
from harness.report import CheckError, require, run_checks
from harness.server import ROOT, Server, add_server_arguments, free_port
from miniatures import run_checker

MODEL = "v4-mtp"


def generated_tokens(server: Server) -> int:
    metrics = server.request("/metrics").decode()
    return int(float(re.findall(r"^vllm:generation_tokens_total\S* (\S+)", metrics, re.M)[0]))


def healthy_workers(router: Server) -> int:
    try:
        workers = json.loads(router.request("/workers"))["workers"]
    except (OSError, CheckError):
        return 0
    return sum(worker["is_healthy"] for worker in workers)


def respell_thinking(minis: Path, folder: Path) -> None:
    """The router drops DeepSeek's `thinking` field, so the chats ask for it as SGLang's do."""
    expected = json.loads((minis / "expected" / f"{MODEL}.json").read_text())
    for case in expected["chats"].values():
        thinking = case["request"].pop("thinking")["type"] == "enabled"
        case["request"]["chat_template_kwargs"] = {"thinking": thinking}
    (folder / "expected").mkdir()
    (folder / "expected" / f"{MODEL}.json").write_text(json.dumps(expected))
    (folder / "check.py").symlink_to((minis / "check.py").resolve())


def check_router(args: argparse.Namespace, device: str, policy: str) -> str:
    *ports, router_port, metrics_port = (free_port() for _ in range(4))
    hadal = [str(args.binary), "serve", str(args.minis / MODEL), "--device", device, *args.flags]
    command = [sys.executable, "-m", "sglang_router.launch_router", "--policy", policy]
    command += ["--worker-urls", *(f"http://127.0.0.1:{port}" for port in ports)]
    command += ["--host", "127.0.0.1", "--port", str(router_port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
    command += ["--health-check-interval-secs", "2", "--log-level", "warn"]
    # cache_aware retries on the same server, so the breaker must open before the retries run out.
    command += ["--cb-failure-threshold", "2"]

    with ExitStack() as stack:
        workers = [
            stack.enter_context(start([*hadal, "--threads", "1", "--port", str(port)]))
            for port in ports
        ]
        first, second = (Server(p, w.log_path) for p, w in zip(ports, workers, strict=True))
        wait_until(lambda: first.is_ready() and second.is_ready(), "the servers are ready")
        env = {"HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
        router = Server(router_port, stack.enter_context(start(command, env)).log_path)
        wait_until(lambda: healthy_workers(router) == 2, "the router has both servers")

        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        respell_thinking(args.minis, folder)
        chats = functools.partial(run_checker, router, folder, MODEL, ["chat", "tools"])
        chats()
        tokens = [generated_tokens(first), generated_tokens(second)]
        # By their prefixes, all of these chats may go to one.
        require(all(tokens) or policy == "cache_aware", f"the servers generated {tokens} tokens")
        busier = workers[tokens.index(max(tokens))].popen
        busier.kill()
        busier.wait()
        # At once, so that the router learns of the loss from requests that it must retry.
        figures = chats()
        wait_until(lambda: healthy_workers(router) == 1, "the router has dropped the dead server")
    return f"{tokens[0]} and {tokens[1]} tokens from the two; without the busier: {figures}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["cpu"])
    parser.add_argument("--minis", type=Path, default=ROOT / "../shared/minis")
    parser.add_argument("--policies", nargs="+", default=["cache_aware", "round_robin"])
    args = parser.parse_args()
    return run_checks(
        (f"{device} {policy}", functools.partial(check_router, args, device, policy))
        for device in args.devices
        for policy in args.policies
    )


if __name__ == "__main__":
    sys.exit(main())
