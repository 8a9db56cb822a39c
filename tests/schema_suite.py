#!/usr/bin/env python3
"""Runs the JSON Schema Test Suite against the grammars of strict response formats.

Each instance is sent as a reply that is already written, with a bias for the end token, so the
server ends the reply at once exactly if the grammar allows the instance. The check fails if the
grammar allows an invalid one. Valid instances that it leaves out are only counted.

Standard library only.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from harness.report import CheckError
from harness.server import ROOT, Json, Server, add_server_arguments, serve

END = "<\uff5cend\u2581of\u2581sentence\uff5c>"


def verdict(server: Server, end_token: int, schema: object, instance: object) -> str:
    written = json.dumps(instance, ensure_ascii=False, separators=(",", ":"))
    body: Json = {
        "messages": [{"role": "assistant", "content": written, "prefix": True}],
        "guided_json": json.dumps(schema),
        "logit_bias": {str(end_token): 100},
        "temperature": 0,
        "max_tokens": 1,
    }
    try:
        reply = json.loads(server.request("/v1/chat/completions", body))
    except CheckError as error:
        if "HTTP 400" not in str(error):
            raise
        ruled_out = "does not fit" in str(error) or "no value fits" in str(error)
        return "ruled out" if ruled_out else "schema refused"
    return "allowed" if reply["choices"][0]["finish_reason"] == "stop" else "ruled out"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of one draft, such as tests/draft2020-12")
    parser.add_argument("--verbose", action="store_true", help="name each instance that differs")
    add_server_arguments(parser, ["cpu"])
    arguments = parser.parse_args()
    counts: Counter[tuple[str, str]] = Counter()
    flags = ["--device", arguments.devices[0], *arguments.flags]
    with serve(arguments.binary, ROOT / "examples/toy-v4", flags) as server:
        tokens = server.request("/tokenize", {"prompt": END, "add_special_tokens": False})
        end_token = json.loads(tokens)["tokens"][0]
        for file in sorted(arguments.folder.glob("*.json")):
            for group in json.loads(file.read_text()):
                for test in group["tests"]:
                    validity = "valid" if test["valid"] else "invalid"
                    found = verdict(server, end_token, group["schema"], test["data"])
                    counts[validity, found] += 1
                    wrong = found == "allowed" and not test["valid"]
                    differs = found != ("allowed" if test["valid"] else "ruled out")
                    if wrong or (arguments.verbose and differs):
                        name = f"{file.stem}: {group['description']}: {test['description']}"
                        print(f"{validity}, {found}: {name}")
    for (validity, found), count in sorted(counts.items()):
        print(f"{count:5} {validity}, {found}")
    return 0 if counts and counts["invalid", "allowed"] == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
