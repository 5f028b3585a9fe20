"""Reading the few request fields that maitre needs, and changing them without touching the rest."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct

from maitre.core.errors import CallError
from maitre.core.labels import MAX_LENGTH
from maitre.dialects.routes import Route


class Fields(Struct, gc=False):
    """Loosely typed where a wrong value is the provider's to judge."""

    model: str | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    max_tokens: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None
    options: Any = None
    n: Any = None
    metadata: Any = None
    prompt_cache_key: Any = None
    messages: Raw = Raw()
    system: Raw = Raw()
    instructions: Raw = Raw()
    input: Raw = Raw()
    prompt: Raw = Raw()


_FIELDS = msgspec.json.Decoder(Fields)
_OBJECT = msgspec.json.Decoder(dict[str, Raw])


class Body:
    """A request body, as it came."""

    __slots__ = ("data", "fields", "route", "streams")

    def __init__(self, route: Route, data: bytes) -> None:
        self.route = route
        self.data = data
        try:
            self.fields = fields = _FIELDS.decode(data) if route.method == "POST" else Fields()
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise CallError("invalid_request", f"The body is not a valid JSON request: {reason}") from None
        if fields.model and (len(fields.model) > MAX_LENGTH or not fields.model.isprintable()):
            raise CallError("invalid_request", f"A model name has at most {MAX_LENGTH} printable characters")
        asked = route.dialect == "ollama" if fields.stream is None else fields.stream
        self.streams = asked and route.generates

    @property
    def output_cap(self) -> int | None:
        """The most output tokens that the request allows for one choice."""
        fields = self.fields
        if not self.route.generates:
            return 0
        caps: tuple[Any, ...]
        if self.route.dialect == "ollama":
            caps = (fields.options.get("num_predict"),) if isinstance(fields.options, dict) else ()
        else:
            caps = (fields.max_tokens, fields.max_completion_tokens, fields.max_output_tokens)
        most = None
        for cap in caps:
            if type(cap) is int and cap > (most or 0):
                most = cap
        return most

    @property
    def choices(self) -> int:
        n = self.fields.n
        return n if type(n) is int and n > 1 else 1

    @property
    def lacks_usage(self) -> bool:
        """Whether this stream would end without token counts unless maitre asks for them."""
        options = self.fields.stream_options or {}
        return self.streams and self.route.usage_on_request and not options.get("include_usage")

    def edited(self, changes: Mapping[str, object]) -> bytes:
        """The body with some top-level fields set. Every other value keeps its bytes."""
        if not changes:
            return self.data
        try:
            return msgspec.json.encode({**_OBJECT.decode(self.data), **changes})
        except UnicodeDecodeError:
            raise CallError("invalid_request", "A field name in the body is not UTF-8") from None
