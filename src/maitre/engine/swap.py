"""Saving the outgoing session's cache and restoring the incoming one's, on a one-slot llama.cpp."""

import asyncio
import logging
from collections.abc import Callable

from msgspec import Struct

from maitre.backends.http import Http
from maitre.core.errors import CallError
from maitre.core.provider import Provider
from maitre.core.recent import Recent
from maitre.core.usage import Usage
from maitre.scheduling.messages import Ticket

FILES = 16  # the server cannot delete them, so their names come from a fixed set
_WORTH_SAVING = 256  # tokens
_MOST_FAILURES = 3
_MOST_UNCLAIMED = 8
_PATIENCE = 60

log = logging.getLogger("maitre")


class _Cache(Struct):
    session: str
    tokens: int
    file: int = 0


class Swapper:
    def __init__(self, http: Http, on_stop: Callable[[], None]) -> None:
        self.stopped = False
        self._http = http
        self._on_stop = on_stop
        self._saved: Recent[str, _Cache] = Recent(FILES)
        self._loaded: _Cache | None = None  # what the slot holds, if it is worth saving
        self._restored: _Cache | None = None  # for the running call
        self._failures = 0
        self._unclaimed = 0  # unlabelled first calls since one was last continued
        self._known: Recent[str, bool] = Recent(1000)
        self._swapping: asyncio.Task[None] | None = None

    async def before(self, provider: Provider, ticket: Ticket) -> None:
        """Make the slot ready for a call. A swap that has begun finishes even if its client leaves."""
        if self._swapping and not self._swapping.done():
            await asyncio.shield(self._swapping)
        self._restored = None
        if self._loaded is None or self._loaded.session != ticket.session:
            self._swapping = asyncio.create_task(self._swap(provider, ticket.session))
            await asyncio.shield(self._swapping)

    def after(self, ticket: Ticket, usage: Usage | None, tokens: int) -> None:
        """Take in an answered call, whose prompt had about this many tokens."""
        tokens = usage.input if usage else tokens
        if self._restored and usage and usage.cache_read is not None:
            if usage.cache_read * 2 >= min(self._restored.tokens, tokens):
                self._failures = 0
            else:
                self._fail("restoring brings no cached tokens back")
        self._loaded = None
        if ticket.session and tokens >= _WORTH_SAVING:
            first = ticket.recognised and not self._known.get(ticket.session)
            self._known[ticket.session] = True
            self._unclaimed = self._unclaimed + 1 if first else 0 if ticket.recognised else self._unclaimed
            if not first or self._unclaimed <= _MOST_UNCLAIMED:  # one-off calls would push sessions out
                self._loaded = _Cache(ticket.session, tokens)

    async def _swap(self, provider: Provider, incoming: str | None) -> None:
        outgoing, self._loaded = self._loaded, None
        if wanted := self._saved.get(incoming or ""):
            self._saved[wanted.session] = wanted  # so that the save does not take its file
        if outgoing:
            earlier = self._saved.get(outgoing.session)
            outgoing.file = earlier.file if earlier else len(self._saved)
            if dropped := self._saved.put(outgoing.session, outgoing):
                outgoing.file = dropped[1].file
            if not await self._act(provider, "save", outgoing):
                outgoing.tokens = 0
        if wanted and wanted.tokens and await self._act(provider, "restore", wanted):
            self._loaded = self._restored = wanted

    async def _act(self, provider: Provider, action: str, cache: _Cache) -> bool:
        try:
            async with asyncio.timeout(_PATIENCE):
                body = {"filename": f"maitre-{cache.file}.bin"}
                status, _ = await self._http.ask(provider, f"/slots/0?action={action}", body)
        except TimeoutError:
            self._fail(f"a {action} takes over {_PATIENCE} s")
            return False
        except CallError:
            return False  # the call itself will find out what is wrong with the server
        if status not in (200, 503):
            self._fail(f"the server answers {status} to a {action}")
        return status == 200

    def _fail(self, reason: str) -> None:
        self._failures += 1
        if self._failures >= _MOST_FAILURES and not self.stopped:
            log.warning("Swapping caches has stopped, as %s. Sessions are kept warm by leases instead", reason)
            self.stopped = True
            self._on_stop()
