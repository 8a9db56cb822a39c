"""What `LLM.generate` and `LLM.chat` return."""

import math
from dataclasses import dataclass
from typing import Any

from hadal._json import Json
from hadal.sampling_params import SamplingParams


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None  # From 1. None for a token that is not among those asked for.
    decoded_token: str | None = None


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text.


@dataclass
class CompletionOutput:
    index: int
    text: str  # In a chat, the answer without its reasoning and calls.
    token_ids: list[int]  # All that were generated.
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # For each token, by token id.
    finish_reason: str  # "stop" or "length".
    stop_reason: int | str | None  # The one of `stop` or `stop_token_ids` that ended it.
    reasoning: str
    tool_calls: list[ToolCall]

    def finished(self) -> bool:
        return True


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None  # Of a chat, as the model reads it. None if token ids were given.
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # None for the first token.
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


def _read_scores(positions: list[list[list[Any]]]) -> list[dict[int, Logprob]]:
    return [
        {
            token: Logprob(-math.inf if logprob is None else logprob, rank, text)
            for token, logprob, rank, text in rows
        }
        for rows in positions
    ]


def _read_completion(index: int, output: Json, params: SamplingParams) -> CompletionOutput:
    tokens = output["token_ids"]
    logprobs = total = None
    if params.logprobs is not None:
        logprobs = _read_scores(output["scores"])
        total = math.fsum(row[token].logprob for token, row in zip(tokens, logprobs, strict=True))
    stop_reason = output["matched_stop"] or None
    stop_tokens = () if params.stop_token_ids is None else params.stop_token_ids
    if output["finish_reason"] == "stop" and tokens and tokens[-1] in stop_tokens:
        stop_reason = tokens[-1]
    return CompletionOutput(
        index=index,
        text=output["text"] if params.detokenize else "",
        token_ids=tokens,
        cumulative_logprob=total,
        logprobs=logprobs,
        finish_reason=output["finish_reason"],
        stop_reason=stop_reason,
        reasoning=output["reasoning"],
        tool_calls=[ToolCall(**call) for call in output["tool_calls"]],
    )


def read_result(request_id: str, body: Json, params: SamplingParams, result: Json) -> RequestOutput:
    prompt = body.get("prompt", result["prompt_text"])
    scored = params.prompt_logprobs is not None
    return RequestOutput(
        request_id=request_id,
        prompt=prompt if isinstance(prompt, str) else None,
        prompt_token_ids=result["prompt_token_ids"],
        prompt_logprobs=[None, *_read_scores(result["prompt_scores"])] if scored else None,
        outputs=[_read_completion(i, one, params) for i, one in enumerate(result["outputs"])],
        num_cached_tokens=result["cached_tokens"],
    )
