#!/usr/bin/env python3
"""`hadal batch`, `perplexity` and `download`, with the bundled model and with a GGUF file.

Standard library only.
"""

import argparse
import functools
import hashlib
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from harness import gguf
from harness.mock import mock_server
from harness.report import require, run_checks
from harness.server import ROOT, Json, add_server_arguments, serve

EXAMPLE = ROOT / "examples/toy-v4"
CAPITALS = {"Peru": "Lima", "Japan": "Tokyo", "France": "Paris"}

Result = subprocess.CompletedProcess[str]


def run(args: argparse.Namespace, *words: Any, status: int = 0, **variables: str) -> Result:
    command = [str(args.binary), *map(str, words), "--device", args.devices[0], *args.flags]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | variables
    )
    require(result.returncode == status, f"the status is {result.returncode}: {result.stderr}")
    return result


def batch_line(custom_id: str, country: str, url: str = "/v1/chat/completions", **more: Any) -> str:
    messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 100, **more}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def read_results(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def answer_in(result: Json) -> str:
    content: str = result["response"]["body"]["choices"][0]["message"]["content"]
    return content.split()[-1].rstrip(".")


def check_bad_lines(args: argparse.Namespace, folder: Path) -> str:
    faults = {
        '{"custom_id": "torn': "line 3: the line",
        "[]": "line 4: the line is not a JSON object",
        batch_line("Peru", "Japan"): "line 5: custom_id: line 1 has the same",
        batch_line("route", "Peru", url="/v1/embeddings"): "line 6: url",
        batch_line("field", "Peru", temperature=-1): "line 7: temperature",
        '{"custom_id": "bodiless"}': "line 8: body",
    }
    many = [batch_line(f"n{i}", "France", n=2, stream=True) for i in range(6)]
    lines = [batch_line("Peru", "Peru"), "", *faults, *many]
    source, target = folder / "in.jsonl", folder / "out.jsonl"
    source.write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    (folder / "small.yaml").write_text("max-num-seqs: 2\ncontext-length: 256\ndraft-max: 16")
    log = run(args, "batch", EXAMPLE, source, target, "--config", folder / "small.yaml").stderr
    results = read_results(target)
    require(len(results) == len(lines) - 1, f"{results}")
    for result, words in zip(results[1:], faults.values(), strict=False):
        require(words in result["error"]["message"] and words in log, f"{words!r}: {result}")
    answers = [answer_in(result) for result in results if result["error"] is None]
    require(answers == ["Lima", *["Paris"] * 6], f"it answered {answers}")
    require("7 answered, 6 failed" in log and "is lowered to 7" in log, log)
    source.write_text("[]")
    run(args, "batch", EXAMPLE, source, folder / "none.jsonl", status=1)
    return "each is reported, and the rest are answered in order"


def check_resumes(args: argparse.Namespace, folder: Path) -> str:
    source, target = folder / "in.jsonl", folder / "out.jsonl"
    source.write_text("\n".join(batch_line(country, country) for country in CAPITALS))
    run(args, "batch", EXAMPLE, source, target)
    first = target.read_text().splitlines()
    target.write_text(f"{first[2]}\n{first[0][:50]}")
    run(args, "batch", EXAMPLE, source, target)
    require([answer_in(r) for r in read_results(target)] == [*CAPITALS.values()], "not resumed")
    second = target.read_text()
    require(second.splitlines()[2] == first[2], "an answered request was run again")
    run(args, "batch", folder / "no-model-is-needed", source, target)
    require(target.read_text() == second, "a finished output changed")

    source.write_text(batch_line("Japan", "Peru"))
    run(args, "batch", EXAMPLE, source, target)
    answers = [(result["custom_id"], answer_in(result)) for result in read_results(target)]
    require(answers == [("Japan", "Lima"), ("Peru", "Lima"), ("France", "Paris")], f"{answers}")
    require(answer_in(read_results(folder / "out.jsonl.replaced")[0]) == "Tokyo", "it was lost")

    (folder / "notes.txt").write_text("my notes")
    for wrong, words in [(source, "is also the input"), (folder / "notes.txt", "line 1 is not")]:
        before = wrong.read_text()
        log = run(args, "batch", EXAMPLE, source, wrong, status=1).stderr
        require(words in log and wrong.read_text() == before, log)
    return "after a torn line and a changed request, and never over another file"


def check_perplexity(args: argparse.Namespace, folder: Path) -> str:
    text = "".join(f"The capital of {country} is {city}.\n" for country, city in CAPITALS.items())
    (folder / "text").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    with_bos = shutil.copytree(EXAMPLE, folder / "model", copy_function=shutil.copyfile)
    config = json.loads((EXAMPLE / "tokenizer_config.json").read_text())
    (with_bos / "tokenizer_config.json").write_text(json.dumps(config | {"add_bos_token": True}))
    with serve(args.binary, with_bos, ["--device", args.devices[0], *args.flags]) as server:
        bos, *tokens = json.loads(server.request("/tokenize", {"prompt": text}))["tokens"]
        cases = [
            (EXAMPLE, 1024, [tokens]),
            (EXAMPLE, 8, [tokens[i : i + 8] for i in range(0, len(tokens) - 1, 7)]),
            (with_bos, 8, [[bos, *tokens[i : i + 7]] for i in range(0, len(tokens), 7)]),
        ]
        for model, size, windows in cases:
            scores = [score for window in windows for score in server.score(window)]
            words = ("perplexity", model, folder / "text", "--json", "--context-length", size)
            found = json.loads(run(args, *words).stdout)
            expected = math.exp(-statistics.fmean(scores))
            require(found["tokens"] == len(scores), f"{found}")
            # The same scores, but for the digits that the server prints.
            is_close = math.isclose(found["perplexity"], expected, rel_tol=1e-4)
            require(is_close, f"{found}, and the server gives {expected}")
    return f"the server's, over {len(tokens)} tokens"


class Hub(BaseHTTPRequestHandler):
    files: dict[str, bytes]
    bytes_sent: list[int]

    def reply(self) -> bytes:
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.files]
            body = json.dumps({"sha": "a" * 40, "siblings": siblings}).encode()
        else:
            body = self.files[self.path.rpartition("/")[2]]
        self.send_response(206 if self.headers["Range"] else 200)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        first, last = (self.headers["Range"] or "bytes=0-").removeprefix("bytes=").split("-")
        body = body[int(first) : int(last) + 1 if last else None]
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_HEAD(self) -> None:
        self.reply()

    def do_GET(self) -> None:
        body = self.reply()
        if self.path.endswith(".safetensors"):
            self.bytes_sent.append(len(body))
        self.wfile.write(body)


