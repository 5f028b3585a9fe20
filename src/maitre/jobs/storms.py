"""Sending to a provider's batch API what its limits cannot take in time."""

import asyncio
import functools
import math
import secrets
import time

import msgspec

from maitre.backends.batches import ENDPOINTS, Item, Refused, batch_api
from maitre.backends.credentials import Headers
from maitre.backends.http import NotSent
from maitre.core.clock import now_ms
from maitre.core.errors import CallError
from maitre.core.ids import BATCH, new_id
from maitre.engine.admission import HookFailed
from maitre.engine.engine import Engine
from maitre.engine.request import Request
from maitre.jobs import states
from maitre.jobs.board import Board, Change, Claims, apply_changes, claim
from maitre.jobs.collector import Collector
from maitre.jobs.states import Failure
from maitre.jobs.terms import Claimed
from maitre.routing.terms import Choice
from maitre.scheduling.messages import Ticket
from maitre.store import batches
from maitre.store import jobs as sql
from maitre.store.batches import ProviderBatch
from maitre.store.jobs import Job
from maitre.store.spend import Entry
from maitre.store.sql import Connection

_MOST_ITEMS, _MOST_BYTES = 10_000, 64 * 2**20  # in one batch
_REST = 5  # seconds for a lane, after a batch of it was held back


