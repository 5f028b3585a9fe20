"""The one path: route, identify, wait, dispatch, settle."""

from typing import Any, Self

from maitre.backends.http import Http
from maitre.config.resolve import Config
from maitre.core.errors import CallError
from maitre.core.home import Home
from maitre.engine.attempt import Attempt
from maitre.engine.dispatch import Dispatch
from maitre.engine.identify import Identifier
from maitre.engine.passage import Passage
from maitre.engine.request import Reply, Request, Sink
from maitre.engine.site import Site
from maitre.scheduling import messages as m
from maitre.store.caches import read_caches, write_caches
from maitre.store.events import EventLog


class Engine:
    def __init__(self, home: Home, config: Config) -> None:
        self._home = home
        self.http = Http()
        self.events = EventLog()
        self.site = Site(config, read_caches(home), self.http, self.events)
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
        if self.site.config.salvaged and not choice.provider.self_hosted:
            message = f"Metered providers are refused until the config is fixed: {self.site.config.salvaged}"
            raise CallError("admission_denied", message)
        dispatch = Dispatch(self.http, request, choice)
        if not body.route.queued:
            return await dispatch.send(Attempt(), sink, None, 0)
        queue = self.site.queues[choice.provider.queue]
        ticket = self.identifier.ticket(request, choice, warm=queue.scheduler.settings.warm)
        return await Passage(dispatch, ticket, queue, self.site.surveys[choice.provider.name]).run(sink)

    def broadcast(self, event: m.Event) -> None:
        for queue in self.site.every_queue():
            queue.send(event)

    def status(self, caller: str | None) -> list[dict[str, Any]]:
        return [queue.status(caller) for queue in self.site.every_queue()]

    def drain(self) -> None:
        """Refuse waiters and newcomers. Running calls go on."""
        self.closing = True
        self.broadcast(m.Close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.site.close()
        write_caches(self._home, self.site.caches)
        self.events.flush()
        await self.http.close()
