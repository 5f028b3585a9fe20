"""Cutting a stream into whole events, each with the bytes that it came as."""

import re

from maitre.core.errors import CallError
from maitre.core.provider import Dialect

SSE = "text/event-stream"
NDJSON = "application/x-ndjson"
MAX_EVENT = 64 * 2**20

_EVENT_END = re.compile(rb"\n\r?\n|\r\r")
_LINE_END = re.compile(rb"\n")


def keep_alive(dialect: Dialect) -> bytes | None:
    """Bytes that a client of this dialect skips. Ollama's has none."""
    if dialect == "ollama":
        return None
    return b'event: ping\ndata: {"type": "ping"}\n\n' if dialect == "anthropic" else b": waiting\n\n"


class Splitter:
    """Splits server-sent events, or lines of JSON."""

    def __init__(self, *, sse: bool) -> None:
        self._sse = sse
        self._end = _EVENT_END if sse else _LINE_END
        self._rest = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """The events that this chunk completes. An empty chunk ends the stream, and its last event."""
        rest = self._rest
        if (
            not rest
            and self._sse
            and chunk.find(b"\n") == len(chunk) - 2 >= 0
            and chunk[-1:] == b"\n"
            and b"\r" not in chunk
        ):
            return [chunk]  # as nearly all are: one event of one line
        searched = max(0, len(rest) - 2)
        rest += chunk
        ends = [match.end() for match in self._end.finditer(rest, searched)] if chunk else [len(rest)]
        events, start = [], 0
        for end in ends:
            if end > start:
                events.append(bytes(rest[start:end]))
            start = end
        del rest[:start]
        if len(rest) > MAX_EVENT:
            raise CallError("upstream_unreachable", "The provider sent a stream event above 64 MB", final=True)
        return events

    def data(self, event: bytes) -> bytes:
        """An event's payload. Empty for a comment."""
        if not self._sse:
            return event.strip()
        if (
            event.startswith(b"data: {")
            and event.find(b"\n") == len(event) - 2
            and b"\r" not in event
            and event[-1] == 10
        ):
            return event[6:-2]
        return b"\n".join([line[5:].lstrip() for line in event.splitlines() if line.startswith(b"data:")])
