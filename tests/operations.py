#!/usr/bin/env python3
"""What an operator sees of the server, and what one client may do to the others, on the toy model.

Standard library only.
"""

import argparse
import functools
import gzip
import http.client
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness.report import require, run_checks
from harness.server import ROOT, Json, Server, free_port, serve, wait_for

TOY = ROOT / "examples/toy-v4"
FLAGS = ["--device", "cpu", "--threads", "1"]
PATIENCE_S = 60  # Only so that a broken server fails a check and does not hang it.
COMPLETIONS = "/v1/completions"
SHORT: Json = {"prompt": "private words", "max_tokens": 4, "ignore_eos": True, "temperature": 0}
LONG_STREAM: Json = SHORT | {"max_tokens": 2000, "stream": True}


def begin(
    port: int, path: str, body: Json | bytes | None = None, headers: dict[str, str] | None = None
) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    return connection


def call(
    port: int, path: str, body: Json | bytes | None = None, headers: dict[str, str] | None = None
) -> tuple[int, str]:
    response = begin(port, path, body, headers).getresponse()
    return response.status, response.read().decode()


def is_healthy(port: int) -> bool:
    return call(port, "/health")[0] == 200


def logged(server: Server, request_id: str) -> str:
    """The one line about a request."""
    pattern = re.compile(rf"^\d{{4}}-\d\d-\d\d \S+ info request id={request_id} .*", re.MULTILINE)
    wait_for(f"a line about {request_id}", lambda: pattern.search(server.log.read_text()))
    (line,) = pattern.findall(server.log.read_text())
    return str(line)


@contextmanager
def start(
    binary: Path, flags: Sequence[str], log: int = subprocess.DEVNULL
) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([binary, "serve", TOY, *FLAGS, *flags], stderr=log) as process:
        try:
            yield process
        finally:
            process.kill()


def every_request_has_one_line(binary: Path) -> str:
    with serve(binary, TOY, [*FLAGS, "--api-key", "secret-one", "secret-two"]) as server:
        cases: list[tuple[str, Json | bytes, str, str]] = [
            (
                COMPLETIONS,
                SHORT,
                "secret-two",
                r"key=key2 .* status=200 .* cached_tokens=0 "
                r"completion_tokens=4 first_token_s=\S+ tokens_per_s=\S+ finish=length$",
            ),
            (COMPLETIONS, SHORT, "secret-wrong", "status=401 .* error=invalid_api_key$"),
            (COMPLETIONS, b'{"prompt": private words', "secret-one", "status=400"),
            (COMPLETIONS, SHORT | {"max_tokens": 10**9}, "secret-one", "context_length_exceeded"),
            ("/none?key=secret-one", SHORT, "secret-one", "route=/none status=404"),
        ]
        for number, (path, body, key, expected) in enumerate(cases):
            call(server.port, path, body, {"x-api-key": key, "x-request-id": f"r{number}"})
            line = logged(server, f"r{number}")
            require(re.search(expected, line), f"expected {expected} in {line}")

        headers = {"x-api-key": "secret-one", "x-request-id": "gone"}
        connection = begin(server.port, COMPLETIONS, LONG_STREAM, headers)
        with connection.getresponse() as stream:
            require(stream.getheader("x-request-id") == "gone", "the id does not come back")
            stream.readline()
        connection.close()
        line = logged(server, "gone")
        require(re.search("status=499 .* completion_tokens=[1-9].* finish=cancelled", line), line)

        metrics = server.request("/metrics").decode()
        require('key="key2",kind="generated"} 4\n' in metrics, "usage is not counted by key")
        require(not re.search("secret|private", server.log.read_text() + metrics), "text leaked")
    with serve(binary, TOY, [*FLAGS, "--log-requests"]) as server:
        call(server.port, COMPLETIONS, SHORT, {"x-request-id": "told"})
        require("private words" in logged(server, "told"), "--log-requests shows no prompt")
    return "answered, refused and cancelled; prompts only when asked for"


