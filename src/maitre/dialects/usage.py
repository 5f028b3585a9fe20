"""Each service's way of counting tokens, read into one `Usage`."""

import functools
from typing import Any

from msgspec.structs import astuple

from maitre.core.loose import count, items, table
from maitre.core.usage import Usage

_LEFT_OUT_OF_TOTALS = ("compaction", "advisor_message")


def read_usage(counts: dict[str, Any]) -> Usage | None:
    if "prompt_tokens" in counts:
        return _inclusive(counts, "prompt_tokens", "completion_tokens")
    if "input_tokens_details" in counts or ("input_tokens" in counts and "total_tokens" in counts):
        return _inclusive(counts, "input_tokens", "output_tokens")
    if "input_tokens" in counts:
        apart = [step for step in items(counts.get("iterations")) if step.get("type") in _LEFT_OUT_OF_TOTALS]
        return functools.reduce(_added, map(_exclusive, apart), _exclusive(counts))
    return None


def _inclusive(counts: dict[str, Any], input_name: str, output_name: str) -> Usage:
    """OpenAI's way: the input count includes cached tokens."""
    prompt, output = count(counts.get(input_name)), count(counts.get(output_name))
    details = table(counts.get(input_name + "_details"))
    cached = details.get("cached_tokens", counts.get("prompt_cache_hit_tokens"))
    hidden = max(0, count(counts.get("total_tokens")) - prompt - output)  # Gemini's thinking
    said = table(counts.get(output_name + "_details"))
    return Usage(
        input=prompt,
        output=output + hidden,
        cache_read=None if cached is None else count(cached),
        cache_write=count(details.get("cache_write_tokens")),
        reasoning=count(said.get("reasoning_tokens")) or hidden,
        audio_input=count(details.get("audio_tokens")),
        audio_output=count(said.get("audio_tokens")),
        web_searches=count(counts.get("web_search_call")),
        file_searches=count(counts.get("file_search_call")),
    )


def _exclusive(counts: dict[str, Any]) -> Usage:
    """Anthropic's way: cache reads and writes are counted beside the input."""
    read, write = (count(counts.get("cache_read_input_tokens")), count(counts.get("cache_creation_input_tokens")))
    return Usage(
        input=count(counts.get("input_tokens")) + read + write,
        output=count(counts.get("output_tokens")),
        cache_read=read if "cache_read_input_tokens" in counts else None,
        cache_write=write,
        cache_write_1h=count(table(counts.get("cache_creation")).get("ephemeral_1h_input_tokens")),
        reasoning=count(table(counts.get("output_tokens_details")).get("thinking_tokens")),
        web_searches=count(table(counts.get("server_tool_use")).get("web_search_requests")),
    )


def _added(one: Usage, other: Usage) -> Usage:
    return Usage(*((a or 0) + (b or 0) for a, b in zip(astuple(one), astuple(other), strict=True)))
