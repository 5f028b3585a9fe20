"""Cancelling a call by its id, whether it waits or runs."""

import asyncio
from typing import Any

from aiohttp import web

from maitre.core.errors import CallError
from maitre.core.ids import life, owner_of
from maitre.core.labels import parse_name
from maitre.engine.flight import Flight
from maitre.engine.request import Reply, Request, Sink
from maitre.jobs.calls import Calls
from maitre.jobs.office import Office
from maitre.server.control import checked
from maitre.server.trust import Identity
from maitre.store import jobs as sql


class Cancellable:
    def __init__(self, office: Office) -> None:
        self._office = office
        self._run = Calls(office).run
        self._calls: dict[str, tuple[str, asyncio.Task[Any]]] = {}  # by id: its caller, and what runs it

    async def run(self, request: Request, sink: Sink) -> Reply:
        task = asyncio.current_task()
        assert task
        self._calls[request.id] = request.labels.caller, task
        try:
            return await self._run(request, sink)
        except asyncio.CancelledError:
            if request.id not in self._calls:
                error = CallError("cancelled", f"The call was cancelled in maitre ({request.id})", final=True)
                if isinstance(sink, Flight):  # it still ends as cut, so that its key does not run it a second time
                    sink.end(error)
                elif not task.uncancel():  # else its client has left as well
                    raise error from None
            raise
        finally:
            self._calls.pop(request.id, None)

    async def cancel(self, _: web.BaseRequest, identity: Identity, id: str) -> object:
        if (call := self._calls.get(checked(parse_name, id))) and identity.scope in (None, call[0]):
            del self._calls[id]
            call[1].cancel()
            return {"call": id, "job": None}
        engine, owner = self._office.engine, owner_of(id)
        for job in (await engine.database.read(lambda db: sql.get(db, sql.owned(db, [owner])))).values():
            if job.call == id and identity.scope in (None, job.caller):
                await self._office.cancel([job.id], identity.scope)
                return {"call": id, "job": job.id}
        if owner != life() and owner in await engine.peers.alive():
            raise CallError("not_found", f"{id} came in at another gateway, and can be cancelled only there")
        raise CallError("not_found", f"No call {id!r} is waiting or running")
