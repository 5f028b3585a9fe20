"""The front door: every HTTP request is checked here, then proxied or handed to the control API."""

from aiohttp import web

from maitre.backends.http import VIA
from maitre.core.errors import CallError
from maitre.core.ids import new_id
from maitre.core.labels import MAX_LENGTH, split_path
from maitre.core.lease import RUN_PREFIX
from maitre.dialects.requests import Body
from maitre.dialects.routes import ROUTES, Route, dialect_of
from maitre.engine.engine import Engine
from maitre.engine.repeats import Repeats
from maitre.engine.request import Request
from maitre.server.control import Control
from maitre.server.intake import Bodies, sort_headers
from maitre.server.lifetime import Lifetime
from maitre.server.models import models_response
from maitre.server.outlet import Outlet, error_response
from maitre.server.trust import Identity, Trust


class Gateway:
    def __init__(self, engine: Engine, repeats: Repeats, trust: Trust, control: Control, lifetime: Lifetime) -> None:
        self._engine = engine
        self._repeats = repeats
        self._trust = trust
        self._control = control
        self._bodies = Bodies()
        self._lifetime = lifetime
        control.add("GET /maitre/calls/(.+)", self._place)
        control.add("DELETE /maitre/calls/(.+)", self._cut)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.rel_url.raw_path
        try:
            self._trust.check_page(request.headers)
            if VIA in request.headers.getall("via", ()):
                raise CallError(
                    "invalid_request", "A provider's base_url is this gateway itself; name the model server"
                )
            in_path, path = split_path(path)
            if path in ("/", "/maitre/health") and request.method in ("GET", "HEAD"):
                return self._control.health()
            identity = self._trust.identify(request.headers, in_path.pop("key", None))
            route = ROUTES.get(path)
            if route and route.method == request.method:
                return await self._proxy(request, route, in_path, identity)
            if request.method == "GET" and (path + "/").startswith("/v1/models/"):
                _, _, credentials = sort_headers(request, in_path, identity, self._trust)
                return await models_response(self._engine.site, path.removeprefix("/v1/models"), credentials)
            return await self._control.handle(request, path, identity)
        except CallError as error:
            return error_response(error, "anthropic" if "anthropic-version" in request.headers else dialect_of(path))

    async def _place(self, request: web.BaseRequest, identity: Identity, key: str) -> object:
        call, sent = self._repeats.find(_caller(request, identity), key)
        position = next(filter(None, (queue.position(call) for queue in self._engine.site.every_queue())), None)
        return {"call": call, "state": "running" if sent and not position else "queued", "position": position}

    async def _cut(self, request: web.BaseRequest, identity: Identity, key: str) -> object:
        return {"call": self._repeats.cut(_caller(request, identity), key)}

    async def _proxy(
        self, request: web.BaseRequest, route: Route, in_path: dict[str, str], identity: Identity
    ) -> web.StreamResponse:
        limits = self._engine.site.config.file.server
        labels, headers, credentials = sort_headers(request, in_path, identity, self._trust)
        tried = request.headers.get("x-stainless-retry-count", "")
        call, data = new_id("call"), await self._bodies.read(request, limits)
        outlet = Outlet(request, route, call, limits.client_timeout)
        run = in_path["parent"] if in_path.get("parent", "").startswith(RUN_PREFIX) else None
        if run is None:
            self._lifetime.stay()
        self._lifetime.begin_work()
        try:
            try:
                body = Body(route, data)
                if body.streams:
                    outlet.keep_alive()
                query = request.rel_url.raw_query_string
                earlier = int(tried) if len(tried) == 1 and tried in "123456789" else 0
                asked = Request(call, body, labels, headers, credentials, query, identity.most_urgent, run, earlier)
                if route.queued and (key := request.headers.get("idempotency-key")):
                    if len(key) > MAX_LENGTH:
                        raise CallError("invalid_request", f"An Idempotency-Key has at most {MAX_LENGTH} characters")
                    return await outlet.finish(await self._repeats.run(asked, key, outlet))
                return await outlet.finish(await self._engine.run(asked, outlet))
            except CallError as error:
                return await outlet.fail(error)
        except ConnectionError:
            return outlet.abandon()
        finally:
            outlet.stop_keeping()
            self._bodies.release(data)
            self._lifetime.end_work()


def _caller(request: web.BaseRequest, identity: Identity) -> str:
    return identity.caller or request.query.get("caller") or "anonymous"
