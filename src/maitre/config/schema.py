"""Every key of maitre.toml, with its default and how it is read."""

import contextlib
import itertools
import math
import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct

from maitre.config.tables import Mistake, boolean, fields, list_of, named, or_word, parsers_of, table, text, whole
from maitre.core.budget import SCOPES, Budget
from maitre.core.endpoints import parse_listen, parse_url
from maitre.core.labels import INTERACTIVE, one_of, parse_name, parse_priority
from maitre.core.money import parse_usd
from maitre.core.price import Rates
from maitre.core.provider import DIALECTS, Plan
from maitre.core.units import parse_duration, parse_size

SCHEMA_VERSION = 1
Auto = Literal["auto"]


def period(value: object) -> float:
    if seconds := parse_duration(value):
        return seconds
    raise ValueError("must be longer than zero")


def variable(value: object) -> str:
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z_]\w*", value, re.ASCII):
        return value
    raise ValueError("expected the name of an environment variable, not its value")


def provider_name(value: object) -> str:
    if "/" in (name := parse_name(value)):
        raise ValueError("a provider's name cannot hold a slash")
    return name


def database_url(value: object) -> str:
    """The message leaves the value out, as it may hold a password."""
    if isinstance(value, str) and value.startswith(("postgresql://", "postgres://")) and value.isprintable():
        with contextlib.suppress(ValueError):
            urlsplit(value).port  # noqa: B018 (it raises for a port that is none)
            return value
    raise ValueError('expected a URL such as "postgresql://maitre@db.example.org:5432/maitre"')


class Server(Struct, frozen=True):
    listen: Annotated[tuple[str, int], parse_listen] = ("127.0.0.1", 4777)
    database: Annotated[str | None, database_url] = None
    log_file: Annotated[str | None, text] = None
    max_body: Annotated[int, parse_size] = 32 * 2**20
    max_waiting_bytes: Annotated[int, parse_size] = 2**30
    client_timeout: Annotated[float, period] = 60
    allowed_hosts: Annotated[tuple[str, ...], list_of(text)] = ()
    hooks: Annotated[tuple[str, ...], list_of(text)] = ()
    hook_timeout: Annotated[float, period] = 5
    cost_sources: Annotated[tuple[str, ...], list_of(text)] = ()
    idle_exit: Annotated[float, parse_duration] = 0
    record_calls: Annotated[bool, boolean] = False
    keep_jobs: Annotated[float, period] = 86400
    gateway_ttl: Annotated[float, period] = 30


_BLOCKING_TOOLS = ("subagent", "subagent_wait", "bg_wait", "ask_user", "contact_supervisor", "intercom")


class Clients(Struct, frozen=True):
    """What the daemon tells its lease clients."""

    fail_open: Annotated[bool, boolean] = True
    blocking_tools: Annotated[tuple[str, ...], list_of(text)] = _BLOCKING_TOOLS


def _plan(value: object) -> Plan:
    given = fields({"fee_usd": parse_usd, "shed": boolean})(value)
    return Plan(given.get("fee_usd", 0), given.get("shed", False))


