"""What a request could make a provider read and do, beyond the bytes of its body."""

from msgspec import Struct

from maitre.core.jsontext import decoded
from maitre.core.loose import count, table
from maitre.dialects.requests import Body

TOOL_USES = 10  # held for a provider-run tool that states no limit
_PROVIDER_TOOLS = ("web_", "file_search", "code_", "image_generation", "mcp", "tool_search", "advisor")
_LINK_MARKS = (b'url"', b"file_id", b"item_ref")  # a quick look, before any decoding


class Extent(Struct, gc=False):
    prompts: int  # in a batch of completions
    elsewhere: bool  # it refers to content that the provider holds or fetches
    tool_uses: int
    variant: str | None


def read_extent(body: Body, *, links: bool = True) -> Extent:
    """Without `links`, it spares the search for content that is held elsewhere."""
    fields = body.fields
    prompt = decoded(fields.prompt) if body.route.path in ("/v1/completions", "/v1/responses") else None
    prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
    elsewhere = bool(fields.previous_response_id or fields.conversation or isinstance(prompt, dict))
    if links and not elsewhere and any(mark in body.data for mark in _LINK_MARKS):
        elsewhere = _links_out(decoded(fields.messages or fields.input), 0)
    variant = fields.speed if fields.speed == "fast" else fields.service_tier
    return Extent(prompts, elsewhere, _tool_uses(body), variant if isinstance(variant, str) else None)


def _tool_uses(body: Body) -> int:
    fields, uses = body.fields, 0
    tools = decoded(fields.tools)
    for tool in map(table, tools if isinstance(tools, list) else ()):
        if str(tool.get("type")).startswith(_PROVIDER_TOOLS):
            uses += count(tool.get("max_uses")) or TOOL_USES
    if uses and (most := count(fields.max_tool_calls)):
        uses = most
    return uses + (fields.web_search_options is not None)


def _links_out(value: object, depth: int) -> bool:
    """Looks through content parts only: a tool's arguments may well be named `url`."""
    if isinstance(value, list) and depth < 8:
        return any(_links_out(item, depth + 1) for item in value)
    if not isinstance(value, dict):
        return False
    links = (value.get(name) for name in ("url", "image_url", "file_url"))
    if any(isinstance(link, str) and not link.startswith("data:") for link in links):
        return value.get("type") != "web_search_result"  # that one brings its text along
    if value.get("file_id") or value.get("type") == "item_reference":
        return True
    inner = ("content", "source", "image_url", "video_url", "file", "output")
    return depth < 8 and any(_links_out(value.get(name), depth + 1) for name in inner)