def check_download(args: argparse.Namespace, folder: Path) -> str:
    toy = {path.name: path.read_bytes() for path in EXAMPLE.iterdir()}
    files = {name: data.replace(b'"head.weight"', b'"tail.weight"') for name, data in toy.items()}
    shards = [data for name, data in toy.items() if name.endswith(".safetensors")]
    header_bytes = sum(8 + int.from_bytes(shard[:8], "little") for shard in shards)
    sent: list[int] = []
    with mock_server(type("Handler", (Hub,), {"files": files, "bytes_sent": sent})) as url:

        def hadal(*words: str, cache: str, status: int = 0) -> Result:
            sent.clear()
            words = (words[0], "owner/toy", *words[1:], "--download-dir", str(folder / cache))
            return run(
                args, *words, status=status, HF_ENDPOINT=url, HF_HUB_OFFLINE="0", no_proxy="*"
            )

        log = hadal("serve", "--port", "0", cache="a", status=1).stderr
        require("head.weight: this tensor is missing" in log and sum(sent) == header_bytes, log)
        hadal("download", "--force", cache="a")
        files.update(toy)
        log = hadal("download", "--mem-fraction-static", "1e-9", cache="b", status=1).stderr
        require("No weights were downloaded" in log and sum(sent) == header_bytes, log)
        hadal("inspect", cache="b")
        require(sum(sent) == header_bytes, f"inspect fetched {sent}")
        snapshot = Path(hadal("download", cache="b").stdout.strip())
    require({path.name: path.read_bytes() for path in snapshot.iterdir()} == toy, "wrong files")
    return f"refusals take {header_bytes} bytes of the shards"


def check_gguf(args: argparse.Namespace, folder: Path) -> str:
    """Every command takes a file, its folder, or a tag on the Hub."""
    header, data = gguf.gguf_parts(*gguf.llama(gguf.toy_vocabulary()))
    model = folder / "local/m-Q8_0.gguf"
    model.parent.mkdir()
    model.write_bytes(header + data)
    (folder / "text").write_text("The capital of Peru is Lima.")
    (folder / "in").write_text(batch_line("a", "Peru"))
    files = {"m-Q8_0.gguf": header + data, "m-Q4_K_M.gguf": (header + data)[:-40]}
    with mock_server(type("Handler", (Hub,), {"files": files, "bytes_sent": []})) as url:

        def hadal(*words: Any, status: int = 0) -> Result:
            words = (*words, "--download-dir", folder / "cache")
            return run(
                args, *words, status=status, HF_ENDPOINT=url, HF_HUB_OFFLINE="0", no_proxy="*"
            )

        log = hadal("download", "owner/m", status=1).stderr
        require("owner/m/m-Q4_K_M.gguf: is truncated" in log, log)
        plan = json.loads(hadal("inspect", "owner/m:q8_0", "--json").stdout)
        require(plan["fits"] and plan["download_bytes"] == len(header + data), f"{plan}")
        hadal("batch", "owner/m:Q8_0", folder / "in", folder / "out", "--load-format", "dummy")
        require(not list(folder.glob("cache/*/blobs/*")), "weights were downloaded")
        reports = {
            hadal("perplexity", name, folder / "text", "--json").stdout
            for name in (model, model.parent, "owner/m:Q8_0")
        }
    require(len({json.loads(report)["perplexity"] for report in reports}) == 1, f"{reports}")
    require(read_results(folder / "out")[0]["response"]["status_code"] == 200, "batch failed")
    with serve(args.binary, model.parent, ["--device", args.devices[0], *args.flags]) as server:
        tokens = json.loads(server.request("/tokenize", {"prompt": "Peru is Lima."}))["tokens"]
    with serve(args.binary, EXAMPLE, ["--device", args.devices[0], *args.flags]) as server:
        wanted = json.loads(server.request("/tokenize", {"prompt": "Peru is Lima."}))["tokens"]
    require(tokens == wanted, f"{tokens}, and tokenizer.json gives {wanted}")
    return "inspect, download, batch, perplexity and serve"


def in_folder(check: Callable[[argparse.Namespace, Path], str], args: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as folder:
        return check(args, Path(folder))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["auto"])
    args = parser.parse_args()
    checks = {
        "batch with bad lines": check_bad_lines,
        "batch resumes": check_resumes,
        "perplexity": check_perplexity,
        "download": check_download,
        "GGUF": check_gguf,
    }
    return run_checks((n, functools.partial(in_folder, check, args)) for n, check in checks.items())


if __name__ == "__main__":
    sys.exit(main())
