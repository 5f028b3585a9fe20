"""What a reply says: usage, errors and how it ended. Plain bodies and stream events read alike."""

import enum
from typing import Any

import msgspec
from msgspec import Struct

from maitre.core.jsontext import MALFORMED
from maitre.core.loose import count, table
from maitre.core.money import parse_usd
from maitre.core.usage import Usage
from maitre.dialects.usage import read_usage


class Part(enum.Enum):
    """What one stream event is to the client."""

    PREAMBLE = enum.auto()  # nothing yet that a retry would repeat
    CONTENT = enum.auto()
    FINISH = enum.auto()  # content that says why the model stopped; the token counts are still to come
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
    content: Any = None
    status: Any = None
    incomplete_details: Any = None
    done_reason: Any = None
    service_tier: Any = None


_DECODER = msgspec.json.Decoder(_Object)
_PREAMBLES = {"ping", "message_start", "response.created", "response.queued", "response.in_progress"}
_CLIENT_TOOLS = {
    f"{tool}_call" for tool in ("function", "custom_tool", "computer", "local_shell", "shell", "apply_patch")
}
_NOT_OUTPUT = {"role", "type", "id", "status", "signature", "encrypted_content"}
_LAST_EVENTS = {"message_stop", "response.completed", "response.incomplete", "response.failed"}


class Reading:
    """Everything learnt so far from one reply."""

    def __init__(self) -> None:
        self.error: dict[str, Any] | None = None
        self.complete = False  # the model has said why it stopped
        self.ended = False  # a stream has had its last event
        self.asks_tool = False
        self.prefill: float | None = None  # seconds that the server says it spent on the prompt
        self.cut_short = False  # by the limit on output
        self.deferred = False  # the provider goes on with it in the background
        self.pieces = self.characters = 0  # of output, for when there are no token counts
        self._service_tier: object = None
        self._counts: dict[str, Any] = {}
        self._usage: Usage | None = None

    @property
    def usage(self) -> Usage | None:
        if self._usage is None and self._counts:
            self._usage = read_usage(self._counts)
        return self._usage

    @property
    def variant(self) -> str | None:
        """The service tier that the provider says it used."""
        tier = "fast" if self._counts.get("speed") == "fast" else self._service_tier or self._counts.get("service_tier")
        return tier if isinstance(tier, str) else None

    @property
    def cost(self) -> int | None:
        """What the provider says it charged, as OpenRouter does."""
        costs = [self._counts.get("cost")]
        if self._counts.get("is_byok"):  # that is only its fee, and the model's own provider bills the rest
            costs.append(table(self._counts.get("cost_details")).get("upstream_inference_cost"))
        known = all(
            isinstance(cost, int | float) and not isinstance(cost, bool) and 0 <= cost < 10**6 for cost in costs
        )
        return sum(map(parse_usd, costs)) if known else None

    def read_whole(self, data: bytes) -> None:
        self.read(data)
        self.complete = True

    def read(self, data: bytes) -> Part:
        """Take in a plain body, or the data of one stream event."""
        try:
            found = _DECODER.decode(data)
        except MALFORMED:
            if data.startswith(b"[DONE]"):
                self.complete = self.ended = True
            elif data.lstrip().startswith(b"[{"):  # Gemini wraps an error in a list
                return self.read(data.strip()[1:-1])
            return Part.CONTENT
        if found.usage:
            self._count(found.usage)
        self._service_tier = found.service_tier or self._service_tier
        if found.timings:
            self._read_timings(table(found.timings))
        if found.error:
            return self._fail(found.error)
        if isinstance(found.choices, list):
            return self._read_choices(found.choices, found)
        if isinstance(found.type, str):
            return self._read_event(found.type, found)
        self._read_output(found.output, found.incomplete_details)
        self.deferred = found.status in ("queued", "in_progress")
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
            self._count(counts | {"prompt_cache_hit_tokens": cached})

    def _read_ollama(self, found: _Object) -> None:
        self.asks_tool |= bool(table(found.message).get("tool_calls"))
        self.cut_short |= found.done_reason == "length"
        self._hear(found.message or found.response)
        if found.done is True or found.prompt_eval_count:
            self.complete = self.ended = True
            prompt, output = count(found.prompt_eval_count), count(found.eval_count)
            self._count({"prompt_tokens": prompt, "completion_tokens": output})
        if isinstance(found.prompt_eval_duration, int) and 0 <= found.prompt_eval_duration < 1e15:
            self.prefill = found.prompt_eval_duration / 1e9

    def _read_output(self, items: object, incomplete: object) -> None:
        """The output of OpenAI's responses API."""
        if isinstance(items, list):
            kinds = [str(table(item).get("type")) for item in items]
            self.asks_tool |= not _CLIENT_TOOLS.isdisjoint(kinds)
            self._count({kind: kinds.count(kind) for kind in ("web_search_call", "file_search_call") if kind in kinds})
            self._hear(items)
        self.cut_short |= table(incomplete).get("reason") == "max_output_tokens"

    def _read_choices(self, choices: list[Any], found: _Object) -> Part:
        part = Part.USAGE if found.usage and not choices else Part.PREAMBLE
        for choice in map(table, choices):
            if choice.get("error"):
                return self._fail(choice["error"])
            if choice.get("finish_reason"):
                self.complete = True
                self.asks_tool |= choice["finish_reason"] in ("tool_calls", "function_call")
                self.cut_short |= choice["finish_reason"] == "length"
                part = Part.FINISH
            said = table(choice.get("delta") or choice.get("message"))
            self.asks_tool |= bool(said.get("tool_calls"))
            if self._hear(said or choice.get("text")) and part is not Part.FINISH:
                part = Part.CONTENT
        return part

    def _read_event(self, kind: str, found: _Object) -> Part:
        if kind == "error":
            return self._fail({"code": found.code, "message": found.message})
        whole = table(found.message or found.response)
        self._count(whole.get("usage"))
        self._service_tier = whole.get("service_tier") or self._service_tier
        self._read_output(whole.get("output"), whole.get("incomplete_details"))
        if reason := found.stop_reason or table(found.delta).get("stop_reason"):
            self.complete, self.asks_tool, self.cut_short = True, reason == "tool_use", reason == "max_tokens"
        self._hear(found.content if kind == "message" else None if reason else found.delta)
        if kind in _LAST_EVENTS:
            self.complete = self.ended = True
        if kind == "response.failed":
            return self._fail(whole.get("error"))
        return Part.PREAMBLE if kind in _PREAMBLES else Part.CONTENT

    def _hear(self, said: object) -> bool:
        """Count a piece of output, if it has any text."""
        plain = said.get("content") if type(said) is dict and len(said) == 1 else None  # as nearly all deltas are
        if characters := len(plain) if type(plain) is str else _characters(said, 0):
            self.pieces += 1
            self.characters += characters
        return characters > 0

    def _count(self, counts: object) -> None:
        """Counts in a stream are running totals: later ones replace earlier ones."""
        self._usage = None
        for name, value in table(counts).items():
            if value is not None:
                self._counts[name] = value

    def _fail(self, error: object) -> Part:
        self.error = error if isinstance(error, dict) else {"message": str(error)}
        self.complete = self.ended = True
        return Part.ERROR


def _characters(value: object, depth: int) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        value = [item for name, item in value.items() if item and name not in _NOT_OUTPUT]
    return sum([_characters(item, depth + 1) for item in value]) if isinstance(value, list) and depth < 8 else 0
