"""Calls with an `Idempotency-Key`: a repeat joins the running call, or gets its stored reply."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec import structs

from maitre.backends.credentials import Headers
from maitre.backends.http import MAX_REPLY, NotSent
from maitre.core.clock import now_ms
from maitre.core.errors import CallError
from maitre.engine.bill import GAVE_UP
from maitre.engine.request import Reply, Request, Sink
from maitre.store import repeats as sql
from maitre.store.database import Database
from maitre.store.sql import Connection, StoreError

RUNS_ON_FOR = 60  # seconds after its last client has left
LARGEST_STORED = 8 * 2**20
_PRUNE_EVERY = 60

log = logging.getLogger("maitre")


class Work(Protocol):
    """What keeps the process from stopping."""

    def begin_work(self) -> None: ...

    def end_work(self) -> None: ...


class _Flight:
    """One running call. It is the call's sink, and each client follows it from the start at its own pace."""

    task: asyncio.Task[None]

    def __init__(self, call: str, fingerprint: bytes) -> None:
        self.call = call
        self.fingerprint = fingerprint
        self.sent = False
        self.chunks: list[bytes] = []
        self.outcome: Reply | CallError | None = None
        self.followers = 0
        self.abandoned: asyncio.TimerHandle | None = None
        self._headers: Headers = []
        self._size = 0
        self._news = asyncio.Event()

    async def send(self, headers: Headers, data: bytes) -> None:
        self._headers, self._size = headers, self._size + len(data)
        if self._size > MAX_REPLY:
            raise CallError("upstream_unreachable", "A stream with an Idempotency-Key is at most 256 MB", final=True)
        self.chunks.append(data)
        self._announce()

    def end(self, outcome: Reply | CallError) -> None:
        self.outcome = self.outcome or outcome
        self._announce()

    async def follow(self, call: str, sink: Sink) -> Reply:
        def stamped(headers: Headers) -> Headers:
            return [*headers, ("x-maitre-repeat-of", self.call)] if call != self.call else list(headers)

        given = 0
        while given < len(self.chunks) or self.outcome is None:
            if fresh := self.chunks[given:]:
                given += len(fresh)
                await sink.send(stamped(self._headers), b"".join(fresh))
            else:
                await self._news.wait()
        if isinstance(self.outcome, CallError):
            raise self.outcome
        return structs.replace(self.outcome, headers=stamped(self.outcome.headers))

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()


class Repeats:
    def __init__(self, path: Path, run: Callable[[Request, Sink], Awaitable[Reply]], work: Work) -> None:
        self._database = Database(path)
        self._run = run
        self._work = work
        self._flights: dict[sql.Key, _Flight] = {}
        self._kept = 0  # bytes since the last pruning

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        pruning = asyncio.create_task(self._keep_pruning())
        try:
            yield
        finally:
            tasks = [pruning, *(flight.task for flight in self._flights.values())]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self._database.close()

    async def run(self, request: Request, name: str, sink: Sink) -> Reply:
        key, body = (request.labels.caller, name), request.body
        fingerprint = hashlib.sha256(f"{body.route.path}\n".encode() + body.data).digest()
        while (flight := self._flights.get(key)) and (flight.task.cancelling() or flight.outcome):
            await asyncio.wait([flight.task])  # it is on its way out, and what it leaves on disk decides
        if flight is None:
            flight = self._flights[key] = _Flight(request.id, fingerprint)
            flight.task = asyncio.create_task(self._fly(key, flight, request))
            flight.task.add_done_callback(lambda _: self._land(key))
            self._work.begin_work()
        elif flight.fingerprint != fingerprint:
            raise _mismatch()
        flight.followers += 1
        if flight.abandoned:
            flight.abandoned.cancel()
        try:
            return await flight.follow(request.id, sink)
        finally:
            flight.followers -= 1
            if not flight.followers and flight.outcome is None:
                delay = RUNS_ON_FOR if flight.sent else 0
                flight.abandoned = asyncio.get_running_loop().call_later(delay, flight.task.cancel)

    def find(self, caller: str, name: str) -> tuple[str, bool]:
        """The id of the call in hand that has this key, and whether it was sent."""
        flight = self._in_hand(caller, name)
        return flight.call, flight.sent

    def cut(self, caller: str, name: str) -> str:
        """Stop the call that has this key, and return its id."""
        flight = self._in_hand(caller, name)
        if flight.outcome is None:
            flight.task.cancel()
        return flight.call

    def _in_hand(self, caller: str, name: str) -> _Flight:
        if (flight := self._flights.get((caller, name))) is None:
            raise CallError("not_found", "No call with this Idempotency-Key is waiting or running")
        return flight

    async def _fly(self, key: sql.Key, flight: _Flight, request: Request) -> None:
        marking: asyncio.Future[None] | None = None

        async def before_send() -> None:
            nonlocal marking
            marking = marking or self._database.write(
                lambda db: sql.mark(db, key, flight.fingerprint, request.id, now_ms())
            )
            await asyncio.shield(marking)
            flight.sent = True

        ran = False
        try:
            if earlier := await self._database.read(lambda db: sql.find(db, key)):
                flight.call = earlier.call
                flight.end(_recall(earlier, flight.fingerprint))
                return
            reply = await self._run(structs.replace(request, before_send=before_send), flight)
            if ran := reply.status in GAVE_UP or bool(flight.chunks) or not reply.refused:
                flight.end(reply)
                await self._keep(key, structs.replace(reply, body=b"".join([*flight.chunks, reply.body])))
            outcome: Reply | CallError = reply
        except CallError as error:
            ran, outcome = flight.sent and error.code.startswith("upstream_") and not isinstance(error, NotSent), error
        except asyncio.CancelledError:
            ran = flight.sent
            raise
        finally:
            if marking and not ran:  # before its client hears, so that it can send the same key again at once
                await asyncio.shield(self._write(lambda db: sql.forget(db, key)))
        flight.end(outcome)

    def _land(self, key: sql.Key) -> None:
        flight = self._flights.pop(key)
        flight.end(CallError("outcome_unknown", "The call ended with no answer, and may have run", final=True))
        if flight.abandoned:
            flight.abandoned.cancel()
        self._work.end_work()

    async def _keep(self, key: sql.Key, reply: Reply) -> None:
        if len(reply.body) <= LARGEST_STORED:
            await self._write(lambda db: sql.keep(db, key, msgspec.msgpack.encode(reply), now_ms()))
            self._kept += len(reply.body)
            if self._kept > LARGEST_STORED:
                await self._prune()

    async def _keep_pruning(self) -> None:
        while True:
            await self._prune()
            await asyncio.sleep(_PRUNE_EVERY)

    async def _prune(self) -> None:
        self._kept = 0
        await self._write(lambda db: sql.prune(db, now_ms()))

    async def _write(self, work: Callable[[Connection], None]) -> None:
        """If this fails, a repeat is told that the outcome is unknown, which is safe."""
        try:
            await self._database.write(work)
        except StoreError as error:
            log.warning("%s", error)


def _recall(earlier: sql.Sent, fingerprint: bytes) -> Reply | CallError:
    if earlier.fingerprint != fingerprint:
        return _mismatch()
    if earlier.reply is None:
        message = (
            f"A call with this Idempotency-Key was sent ({earlier.call}) and may have run, but maitre has no reply "
            "to it. To run it again, use a new key"
        )
        return CallError("outcome_unknown", message, final=True)
    return msgspec.msgpack.decode(earlier.reply, type=Reply)


def _mismatch() -> CallError:
    return CallError(
        "idempotency_mismatch", "This Idempotency-Key was used with another request; use a new key", final=True
    )
