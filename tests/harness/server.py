"""A Hadal server on a free loopback port, for the length of a `with` block."""

import argparse
import json
import shlex
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.report import CheckError

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT_S = 900  # Starting may include a download.
STOP_TIMEOUT_S = 30
LOG_TAIL_LINES = 100  # Enough for a sanitizer's report.
DEVICES = ("auto", "reference", "cpu", "cuda", "hip")
PRETRAINED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Json = dict[str, Any]

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def add_server_arguments(parser: argparse.ArgumentParser, devices: Sequence[str]) -> None:
    parser.add_argument("--binary", type=Path, default=ROOT / "build/hadal")
    parser.add_argument("--device", nargs="+", choices=DEVICES, default=devices, dest="devices")
    parser.add_argument(
        "--flags", type=shlex.split, default=[], help='more server flags, as --flags="--a 1 --b"'
    )


@dataclass
class Server:
    port: int
    log: Path
    pid: int = 0
    startup_s: float = 0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def request(self, path: str, body: Json | None = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        try:
            with _opener.open(request, timeout=TIMEOUT_S) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            raise CheckError(f"HTTP {error.code}: {error.read().decode()[:300]}") from None

    def generate(self, path: str, **fields: Any) -> Json:
        """The first choice of the reply."""
        model = json.loads(self.request("/v1/models"))["data"][0]["id"]
        choice: Json = json.loads(self.request(path, {"model": model, **fields}))["choices"][0]
        return choice

    def score(self, tokens: list[int]) -> list[float]:
        """The log-probability of each token after the first."""
        choice = self.generate(
            "/v1/completions", prompt=tokens, echo=True, logprobs=1, max_tokens=1, temperature=0
        )
        return list(choice["logprobs"]["token_logprobs"][1 : len(tokens)])

    def is_ready(self) -> bool:
        try:
            self.request("/health")
        except (OSError, CheckError):
            return False
        return True


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_for(what: str, holds: Callable[[], object], patience_s: float = 60) -> None:
    """Asks until it holds. A connection that fails counts as no."""
    deadline = time.monotonic() + patience_s
    while time.monotonic() < deadline:
        with suppress(OSError):
            if holds():
                return
        time.sleep(0.05)
    raise CheckError(f"waited in vain for {what}")


def stop(process: subprocess.Popen[bytes]) -> int:
    process.terminate()
    try:
        return process.wait(STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()


@contextmanager
def serve(binary: Path, model: Path | str, flags: Sequence[str] = ()) -> Iterator[Server]:
    """Raises CheckError, with the end of the server's log, unless it stops cleanly when told."""
    port = free_port()
    command = [str(binary), "serve", str(model), "--port", str(port), *flags]
    with tempfile.NamedTemporaryFile("a") as log:
        server = Server(port, Path(log.name))
        started = time.monotonic()
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        server.pid = process.pid
        try:
            while process.poll() is None and not server.is_ready():
                if time.monotonic() - started > TIMEOUT_S:
                    raise CheckError(f"the server was not ready in {TIMEOUT_S} s")
                time.sleep(0.02)
            server.startup_s = time.monotonic() - started
            if process.poll() is None:
                yield server
        finally:
            exited_early = process.poll() is not None
            status = stop(process)
            if exited_early or status != 0:
                lines = server.log.read_text(errors="replace").splitlines()
                tail = "\n".join(lines[-LOG_TAIL_LINES:])
                raise CheckError(f"the server exited with status {status}:\n{tail}")
