#!/usr/bin/env python3
"""The official `openai` and `anthropic` clients run a streamed tool loop, with thinking, on the
chat, Responses and Messages protocols."""

import argparse
import functools
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from harness.report import Check, require, run_checks
from harness.server import Json, add_server_arguments, serve

# The miniature was trained on exactly this tool and conversation.
QUESTION = "What is the weather in Tokyo for 5 days?"
TOOL: Json = {"name": "get_weather", "description": "Get the weather for a city."}
SCHEMA: Json = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
}
RESULT = "windy"
API_KEY = "test-key"


@dataclass
class Turn:
    reasoning: str
    text: str
    calls: list[tuple[str, object]]


EXPECTED = [
    Turn("I need the weather tool.", "", [("get_weather", {"city": "Tokyo", "days": 5})]),
    Turn("I have the result.", "It will be windy.", []),
]


def openai_client(url: str) -> openai.OpenAI:
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url + "/v1", api_key=API_KEY, max_retries=0, http_client=http)


def chat_loop(url: str, forced: bool) -> Iterator[Turn]:
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    tools: list[Any] = [{"type": "function", "function": {**TOOL, "parameters": SCHEMA}}]
    while True:
        chunks = openai_client(url).chat.completions.create(
            model="any",
            messages=messages,
            tools=tools,
            tool_choice="required" if forced and len(messages) == 1 else "auto",
            reasoning_effort="low",
            temperature=0,
            stream=True,
        )
        state = ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(chunk)
        message = state.get_final_completion().choices[0].message
        calls = message.tool_calls or []
        yield Turn(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
        )
        messages.append(message.model_dump())
        messages += [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls]


def responses_loop(url: str, forced: bool) -> Iterator[Turn]:
    items: list[Any] = [{"role": "user", "content": QUESTION}]
    tools: list[Any] = [{"type": "function", **TOOL, "parameters": SCHEMA}]
    while True:
        with openai_client(url).responses.stream(
            model="any",
            input=items,
            tools=tools,
            tool_choice="required" if forced and len(items) == 1 else "auto",
            reasoning={"effort": "low"},
            temperature=0,
        ) as stream:
            thought = [e.delta for e in stream if e.type == "response.reasoning_text.delta"]
            response = stream.get_final_response()
        calls = [item for item in response.output if item.type == "function_call"]
        yield Turn(
            "".join(thought),
            response.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
        )
        items += response.output
        items += [
            {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
            for call in calls
        ]


def messages_loop(url: str, forced: bool) -> Iterator[Turn]:
    http = anthropic.DefaultHttpxClient(trust_env=False)
    client = anthropic.Anthropic(base_url=url, api_key=API_KEY, max_retries=0, http_client=http)
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    tools: list[Any] = [{**TOOL, "input_schema": SCHEMA}]
    while True:
        choice: Any = {"type": "any" if forced and len(messages) == 1 else "auto"}
        with client.messages.stream(
            model="any",
            messages=messages,
            tools=tools,
            tool_choice=choice,
            max_tokens=256000,
            thinking={"type": "adaptive"},
            extra_body={"temperature": 0},
        ) as stream:
            blocks = stream.get_final_message().content
        calls = [block for block in blocks if block.type == "tool_use"]
        yield Turn(
            "".join(b.thinking for b in blocks if b.type == "thinking" and b.signature),
            "".join(b.text for b in blocks if b.type == "text"),
            [(call.name, call.input) for call in calls],
        )
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": RESULT} for c in calls]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]


def check_loop(loop: Callable[[str, bool], Iterator[Turn]], url: str, forced: bool) -> str:
    for wanted, found in zip(EXPECTED, loop(url, forced), strict=False):
        require(found == wanted, f"found {found}, not {wanted}")
    return f"{len(EXPECTED)} turns"


def list_checks(args: argparse.Namespace) -> Iterator[Check]:
    for device in args.devices:
        flags = ["--device", device, "--api-key", API_KEY, *args.flags]
        with serve(args.binary, args.minis / "v4-mtp", flags) as server:
            for loop in (chat_loop, responses_loop, messages_loop):
                for forced in (False, True):
                    name = f"{loop.__name__}{', call forced,' * forced} on {device}"
                    yield name, functools.partial(check_loop, loop, server.url, forced)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["auto"])
    parser.add_argument("--minis", type=Path, required=True, help="the folder of the miniatures")
    return run_checks(list_checks(parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
