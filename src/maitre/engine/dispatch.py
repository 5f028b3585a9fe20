"""A request as it goes to one provider: its headers, and the few edits that maitre makes to its body."""

from urllib.parse import quote

from maitre.backends.credentials import key_headers
from maitre.backends.http import Exchange, Http
from maitre.backends.survey import Facts
from maitre.core.endpoints import host_of
from maitre.engine.attempt import Attempt
from maitre.engine.request import Reply, Request, Sink
from maitre.routing.router import Choice

_HEADER_SAFE = "".join(map(chr, range(32, 127))).replace("%", "")


class Dispatch:
    __slots__ = ("_changes", "_headers", "_http", "capped", "choice", "request")

    def __init__(self, http: Http, request: Request, choice: Choice) -> None:
        """Fails here, before any waiting, if the provider's key is missing."""
        self._http = http
        self.request = request
        self.choice = choice
        own = request.credentials if choice.selected else []
        self._headers = request.headers + key_headers(choice.provider, request.body.route.dialect, own)
        self.capped: int | None = None  # the limit on output that maitre added
        self._changes: dict[str, object] = {}
        if choice.model and choice.model != request.body.fields.model:
            self._changes["model"] = choice.model

    def cap_output(self, default: int | None) -> None:
        """Make the provider keep to the output that was held for. Ollama reads only `max_tokens`."""
        body, provider, self.capped = self.request.body, self.choice.provider, default
        if default or (body.fields.max_completion_tokens and body.output_cap and provider.self_hosted):
            openai = host_of(provider.base_url).endswith(("api.openai.com", ".azure.com"))
            self._changes |= body.capped(default or body.output_cap or 0, openai=openai)

    async def send(self, attempt: Attempt, sink: Sink, facts: Facts | None, waited: float) -> Reply:
        choice, body = self.choice, self.request.body
        # llama.cpp counts tokens unasked, in `timings`, which asking would move into the chunk that is hidden.
        is_llama = bool(facts and facts.kind and facts.kind.startswith("llama.cpp"))
        asks_usage = body.lacks_usage and choice.provider.stream_usage and not is_llama
        stamps = [
            ("x-maitre-waited-ms", str(round(waited * 1000))),
            ("x-maitre-provider", _header_text(choice.provider.name)),
            ("x-maitre-model", _header_text(choice.model or "")),
            ("x-maitre-route", choice.reason),
        ]
        if self.capped:
            stamps.append(("x-maitre-max-tokens", str(self.capped)))
        # It also closes the connection after a stream, without saying so, just as the next call would reuse it.
        closes = body.streams and choice.provider.self_hosted and (is_llama or facts is None)
        return await attempt.run(self._exchange(asks_usage, closes), sink, stamps, hide_usage=asks_usage)

    def _exchange(self, asks_usage: bool, closes: bool) -> Exchange:
        body, changes = self.request.body, self._changes
        if asks_usage:
            changes = changes | {"stream_options": {**(body.fields.stream_options or {}), "include_usage": True}}
        headers = [*self._headers, ("Connection", "close")] if closes else self._headers
        method, path = body.route.method, body.route.path
        return self._http.exchange(
            self.choice.provider, method, path, self.request.query, headers, body.edited(changes)
        )


def _header_text(text: str) -> str:
    return text if text.isascii() and text.isprintable() else quote(text, _HEADER_SAFE)
