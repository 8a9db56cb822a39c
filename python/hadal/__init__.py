"""Hadal's engine in a Python process, with vLLM's offline interface."""

from hadal import _native
from hadal._native import UnsupportedError
from hadal.inputs import TextPrompt, TokensPrompt
from hadal.llm import LLM
from hadal.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall
from hadal.sampling_params import SamplingParams, StructuredOutputsParams
from hadal.tokenizer import Tokenizer

__version__ = _native.version

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "Tokenizer",
    "TokensPrompt",
    "ToolCall",
    "UnsupportedError",
]
