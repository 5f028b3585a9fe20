"""Where plain calls meet jobs: some become a job that their client awaits, and with `record_calls` all leave a row."""

import asyncio
import contextlib
import logging

import msgspec

from maitre.core.clock import now_ms
from maitre.core.errors import CallError
from maitre.core.money import usd_text
from maitre.dialects.errors import describe, error_body
from maitre.engine.dispatch import served
from maitre.engine.request import Reply, Request, Sink
from maitre.jobs import states
from maitre.jobs.office import Office
from maitre.jobs.run import judge_reply
from maitre.jobs.states import Failure
from maitre.jobs.terms import Order
from maitre.routing.terms import USER_TIER
from maitre.store import jobs as sql
from maitre.store.database import GroupCommit, insist
from maitre.store.jobs import Job
from maitre.store.spend import Entry
from maitre.store.sql import Connection, StoreError

log = logging.getLogger("maitre")


class Calls:
    def __init__(self, office: Office) -> None:
        self._office, self._engine = office, office.engine
        self._records = GroupCommit(office.engine.database, _add)

    async def run(self, request: Request, sink: Sink) -> Reply:
        labels, body = request.labels, request.body
        if (labels.batch != "never" or body.fields.model == USER_TIER) and body.route.queued:
            must = labels.batch == "only" or body.fields.model == USER_TIER
            if must and body.streams:
                raise CallError("invalid_request", "A call for a batch API or for a person cannot be streamed")
            if must or (not body.streams and await self._office.storms.overflows(request)):
                return await self._await_job(request)
        if not (self._engine.site.config.file.server.record_calls and body.route.queued):
            return await self._engine.run(request, sink)
        job = Job(
            Order(request).job().id, labels.caller, "", None, body.fields.model or "", now_ms(), 1, call=request.id
        )
        try:
            reply = await self._engine.run(request, sink)
            states.move(job, "in_flight")
            if reply.refused or reply.entry is None:
                states.fail(job, judge_reply(reply.status, {}, reply.body)[0], again=False)
            else:
                states.finish(job, reply.entry)
            return reply
        except CallError as error:
            states.fail(job, Failure.of(error), again=False)
            raise
        finally:
            if not job.finished:
                states.move(job, "cancelled")
            states.collect(job, self._engine.site.config.file.server.keep_jobs)
            self._records.add(job).add_done_callback(_report)

    async def _await_job(self, request: Request) -> Reply:
        """A client that leaves cancels the job, unless it is already in a batch. Its key finds it again."""
        office = self._office
        [job] = await office.submit([Order(request)], strict=True)
        try:
            if request.key and job.status in ("cancelled", "failed"):
                await office.retry([job.id], None, admin=True)
            while not (job := await insist(lambda: office.board.get(job.id, None, 60))).finished:
                if self._engine.closing:
                    raise CallError(
                        "shutting_down", f"maitre is shutting down. The call goes on as {job.id}", final=True
                    )
        except asyncio.CancelledError:
            with contextlib.suppress(StoreError):
                await office.cancel([job.id], None, running=False)
            raise
        [shown] = await office.show([job], results=True)
        headers = [("content-type", "application/json"), ("x-maitre-job", job.id)]
        if job.status != "done":
            failure = (
                msgspec.json.decode(job.error, type=Failure)
                if job.error
                else Failure(409, "cancelled", "It was cancelled")
            )
            status = failure.status if failure.status >= 400 else 502
            error = error_body(request.body.route.dialect, describe(status, failure.code, failure.message))
            return Reply(status, [*headers, ("x-should-retry", "false")], error, refused=True)
        headers += served(job.provider, job.model, "job")
        if job.usd is not None:
            headers.append(("x-maitre-cost-usd", usd_text(job.usd)))
        paid = Entry("", 0, 0, "", job.caller, "", job.provider, job.model, call=request.id, usd=job.usd)
        return Reply(200, headers, bytes(shown["result"]), entry=paid)


def _add(db: Connection, jobs: list[Job]) -> list[None]:
    sql.add(db, jobs, [])
    return [None] * len(jobs)


def _report(recorded: asyncio.Future[None]) -> None:
    if error := recorded.exception():
        log.warning("A call was not recorded: %s", error)
