"""Streamed replies over asyncio, in each protocol, and clients that hang up."""

import asyncio
import json
import random
import socket
import struct
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from harness.report import CheckError, require
from harness.server import Json


@dataclass(frozen=True)
class Protocol:
    path: str
    messages_field: str
    length_field: str
    text_of: Callable[[Json], str]  # What an event adds to the answer.
    last_event: str


PROTOCOLS = [
    Protocol(
        "/v1/chat/completions",
        "messages",
        "max_tokens",
        lambda event: "".join(c["delta"].get("content") or "" for c in event.get("choices", [])),
        "[DONE]",
    ),
    Protocol(
        "/v1/messages",
        "messages",
        "max_tokens",
        lambda event: event.get("delta", {}).get("text", ""),
        "message_stop",
    ),
    Protocol(
        "/v1/responses",
        "input",
        "max_output_tokens",
        lambda event: event["delta"] if event["type"] == "response.output_text.delta" else "",
        "response.incomplete",  # It reached its length.
    ),
]


class Connection:
    """It stays open between requests."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, port: int) -> "Connection":
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    def close(self) -> None:
        self._writer.close()

    async def stream(self, protocol: Protocol, body: Json) -> str:
        """The text of a reply that must run to its proper end."""
        self._writer.write(_encode(protocol.path, body))
        text, last = "", None
        async for event in self._events():
            text += protocol.text_of(event)
            last = event.get("type")
        require(last == protocol.last_event, f"{protocol.path} ended with {last} after {text!r}")
        return text

    async def abandon(self, protocol: Protocol, body: Json, chance: random.Random) -> None:
        """Hangs up while sending, while waiting or in the reply, with a close or a reset."""
        request = _encode(protocol.path, body)
        stage = chance.choice(["sending", "waiting", "reading", "reading"])
        sent = chance.randrange(len(request)) if stage == "sending" else len(request)
        self._writer.write(request[:sent])
        if stage == "reading":
            remaining = chance.randrange(1, body[protocol.length_field])
            async for _ in self._events():
                if (remaining := remaining - 1) == 0:
                    break
        else:
            await asyncio.sleep(chance.random() ** 4)
        if chance.random() < 0.5:
            no_linger = struct.pack("ii", 1, 0)
            raw = self._writer.get_extra_info("socket")
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        self.close()

    async def _events(self) -> AsyncIterator[Json]:
        head = await self._reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise CheckError(f"{head!r} {await self._reader.read(300)!r}")
        pending = b""
        while size := int(await self._reader.readline(), 16):
            pending += (await self._reader.readexactly(size + 2))[:-2]
            *lines, pending = pending.split(b"\n")
            for data in (line[6:] for line in lines if line.startswith(b"data: ")):
                event = {"type": "[DONE]"} if data == b"[DONE]" else json.loads(data)
                require(not event.get("error"), f"the stream failed: {event}")
                yield event
        await self._reader.readline()


def _encode(path: str, body: Json) -> bytes:
    data = json.dumps(body | {"stream": True}).encode()
    return (
        f"POST {path} HTTP/1.1\r\nHost: hadal\r\nContent-Length: {len(data)}\r\n\r\n".encode()
        + data
    )