def _argument(value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError(f"expected text in quotes, not {value!r}")
    return value


def _share(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
        raise ValueError(f"expected a number from 0 to below 1, not {value!r}")
    return value


def _tier_name(value: object) -> str:
    if value == "user":
        raise ValueError("a person answers this tier, and it takes no models")
    return parse_name(value)


class ProviderTable(Struct, frozen=True):
    base_url: Annotated[str, parse_url] = ""
    self_hosted: Annotated[bool | None, boolean] = None
    dialects: Annotated[tuple[str, ...] | None, list_of(one_of(*DIALECTS))] = None
    models: Annotated[tuple[str, ...] | None, list_of(text)] = None
    api_key_env: Annotated[str | None, variable] = None
    api_key_file: Annotated[str | None, text] = None
    max_attempts: Annotated[int, whole(1)] = 3
    timeout: Annotated[float, period] = 600
    stream_usage: Annotated[bool, boolean] = True
    default_max_tokens: Annotated[int, whole(1)] = 16384
    batch: Annotated[str | None, one_of("openai", "anthropic")] = None
    batch_poll: Annotated[float, period] = 60
    cli: Annotated[str | None, one_of("claude", "codex", "gemini", "kimi")] = None
    command: Annotated[tuple[str, ...], list_of(_argument)] = ()
    env: Annotated[tuple[str, ...], list_of(variable)] = ()
    workspaces: Annotated[tuple[str, ...], list_of(text)] = ()
    plan: Annotated[Plan | None, _plan] = None
    fallback: Annotated[tuple[str, ...], list_of(parse_name)] = ()

    def __post_init__(self) -> None:
        if sum(map(bool, (self.base_url, self.cli, self.command))) != 1:
            raise ValueError("one of base_url, cli and command is required, and only one")
        if self.base_url and (self.workspaces or self.env):
            raise ValueError("workspaces and env are for a cli or a command")
        if not self.base_url and (self.batch or self.api_key_env or self.api_key_file or self.self_hosted):
            raise ValueError("batch, self_hosted and API keys are for a base_url")
        if self.api_key_env and self.api_key_file:
            raise ValueError("set api_key_env or api_key_file, not both")
        if self.dialects == ():
            raise ValueError("dialects cannot be empty")


class LimitTable(Struct, frozen=True):
    per: Annotated[float, period]
    requests: Annotated[int | None, whole(1)] = None
    tokens: Annotated[int | None, whole(1)] = None
    burst: Annotated[int | None, whole(1)] = None
    model: Annotated[str | None, text] = None

    def __post_init__(self) -> None:
        if not (self.requests or self.tokens):
            raise ValueError("set requests or tokens")


def _limits(value: object) -> tuple[LimitTable, ...]:
    if len(limits := list_of(table(LimitTable))(value)) > 30:
        raise ValueError("a queue can have at most 30 limits")
    return limits


class QueueTable(Struct, frozen=True):
    """The defaults are those of a self-hosted endpoint."""

    match: Annotated[tuple[str, ...] | None, list_of(text)] = None
    enabled: Annotated[bool, boolean] = True
    slots: Annotated[int | Auto | None, or_word(whole(1), auto="auto", unlimited=None)] = "auto"
    background_slots: Annotated[int | Auto | None, or_word(whole(1), all=None)] = "auto"
    context_pool: Annotated[int | Auto | None, or_word(whole(1), auto="auto", none=None)] = "auto"
    one_model: Annotated[bool | Auto, or_word(boolean, auto="auto")] = "auto"
    policy: Annotated[str, one_of("priority-aging", "fifo")] = "priority-aging"
    aging_after_grants: Annotated[int, whole(1)] = 3
    aging_after: Annotated[float, parse_duration] = 60
    max_depth: Annotated[int, whole(0)] = 1000
    max_wait: Annotated[float | None, parse_duration] = None
    warn_after: Annotated[float, or_word(parse_duration, never=math.inf)] = 120
    limits: Annotated[tuple[LimitTable, ...], _limits] = ()
    warm: Annotated[bool, boolean] = True
    idle_yield: Annotated[float | None, or_word(parse_duration, auto=None, never=math.inf)] = None
    turn_grace: Annotated[float, parse_duration] = 3
    max_lease: Annotated[float | None, or_word(parse_duration, auto=None)] = None
    lease_ttl: Annotated[float, period] = 30
    swap: Annotated[bool | Auto, or_word(boolean, auto="auto")] = "auto"
    storm_horizon: Annotated[float, parse_duration] = 600


class KeyTable(Struct, frozen=True):
    key_env: Annotated[str, variable]
    caller: Annotated[str, parse_name]
    max_priority: Annotated[int, parse_priority] = INTERACTIVE
    admin: Annotated[bool, boolean] = False


class RatesTable(Struct, frozen=True, kw_only=True):
    """Dollars for a million tokens, and for one search."""

    input: Annotated[int, parse_usd]
    output: Annotated[int, parse_usd]
    cache_read: Annotated[int | None, parse_usd] = None
    cache_write: Annotated[int | None, parse_usd] = None
    cache_write_1h: Annotated[int | None, parse_usd] = None
    reasoning: Annotated[int | None, parse_usd] = None
    web_search: Annotated[int | None, parse_usd] = None

    def rates(self) -> Rates:
        return Rates.of(
            **{name: rate for name in RatesTable.__struct_fields__ if (rate := getattr(self, name)) is not None}
        )


class TierTable(RatesTable, frozen=True, kw_only=True):
    above: Annotated[int, whole(1)]


class PriceTable(RatesTable, frozen=True, kw_only=True):
    long_context: Annotated[tuple[TierTable, ...], list_of(table(TierTable))] = ()
    max_output: Annotated[int | None, whole(1)] = None
    context_window: Annotated[int | None, whole(1)] = None


_budget = fields(
    dict.fromkeys(("name", *SCOPES), parse_name)
    | {
        "usd": parse_usd,
        "per": one_of("day", "month", "total"),
        "mode": one_of("enforced", "advisory"),
        "each": boolean,
    }
)


def parse_budget(value: object, name: str) -> Budget:
    """A budget from `[[budgets]]` or from the API, under this name unless it has its own."""
    if "usd" not in (values := _budget(value)):
        raise Mistake("is required", "usd")
    values.setdefault("name", name)
    return Budget(**values)


def _budgets(value: object) -> tuple[Budget, ...]:
    numbers = itertools.count(1)
    budgets = list_of(lambda each: parse_budget(each, f"budget-{next(numbers)}"))(value)
    for index, budget in enumerate(budgets):
        if any(budget.name == earlier.name for earlier in budgets[:index]):
            raise Mistake(f"another budget is named {budget.name!r}", index, "name")
    return budgets


def _webhook(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"https?://[^\s/@]+([/?]\S*)?", value):
        raise ValueError("expected an http or https URL with no user name")
    parse_url(value.partition("?")[0])
    return value


class Alerts(Struct, frozen=True):
    webhook: Annotated[str | None, _webhook] = None


class HubTable(Struct, frozen=True):
    url: Annotated[str, parse_url]
    token_env: Annotated[str | None, variable] = None  # default: the token that `sync --join` kept
    name: Annotated[str | None, parse_name] = None  # of this gateway, on the hub's page
    every: Annotated[float, period] = 60


def _gate(value: object) -> tuple[str, ...]:
    if isinstance(value, list) and value and all(isinstance(word, str) and "\0" not in word for word in value):
        return tuple(value)
    raise ValueError('expected a command as a list of words, such as ["make", "test"]')


class Deploy(Struct, frozen=True):
    repo: Annotated[str, text]
    gate: Annotated[tuple[str, ...], _gate]
    gate_timeout: Annotated[float, period] = 3600
    restart_timeout: Annotated[float, period] = 60


_queue = fields(parsers_of(QueueTable))
_defaults = fields({name: parse for name, parse in parsers_of(QueueTable).items() if name != "match"})


class File(Struct, frozen=True):
    """Queue tables keep only the keys that they set, so that they can be laid over the defaults."""

    schema_version: Annotated[int, whole(1)] = SCHEMA_VERSION
    default_model: Annotated[str | None, parse_name] = None
    best_value_floor: Annotated[float, _share] = 0.8
    server: Annotated[Server, table(Server)] = Server()
    clients: Annotated[Clients, table(Clients)] = Clients()
    providers: Annotated[dict[str, ProviderTable], named(provider_name, table(ProviderTable))] = {}
    aliases: Annotated[dict[str, str], named(parse_name, parse_name)] = {}
    tiers: Annotated[dict[str, tuple[str, ...]], named(_tier_name, list_of(parse_name))] = {}
    defaults: Annotated[dict[str, Any], _defaults] = {}
    queues: Annotated[dict[str, dict[str, Any]], named(parse_name, _queue)] = {}
    prices: Annotated[dict[str, PriceTable], named(parse_name, table(PriceTable))] = {}
    budgets: Annotated[tuple[Budget, ...], _budgets] = ()
    alerts: Annotated[Alerts, table(Alerts)] = Alerts()
    hub: Annotated[HubTable | None, table(HubTable)] = None
    deploy: Annotated[Deploy | None, table(Deploy)] = None
    keys: Annotated[tuple[KeyTable, ...], list_of(table(KeyTable))] = ()