def a_bad_log_is_survived(binary: Path) -> str:
    for number, closes in [(signal.SIGTERM, True), (signal.SIGHUP, False)]:
        port = free_port()
        reader, writer = os.pipe()
        with start(binary, ["--port", str(port), "--log-requests"], writer) as process:
            os.close(writer)
            wait_for("the server", functools.partial(is_healthy, port))
            if closes:
                os.close(reader)
            for _ in range(4):  # Their lines are more than a pipe holds.
                status, text = call(port, COMPLETIONS, SHORT | {"user": "x" * 50000})
                require(status == 200, text)
            process.send_signal(number)
            require(process.wait(PATIENCE_S) == 0, f"status {process.returncode} on {number.name}")
        if not closes:
            os.close(reader)
    return "closed and full; SIGTERM and SIGHUP then end it in good order"


def a_unix_socket_and_a_root_path(binary: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "hadal.sock"
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(str(file))

        def status_of(path: str) -> int:
            connection = http.client.HTTPConnection("localhost")
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(file))
            connection.request("GET", path)
            return connection.getresponse().status

        with start(binary, ["--uds", str(file), "--root-path", "llm/"]) as process:
            wait_for("the server", lambda: status_of("/llm/health") == 200)
            paths = ["/llm", "/llm/v1/models", "/v1/models", "/llmodels", "/other/v1/models"]
            statuses = [status_of(path) for path in paths]
            require(statuses == [200, 200, 200, 404, 404], f"{paths} gave {statuses}")
            with start(binary, ["--uds", str(file)]) as second:
                require(second.wait(PATIENCE_S) == 1, "a second server took the socket")
            require(status_of("/health") == 200, "the first server lost its socket")
            process.terminate()
            require(process.wait(PATIENCE_S) == 0 and not file.exists(), "the file is left behind")
    return "a stale file is replaced, and a live one is not"


def health_is_answered_without_descriptors(server: Server) -> str:
    limits = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (64, limits[1]))
    with ExitStack() as idle:
        for _ in range(100):
            idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        require(call(server.port, "/health")[0] in (200, 503), "/health gave another status")
        wait_for("an idle connection to make room", functools.partial(is_healthy, server.port))
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, limits)
    require(server.log.read_text().count("limit of open files") == 1, "expected one warning")
    return "100 idle connections, and 64 descriptors"


def a_scored_stream_grows_with_its_reply(server: Server) -> str:
    sampling = {"max_new_tokens": 200, "ignore_eos": True, "temperature": 0}
    body: Json = {"input_ids": list(range(5, 305)), "sampling_params": sampling, "rid": "a"}
    body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20}
    whole = json.loads(server.request("/generate", body))
    stream = server.request("/generate", body | {"stream": True})
    *_, last, done = stream.removesuffix(b"\n\n").split(b"\n\n")
    require(done == b"data: [DONE]", "the stream has no end")
    final = json.loads(last.removeprefix(b"data: "))
    for reply in (whole, final):
        del reply["meta_info"]["cached_tokens"]
    require(final == whole, "the last event differs from the whole reply")
    require(len(stream) < 200 * 32768 + 2 * len(last), f"the stream has {len(stream)} bytes")
    return f"{len(stream) >> 20} MiB for 200 tokens"


def costly_requests_are_refused_by_name(server: Server) -> str:
    begun = {"role": "assistant", "content": "some words " * 150, "prefix": True}
    ambiguous: Json = {"messages": [{"role": "user", "content": "Hello"}, begun], "max_tokens": 1}
    ambiguous |= {"ebnf": 'root ::= e "."\ne ::= e e | [a-z ]', "reasoning_effort": "none"}
    scores: Json = {"prompt": [5] * 2000, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}
    for path, body, cause in [
        ("/v1/chat/completions", ambiguous, "less ambiguous"),
        (COMPLETIONS, scores, "log-probabilities"),
        (COMPLETIONS, {"prompt": [5] * 300_000, "n": 128}, "lower n"),
    ]:
        status, text = call(server.port, path, body)
        require(status == 400 and cause in text, f"HTTP {status}: {text[:300]}")
    status, text = call(
        server.port, COMPLETIONS, gzip.compress(b"{}"), {"content-encoding": "gzip"}
    )
    require(status == 415 and "Content-Encoding" in text, text)
    return "an ambiguous grammar, too many scores or samples, and gzip"


