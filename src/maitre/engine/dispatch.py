"""A request as it goes to one provider: its headers, and the few edits that maitre makes to its body."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from urllib.parse import quote

from maitre.backends.agent import AgentRun, Door, program_of
from maitre.backends.credentials import Headers, key_headers
from maitre.backends.http import Http
from maitre.backends.survey import Facts
from maitre.core.endpoints import host_of
from maitre.core.provider import Provider
from maitre.dialects.presets import Access, Task
from maitre.dialects.text import prompt_text
from maitre.engine.attempt import Attempt, Exchange
from maitre.engine.request import Reply, Request, Sink
from maitre.routing.terms import Choice

_HEADER_SAFE = "".join(map(chr, range(32, 127))).replace("%", "")


class Backends:
    def __init__(self) -> None:
        self.http = Http()
        self.door: Callable[[Request, Provider], Door] = lambda *_: contextlib.nullcontext({})  # the server sets it


class Dispatch:
    __slots__ = ("_backends", "_changes", "capped", "choice", "headers", "request")

    def __init__(self, backends: Backends, request: Request, choice: Choice) -> None:
        """Fails here, before any waiting, if the provider's key or program is missing."""
        self._backends = backends
        self.request = request
        self.choice = choice
        if choice.provider.is_agent:
            program_of(choice.provider)
        own = request.credentials if choice.selected else []
        self.headers: Headers = request.headers + key_headers(choice.provider, request.body.route.dialect, own)
        self.capped: int | None = None  # the limit on output that maitre added
        self._changes = request.body.with_effort(choice.effort) if choice.effort else {}
        if choice.model != request.body.fields.model:
            self._changes["model"] = choice.model

    @property
    def data(self) -> bytes:
        return self.request.body.edited(self._changes)

    def cap_output(self, default: int | None) -> None:
        """Make the provider keep to the output that was held for. Ollama reads only `max_tokens`."""
        body, provider, self.capped = self.request.body, self.choice.provider, default
        if default or (body.fields.max_completion_tokens and body.output_cap and provider.self_hosted):
            openai = host_of(provider.base_url).endswith(("api.openai.com", ".azure.com"))
            self._changes |= body.capped(default or body.output_cap or 0, openai=openai)

    async def send(self, attempt: Attempt, sink: Sink, facts: Facts | None, waited: float) -> Reply:
        choice, body = self.choice, self.request.body
        stamps = [
            ("x-maitre-waited-ms", str(round(waited * 1000))),
            *served(choice.provider.name, choice.model, choice.reason),
        ]
        if choice.provider.is_agent:
            return await attempt.run(self._agent_run(), sink, stamps, hide_usage=False)
        if self.capped:
            stamps.append(("x-maitre-max-tokens", str(self.capped)))
        # llama.cpp counts tokens unasked, in `timings`, which asking would move into the chunk that is hidden.
        is_llama = bool(facts and facts.kind and facts.kind.startswith("llama.cpp"))
        asks_usage = body.lacks_usage and choice.provider.stream_usage and not is_llama
        # It also closes the connection after a stream, without saying so, just as the next call would reuse it.
        closes = body.streams and choice.provider.self_hosted and (is_llama or facts is None)
        return await attempt.run(self._exchange(asks_usage, closes), sink, stamps, hide_usage=asks_usage)

    def _exchange(self, asks_usage: bool, closes: bool) -> Exchange:
        body, changes = self.request.body, self._changes
        if asks_usage:
            changes = changes | {"stream_options": {**(body.fields.stream_options or {}), "include_usage": True}}
        headers = [*self.headers, ("Connection", "close")] if closes else self.headers
        method, path = body.route.method, body.route.path
        return self._backends.http.exchange(
            self.choice.provider, method, path, self.request.query, headers, body.edited(changes)
        )

    def _agent_run(self) -> Exchange:
        request, choice = self.request, self.choice
        access: Access = "none" if request.workspace is None else "write" if request.write else "read"
        task = Task(prompt_text(request.body) or "", choice.model, choice.effort or request.body.effort, access)
        door = self._backends.door(request, choice.provider)
        return AgentRun(choice.provider, request.id, request.body, task, request.workspace, door)


@functools.lru_cache(maxsize=256)
def served(provider: str, model: str | None, reason: str) -> Sequence[tuple[str, str]]:
    named = (("x-maitre-provider", provider), ("x-maitre-model", model or ""), ("x-maitre-route", reason))
    return [
        (name, text if text.isascii() and text.isprintable() else quote(text, _HEADER_SAFE)) for name, text in named
    ]
