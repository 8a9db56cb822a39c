#!/usr/bin/env python3
"""`hadal chat` edits lines, takes pastes and pipes as one message, and attaches to a server.

Standard library only.
"""

import argparse
import fcntl
import functools
import json
import os
import pty
import select
import stat
import subprocess
import sys
import tempfile
import termios
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from harness.mock import mock_server
from harness.report import CheckError, require, run_checks
from harness.server import ROOT, Json, add_server_arguments, serve

EXAMPLE = ROOT / "examples/toy-v4"
UP, LEFT = "\x1b[A", "\x1b[D"
PROMPT = "\x1b[?2004h> "
TIMEOUT_S = 60


class Recorder(BaseHTTPRequestHandler):
    """Answers every chat with the same words, and never ends its reply to "wait"."""

    requests: list[Json]

    def reply(self, text: str) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self) -> None:
        self.reply('{"data": [{"id": "recorder"}]}')

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.requests.append(request)
        event = {"choices": [{"delta": {"content": "No\x1b[2J\x9bted."}}]}
        self.reply(f"data: {json.dumps(event)}\n\n")
        if request["messages"][-1]["content"] == "wait":
            self.rfile.read()
        else:
            self.wfile.write(b"data: [DONE]\n\n")


@contextmanager
def recording() -> Iterator[tuple[str, list[Json]]]:
    requests: list[Json] = []
    with mock_server(type("Handler", (Recorder,), {"requests": requests})) as url:
        yield url, requests


class Terminal:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def await_text(self, text: str) -> str:
        seen = b""
        while not seen.endswith(text.encode()):
            if not select.select([self.descriptor], [], [], TIMEOUT_S)[0]:
                raise CheckError(f"{text!r} did not follow {seen!r}")
            seen += os.read(self.descriptor, 1)
        return seen.decode()

    def type(self, keys: str, until: str = PROMPT) -> str:
        os.write(self.descriptor, keys.encode())
        return self.await_text(until)


@contextmanager
def chat_at_terminal(binary: Path, model: str, history: Path) -> Iterator[Terminal]:
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [binary, "chat", model],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"HADAL_HISTORY": str(history), "TERM": "xterm", "LC_ALL": "C"},
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.close(theirs)
    try:
        terminal = Terminal(ours)
        terminal.await_text(PROMPT)
        yield terminal
        terminal.type("/exit\r", until="\n")
        require(process.wait(TIMEOUT_S) == 0, "it did not leave cleanly")
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def chat_in_pipe(args: argparse.Namespace, text: str, *words: str) -> str:
    command = [str(args.binary), "chat", *words]
    result = subprocess.run(command, input=text.encode(), capture_output=True, timeout=TIMEOUT_S)
    require(result.returncode == 0, result.stderr.decode())
    return result.stdout.decode()


def check_editing(args: argparse.Namespace) -> str:
    pasted = "one\n\t深海\n/exit"
    with recording() as (url, requests), tempfile.TemporaryDirectory() as folder:
        history = Path(folder) / "state/history"
        with chat_at_terminal(args.binary, url, history) as terminal:
            require("No[2Jted." in terminal.type(f"helo{LEFT}l\r"), "control codes got through")
            terminal.type(f"{UP}!\r")
            require("/clear" in terminal.type("/help\r"), "there is no help")
            require("did you mean /clear?" in terminal.type("/claer\r"), "there is no suggestion")
            terminal.type("wait\r", until="ted.")
            require("[stopped]" in terminal.type("\x03"), "Ctrl-C did not stop the reply")
            terminal.type("dropped", until="dropped")
            terminal.type("\x03")
            terminal.type("a\x1b\rb\r")
            terminal.type("/clear\r")
            terminal.type("\x1b[200~" + pasted.replace("\n", "\r") + "\x1b[201~\r")
        with chat_at_terminal(args.binary, url, history) as terminal:
            terminal.type(f"{UP}{UP}\r")
        require(stat.S_IMODE(history.stat().st_mode) == 0o600, "others can read the history")
    sent = [[m["content"] for m in r["messages"] if m["role"] == "user"] for r in requests]
    start = ["hello", "hello!"]
    expected = [["hello"], start, [*start, "wait"], [*start, "a\nb"], [pasted], [pasted]]
    require(sent == expected, f"it sent {sent}")
    return f"{len(sent)} messages"


def check_pipes(args: argparse.Namespace) -> str:
    with recording() as (url, requests):
        chat_in_pipe(args, "\ufeffone\r\n\r\ntwo\r\n", url, "--reasoning-effort", "max", "-n", "5")
        chat_in_pipe(args, "one\n/think off\ntwo\n/exit\nthree\n", url, "--each-line")
    sent = [request["messages"][-1]["content"] for request in requests]
    require(sent == ["one\n\ntwo", "one", "two"], f"it sent {sent}")
    require(requests[0]["reasoning_effort"] == "max", f"{requests[0]}")
    require(requests[0]["max_tokens"] == 5, f"{requests[0]}")
    require(requests[2]["chat_template_kwargs"] == {"thinking": False}, f"{requests[2]}")
    return "as one message, or line by line"


def check_answers(args: argparse.Namespace) -> str:
    flags = ["--device", args.devices[0], *args.flags]
    question = "What is the capital of Peru?"
    answers = [chat_in_pipe(args, question, str(EXAMPLE), "--temperature", "0", *flags)]
    with serve(args.binary, EXAMPLE, [*flags, "--api-key", "k"]) as server:
        answers.append(chat_in_pipe(args, question, server.url, "--temp", "0", "--api-key", "k"))
    require(answers == ["The capital of Peru is Lima.\n"] * 2, f"it answered {answers}")
    return "from a model and from a server"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["auto"])
    args = parser.parse_args()
    checks = {"editing": check_editing, "pipes": check_pipes, "answers": check_answers}
    return run_checks((name, functools.partial(check, args)) for name, check in checks.items())


if __name__ == "__main__":
    sys.exit(main())
