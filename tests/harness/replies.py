"""Greedy replies of the miniatures, and a server's metrics, for the checks of pages that travel."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from harness.report import require
from harness.server import Json, Server, wait_for

PAGE_TOKENS = 128
# Kernels are chosen by the size of a chunk, and round differently. With chunks that divide a page,
# a prompt that resumes at a page's edge takes the very steps of a cold one, and must give its bits.
CHUNK_FLAGS = ("--chunked-prefill-size", "64")


@dataclass
class Reply:
    tokens: list[int]
    logprobs: list[float]
    prompt_tokens: int
    cached_tokens: int

    @property
    def reusable_tokens(self) -> int:
        """The last token of a prompt is always computed."""
        return (self.prompt_tokens - 1) // PAGE_TOKENS * PAGE_TOKENS


def ask(server: Server, request: Json) -> Reply:
    """`request` has a `prompt` or `messages`."""
    is_chat = "messages" in request
    path = "/v1/chat/completions" if is_chat else "/v1/completions"
    fields = {"max_tokens": 24, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    body = json.loads(
        server.request(path, {**fields, "logprobs": True if is_chat else 0, **request})
    )
    choice, usage = body["choices"][0], body["usage"]
    scores = choice["logprobs"]
    return Reply(
        choice["token_ids"],
        [row["logprob"] for row in scores["content"]] if is_chat else scores["token_logprobs"],
        usage["prompt_tokens"],
        usage["prompt_tokens_details"]["cached_tokens"],
    )


def long_requests(expected_file: Path) -> list[Json]:
    """Each fills a page, and no two share one. Two differ only in their image."""
    expected = json.loads(expected_file.read_text())
    text = expected["scoring"][-1]["tokens"]
    requests: list[Json] = [{"prompt": text[:250]}, {"prompt": text[1:386]}]
    images = expected.get("images", {})
    return requests + [images[case]["request"] for case in images if "same-tokens" in case]


def metric(server: Server, name: str, label: str = "") -> float:
    text = server.request("/metrics").decode()
    found = re.findall(rf"^{name}{{[^}}]*{label}[^}}]*}} (\S+)$", text, re.M)
    require(found, f"there is no metric {name}")
    return sum(map(float, found))


def wait_until_nothing_is_held(server: Server) -> None:
    gauges = [
        ("vllm:num_requests_running", ""),
        ("vllm:num_requests_waiting", ""),
        ("hadal_cache_pages", "running"),
        ("hadal_cache_exports", ""),
        ("hadal_cache_busy_buffers", ""),
    ]
    wait_for("a server to hold nothing", lambda: not any(metric(server, *one) for one in gauges))
