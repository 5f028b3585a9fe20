"""What a model costs. Holds and bills both come from `cost`."""

from msgspec import Struct, structs

from maitre.core.usage import Usage

_MILLION = 10**6


class Rates(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """Billionths of a dollar, for a million tokens or for one use."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    cache_write_1h: int
    reasoning: int
    audio_input: int
    audio_output: int
    web_search: int = 0
    file_search: int = 0
    request: int = 0

    @classmethod
    def of(cls, input: int, output: int, **known: int) -> "Rates":
        """A kind of token with no rate of its own costs what plain input or output does."""
        write = known.get("cache_write", input)
        one_hour = write * 8 // 5 if write > input else input  # twice the input, where five minutes is 1.25 times
        plain = {"cache_read": input, "cache_write": write, "cache_write_1h": one_hour, "audio_input": input}
        return cls(input, output, **plain | {"reasoning": output, "audio_output": output} | known)


Tiers = tuple[tuple[int, Rates], ...]  # rates for prompts above so many tokens, from -1 upwards


class Price(Struct, frozen=True):
    tiers: Tiers
    variants: dict[str, Tiers] = {}  # by service tier, such as "priority" or "batch"
    context_window: int | None = None
    max_output: int | None = None
    configured: bool = False  # by the operator, whose word goes over a cost that the provider reports

    def rates(self, input_tokens: int, variant: str | None = None) -> Rates:
        for above, rates in reversed(self.variants.get(variant or "", self.tiers)):
            if input_tokens > above:
                return rates
        raise AssertionError("The first tier starts below zero")


def at_batch_rates(price: Price) -> Price:
    """Both batch APIs charge half for tokens, where no batch rates are listed."""

    def halved(rates: Rates) -> Rates:
        uses = ("web_search", "file_search", "request")
        return Rates(**{name: rate if name in uses else -(-rate // 2) for name, rate in structs.asdict(rates).items()})

    tiers = price.variants.get("batch") or tuple((above, halved(rates)) for above, rates in price.tiers)
    return structs.replace(price, tiers=tiers, variants={})


def cost(rates: Rates, usage: Usage) -> int:
    read, written = usage.cache_read or 0, max(usage.cache_write, usage.cache_write_1h)
    per_million = (
        max(0, usage.input - read - written - usage.audio_input) * rates.input
        + read * rates.cache_read
        + (written - usage.cache_write_1h) * rates.cache_write
        + usage.cache_write_1h * rates.cache_write_1h
        + usage.audio_input * rates.audio_input
        + max(0, usage.output - usage.reasoning - usage.audio_output) * rates.output
        + usage.reasoning * rates.reasoning
        + usage.audio_output * rates.audio_output
    )
    uses = usage.web_searches * rates.web_search + usage.file_searches * rates.file_search + rates.request
    return (per_million + _MILLION // 2) // _MILLION + uses


def cache_savings(rates: Rates, usage: Usage) -> int:
    """What the call would have cost more with no cache."""
    if not usage.cache_read:
        return 0
    uncached = structs.replace(usage, cache_read=0, cache_write=0, cache_write_1h=0)
    return max(0, cost(rates, uncached) - cost(rates, usage))
