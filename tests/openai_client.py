#!/usr/bin/env python3
"""Pretrained weights, fetched by their Hub id, answer through the official `openai` client."""

import argparse
import functools
import sys
import warnings
from collections.abc import Iterator

import openai
from openai.types.chat import ChatCompletionMessageParam

from harness.report import Check, CheckError, require, run_checks
from harness.server import PRETRAINED_MODEL, add_server_arguments, serve

QUESTION: list[ChatCompletionMessageParam] = [
    {"role": "user", "content": "What is the capital of France?"}
]
MAX_TOKENS = 1024  # Room for a model that thinks first.


def check_chat(client: openai.OpenAI, model: str) -> str:
    reply = client.chat.completions.create(
        model=model, messages=QUESTION, temperature=0, max_tokens=MAX_TOKENS
    )
    choice = reply.choices[0]
    require("Paris" in (choice.message.content or ""), f"it answered {choice}")
    require(choice.finish_reason == "stop", f"it finished with {choice.finish_reason}")
    return repr(choice.message.content)


def check_stream(client: openai.OpenAI, model: str) -> str:
    stream = client.chat.completions.create(
        model=model,
        messages=QUESTION,
        temperature=0,
        max_tokens=MAX_TOKENS,
        stream=True,
        stream_options={"include_usage": True},
    )
    chunks = list(stream)
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    require("Paris" in text, f"it answered {text!r}")
    require(chunks[-1].usage and chunks[-1].usage.completion_tokens, "the last chunk has no usage")
    return f"{len(chunks)} chunks, {text!r}"


def check_completion(client: openai.OpenAI, model: str) -> str:
    choice = client.completions.create(
        model=model, prompt="1, 2, 3, 4,", temperature=0, max_tokens=20, stop=["8"], logprobs=2
    ).choices[0]
    require(choice.text == " 5, 6, 7, ", f"it continued with {choice.text!r}")
    require(choice.logprobs and choice.logprobs.top_logprobs, "there are no log-probabilities")
    return repr(choice.text)


def check_refusal(client: openai.OpenAI, model: str) -> str:
    try:
        client.chat.completions.create(model=model, messages=QUESTION, temperature=-1)
    except openai.BadRequestError as error:
        require("temperature" in error.message, f"the cause is not named: {error.message}")
        return error.message
    raise CheckError("a negative temperature was accepted")


def list_checks(args: argparse.Namespace) -> Iterator[Check]:
    for device in args.devices:
        with serve(args.binary, args.model, ["--device", device, *args.flags]) as server:
            client = openai.OpenAI(
                base_url=server.url + "/v1",
                api_key="unused",
                max_retries=0,
                http_client=openai.DefaultHttpxClient(trust_env=False),
            )
            model = client.models.list().data[0].id
            for check in (check_chat, check_stream, check_completion, check_refusal):
                name = check.__name__.removeprefix("check_")
                yield f"{name} on {device}", functools.partial(check, client, model)


def main() -> int:
    warnings.simplefilter("ignore", DeprecationWarning)  # The client frowns on /v1/completions.
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["auto"])
    parser.add_argument("--model", default=PRETRAINED_MODEL, help="a Hub id or a folder")
    return run_checks(list_checks(parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