def an_abort_does_not_wait_for_the_grammar(server: Server) -> str:
    regex = "".join(f"[^{chr(0x100 + index)}]{{1,127}}" for index in range(300))
    waiting = begin(server.port, COMPLETIONS, SHORT | {"regex": regex, "rid": "slow"})
    require(call(server.port, COMPLETIONS, SHORT | {"regex": "a+"})[0] == 200, "another failed")
    server.request("/abort_request", {"rid": "slow"})
    text = waiting.getresponse().read().decode()
    require('"finish_reason":"abort"' in text, text[:300])
    return "and another grammar is compiled beside it"


def complex_schemas_wait_only_for_each_other(server: Server) -> str:
    def request(count: int, states: int) -> Json:
        names = {f"p{i}": {"pattern": f"(a|b)*a(a|b){{{states}}}{i}$"} for i in range(count)}
        schema = {"strict": False, "schema": {"properties": names}}
        return SHORT | {"response_format": {"type": "json_schema", "json_schema": schema}}

    with ExitStack() as clients:
        for number in range(40):
            headers = {"x-request-id": f"complex{number}"}
            clients.callback(begin(server.port, COMPLETIONS, request(300, 12), headers).close)
        require(call(server.port, COMPLETIONS, SHORT)[0] == 200, "another request failed")
    lines = [logged(server, f"complex{number}") for number in range(40)]
    waited = sum("status=499" in line for line in lines)
    require(waited > 30, f"only {waited} of them were still open when the other was answered")
    status, text = call(server.port, COMPLETIONS, request(3, 12))
    require(status == 200, text)
    return f"{waited} of 40 were cancelled"


def a_small_request_continues_a_large_response(server: Server) -> str:
    turns = [{"role": "user", "content": text} for text in ("word " * 40_000, "Hello")]
    body: Json = {"truncation": "auto", "max_output_tokens": 1}
    first = json.loads(server.request("/v1/responses", body | {"input": turns}))
    body |= {"input": "Go on", "previous_response_id": first["id"]}
    sizes = [first, json.loads(server.request("/v1/responses", body))]
    before, after = (reply["usage"]["input_tokens"] for reply in sizes)
    require(before < after < 100, f"the prompts have {before} and {after} tokens")
    return "on the threads for its real size"


def the_tokenizer_is_described(server: Server) -> str:
    eos = json.loads(server.request("/tokenizer_info"))["eos_token"]
    body = {"prompt": eos, "add_special_tokens": False}
    tokens = json.loads(server.request("/tokenize", body))["tokens"]
    expected = json.loads((TOY / "config.json").read_text())["eos_token_id"]
    require(tokens == [expected], f"{eos} is {tokens}, not {expected}")
    return "its end token, as lm-eval finds it"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "build/hadal")
    binary: Path = parser.parse_args().binary
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, servers would rightly ignore it.
    own_server = [every_request_has_one_line, a_bad_log_is_survived, a_unix_socket_and_a_root_path]
    one_server = [
        health_is_answered_without_descriptors,
        a_scored_stream_grows_with_its_reply,
        costly_requests_are_refused_by_name,
        an_abort_does_not_wait_for_the_grammar,
        complex_schemas_wait_only_for_each_other,
        a_small_request_continues_a_large_response,
        the_tokenizer_is_described,
    ]
    with serve(binary, TOY, FLAGS) as server:
        checks = [functools.partial(check, binary) for check in own_server]
        checks += [functools.partial(check, server) for check in one_server]
        return run_checks((check.func.__name__.replace("_", " "), check) for check in checks)


if __name__ == "__main__":
    sys.exit(main())
