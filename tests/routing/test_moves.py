import asyncio
import time
from decimal import Decimal

import pytest
from aiohttp import web

from tests.harness import chat, until
from tests.money.paid import entries, spend
from tests.standin import CHAT, MESSAGES, OLLAMA, RESPONSES, answering, events, overload_event, refusing, streaming

PRICES = "[prices.big]\ninput = 0\noutput = 1000\n[prices.small]\ninput = 0\noutput = 100\n"


@pytest.fixture
async def pair(standin):
    providers = await standin(["big"]), await standin(["small", "big"])
    for provider in providers:
        provider.usual = answering(output=100)
    return providers


def config(pair, first="", rest=""):
    tables = (f'[providers.{n}]\nbase_url = "{p.url}"\nself_hosted = false\n' for n, p in zip("ab", pair, strict=True))
    return rest + "\n" + PRICES + next(tables) + first + "\n" + next(tables)


async def test_a_failure_moves_on_within_one_allowance_and_without_the_clients_key(serve, pair):
    a, b = pair
    gateway, key = await serve(config(pair, 'fallback = ["b/small"]')), {"Authorization": "Bearer own"}
    a.script = [refusing(500)]
    moved = await gateway.call(body=chat(model="a/big"), headers=key)
    assert (moved.headers["x-maitre-provider"], moved.headers["x-maitre-model"]) == ("b", "small")
    assert "authorization" in a.seen[0].headers and "authorization" not in b.seen[0].headers
    last = (await entries(gateway))[-1]
    assert (last["requested_model"], last["model"], last["route"]) == (
        "a/big",
        "small",
        moved.headers["x-maitre-route"],
    )
    assert (await spend(gateway))["calls"] == 1
    a.script = [refusing(500)]
    assert (await gateway.call(body=chat(model="a/big"), pin="true")).status == 500
    before, content, _ = events(CHAT)
    a.script = [streaming(*before, *content, overload_event(""))]
    assert b"Busy" in (await gateway.call(body=chat(model="a/big", stream=True))).raw and len(b.seen) == 1
    a.seen, b.seen = [], []
    a.usual = b.usual = refusing(429, {"Retry-After": "0.01"})
    refused = await gateway.call(body=chat(model="a/big"))
    assert (len(a.seen), len(b.seen), refused.headers["x-should-retry"]) == (1, 2, "false")
    await a.stop()
    b.usual = answering()
    assert (await gateway.call(body=chat(model="a/big"))).status == 200


async def test_a_plan_that_hits_its_cap_is_marked_and_its_work_moves_on(serve, pair, standin):
    a, hook, told = pair[0], await standin(), []

    async def take(request):
        told.append(await request.json())
        return web.Response()

    hook.pages["/hook"] = take
    rest = f'[alerts]\nwebhook = "{hook.url.removesuffix("/v1")}/hook"\n[[budgets]]\nusd = 0.25\n[queues.a]\nslots = 1'
    gateway = await serve(config(pair, 'plan = { fee_usd = 20 }\nfallback = ["b"]', rest))
    asked = chat(model="a/big", max_tokens=100)
    assert (await gateway.call(body=asked)).headers["x-maitre-cost-usd"] == "0.00"
    gate = a.gate(refusing(429, type="usage_limit_reached", resets_at=time.time() + 3600))
    first = gateway.start(body=asked)
    await until(lambda: a.running)
    second = await gateway.enqueue(body=asked)
    gate.open()
    assert [answer.headers["x-maitre-provider"] for answer in await asyncio.gather(first, second)] == ["b", "b"]
    await until(lambda: any(each["event"] == "plan" for each in told))
    await gateway.restart()
    [plan] = (await gateway.status())["plans"]
    assert plan["state"] == "capped" and plan["resets"] and len(a.seen) == 2
    assert (await gateway.call(body=asked, pin="true")).code == "plan_exhausted"
    report = await spend(gateway)
    axes = ("metered_usd", "plan_fees_usd", "subscription_value_usd", "savings_usd", "counterfactual_savings_usd")
    assert [report[name] for name in axes] == [Decimal("0.2"), 20, Decimal("0.1"), 0, 0]
    assert (await gateway.request("DELETE", "/maitre/plans/a/quota")).status == 403
    await gateway.admin("DELETE", "/maitre/plans/a/quota")
    assert (await gateway.call(body=asked, pin="true")).status == 200


@pytest.mark.parametrize(
    ("path", "effort"),
    [
        (CHAT, {"reasoning_effort": "low"}),
        (RESPONSES, {"reasoning": {"effort": "low"}}),
        (MESSAGES, {"output_config": {"effort": "low"}}),
        (OLLAMA, {"think": "low"}),
    ],
)
async def test_best_value_follows_the_verdicts(serve, pair, path, effort):
    gateway = await serve(config(pair, rest='default_model = "a/big"'))

    async def judged(good):
        call = (await gateway.call(path=path, body=chat(model="b/small", **effort), intent="sum")).headers[
            "x-maitre-call"
        ]
        return await gateway.request("POST", "/maitre/feedback", json={"call": call, "good": good})

    async def served():
        return (await gateway.call(path=path, body=chat(model="best-value"), intent="sum")).headers["x-maitre-model"]

    await asyncio.gather(*(judged(True) for _ in range(19)))
    assert await served() == "big"
    assert (await judged(True)).json["measured_good"]
    assert await served() == "small" and effort.items() <= pair[1].seen[-1].body.items()
    report = await spend(gateway)
    assert (report["counterfactual_savings_usd"], report["savings_usd"]) == (Decimal("0.09"), 0)
    await judged(False)
    assert await served() == "big"
    assert (await gateway.request("POST", "/maitre/feedback", json={"call": "call_0", "good": True})).status == 404
