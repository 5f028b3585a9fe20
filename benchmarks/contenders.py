"""The rows of the proxy benchmark, and maitre's targets."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

from benchmarks import servers
from benchmarks.ledger import fill_ledger
from devtools.servers import Server

SIZES = {"1 KB": 1_000, "200 KB": 200_000}
BASELINE = "bare"


@dataclass(frozen=True)
class Targets:
    share: Mapping[str, float]  # by size, the least share of the baseline's calls a second
    start_s: float = 1
    idle_mb: float = 100


@dataclass(frozen=True)
class Contender:
    name: str
    start: Callable[[str], AbstractContextManager[Server]]  # given the upstream's URL
    headers: Mapping[str, str] = field(default_factory=dict)
    targets: Targets | None = None
    lua: str = ""  # added to wrk's script, to vary the requests, say
    set_up: Callable[[Server], None] | None = None  # runs after each start, before any call


def sessions(count: int) -> str:
    """A script that spreads the calls over this many conversations, which differ in their first and last turn."""
    return f"""
local opening, middle, ending = wrk.body:match('^(.-"user", "content": ")(.*)("}}]}})$')
local calls = 0
function request()
  calls = calls + 1
  local name = tostring(calls % {count})
  return wrk.format(nil, nil, nil, opening .. name .. middle .. name .. ending)
end
"""


WARM = partial(servers.maitre, "[queues.bench]\nslots = 64\nwarm = true\n")
BUDGET = 'self_hosted = false\n[queues.bench]\nslots = 64\n[[budgets]]\nusd = 1000000\nper = "month"\n'
WARM_TARGETS = Targets({"1 KB": 0.6, "200 KB": 0.5})

CONTENDERS = [
    Contender("nginx", servers.nginx_proxy),
    Contender("bare", partial(servers.bare_proxy, "asyncio")),
    Contender("bare-uvloop", partial(servers.bare_proxy, "uvloop")),
    Contender(
        "maitre",
        partial(servers.maitre, "[queues.bench]\nslots = 64\nwarm = false\n"),
        headers={"x-maitre-caller": "bench"},
        targets=Targets({"1 KB": 0.7, "200 KB": 0.7}),
    ),
    Contender("maitre-warm", WARM, targets=WARM_TARGETS, lua=sessions(64)),
    Contender("maitre-warm-one-offs", WARM, targets=WARM_TARGETS, lua=sessions(10**9)),
    Contender("maitre-budget", partial(servers.maitre, BUDGET), targets=Targets({"1 KB": 0.6})),
    Contender(
        "maitre-budget-1M-rows", partial(servers.maitre, BUDGET, prepare=fill_ledger), targets=Targets({"1 KB": 0.6})
    ),
    Contender("litellm", servers.litellm, headers={"Authorization": f"Bearer {servers.LITELLM_KEY}"}),
]
