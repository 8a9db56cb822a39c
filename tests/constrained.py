#!/usr/bin/env python3
"""Constrained output through every route, with thinking, drafts and free requests beside it.

The bundled toy has never seen a schema, so only the constraint can make its replies fit.
Standard library only.
"""

import argparse
import functools
import json
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness.report import Check, CheckError, require, run_checks
from harness.server import ROOT, Json, Server, add_server_arguments, serve

CHAT = "/v1/chat/completions"
QUESTION = "What is the capital of Peru?"
SCHEMA: Json = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 8},
        "unit": {"enum": ["C", "F"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 30},
    },
    "required": ["city", "unit", "days"],
}
FORMAT: Json = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
TOOL: Json = {"name": "plan", "parameters": SCHEMA}
PATTERN = r"[A-Z]{2}-\d{3,5}( ok)?"


def post(server: Server, path: str, **fields: Any) -> Json:
    # R1 thinks even when told not to, and a small model may never stop.
    reply: Json = json.loads(server.request(path, {"thinking_token_budget": 40} | fields))
    return reply


def chat(server: Server, **fields: Any) -> list[Json]:
    defaults = {"messages": [{"role": "user", "content": QUESTION}], "seed": 1, "max_tokens": 400}
    return list(post(server, CHAT, **defaults | {"thinking": False} | fields)["choices"])


def require_fit(text: str) -> None:
    try:
        city, unit, days = json.loads(text).values()
    except ValueError:
        raise CheckError(f"not an object of three members: {text!r}") from None
    fits = isinstance(city, str) and len(city) <= 8 and unit in ("C", "F") and days in range(1, 31)
    require(fits, f"does not fit the schema: {text}")


def counter(server: Server, name: str) -> float:
    found = re.search(rf"^vllm:{name}\S* (\S+)", server.request("/metrics").decode(), re.M)
    return float(found[1]) if found else 0


def check_schemas(server: Server) -> str:
    replies = [choice["message"]["content"] for choice in chat(server, response_format=FORMAT, n=6)]
    for fields in ({"guided_json": json.dumps(SCHEMA)}, {"structured_outputs": {"json": SCHEMA}}):
        replies.append(chat(server, **fields)[0]["message"]["content"])
    flat = {"format": {"type": "json_schema", "schema": SCHEMA}}
    response = post(server, "/v1/responses", input=QUESTION, text=flat, thinking=False)
    replies.append(response["output"][-1]["content"][0]["text"])
    messages = [{"role": "user", "content": QUESTION}]
    message = post(server, "/v1/messages", messages=messages, output_config=flat, max_tokens=400)
    replies.append(message["content"][-1]["text"])
    completion = server.generate(
        "/v1/completions", prompt="a", response_format=FORMAT, max_tokens=400
    )
    replies.append(completion["text"])
    sampling = {"json_schema": json.dumps(SCHEMA), "max_new_tokens": 400}
    replies.append(post(server, "/generate", text="a", sampling_params=sampling)["text"])
    start = {"role": "assistant", "content": '{"city": "Li', "prefix": True}
    rest = chat(server, messages=[*messages, start], response_format=FORMAT)[0]["message"]
    replies.append(f"{start['content']}{rest['content']}")
    for reply in replies:
        require_fit(reply)
    return f"{len(replies)} replies"


def check_patterns(server: Server) -> str:
    spellings: list[Json] = [
        {"regex": PATTERN, "min_tokens": 50},
        {"guided_regex": PATTERN, "temperature": 5, "top_k": 3},
        {"structured_outputs": {"regex": PATTERN}, "temperature": 0},
        {"guided_choice": ["AB-123", "CD-4567 ok"]},
        {"ebnf": 'root ::= "QQ-" [0-9] [0-9] "7"'},
    ]
    for fields in spellings:
        choice = chat(server, **fields)[0]
        require(re.fullmatch(PATTERN, choice["message"]["content"]), f"{fields}: {choice}")
        require(choice["finish_reason"] == "stop", f"{fields}: {choice}")
    return f"{len(spellings)} spellings"


