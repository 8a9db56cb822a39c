#!/usr/bin/env python3
"""The files of deploy/, each with its own tool and against a server on the loopback interface.

Standard library only. A check whose tool is not on PATH is skipped: systemd-analyze, nginx (with
openssl), and prometheus.
"""

import argparse
import functools
import http.client
import json
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import urllib.parse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.report import Check, require, run_checks
from harness.server import ROOT, Json, Server, free_port, serve, stop, wait_for

DEPLOY = ROOT / "deploy"
TOY = ROOT / "examples/toy-v4"
KEY = "a-key-for-the-test"
LONG_REPLY: Json = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}


def run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    require(result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}")
    return result.stdout + result.stderr


def adapt(name: str, changes: dict[str, str]) -> str:
    text = (DEPLOY / name).read_text()
    for old, new in changes.items():
        require(old in text, f"{name} has no '{old}'")
        text = text.replace(old, new)
    return text


@contextmanager
def running(port: int, *command: str | Path) -> Iterator[None]:
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_for(str(command[0]), lambda: socket.create_connection(("127.0.0.1", port)))
        yield
    finally:
        stop(process)


def send(
    connection: http.client.HTTPConnection, path: str, body: Json | None = None, key: str = KEY
) -> http.client.HTTPResponse:
    data = None if body is None else json.dumps(body)
    connection.request("GET" if body is None else "POST", path, data, {"x-api-key": key})
    return connection.getresponse()


def check_unit(binary: Path, folder: Path) -> str:
    unit = folder / "hadal.service"
    unit.write_text(adapt(unit.name, {"ExecStart=hadal ": f"ExecStart={binary.resolve()} "}))
    remarks = run("systemd-analyze", "verify", "--man=no", unit)
    require("hadal" not in remarks, remarks)
    return "systemd-analyze verify has no remark"


def check_proxy(server: Server, folder: Path) -> str:
    port = free_port()
    certificate = folder / "fullchain.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    run("openssl", *shlex.split(request), "-keyout", folder / "privkey.pem", "-out", certificate)
    changes = {"listen 443": f"listen 127.0.0.1:{port}", ":30000": f":{server.port}"}
    site = adapt("nginx.conf", changes | {"/etc/ssl/hadal": str(folder)})
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    config = folder / "nginx.conf"
    config.write_text(
        f"daemon off; pid {folder}/pid; events {{}} http {{ access_log off; {paths} {site} }}"
    )
    nginx: list[str | Path] = ["nginx", "-e", "stderr", "-c", config]
    run(*nginx, "-t")

    trust = ssl.create_default_context(cafile=certificate)
    connect = functools.partial(http.client.HTTPSConnection, "127.0.0.1", port, context=trust)
    with running(port, *nginx):
        require(send(connect(), "/v1/models", key="wrong").status == 401, "no key is asked for")
        for path in ("/metrics", "/v1/metrics/"):
            require(send(connect(), path).status == 404, f"{path} is public")
        large = send(connect(), "/tokenize", {"prompt": "a", "filler": " " * (8 << 20)})
        require(large.status == 200, f"a body of 8 MiB got {large.status}")
        whole = send(connect(), "/v1/completions", LONG_REPLY | {"max_tokens": 20}).read()
        require(whole.endswith(b"data: [DONE]\n\n"), f"the stream ended with {whole[-99:]!r}")

        # If the first event were held back to the end, there would be nothing left to cancel.
        connection = connect()
        response = send(connection, "/v1/completions", LONG_REPLY)
        require(response.readline().startswith(b"data: "), "the stream has no event")
        response.close()
        connection.close()
        wait_for("the request to be cancelled", lambda: "status=499" in server.log.read_text())
    return "a stream comes through TLS as it is made, and leaving cancels it"


def check_dashboard(server: Server, folder: Path) -> str:
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    job = {"job_name": "hadal", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
    config = folder / "prometheus.yml"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    port = free_port()

    def has_series(query: str) -> bool:
        query = query.replace("$model", ".*").replace("$__rate_interval", "1m")
        path = "/api/v1/query?" + urllib.parse.urlencode({"query": query})
        response = send(http.client.HTTPConnection("127.0.0.1", port), path)
        body = response.read()
        require(response.status in (200, 503), f"{query}: {body!r}")
        return response.status == 200 and bool(json.loads(body)["data"]["result"])

    hadal = http.client.HTTPConnection("127.0.0.1", server.port)
    send(hadal, "/v1/completions", LONG_REPLY | {"max_tokens": 20}).read()
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/series"]
    with running(port, "prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"):
        for query in queries:
            wait_for(f"a series from {query}", functools.partial(has_series, query))
    return f"Prometheus has series for all {len(queries)} queries"


def list_checks(binary: Path) -> Iterator[Check]:
    flags = ["--api-key", KEY, "--device", "cpu", "--threads", "1"]
    with serve(binary, TOY, flags) as server, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for program, check in [
            ("systemd-analyze", functools.partial(check_unit, binary, folder)),
            ("nginx", functools.partial(check_proxy, server, folder)),
            ("prometheus", functools.partial(check_dashboard, server, folder)),
        ]:
            if shutil.which(program):
                yield program, check
            else:
                print(f"skip  {program}: it is not installed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "build/hadal")
    return run_checks(list_checks(parser.parse_args().binary))


if __name__ == "__main__":
    sys.exit(main())
