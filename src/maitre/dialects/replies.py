"""What a reply says: usage, errors and how it ended. Plain bodies and stream events read alike."""

import enum
from typing import Any

import msgspec
from msgspec import Struct

from maitre.core.usage import Usage
from maitre.dialects.usage import count, read_usage, table


class Part(enum.Enum):
    """What one stream event is to the client."""

    PREAMBLE = enum.auto()  # nothing yet that a retry would repeat
    CONTENT = enum.auto()
    USAGE = enum.auto()  # token counts and nothing else
    ERROR = enum.auto()


class _Object(Struct, gc=False):
    """The top-level fields of every dialect. Others, such as embeddings, are skipped unread."""

    type: Any = None
    error: Any = None
    usage: Any = None
    choices: Any = None
    message: Any = None
    delta: Any = None
    response: Any = None
    code: Any = None
    done: Any = None
    prompt_eval_count: Any = None
    eval_count: Any = None
    prompt_eval_duration: Any = None
    timings: Any = None
    stop_reason: Any = None
    output: Any = None


_DECODER = msgspec.json.Decoder(_Object)
_PREAMBLES = {"ping", "message_start", "response.created", "response.queued", "response.in_progress"}
_CLIENT_TOOLS = {
    f"{tool}_call" for tool in ("function", "custom_tool", "computer", "local_shell", "shell", "apply_patch")
}
_LAST_EVENTS = {"message_stop", "response.completed", "response.incomplete", "response.failed"}


class Reading:
    """Everything learnt so far from one reply."""

    __slots__ = ("_counts", "asks_tool", "complete", "ended", "error", "prefill")

    def __init__(self) -> None:
        self.error: dict[str, Any] | None = None
        self.complete = False  # the model has said why it stopped
        self.ended = False  # a stream has had its last event
        self.asks_tool = False
        self.prefill: float | None = None  # seconds that the server says it spent on the prompt
        self._counts: dict[str, Any] = {}

    @property
    def usage(self) -> Usage | None:
        return read_usage(self._counts) if self._counts else None

    def read(self, data: bytes) -> Part:
        """Take in a plain body, or the data of one stream event."""
        try:
            found = _DECODER.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            if data.startswith(b"[DONE]"):
                self.complete = self.ended = True
            elif data.lstrip().startswith(b"[{"):  # Gemini wraps an error in a list
                return self.read(data.strip()[1:-1])
            return Part.CONTENT
        if found.usage:
            self._count(found.usage)
        if found.timings:
            self._read_timings(table(found.timings))
        if found.error:
            return self._fail(found.error)
        if isinstance(found.choices, list):
            return self._read_choices(found.choices, found)
        if isinstance(found.type, str):
            return self._read_event(found.type, found)
        self._read_output(found.output)
        self._read_ollama(found)
        return Part.CONTENT

    def _read_timings(self, timings: dict[str, Any]) -> None:
        """llama.cpp's own account."""
        if isinstance(milliseconds := timings.get("prompt_ms"), int | float) and 0 <= milliseconds < 1e9:
            self.prefill = milliseconds / 1000
        if "cache_n" in timings and "prompt_tokens_details" not in self._counts:
            cached = count(timings["cache_n"])
            counts = {"prompt_tokens": cached + count(timings.get("prompt_n"))}
            counts["completion_tokens"] = count(timings.get("predicted_n"))
            self._counts |= counts | {"prompt_cache_hit_tokens": cached}

    def _read_ollama(self, found: _Object) -> None:
        self.asks_tool |= bool(table(found.message).get("tool_calls"))
        if found.done is True or found.prompt_eval_count:
            self.complete = self.ended = True
            prompt, output = count(found.prompt_eval_count), count(found.eval_count)
            self._count({"prompt_tokens": prompt, "completion_tokens": output})
        if isinstance(found.prompt_eval_duration, int) and 0 <= found.prompt_eval_duration < 1e15:
            self.prefill = found.prompt_eval_duration / 1e9

    def _read_output(self, items: object) -> None:
        """The output of OpenAI's responses API."""
        if isinstance(items, list):
            self.asks_tool |= any(str(table(item).get("type")) in _CLIENT_TOOLS for item in items)

    def _read_choices(self, choices: list[Any], found: _Object) -> Part:
        part = Part.USAGE if found.usage and not choices else Part.PREAMBLE
        for choice in map(table, choices):
            if choice.get("error"):
                return self._fail(choice["error"])
            if choice.get("finish_reason"):
                self.complete = True
                self.asks_tool |= choice["finish_reason"] in ("tool_calls", "function_call")
                part = Part.CONTENT
            said = table(choice.get("delta") or choice.get("message"))
            self.asks_tool |= bool(said.get("tool_calls"))
            for name, value in said.items():
                if value and name != "role":
                    part = Part.CONTENT
            if choice.get("text"):
                part = Part.CONTENT
        return part

    def _read_event(self, kind: str, found: _Object) -> Part:
        if kind == "error":
            return self._fail({"code": found.code, "message": found.message})
        whole = table(found.message or found.response)
        self._count(whole.get("usage"))
        self._read_output(whole.get("output"))
        self.asks_tool |= (found.stop_reason or table(found.delta).get("stop_reason")) == "tool_use"
        if kind in _LAST_EVENTS:
            self.complete = self.ended = True
        if kind == "response.failed":
            return self._fail(whole.get("error"))
        return Part.PREAMBLE if kind in _PREAMBLES else Part.CONTENT

    def _count(self, counts: object) -> None:
        """Counts in a stream are running totals: later ones replace earlier ones."""
        for name, value in table(counts).items():
            if value is not None:
                self._counts[name] = value

    def _fail(self, error: object) -> Part:
        self.error = error if isinstance(error, dict) else {"message": str(error)}
        self.complete = self.ended = True
        return Part.ERROR
