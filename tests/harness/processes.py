"""Servers that a check starts itself, in order to kill, stop or outlive them."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from harness.report import CheckError, require
from harness.server import Json

READY_TIMEOUT_S = 120

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Process:
    popen: subprocess.Popen[bytes]
    log_path: Path

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def children(self) -> list[int]:
        """The processes that it has started. They share its process group."""
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, _, group = stat.read_text().rpartition(")")[2].split()[:3]
                if int(group) == self.popen.pid != int(stat.parent.name) and state != "Z":
                    found.append(int(stat.parent.name))
        return found

    def has_ended(self) -> bool:
        return self.popen.poll() is not None and not self.children()

    def listening(self) -> set[str]:
        """The TCP addresses on which it and its children listen, spelt as in /proc/net/tcp."""
        sockets = set()
        for pid in (self.popen.pid, *self.children()):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    sockets.add(os.readlink(descriptor))
        tables = [path for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
        rows = [line.split() for path in tables for line in path.read_text().splitlines()[1:]]
        return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@contextmanager
def start(command: Sequence[str], env: Mapping[str, str] | None = None) -> Iterator[Process]:
    """Kills whatever is left of it afterwards. A failure shows the end of its log."""
    with tempfile.NamedTemporaryFile("a") as log:
        popen = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **(env or {})},
            start_new_session=True,
        )
        process = Process(popen, Path(log.name))
        try:
            yield process
        except BaseException as error:
            tail = "\n".join([f"--- {' '.join(command)}", *process.log.splitlines()[-25:]])
            if isinstance(error, CheckError):
                raise CheckError(f"{error}\n{tail}") from None
            print(tail, file=sys.stderr)
            raise
        finally:
            if not process.has_ended():
                with suppress(ProcessLookupError):
                    os.killpg(popen.pid, signal.SIGKILL)
            popen.wait()


def wait_until(holds: Callable[[], object], what: str, timeout_s: float = READY_TIMEOUT_S) -> None:
    deadline = time.monotonic() + timeout_s
    while not holds():
        require(time.monotonic() < deadline, f"waited {timeout_s:.0f} s until {what}")
        time.sleep(0.05)


def open_stream(url: str, body: Json, timeout_s: float) -> IO[bytes]:
    data = json.dumps(body | {"stream": True}).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    stream: IO[bytes] = _opener.open(request, timeout=timeout_s)
    return stream
