"""One call's way through its queue: wait, dispatch and settle, once for each attempt."""

import asyncio
import math

from maitre.backends.http import NotSent
from maitre.backends.survey import Survey
from maitre.core.errors import CallError
from maitre.core.money import usd_text
from maitre.engine.attempt import Attempt
from maitre.engine.dispatch import Dispatch
from maitre.engine.purse import Purse
from maitre.engine.queue import Queue
from maitre.engine.request import Reply, Sink
from maitre.engine.retries import NOTHING, Allowance, Next
from maitre.scheduling import messages as m


class Passage:
    __slots__ = ("_allowance", "_dispatch", "_purse", "_queue", "_survey", "_ticket", "result")

    def __init__(self, dispatch: Dispatch, ticket: m.Ticket, purse: Purse, queue: Queue, survey: Survey) -> None:
        self._dispatch = dispatch
        self._ticket = ticket
        self._purse = purse
        self._queue = queue
        self._survey = survey
        self._allowance = Allowance(dispatch.choice.provider, dispatch.request.tried)
        self.result: m.Result | None = None  # of the attempt that has the slot, once it was sent

    async def run(self, sink: Sink) -> Reply:
        """However it ends, the purse is closed and one `Leave` tells the queue, so nothing stays held."""
        queue, id = self._queue, self._ticket.id
        pause: list[m.Event] = []
        entry: m.Event = m.Arrive(self._ticket)
        try:
            while True:
                self._survey.watch_facts()
                events, pause, self.result = [*pause, entry], [], None
                waited = await queue.wait(id, *events)
                if not await self._purse.hold(self._resume):  # the grant was provisional
                    entry = m.Requeue(id, delay=math.inf)
                    continue
                reply, step = await self._attempt(sink, waited)
                pause = [step.pause] if step.pause else []
                if not step.retry:
                    return reply
                entry = m.Requeue(id, self.result, alone=step.alone)
        finally:
            self._purse.close()
            queue.send(*pause, m.Leave(id, self.result))

    def _resume(self) -> None:
        self._queue.send(m.Resume(self._ticket.id))

    async def _attempt(self, sink: Sink, waited: float) -> tuple[Reply, Next]:
        queue, ticket = self._queue, self._ticket
        if swapper := queue.swapper if queue.scheduler.settings.swapping else None:
            await swapper.before(self._dispatch.choice.provider, ticket)
        if before_send := self._dispatch.request.before_send:
            await before_send()
        attempt, step, left = Attempt(streams=self._dispatch.request.body.streams), NOTHING, False
        try:
            reply = await self._dispatch.send(attempt, sink, self._survey.facts, waited)
            step = self._judge(attempt, reply)
        except CallError as error:
            queue.note("failed", ticket, status=error.status, reason=error.code)
            error.final |= self._allowance.spent
            if isinstance(error, NotSent):
                self._survey.doubt()
            raise
        except (asyncio.CancelledError, ConnectionError):
            left = True
            raise
        finally:
            charged = self._purse.settle(attempt, left=left, retried=step.retry)
            result = self.result = attempt.result(left=left)
            if swapper and result and result.answered:
                swapper.after(ticket, result.usage, queue.scheduler.estimates.input(ticket))
        if not reply.is_stream and charged.usd is not None:
            reply.headers.append(("x-maitre-cost-usd", usd_text(charged.usd)))
        if "cut_short" in charged.flags:
            reply.headers.append(("x-maitre-cut-short", "default_max_tokens"))
        return reply, step

    def _judge(self, attempt: Attempt, reply: Reply) -> Next:
        queue, step = self._queue, NOTHING
        if queue.config.rules.enabled:
            step = self._allowance.judge(attempt, pooled=bool(queue.scheduler.settings.context_pool))
        if step.pause:
            queue.note("pause", self._ticket, status=attempt.status, seconds=round(step.pause.seconds, 3))
        if step.loading:
            self._survey.doubt()
        if attempt.failed:
            error = attempt.reading.error or {}
            reason = str(error.get("code") or error.get("type") or attempt.status)[:64]
            queue.note("retry" if step.retry else "failed", self._ticket, status=attempt.status, reason=reason)
        if step.final:
            reply.headers = [pair for pair in reply.headers if pair[0] != "x-should-retry"]
            reply.headers.append(("x-should-retry", "false"))
        return step
