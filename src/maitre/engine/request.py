"""What enters the one path, and what comes out of it."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from msgspec import Struct

from maitre.backends.credentials import Headers
from maitre.core.labels import INTERACTIVE, Labels
from maitre.dialects.requests import Body


class Request(Struct, gc=False):
    id: str
    body: Body
    labels: Labels
    headers: Headers  # to forward
    credentials: Headers  # the client's own provider key
    query: str = ""
    most_urgent: int = INTERACTIVE  # that its key allows
    run: str | None = None  # the `maitre run` that it comes from
    tried: int = 0  # times that the client has sent it before
    before_send: Callable[[], Awaitable[None]] | None = None  # the last step before each attempt


class Reply(Struct, gc=False):
    """A whole reply, or the end of one whose start went to the sink."""

    status: int
    headers: Headers
    body: bytes
    is_stream: bool = False
    refused: bool = False  # it is an error, with no output before it


class Sink(Protocol):
    """Where a stream goes while it runs."""

    async def send(self, headers: Headers, data: bytes) -> None:
        """Pass on some content. Only the first call's headers count."""