def check_thinking(server: Server) -> str:
    free = chat(server, thinking=True, temperature=0)[0]["message"]
    accepted = counter(server, "spec_decode_num_accepted_tokens_total")
    held = chat(server, thinking=True, temperature=0, guided_json=SCHEMA)[0]["message"]
    accepted = counter(server, "spec_decode_num_accepted_tokens_total") - accepted
    require(free["reasoning_content"], "the model did not think")
    require(held["reasoning_content"] == free["reasoning_content"], f"thought otherwise: {held}")
    require_fit(held["content"])
    require(accepted > 0, "no draft was accepted")
    cut = chat(server, thinking=True, thinking_token_budget=2, response_format=FORMAT)[0]
    require_fit(cut["message"]["content"])
    return f"{accepted:.0f} drafts accepted"


def check_calls(server: Server, model: Path) -> str:
    added = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    ids = {token["content"]: token["id"] for token in added}
    marks = {ids[name]: 50 for name in ids if "DSML" in name or "calls▁" in name}
    tools = [{"type": "function", "function": TOOL | {"strict": True}}]
    named = {"type": "function", "function": {"name": "plan"}}
    # The toy makes no call of its own accord, so biases push it into the markup.
    bracket = post(server, "/tokenize", prompt="<", add_special_tokens=False)["tokens"][0]
    requests: list[Json] = [
        {"tool_choice": "required", "parallel_tool_calls": False, "n": 3},
        {"tool_choice": named, "thinking": True, "thinking_token_budget": 20},
        {"logit_bias": marks | {bracket: 50}, "temperature": 5, "parallel_tool_calls": False},
    ]
    for fields in requests:
        for choice in chat(server, tools=tools, **fields):
            require(choice["finish_reason"] == "tool_calls", f"{fields}: {choice}")
            require_fit(choice["message"]["tool_calls"][0]["function"]["arguments"])
    odd = [{"function": {"name": "f", "strict": True, "parameters": {"type": "what"}}}]
    chat(server, tools=odd, max_tokens=4)
    return "required, named and auto"


def check_neighbours(server: Server) -> str:
    def ask(index: int) -> str:
        fields = {"guided_json": SCHEMA, "seed": index} if index % 2 else {"temperature": 0}
        return str(chat(server, **fields)[0]["message"]["content"])

    alone = ask(0)
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(ask, range(24)))
    require(set(replies[::2]) == {alone}, f"a free reply changed: {replies[::2]}")
    for reply in replies[1::2]:
        require_fit(reply)
    return f"{len(replies)} requests"


def check_refusals(server: Server) -> str:
    bad_schema = {"properties": {"a": {"type": "what"}}}
    bad_tool = {"function": {"name": "f", "strict": True, "parameters": bad_schema}}
    refusals: list[tuple[Json, str]] = [
        ({"guided_json": {"type": "what"}, "stream": True}, "what"),
        ({"guided_json": {"uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"description": "a" * 200_000}}, "over 131072 bytes"),
        ({"regex": "[a"}, "pattern"),
        ({"regex": "a", "response_format": FORMAT}, "only one"),
        ({"tools": [bad_tool], "tool_choice": "required"}, "what"),
    ]
    for fields, words in refusals:
        try:
            outcome = str(chat(server, **fields))
        except CheckError as error:
            outcome = str(error)
        require(outcome.startswith("HTTP 400") and words in outcome, f"{words}: {outcome}")
    return f"{len(refusals)} requests"


def all_checks(args: argparse.Namespace) -> Iterator[Check]:
    checks: dict[str, Callable[[Server], str]] = {
        "schemas": check_schemas,
        "patterns": check_patterns,
        "thinking": check_thinking,
        "calls": functools.partial(check_calls, model=args.model),
        "neighbours": check_neighbours,
        "refusals": check_refusals,
    }
    for device in args.devices:
        flags = ["--device", device, "--speculative-num-steps", "2", *args.flags]
        with serve(args.binary, args.model, flags) as server:
            for name, check in checks.items():
                yield f"{device} {name}", functools.partial(check, server)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, ["auto"])
    parser.add_argument("--model", type=Path, default=ROOT / "examples/toy-v4")
    return run_checks(all_checks(parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
