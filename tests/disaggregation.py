#!/usr/bin/env python3
"""A prefill server and a decode server behind sglang-router and vllm-router, and their faults.

Run it with a Python that has tests/requirements-router.txt.
"""

import argparse
import functools
import json
import random
import signal
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.processes import Process, start, wait_until
from harness.replies import (
    CHUNK_FLAGS,
    Reply,
    ask,
    long_requests,
    metric,
    wait_until_nothing_is_held,
)
from harness.report import Check, CheckError, require, run_checks
from harness.server import ROOT, Json, Server, add_server_arguments, free_port
from miniatures import CHECKS, expected_file, flags_for_checks, path_of

ROUTERS = {
    "sglang": ["sglang_router.launch_router", "--pd-disaggregation"],
    "vllm": ["vllm_router.launch_router", "--vllm-pd-disaggregation"],
}
LOOPBACK = "0100007F"  # As /proc/net/tcp spells it.
PASSED = "hadal_transfer_tokens_total"


@dataclass
class Part:
    server: Server
    process: Process
    bootstrap_port: int


@contextmanager
def start_part(
    args: argparse.Namespace, mode: str, model: Path, flags: Sequence[str]
) -> Iterator[Part]:
    port, bootstrap_port = free_port(), free_port()
    command = [str(args.binary), "serve", str(model), "--port", str(port), "--threads", "1"]
    command += ["--disaggregation-mode", mode, "--device", args.devices[0], *flags, *args.flags]
    with start([*command, "--disaggregation-bootstrap-port", str(bootstrap_port)]) as process:
        server = Server(port, process.log_path)
        wait_until(lambda: server.is_ready() or process.has_ended(), f"the {mode} server is ready")
        require(not process.has_ended(), f"the {mode} server has exited")
        yield Part(server, process, bootstrap_port)


