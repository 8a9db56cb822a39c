#!/usr/bin/env python3
"""Programs that others wrote work unchanged: lm-evaluation-harness, hey and promtool."""

import argparse
import functools
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import datasets
import lm_eval

from harness.report import Check, require, run_checks
from harness.server import PRETRAINED_MODEL, ROOT, Json, Server, add_server_arguments, serve

# Of a choice's log-likelihood on `reference`, which differs only in the order of its sums. A fast
# back end rounds to BF16, and may be as far off as transformers is in BF16.
FLOAT32_TOLERANCE = 0.002
METRICS = {"choose": "acc", "write": "exact_match"}  # By task.
MEAN = {"aggregation": "mean", "higher_is_better": True}
LOAD_REQUESTS = 200
PROMTOOL_STYLE_STATUS = 3

# Model-labelled: the first ending is the right one.
QUESTIONS = [
    ("The largest ocean on Earth is the", "Pacific", "Atlantic", "Arctic"),
    ("Fish take oxygen from water through their", "gills", "lungs", "fins"),
    ("Tides are caused mainly by the", "Moon", "wind", "Sun"),
    ("Whales and dolphins are", "mammals", "fish", "reptiles"),
    ("The number of arms on an octopus is", "eight", "six", "ten"),
    ("The deepest known trench is the", "Mariana Trench", "Tonga Trench", "Java Trench"),
    ("The capital of Australia is", "Canberra", "Sydney", "Melbourne"),
    ("The planet closest to the Sun is", "Mercury", "Venus", "Mars"),
    ("Seventeen plus twenty-six equals", "forty-three", "thirty-three", "forty-two"),
    ("The chemical symbol for sodium is", "Na", "S", "So"),
    ("In French, the word for summer is", "été", "hiver", "mer"),
    ("The opposite of shallow is", "deep", "narrow", "wide"),
]


def make_tasks(folder: Path) -> list[Json]:
    data = folder / "questions.jsonl"
    rows = ({"start": start, "endings": endings} for start, *endings in QUESTIONS)
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {
        "custom_dataset": lambda **_: {
            "test": datasets.Dataset.from_json(str(data), cache_dir=folder)
        },
        "test_split": "test",
        "doc_to_text": "start",
    }
    choose = {
        "task": "choose",
        "output_type": "multiple_choice",
        "doc_to_choice": "endings",
        "doc_to_target": 0,
        "metric_list": [{"metric": METRICS["choose"], **MEAN}],
    }
    write = {
        "task": "write",
        "output_type": "generate_until",
        "doc_to_target": "{{' ' + endings[0]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": METRICS["write"], **MEAN}],
    }
    return [common | choose, common | write]


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, float]
    likelihoods: list[float]  # Of every choice.
    texts: list[str]

    def distance(self, other: "Evaluation") -> float:
        return max(abs(a - b) for a, b in zip(self.likelihoods, other.likelihoods, strict=True))


@functools.cache
def evaluate(kind: str, **settings: str) -> Evaluation:
    with tempfile.TemporaryDirectory() as folder:
        run = lm_eval.simple_evaluate(
            kind, settings, make_tasks(Path(folder)), device="cpu", bootstrap_iters=0
        )
    results, samples = run["results"], run["samples"]
    return Evaluation(
        {name: float(results[task][f"{name},none"]) for task, name in METRICS.items()},
        [choice[0] for sample in samples["choose"] for choice in sample["filtered_resps"]],
        [sample["filtered_resps"][0] for sample in samples["write"]],
    )


def check_harness(server: Server, model: str, device: str) -> str:
    url = f"{server.url}/v1/completions"
    ours = evaluate("local-completions", model=model, base_url=url, tokenizer_backend="remote")
    theirs = evaluate("hf", pretrained=model, dtype="float32")
    allowed = FLOAT32_TOLERANCE
    if device != "reference":
        allowed = theirs.distance(evaluate("hf", pretrained=model, dtype="bfloat16"))
    figures = (
        f"{ours.scores} against {theirs.scores}; log-likelihoods differ by up to "
        f"{ours.distance(theirs):.2g}, of {allowed:.2g} allowed"
    )
    require(ours.scores == theirs.scores and ours.distance(theirs) <= allowed, figures)
    require(ours.texts == theirs.texts, f"it wrote {ours.texts}, and transformers {theirs.texts}")
    return figures


def check_hey(server: Server) -> str:
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "stream": True}
    command = ["hey", "-n", str(LOAD_REQUESTS), "-c", "20", "-t", "0", "-m", "POST"]
    command += ["-d", json.dumps(body), f"{server.url}/v1/chat/completions"]
    report = subprocess.check_output(command, text=True)
    require(f"[200]\t{LOAD_REQUESTS} responses" in report, report)
    metrics = server.request("/metrics").decode()
    finished = re.findall(r'finished_reason="(?:stop|length)"\} (\d+)', metrics)
    require(sum(map(int, finished)) == LOAD_REQUESTS, f"the server finished {finished}")
    return f"{LOAD_REQUESTS} streams, 20 at a time"


def check_promtool(server: Server) -> str:
    metrics = server.request("/metrics").decode()
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=metrics, capture_output=True, text=True
    )
    # vLLM's names, which its dashboards need, have a colon that Prometheus keeps for rules.
    remarks = (result.stdout + result.stderr).splitlines()
    others = [line for line in remarks if line and not line.endswith("should not contain ':'")]
    require(result.returncode in (0, PROMTOOL_STYLE_STATUS) and not others, "\n".join(others))
    return "no remark but the colon in vLLM's names"


def list_checks(args: argparse.Namespace) -> Iterator[Check]:
    with serve(args.binary, ROOT / "examples/toy-v4", args.flags) as server:
        for program, check in [("hey", check_hey), ("promtool", check_promtool)]:
            if shutil.which(program):
                yield program, functools.partial(check, server)
            else:
                print(f"skip  {program}: it is not installed")
    for device in args.devices:
        with serve(args.binary, args.model, ["--device", device, *args.flags]) as server:
            harness = functools.partial(check_harness, server, args.model, device)
            yield f"lm-evaluation-harness on {device}", harness


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["reference", "cpu"])
    parser.add_argument("--model", default=PRETRAINED_MODEL, help="a Hub id or a folder")
    return run_checks(list_checks(parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
