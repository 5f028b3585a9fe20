"""Admission hooks and cost sources."""

from decimal import Decimal

import pytest

from tests.harness import command, until
from tests.money.paid import dime, metered, spend

MODULE = """
import asyncio, time, maitre

def closed(call: maitre.Call) -> maitre.Decision:
    if call.caller == "raises":
        raise RuntimeError("A slip")
    if call.caller == "hangs":
        time.sleep(999)
    return None if call.caller == "forgets" else maitre.Decision(call.caller not in ("first", "both"), "closed")

@maitre.register_admission_hook
async def later(call):
    if call.caller == "awaits":
        await asyncio.Event().wait()
    return maitre.Decision(admit=call.caller not in ("second", "both"), reason=f"not {call.model} at {call.provider}")

def packaged(call):
    return maitre.Decision(call.caller != "third", "by entry point")

def invoices():
    yield maitre.Cost(id="1", usd="0.85", caller="tools")
    yield maitre.Cost(id="2", usd=-1)
"""


@pytest.fixture
def module(home, monkeypatch):
    (home / "mine.py").write_text(MODULE)
    (package := home / "mine-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[maitre.admission_hooks]\npackaged = mine:packaged\n")
    monkeypatch.setenv("PYTHONPATH", str(home))


async def test_the_first_refusal_wins_and_a_broken_hook_refuses(serve, provider, module):
    gateway = await serve(metered(provider.url, rest='[server]\nhooks = ["mine:closed"]\nhook_timeout = "300ms"'))
    reasons = {
        "both": "closed",
        "second": "not m at local",
        "third": "by entry point",
        "forgets": "not a maitre.Decision",
    }
    reasons |= {"awaits": "no answer in 0.3 s", "hangs": "no answer in 0.3 s", "raises": "raised RuntimeError"}
    for caller, reason in reasons.items():
        refused = await gateway.call(body=dime(), caller=caller)
        assert (refused.status, refused.code, reason in refused.json["error"]["message"]) == (
            403,
            "admission_denied",
            True,
        )
    assert "mine:closed raised RuntimeError" in str((await gateway.status())["problems"])
    assert "RuntimeError: A slip" in gateway.expect_traceback()
    audited = (await gateway.admin("GET", "/maitre/refusals")).json["refusals"][::-1]
    assert [(row["caller"], reasons[row["caller"]] in row["reason"]) for row in audited] == [(c, True) for c in reasons]
    assert (await gateway.call(body=dime())).status == 200
    assert (len(provider.seen), (await gateway.status())["problems"]) == (1, [])


async def test_a_hook_that_cannot_be_loaded_stops_the_start_and_fails_a_reload(serve, provider, home):
    broken = metered(provider.url, rest='[server]\nhooks = ["absent:hook"]')
    (home / "maitre.toml").write_text(broken)
    assert "cannot load 'absent:hook'" in (await command(home, "serve", "--listen", "127.0.0.1:0")).stderr
    gateway = await serve(metered(provider.url))
    await gateway.save_config(broken)
    assert "absent:hook" in (await gateway.status())["config_error"]


async def test_outside_costs_count_once_against_the_same_caps(serve, provider, module):
    gateway = await serve(metered(provider.url, rest='[server]\ncost_sources = ["mine:invoices"]'))
    assert "was not counted" in str((await gateway.status())["problems"])
    await gateway.restart()
    assert (await gateway.call(body=dime())).status == 200
    cost = {"id": "7", "usd": 0.01, "caller": "tools"}
    assert (await gateway.request("POST", "/maitre/costs/search", json=cost)).code == "forbidden"
    assert (await gateway.admin("POST", "/maitre/costs/search", json=[{"id": "8", "usd": 1}, {"id": 9}])).status == 400
    assert (await gateway.admin("POST", "/maitre/costs/search", json=[cost, cost])).status == 200
    assert (await gateway.call(body=dime())).code == "budget_exhausted"
    await until(lambda: "has begun to refuse calls" in gateway.output())
    report = await spend(gateway, "by=provider")
    assert (report["real_usd"], report["calls"]) == (Decimal("0.96"), 1)
    assert [row["provider"] for row in report["rows"]] == ["mine:invoices", "local", "search"]