@contextmanager
def start_router(name: str, prefill: Part, decode: Part) -> Iterator[Server]:
    port, metrics_port = free_port(), free_port()
    command = [sys.executable, "-m", *ROUTERS[name], "--policy", "round_robin"]
    command += ["--prefill", prefill.server.url, str(prefill.bootstrap_port)]
    command += ["--decode", decode.server.url, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
    command += ["--worker-startup-check-interval", "1", "--log-level", "info"]
    with start(command, {"HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}) as process:
        router = Server(port, process.log_path)

        def answers() -> bool:
            try:
                router.request("/v1/completions", {"model": model_of(decode), "prompt": "a"})
            except (OSError, CheckError):
                return False
            return True

        wait_until(answers, "the router has both servers", 60)
        yield router


def model_of(part: Part) -> str:
    return str(json.loads(part.server.request("/v1/models"))["data"][0]["id"])


def text_of(server: Server, path: str, request: Json) -> list[str]:
    """Of each choice. Routers pass on only the fields that they know."""
    body = server.request(path, {"temperature": 0, "max_tokens": 24, **request}).decode()
    events = [line[5:] for line in body.splitlines() if line.startswith("data: {")] or [body]
    texts: dict[int, str] = {}
    for choice in (choice for event in events for choice in json.loads(event)["choices"]):
        part = choice.get("message") or choice.get("delta") or {}
        added = [choice.get("text"), part.get("reasoning_content"), part.get("content")]
        texts[choice["index"]] = texts.get(choice["index"], "") + "".join(filter(None, added))
    return [text for _, text in sorted(texts.items())]


def routed_requests(args: argparse.Namespace, name: str, decode: Part) -> list[tuple[str, Json]]:
    """As text, since sglang-router takes no token ids on these routes."""
    requests = []
    for request in long_requests(expected_file(args.minis, name)):
        if "prompt" in request:
            spelt = json.loads(decode.server.request("/detokenize", {"tokens": request["prompt"]}))
            request = {"prompt": spelt["prompt"], "ignore_eos": True}
        else:
            request = {"messages": request["messages"], "chat_template_kwargs": {"thinking": False}}
        path = "/v1/completions" if "prompt" in request else "/v1/chat/completions"
        requests.append((path, {"model": model_of(decode), **request}))
    return requests


def check_miniature(args: argparse.Namespace, name: str, router_name: str, ranks: str) -> str:
    """With drafts and chunks, against the decode server alone."""
    flags = [*flags_for_checks(args, name, list(CHECKS[name])), *CHUNK_FLAGS]
    with ExitStack() as stack:
        prefill, decode = (
            stack.enter_context(start_part(args, mode, path_of(args, name), [*flags, "--tp", tp]))
            for mode, tp in zip(("prefill", "decode"), ranks.split(":"), strict=True)
        )
        router = stack.enter_context(start_router(router_name, prefill, decode))
        requests = routed_requests(args, name, decode)
        chats = json.loads(expected_file(args.minis, name).read_text())["chats"]
        if len(set(ranks.split(":"))) > 1 and "recall-700" in chats:
            # Other numbers of ranks round differently, which turns the near ties of free text.
            requests[:2] = [
                ("/v1/completions", {"model": model_of(decode), "prompt": chats[case]["prompt"]})
                for case in ("recall-700", "recall-1800")
            ]
        alone = [text_of(decode.server, *request) for request in requests]
        decode.server.request("/flush_cache")
        before = metric(decode.server, "hadal_prefill_tokens_total")
        for index, (path, request) in enumerate(requests):
            routed = text_of(router, path, request | {"stream": index % 2 == 1})
            require(routed == alone[index], f"routed {routed}, alone {alone[index]}")
        computed = metric(decode.server, "hadal_prefill_tokens_total") - before
        passed = metric(decode.server, PASSED)
        require(computed <= 128 * len(requests) <= passed, f"{passed} passed, {computed} computed")
        for part in (prefill, decode):
            wait_until_nothing_is_held(part.server)
            require(metric(part.server, "hadal_transfer_failures_total") == 0, "a transfer failed")
            addresses = part.process.listening()
            require(all(a.startswith(LOOPBACK) for a in addresses), f"it listens on {addresses}")
        more = ""
        if name == "v4-mtp":
            more = check_forms(router, decode, requests[0][1], chats)
            if router_name == "sglang":
                check_generate(router, decode, requests[0][1]["prompt"])
    return f"{len(requests)} requests, {passed:.0f} tokens passed, {computed:.0f} computed{more}"


def check_forms(router: Server, decode: Part, request: Json, chats: Json) -> str:
    """Several samples and prompts, and scores of the prompt.

    Which samples share a step depends on timing, and so does their rounding. These replies have no
    near tie, and recall what only the prompts' first page says.
    """
    model = {"model": request["model"]}
    recalls = [chats["recall-700"], chats["recall-700-thinking"]]
    forms = [
        ("/v1/completions", model | {"prompt": [case["prompt"] for case in recalls]}, 512),
        ("/v1/chat/completions", model | {"messages": recalls[0]["request"]["messages"]}, 256),
    ]
    for path, form, least in forms:
        decode.server.request("/flush_cache")
        before = metric(decode.server, PASSED)
        routed = text_of(router, path, form | {"n": 2})
        passed = metric(decode.server, PASSED) - before
        require(least <= passed <= 2 * least, f"{passed} tokens passed for two samples on {path}")
        alone = text_of(decode.server, path, form | {"n": 2})
        require(routed == alone, f"on {path}: routed {routed}, alone {alone}")
    scored = request | {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    found, wanted = (
        json.loads(server.request("/v1/completions", scored))["choices"][0]["logprobs"]
        for server in (router, decode.server)
    )
    require(found["tokens"] == wanted["tokens"], "the scored tokens differ")
    return "; n, batches and scores"


def check_generate(router: Server, decode: Part, text: str) -> None:
    """The router joins the prefill server's scores of the prompt to the decode server's."""
    sampling = {"temperature": 0, "max_new_tokens": 4}
    for first_scored in (-1, 0):
        body = {"text": text, "sampling_params": sampling, "return_logprob": True}
        body["logprob_start_len"] = first_scored
        decode.server.request("/flush_cache")
        found, wanted = (
            [
                [row[1] for row in json.loads(reply)["meta_info"][f"{kind}_token_logprobs"]]
                for kind in ("input", "output")
            ]
            for reply in (server.request("/generate", body) for server in (router, decode.server))
        )
        require(found == wanted, f"/generate scored {found}, and alone {wanted}")


def require_refusals(server: Server, request: Json) -> None:
    remote = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_request_id": "x"}
    for field, more in (
        ("kv_transfer_params", {"kv_transfer_params": remote}),
        ("bootstrap_room", {"bootstrap_room": "one"}),
        ("bootstrap_port", {"bootstrap_port": 70000}),
        ("bootstrap_host", {"bootstrap_host": None}),
        ("remote_request_id", {"bootstrap_room": None, "kv_transfer_params": remote}),
        ("cache_salt", {"cache_salt": "s" * 2000}),
    ):
        try:
            ask(server, request | more)
        except CheckError as error:
            require("HTTP 400" in str(error) and field in str(error), f"{more}: {error}")
        else:
            raise CheckError(f"{more} was accepted")


def paired(request: Json, prefill: Part) -> Json:
    """As sglang-router sends it to both."""
    address = {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.bootstrap_port}
    return request | address | {"bootstrap_room": random.getrandbits(63)}


def check_faults(args: argparse.Namespace) -> str:
    toy = ROOT / "examples/toy-v4"
    flags = ["--disaggregation-timeout", "2", "--speculative-num-steps", "1"]
    flags += ["--chunked-prefill-size", "32"]
    request = {"prompt": random.Random(0).choices(range(2, 2000), k=1500), "max_tokens": 4}
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:

        def new(mode: str, *more: str) -> Part:
            return stack.enter_context(start_part(args, mode, toy, [*flags, *more]))

        def require_computed(reply: Reply, line: str) -> None:
            require(reply.tokens == alone.tokens, f"after '{line}': {reply}, alone {alone}")
            wait_until(lambda: line in decode.process.log, f"the decode server logs '{line}'", 10)
            wait_until_nothing_is_held(decode.server)
            decode.server.request("/flush_cache")

        def interrupt(victim: Part, number: int, prefill: Part) -> None:
            """Signals it once pages have begun to pass."""
            prefill.server.request("/flush_cache")
            before = metric(decode.server, "hadal_transfer_bytes_total")
            both = paired(request, prefill)
            replies[:] = [pool.submit(ask, part.server, both) for part in (decode, prefill)]
            while metric(decode.server, "hadal_transfer_bytes_total") == before:
                require(not replies[0].done(), "no page passed")
            victim.process.popen.send_signal(number)

        decode, prefill = new("decode"), new("prefill")
        replies = [pool.submit(ask, decode.server, request)]
        alone = replies[0].result()
        decode.server.request("/flush_cache")

        require_refusals(decode.server, paired(request, prefill))
        ask(prefill.server, paired(request, prefill))  # Nobody takes its pages.
        require_computed(ask(decode.server, paired(request, prefill)), "does not have the request")
        wait_until_nothing_is_held(prefill.server)

        other = new("prefill", "--speculative-num-steps", "0")
        require_computed(ask(decode.server, paired(request, other)), "it has 'drafter none'")
        other.process.popen.kill()

        interrupt(prefill, signal.SIGSTOP, prefill)
        require_computed(replies[0].result(), " 2 s")
        prefill.process.popen.send_signal(signal.SIGCONT)
        replies[1].result()
        wait_until_nothing_is_held(prefill.server)

        for number in (signal.SIGSTOP, signal.SIGKILL):
            interrupt(decode, number, prefill)
            replies[1].result()
            wait_until_nothing_is_held(prefill.server)
            decode.process.popen.kill()
            decode = new("decode")

        interrupt(prefill, signal.SIGKILL, prefill)
        require_computed(replies[0].result(), "a prompt is computed here")
        require_computed(ask(decode.server, paired(request, prefill)), "cannot connect")
        decode.process.popen.terminate()
        require(decode.process.popen.wait() == 0, "the decode server did not stop cleanly")
    return "a lost request, another model, and either side frozen or killed"


def list_checks(args: argparse.Namespace) -> Iterator[Check]:
    if not args.no_faults:
        yield "faults", functools.partial(check_faults, args)
    for index, name in enumerate(args.models):
        routers = [args.routers[index % len(args.routers)]] if args.in_turns else args.routers
        for router in routers:
            for ranks in args.ranks:
                check = functools.partial(check_miniature, args, name, router, ranks)
                yield f"{name:9} {router:6} ranks {ranks}", check


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["cpu"])
    parser.add_argument("--minis", type=Path, default=ROOT / "../shared/minis")
    parser.add_argument("--models", nargs="*", choices=CHECKS, default=CHECKS)
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    parser.add_argument("--in-turns", action="store_true", help="one router for each model")
    parser.add_argument("--ranks", nargs="+", default=["1:1"], help="--tp of PREFILL:DECODE")
    parser.add_argument("--no-faults", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="checks at a time")
    args = parser.parse_args()
    return run_checks(list_checks(args), args.jobs)


if __name__ == "__main__":
    sys.exit(main())
