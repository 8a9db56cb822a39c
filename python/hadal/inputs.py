"""The forms that prompts and conversations take."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypedDict

from hadal._json import Json
from hadal._native import UnsupportedError


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt
Message = Mapping[str, Any]  # As in OpenAI's chat completions.
Conversation = Sequence[Message]


def _prompt_fields(prompt: Any) -> Json:
    if not isinstance(prompt, Mapping):
        return {"prompt": prompt}
    for key, value in prompt.items():
        if key not in ("prompt", "prompt_token_ids") and value is not None:
            raise UnsupportedError(f"{key} is not supported: a prompt is text or token ids")
    tokens = prompt.get("prompt_token_ids")
    return {"prompt": prompt.get("prompt") if tokens is None else tokens}


def read_prompts(prompts: Prompt | Iterable[Prompt]) -> list[Json]:
    """The request fields of one prompt or of each of several."""
    if isinstance(prompts, str | bytes | Mapping):
        return [_prompt_fields(prompts)]
    items = list(prompts)
    if items and isinstance(items[0], Integral):
        return [_prompt_fields(items)]
    return [_prompt_fields(item) for item in items]


def read_conversations(messages: Conversation | Iterable[Conversation]) -> list[Json]:
    """Likewise, of conversations."""
    if isinstance(messages, str | Mapping):
        raise TypeError("messages must be a list of messages, or a list of such lists")
    items = list(messages)
    if items and not isinstance(items[0], list | tuple):
        return [{"messages": items}]
    return [{"messages": item} for item in items]
