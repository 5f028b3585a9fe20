"""The one path: route, identify, admit, wait, dispatch, settle."""

import asyncio
from typing import Any, Self

from maitre.backends.http import Http
from maitre.config.resolve import Config
from maitre.core.errors import CallError
from maitre.core.home import Home
from maitre.engine.admission import Admission
from maitre.engine.alerts import Alerts
from maitre.engine.attempt import Attempt
from maitre.engine.dispatch import Dispatch
from maitre.engine.identify import Identifier
from maitre.engine.passage import Passage
from maitre.engine.purse import Purse
from maitre.engine.request import Reply, Request, Sink
from maitre.engine.site import Site
from maitre.engine.sources import Sources
from maitre.routing.router import Choice
from maitre.scheduling import messages as m
from maitre.spend.treasury import Treasury
from maitre.store.caches import read_caches, write_caches
from maitre.store.events import EventLog
from maitre.store.spend import holders


class Engine:
    def __init__(self, home: Home, config: Config) -> None:
        self._home = home
        self.events = EventLog()
        self.treasury = Treasury(home.spend_db, config.file, lambda alert: self._alerts.budget(alert))
        self._http = Http()
        self._alerts = Alerts(self._http, self.events)
        self._sources = Sources(self.treasury.ledger)
        self.site = Site(config, read_caches(home), self._http, self.events)
        self.identifier = Identifier()
        self.closing = False
        self.configure(config)

    async def __aenter__(self) -> Self:
        ledger = self.treasury.ledger
        await ledger.commit(dead=await ledger.database.read(holders))
        await self._sources.collect()  # what was spent elsewhere counts from the first call
        self._collecting = asyncio.create_task(self._sources.follow())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._collecting.cancel()
        self.site.close()
        await self.treasury.ledger.close()
        await self._alerts.close()
        write_caches(self._home, self.site.caches)
        self.events.flush()
        self._http.close()

    def configure(self, config: Config) -> None:
        self.events.flush()
        self.events.path = config.log_file
        self._alerts.webhook = config.file.alerts.webhook
        self._admission = Admission(config)
        self._sources.configure(config)
        self.treasury.configure(config.file)
        self.site.configure(config)

    async def run(self, request: Request, sink: Sink) -> Reply:
        """Take one call from its arrival to its reply. Cancelling it leaves nothing held."""
        choice = await self._route(request)
        dispatch = Dispatch(self._http, request, choice)
        if not request.body.route.queued:
            return await dispatch.send(Attempt(streams=False), sink, None, 0)
        provider = choice.provider
        queue, survey = self.site.queues[provider.queue], self.site.surveys[provider.name]
        ticket = self.identifier.ticket(request, choice, queue.scheduler.settings)
        purse = Purse(self.treasury, dispatch, ticket, await self.treasury.prices.find(provider, choice.model or ""))
        await self._admission.admit(purse)
        passage = Passage(dispatch, ticket, purse, queue, survey)
        try:
            return await passage.run(sink)
        finally:
            if passage.result:
                self.identifier.served(ticket)

    async def _route(self, request: Request) -> Choice:
        body = request.body
        if request.labels.batch == "only":
            raise CallError("invalid_request", "No provider has a batch API; remove the label batch=only")
        if body.route.queued or body.fields.model:
            choice = await self.site.route(body.route.dialect, body.fields.model, request.labels)
        else:
            choice = await self.site.route_free(body.route, request.labels)
        if self.closing:
            raise CallError("shutting_down", "maitre is shutting down; send the call again when it is back")
        if self.site.config.salvaged and not choice.provider.self_hosted:
            message = f"Metered providers are refused until the config is fixed: {self.site.config.salvaged}"
            raise CallError("admission_denied", message)
        return choice

    def end_run(self, run: str) -> None:
        """Its command has ended, so none of its sessions will come back."""
        for queue in self.site.every_queue():
            leases = queue.scheduler.slots.leases.values()
            queue.send(*[m.Release(lease.key) for lease in leases if lease.ticket.run == run and not lease.holder])

    def broadcast(self, event: m.Event) -> None:
        for queue in self.site.every_queue():
            queue.send(event)

    def status(self, caller: str | None) -> list[dict[str, Any]]:
        return [queue.status(caller) for queue in self.site.every_queue()]

    def problems(self) -> list[str]:
        """Whatever is wrong right now that an operator can put right."""
        stores = (self.treasury.ledger.failure, self.events.problem)
        extensions = (*self._admission.failures.values(), *self._sources.failures.values())
        return [*self.site.problems(), *map(str, filter(None, stores)), *extensions]

    def drain(self) -> None:
        """Refuse waiters and newcomers. Running calls go on."""
        self.closing = True
        self.broadcast(m.Close())
