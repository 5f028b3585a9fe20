"""The most that a call can cost."""

from msgspec import Struct

from maitre.core.money import MOST_CHARGE
from maitre.core.price import Price, Rates, cost
from maitre.core.usage import Usage
from maitre.dialects.extent import read_extent
from maitre.dialects.requests import Body

UNKNOWN_WINDOW = 1_000_000  # tokens, for content held elsewhere when the model's window is not known
TOKENS_PER_TOOL_USE = 20_000


class Bound(Struct, gc=False):
    usd: int
    rates: Rates
    input: int
    output: int
    output_cap: int | None  # to send along, where nothing else bounds the output


def bound(body: Body, price: Price, default_max_tokens: int) -> Bound:
    size, window = len(body.data), price.context_window
    extent = read_extent(body, links=not (window and size >= window))  # then it holds for the whole window anyway
    if extent.elsewhere:
        tokens = window or max(size, UNKNOWN_WINDOW)
    else:  # a batch of inputs has a window for each
        tokens = min(size, window * extent.prompts) if window and body.route.generates else size
    tokens += extent.tool_uses * (tokens + TOKENS_PER_TOOL_USE)  # each use has the request read again

    cap, sent = body.output_cap, None
    if cap is None and price.max_output is None:
        cap = sent = default_max_tokens
    output = min(most for most in (cap, price.max_output, window) if most is not None) * body.choices * extent.prompts

    variants = [None, *(price.variants if extent.variant == "auto" else [extent.variant] if extent.variant else [])]
    dearest = None
    for variant in variants:
        rates = price.rates(tokens, variant)
        usd = cost(rates, _dearest_usage(rates, body, tokens, output, extent.tool_uses))
        if dearest is None or usd > dearest.usd:
            dearest = Bound(min(usd, MOST_CHARGE), rates, tokens, output, sent)
    assert dearest
    return dearest


def _dearest_usage(rates: Rates, body: Body, tokens: int, output: int, uses: int) -> Usage:
    """Every token of the dearest kind that the request allows. OpenAI writes to its cache unasked."""
    usage = {"web_searches" if rates.web_search >= rates.file_search else "file_searches": uses}
    kind, rate = None, rates.input
    for name, needs in (
        ("cache_read", b""),
        ("cache_write", b""),
        ("cache_write_1h", b'"1h"'),
        ("audio_input", b"audio"),
    ):
        if getattr(rates, name) > rate and needs in body.data:
            kind, rate = name, getattr(rates, name)
    if kind:
        usage[kind] = tokens
    if rates.audio_output > max(rates.output, rates.reasoning) and b"audio" in body.data:
        usage["audio_output"] = output
    elif rates.reasoning > rates.output:
        usage["reasoning"] = output
    return Usage(tokens, output, **usage)