class Storms:
    def __init__(self, engine: Engine, board: Board, collector: Collector) -> None:
        self.held: dict[str, tuple[float, str]] = {}  # by lane: until when, and why
        self._engine, self._board, self._collector = engine, board, collector

    async def batch_choice(self, request: Request) -> Choice | None:
        """Where the request would go in a batch, if it can."""
        first = (await self._engine.route(request))[0]
        provider = first.provider
        fits = request.body.route.path in ENDPOINTS.get(provider.batch or "", ())
        return first if fits and not provider.plan and (provider.has_key or not request.credentials) else None

    async def overflows(self, request: Request) -> bool:
        try:
            choice = await self.batch_choice(request)
        except CallError:
            return False  # the one path will say why
        return choice is not None and self._reach(request, choice) < 1

    async def send(self, lanes: list[str]) -> None:
        """Lanes come most urgent first, and those on one queue share what it can send."""
        self.held = {lane: held for lane, held in self.held.items() if held[0] > time.monotonic() - _REST}
        taken: dict[str, int] = {}
        for lane in lanes:
            if self.held.get(lane, (0, ""))[0] < time.monotonic():
                try:
                    await self._send_overflow(lane, taken)
                except (CallError, Refused) as error:
                    self._hold(lane, str(error))

    async def _send_overflow(self, lane: str, taken: dict[str, int]) -> None:
        database = self._engine.database
        if (first := await database.read(functools.partial(_first, lane=lane))) is None:
            return
        request = first.request(terms := first.terms)
        request.id = new_id("call")
        if (choice := await self.batch_choice(request)) is None:
            raise CallError("invalid_request", "its provider has no batch API")
        queue, reach = choice.provider.queue, 0 if terms.labels.batch == "only" else self._reach(request, choice)
        if reach == math.inf:
            return
        direct = max(0, int(reach) - taken.get(queue, 0))
        taken[queue] = taken.get(queue, 0) + await database.read(lambda db: sql.count_free(db, lane, direct))
        if not await database.read(lambda db: sql.free(db, lane, now_ms(), 1, skip=direct, lock=False)):
            return
        try:
            await self._engine.admit(request, choice, batched=True)  # spares claiming all of them in vain
        except CallError as error:
            if error.code != "admission_denied":
                raise
        id, most = BATCH + secrets.token_hex(8), min(_MOST_ITEMS, 1 + _MOST_BYTES // len(first.stored[1]))
        headers = msgspec.msgpack.encode(terms.headers)
        batch = ProviderBatch(id, choice.provider.name, terms.endpoint, headers, "preparing", now_ms())
        claims = await database.write(functools.partial(_begin, batch=batch, lane=lane, most=most, skip=direct))
        self._board.take_in(claims)
        async with self._engine.peers.fenced(request):
            bodies = await self._prepare(batch, choice, claims.runnable, lane)
            await (self._create(batch, choice, terms.headers, bodies) if bodies else self._collector.give_up(batch))

    async def _prepare(
        self, batch: ProviderBatch, choice: Choice, jobs: list[Claimed], lane: str
    ) -> list[tuple[str, bytes]]:
        """Ask the hooks and hold the money for each job. What passes is recorded before anything is sent."""
        entries: list[tuple[str, Entry]] = []
        bodies: list[tuple[str, bytes]] = []
        left_out: list[Change] = []
        size = 0

        async def prepare(claimed: Claimed) -> None:
            nonlocal size
            job, size = claimed.job, size + len(claimed.stored[1])
            try:
                if size > 2 * _MOST_BYTES:
                    raise CallError("too_large", "it goes in the next batch")
                purse = await self._engine.admit(claimed.request(claimed.terms), choice, batched=True)
                if not await purse.hold(lambda: None):
                    purse.close()
                    raise CallError("budget_exhausted", "other calls' holds fill its budget")
                entries.append((job.id, purse.hand_over()))
                bodies.append((job.call, purse.dispatch.data))
            except CallError as error:
                self._hold(lane, str(error))
                left_out.append(Change(job.id, functools.partial(_leave_out, error=error), job.call))

        for start in range(0, len(jobs), 200):
            await asyncio.gather(*map(prepare, jobs[start : start + 200]))

        def record(db: Connection) -> None:
            apply_changes(db, left_out)
            batches.add_items(db, batch.id, entries)
            batches.save(db, batch)

        batch.status, batch.at = "submitting", now_ms()
        await self._engine.database.write(record)
        return bodies

    async def _create(
        self, batch: ProviderBatch, choice: Choice, headers: Headers, bodies: list[tuple[str, bytes]]
    ) -> None:
        """If it is not known whether this worked, the collector looks for the batch before it is ever sent again."""
        api = batch_api(self._engine.backends.http, choice.provider, headers)
        try:
            batch.remote = await api.create(batch.id, batch.endpoint, bodies)
        except NotSent:
            await self._collector.give_up(batch)
            raise
        except Refused as error:
            if error.status < 500:
                await self._collector.give_up(batch, Item("", error.status, error.body))
            raise
        batch.status = "submitted"
        await self._engine.database.write(lambda db: batches.save(db, batch))

    def _reach(self, request: Request, choice: Choice) -> float:
        queue, cap = self._engine.site.queue_of(choice.provider), request.body.output_cap
        ticket = Ticket("", model=choice.model, size=len(request.body.data), max_output=cap)
        return queue.scheduler.reach(ticket, queue.config.rules.storm_horizon, queue.now())

    def _hold(self, lane: str, why: str) -> None:
        self.held[lane] = time.monotonic() + _REST, why


def _first(db: Connection, lane: str) -> Claimed | None:
    jobs = sql.free(db, lane, now_ms(), 1, lock=False)
    return Claimed(jobs[0], sql.requests(db, [jobs[0].id])[jobs[0].id]) if jobs else None


def _begin(db: Connection, batch: ProviderBatch, lane: str, most: int, skip: int) -> Claims:
    def take(job: Job) -> None:
        states.move(job, "queued_batch")
        job.owner, job.call, job.provider = batch.id, f"{batch.id}-{next(numbers)}", batch.provider

    numbers = iter(range(most))
    batches.save(db, batch)
    return claim(db, sql.free(db, lane, now_ms(), most, skip=skip, lock=True), take)


def _leave_out(job: Job, error: CallError) -> None:
    states.put_back(job, str(error))
    if error.code == "admission_denied" and not isinstance(error, HookFailed):
        states.fail(job, Failure.of(error), again=False)
