"""The one path: identify, route, wait, dispatch, settle."""

import asyncio
from typing import Any
from urllib.parse import quote

from maitre.backends.credentials import Headers, key_headers
from maitre.backends.http import Http, NotSent
from maitre.config.resolve import Config
from maitre.core.errors import CallError
from maitre.core.provider import Provider
from maitre.dialects.requests import Body
from maitre.engine.attempt import Attempt
from maitre.engine.identify import Identifier
from maitre.engine.queue import Queue
from maitre.engine.request import Reply, Request, Sink
from maitre.engine.retries import Next, judge
from maitre.engine.site import Site
from maitre.routing.router import Choice
from maitre.scheduling import messages as m
from maitre.store.events import EventLog

_HEADER_SAFE = "".join(map(chr, range(32, 127))).replace("%", "")


class Engine:
    def __init__(self, config: Config) -> None:
        self.http = Http()
        self.events = EventLog()
        self.site = Site(config, self.http, self.events)
        self.identifier = Identifier()
        self.closing = False
        self.events.path = config.log_file

    def configure(self, config: Config) -> None:
        self.events.flush()
        self.events.path = config.log_file
        self.site.configure(config)

    async def run(self, request: Request, sink: Sink) -> Reply:
        """Take one call from its arrival to its reply. Cancelling it leaves nothing held."""
        body = request.body
        if request.labels.batch == "only":
            raise CallError("invalid_request", "No provider has a batch API; remove the label batch=only")
        if body.route.queued or body.fields.model:
            choice = await self.site.route(body.route.dialect, body.fields.model, request.labels)
        else:
            choice = await self.site.route_free(body.route, request.labels)
        if self.closing:
            raise CallError("shutting_down", "maitre is shutting down; send the call again when it is back")
        own = request.credentials if choice.selected else []
        headers = request.headers + key_headers(choice.provider, body.route.dialect, own)
        if body.route.queued:
            return await self._run_queued(request, choice, headers, sink)
        return await self._try(Attempt(), request, choice, headers, sink, 0)

    async def _run_queued(self, request: Request, choice: Choice, headers: Headers, sink: Sink) -> Reply:
        provider = choice.provider
        queue, survey = self.site.queues[provider.queue], self.site.surveys[provider.name]
        ticket = self.identifier.ticket(request, choice, warm=queue.scheduler.settings.warm)
        used, alone = request.tried, False
        events: list[m.Event] = [m.Arrive(ticket)]
        attempt, left = None, False
        try:
            while True:
                survey.watch_facts()
                sending, events, attempt = events, [], None
                waited = await queue.wait(ticket.id, *sending)
                attempt = Attempt()
                reply = await self._try(attempt, request, choice, headers, sink, waited)
                step = self._judge(attempt, used + 1, provider, queue, alone=alone)
                used, alone = used + step.counts, alone or step.alone
                if step.pause is not None:
                    queue.note("pause", ticket, reason=str(attempt.status), seconds=round(step.pause, 3))
                    events.append(m.Pause(step.pause))
                if not step.retry:
                    break
                if not step.counts:
                    survey.doubt()
                queue.note("retry", ticket, reason=str(attempt.status))
                events.append(m.Requeue(ticket.id, attempt.result(), alone=step.alone))
            if attempt.failed:
                error = attempt.reading.error or {}
                code = error.get("code") or error.get("type")
                queue.note("failed", ticket, status=attempt.status, reason=str(code or attempt.status)[:64])
            if step.final:
                reply.headers = [pair for pair in reply.headers if pair[0].lower() != "x-should-retry"]
                reply.headers.append(("x-should-retry", "false"))
            return reply
        except CallError as error:
            if attempt:
                queue.note("failed", ticket, status=error.status, reason=error.code)
                error.final |= used + 1 >= provider.max_attempts
            if isinstance(error, NotSent):
                survey.doubt()
            raise
        except (asyncio.CancelledError, ConnectionError):
            left = True
            raise
        finally:
            queue.send(*events, m.Leave(ticket.id, attempt.result(left=left) if attempt else None))

    async def _try(
        self, attempt: Attempt, request: Request, choice: Choice, headers: Headers, sink: Sink, waited: float
    ) -> Reply:
        provider, body, route = choice.provider, request.body, request.body.route
        changes = _changes(body, choice)
        stamps = [
            ("x-maitre-waited-ms", str(round(waited * 1000))),
            ("x-maitre-provider", _header_text(provider.name)),
            ("x-maitre-model", _header_text(choice.model or "")),
            ("x-maitre-route", choice.reason),
        ]
        exchange = self.http.exchange(provider, route.method, route.path, request.query, headers, body.edited(changes))
        return await attempt.run(exchange, sink, stamps, hide_usage="stream_options" in changes)

    def _judge(self, attempt: Attempt, used: int, provider: Provider, queue: Queue, *, alone: bool) -> Next:
        if not queue.config.rules.enabled:
            return Next()
        pooled = bool(queue.scheduler.settings.context_pool) and not alone
        return judge(attempt, used, provider.max_attempts, self_hosted=provider.self_hosted, pooled=pooled)

    def broadcast(self, event: m.Event) -> None:
        for queue in self.site.every_queue():
            queue.send(event)

    def status(self, caller: str | None) -> list[dict[str, Any]]:
        return [queue.status(caller) for queue in self.site.every_queue()]

    def drain(self) -> None:
        """Refuse waiters and newcomers. Running calls go on."""
        self.closing = True
        self.broadcast(m.Close())

    async def close(self) -> None:
        self.site.close()
        self.events.flush()
        await self.http.close()


def _changes(body: Body, choice: Choice) -> dict[str, object]:
    """The only edits that maitre makes to a request."""
    changes: dict[str, object] = {}
    if choice.model != body.fields.model:
        changes["model"] = choice.model
    if body.lacks_usage and choice.provider.stream_usage:
        changes["stream_options"] = {**(body.fields.stream_options or {}), "include_usage": True}
    return changes


def _header_text(text: str) -> str:
    return text if text.isascii() and text.isprintable() else quote(text, _HEADER_SAFE)
