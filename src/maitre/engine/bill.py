"""What one attempt cost, and how sure that is."""

import functools
import re

import msgspec
from msgspec import structs

from maitre.core.clock import day_of, now_ms
from maitre.core.labels import Labels
from maitre.core.money import MOST_CHARGE, usd_text
from maitre.core.price import Price, Rates, cache_savings, cost
from maitre.core.usage import Usage, estimate_tokens
from maitre.engine.attempt import Attempt
from maitre.spend.prices import FREE
from maitre.store.spend import Entry

_NOTHING = Usage()
GAVE_UP = (504, 524)  # a proxy stopped waiting, while the model may have gone on
_ATTACHMENT = re.compile(rb"[A-Za-z0-9+/\\]{4096,}")
_TOKENS_PER_ATTACHMENT = 1500


def bill(entry: Entry, attempt: Attempt, price: Price | None, request: bytes, *, left: bool) -> None:
    """Fill in the entry of an attempt that has ended. `left`: its client went away."""
    reading = attempt.reading
    entry.basis, usage = _used(attempt, request, left=left)
    entry.status = attempt.status
    entry.input, entry.output, entry.reasoning = usage.input, usage.output, usage.reasoning
    entry.cache_read, entry.cache_write = usage.cache_read or 0, usage.cache_write
    flags = ["failed"] if attempt.failed and attempt.status == 200 else []
    if usage is _NOTHING or price is FREE:
        entry.usd = 0
    elif entry.basis == "billed" and (reported := reading.cost) is not None and not (price and price.configured):
        entry.usd, entry.rates = reported, "reported"
    elif price is None:
        entry.usd = None
    elif entry.basis == "uncertain" and entry.held:
        entry.usd = entry.held
    else:
        rates = price.rates(usage.input, reading.variant)
        entry.usd, entry.rates, entry.cache_savings = cost(rates, usage), rates_text(rates), cache_savings(rates, usage)
        if entry.basis == "estimated" and entry.held:
            entry.usd = min(entry.usd, entry.held)
    entry.usd = entry.usd and min(entry.usd, MOST_CHARGE)
    if entry.held and (entry.usd or 0) > entry.held:
        flags.append("over_hold")
    entry.flags = " ".join(flags)


def lost(entry: Entry, price: Price | None, request: bytes) -> Entry:
    """The entry of an attempt that was sent and never heard of, where no hold says what to charge."""
    usage = Usage(_input_tokens(request))
    usd = price and min(MOST_CHARGE, cost(price.rates(usage.input), usage))
    return structs.replace(entry, basis="uncertain", usd=usd, calls=1, input=usage.input)


def shared(paid: Entry, call: str, labels: Labels) -> Entry:
    """The entry of a call that was given another's answer."""
    now, who = now_ms(), (paid.caller, labels.project or "", paid.provider, paid.model, labels.session or "")
    about = (paid.intent, call, paid.endpoint, paid.requested_model, "dedup", paid.effort)
    return Entry(f"{call}.0", 0, now, day_of(now), *who, *about, status=200, calls=1, dedup_savings=paid.usd or 0)


def worth(entry: Entry, attempt: Attempt, price: Price | None) -> int:
    """What the tokens of a billed attempt come to at another price."""
    if price is None or not (entry.input or entry.output):
        return 0
    usage = attempt.reading.usage if entry.basis == "billed" else None
    return min(MOST_CHARGE, cost(price.rates(entry.input), usage or Usage(entry.input, entry.output)))


def _used(attempt: Attempt, request: bytes, *, left: bool) -> tuple[str, Usage]:
    reading, usage = attempt.reading, attempt.reading.usage
    if attempt.status in GAVE_UP:
        return "uncertain", Usage(_input_tokens(request))
    if (
        not attempt.sent
        or attempt.status >= 300
        or (attempt.failed and not reading.pieces and not (usage and usage.output > 1))
    ):
        return "billed", _NOTHING  # it was never sent, or the provider refused it
    if usage and reading.complete and not (attempt.failed and usage.output <= 1):
        return "billed", usage
    output = max(usage.output if usage else 0, reading.pieces, estimate_tokens(reading.characters))
    guess = structs.replace(usage, output=output) if usage else Usage(_input_tokens(request), output)
    # A provider stops a stream that is closed. Any other call that gave no answer may have run to its end.
    seen = reading.pieces or (attempt.done and not reading.deferred) or (left and attempt.streams)
    return "estimated" if seen else "uncertain", guess


def _input_tokens(request: bytes) -> int:
    text, attachments = _ATTACHMENT.subn(b"", request) if b"base64" in request else (request, 0)
    return estimate_tokens(len(text)) + attachments * _TOKENS_PER_ATTACHMENT


@functools.lru_cache(maxsize=1024)
def rates_text(rates: Rates) -> str:
    """As the ledger keeps them: dollars for a million tokens or for one use, where they differ from the plain rate."""
    plain = structs.asdict(Rates.of(rates.input, rates.output))
    own = {
        name: rate for name, rate in structs.asdict(rates).items() if rate != plain[name] or name in ("input", "output")
    }
    return msgspec.json.encode({name: usd_text(rate) for name, rate in own.items()}).decode()
