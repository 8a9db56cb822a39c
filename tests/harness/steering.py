"""A proxy that makes a model with random weights follow a script, through Hadal's own replies.

Hadal gets each request of an agent twice. The first is whole, but for its length, and shows how
much of the prompt was cached. The second is small, and has one tool whose schema allows only the
script's next call. The agent gets the stream that answers the second.
"""

import json
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from harness.report import CheckError
from harness.server import Json, Server

_PROMPT_FIELDS = ("system", "instructions", "messages", "input", "tools", "tool_choice")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Json
    namespace: str | None = None

    @property
    def schema(self) -> Json:
        properties = {name: {"const": value} for name, value in self.arguments.items()}
        return {
            "type": "object",
            "properties": properties,
            "required": list(properties),
            "additionalProperties": False,
        }


Step = Call | str  # A string is the answer that ends a turn.


@dataclass(frozen=True)
class Exchange:
    body: Json
    step: Step
    prompt_tokens: int
    cached_tokens: int


def _steer_message(step: Step) -> Json:
    body: Json = {"messages": [{"role": "user", "content": "Go."}], "max_tokens": 2000}
    if isinstance(step, str):
        return body | {"guided_choice": [step]}
    tool = {"name": step.name, "input_schema": step.schema, "strict": True}
    return body | {"tools": [tool], "tool_choice": {"type": "tool", "name": step.name}}


def _steer_response(step: Step) -> Json:
    body: Json = {"input": "Go.", "store": False}
    if isinstance(step, str):
        return body | {"guided_choice": [step]}
    tool: Json = {"type": "function", "name": step.name, "parameters": step.schema, "strict": True}
    if step.name == "tool_search":
        tool = {"type": "tool_search", "execution": "client", "parameters": step.schema}
    if step.namespace:
        tool = {"type": "namespace", "name": step.namespace, "tools": [tool]}
    return body | {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}


@dataclass
class Steering:
    server: Server
    url: str = ""
    script: deque[Step] = field(default_factory=deque)
    exchanges: list[Exchange] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def answer(self, path: str, body: Json) -> bytes:
        is_message = "/messages" in path
        brief = {"max_tokens" if is_message else "max_output_tokens": 1, "stream": False}
        usage = json.loads(self.server.request(path, body | brief))["usage"]
        if is_message:
            cached = usage["cache_read_input_tokens"]
            prompt = usage["input_tokens"] + cached
        else:
            cached, prompt = usage["input_tokens_details"]["cached_tokens"], usage["input_tokens"]
        if not self.script:
            raise CheckError("the agent asked more than the script has")
        step = self.script.popleft()
        self.exchanges.append(Exchange(body, step, prompt, cached))
        steered = _steer_message(step) if is_message else _steer_response(step)
        settings = {key: value for key, value in body.items() if key not in _PROMPT_FIELDS}
        return self.server.request(
            path, settings | steered | {"thinking_token_budget": 4, "seed": 1}
        )


class _Handler(BaseHTTPRequestHandler):
    steering: Steering

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            if self.path.partition("?")[0] in ("/v1/messages", "/v1/responses"):
                self._send(200, "text/event-stream", self.steering.answer(self.path, body))
            else:
                self._send(200, "application/json", self.steering.server.request(self.path, body))
        except CheckError as error:
            self._refuse(str(error))

    def do_GET(self) -> None:
        try:
            self._send(200, "application/json", self.steering.server.request(self.path))
        except CheckError as error:
            self._refuse(str(error))

    def do_CONNECT(self) -> None:
        """Agents are given this address as their proxy, so that they reach nothing else."""
        self._refuse("the agent tried to leave the machine")

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _refuse(self, reason: str) -> None:
        self.steering.problems.append(f"{self.command} {self.path}: {reason}")
        self._send(400, "text/plain", reason.encode())

    def _send(self, status: int, kind: str, data: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


@contextmanager
def steer(server: Server) -> Iterator[Steering]:
    steering = Steering(server)
    handler = type("Handler", (_Handler,), {"steering": steering})
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as proxy:
        steering.url = f"http://127.0.0.1:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield steering
        finally:
            proxy.shutdown()
