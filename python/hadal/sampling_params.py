"""How to generate. Names and defaults are vLLM's, and the engine checks the values."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hadal._json import Json

_UNLIMITED = 2**31 - 1


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """What the answer must fit. Give one of these."""

    json: str | Mapping[str, Any] | None = None  # A JSON schema.
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # In EBNF.
    json_object: bool | None = None


@dataclass(kw_only=True)
class SamplingParams:
    n: int = 1
    temperature: float = 1.0  # 0 takes the likeliest token.
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 for all tokens.
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = 16  # With the reasoning. None, or more than fits, fills the context.
    min_tokens: int = 0
    thinking_token_budget: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # No effect on a byte-level tokenizer.
    detokenize: bool = True
    logprobs: int | None = None  # How many of the likeliest tokens to report beside each token.
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)


def request_fields(params: SamplingParams) -> Json:
    if not isinstance(params, SamplingParams):
        raise TypeError(f"expected hadal.SamplingParams, found {type(params)}")
    fields = dict(vars(params))
    del fields["detokenize"], fields["spaces_between_special_tokens"]
    fields["scores"] = {name: fields.pop(name) for name in ("logprobs", "prompt_logprobs")}
    if params.max_tokens is None:
        fields["max_tokens"] = _UNLIMITED
    if params.thinking_token_budget == -1:
        fields["thinking_token_budget"] = None
    if params.logit_bias:
        fields["logit_bias"] = {str(token): bias for token, bias in params.logit_bias.items()}
    if isinstance(params.structured_outputs, StructuredOutputsParams):
        fields["structured_outputs"] = vars(params.structured_outputs)
    return fields
