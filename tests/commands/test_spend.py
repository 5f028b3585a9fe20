"""The three axes and the plans, as `maitre spend` and `maitre status` show them."""

import csv
import json
import time
from datetime import UTC, datetime

import pytest
from aiohttp import web

from tests.harness import chat
from tests.standin import CHAT, refusing, whole


@pytest.fixture
async def gateway(serve, provider, database_url):
    """A reply costs $2 on `m`, and $0.20 on `cheap`."""

    def paid(name, extra=""):
        return f'[providers.{name}]\nbase_url = "{provider.url}"\nself_hosted = false\nmodels = ["*"]\n{extra}\n'

    return await serve(
        'default_model = "api/m"\n'
        + (f'[server]\ndatabase = "{database_url}"\n' if database_url else "")
        + paid("api")
        + "".join(paid(name, "plan = { fee_usd = 3 }") for name in ("busy", "idle", "vague"))
        + "[prices.m]\ninput = 0\noutput = 1e6\n[prices.cheap]\ninput = 0\noutput = 1e5\n"
    )


def lines(done):
    assert done.returncode == 0, done.stderr
    return [" ".join(line.split()) for line in done.stdout.splitlines()]


async def test_a_plan_earns_its_fee_by_the_whole_month(gateway):
    for model in ("busy/m", "busy/m", "idle/m", "vague/unheard-of", "api/m"):
        assert (await gateway.call(body=chat(model=model), caller="team")).status == 200
    shown = lines(await gateway.command("spend", "--by", "route"))
    assert shown[1:4] == [
        "fee 0 0 0 $9.00 $0.00 $0.00",
        "provider prefix 5 50 10 $2.00 $6.00 $0.00",
        "total 5 50 10 $11.00 $6.00 $0.00",
    ]
    assert "Real dollars: $2.00 metered, $9.00 plan fees." in shown
    assert {"busy 2 $3.00 $4.00 yes", "idle 1 $3.00 $2.00 no", "vague 1 $3.00 $0.00 + unpriced unknown"} <= set(shown)

    narrow = (await gateway.admin("GET", "/maitre/spend?since=1m&caller=nobody&provider=busy")).json
    assert narrow["real_usd"] == "0.00"
    assert narrow["plans"] == [
        {"provider": "busy", "fee_usd": "3.00", "subscription_value_usd": "4.00"}
        | {"calls": 2, "unpriced": 0, "earned": True}
    ]
    today = str(datetime.now(UTC).date())
    assert len((await gateway.admin("GET", f"/maitre/spend?until={today}")).json["plans"]) == 3
    assert (await gateway.admin("GET", "/maitre/spend?until=2020-01-31")).json["plans"] == []

    key = json.loads((await gateway.command("keys", "add", "team", "--json")).stdout)["key"]
    own = (await gateway.request("GET", "/maitre/spend", headers={"x-maitre-key": key})).json
    assert (own["real_usd"], own["plans"]) == ("2.00", [])


async def test_the_counterfactual_is_kept_apart_from_savings(gateway):
    for _ in range(20):
        call = (await gateway.call(body=chat(model="api/cheap"), intent="sort")).headers["x-maitre-call"]
        await gateway.request("POST", "/maitre/feedback", json={"call": call, "good": True})
    await gateway.call(body=chat(model="best-value"), intent="sort", caller="thrifty")
    job = {"body": chat(), "dedup": True, "caller": "thrifty"}
    for each in (await gateway.request("POST", "/maitre/jobs", json=[job, job])).json:
        await gateway.request("GET", f"/maitre/jobs/{each['id']}?wait=20")
    shown = lines(await gateway.command("spend", "--caller", "thrifty"))
    assert "Savings: $0.00 cache, $0.00 batch, $2.00 dedup." in shown
    assert any(line.startswith("Not in the savings: $1.80 by best-value") for line in shown)
    rows = {row["caller"]: row for row in csv.DictReader(lines(await gateway.command("spend", "--csv")))}
    wanted = {"real_usd": "2.20", "metered_usd": "2.20", "savings_usd": "2.00", "dedup_savings_usd": "2.00"}
    assert rows["thrifty"].items() >= (wanted | {"counterfactual_savings_usd": "1.80"}).items()
    assert rows["plan:idle"].items() >= {"real_usd": "3.00", "metered_usd": "0.00", "plan_fees_usd": "3.00"}.items()


async def test_a_fee_counts_against_no_budget_and_no_export(gateway, tmp_path):
    await gateway.admin("PUT", "/maitre/budgets/all", json={"usd": 2, "per": "month"})
    assert (await gateway.call(body=chat(model="api/m", max_tokens=2))).status == 200
    assert (await gateway.admin("GET", "/maitre/budgets")).json["budgets"][0]["spent_usd"] == "2.00"
    today = datetime.now(UTC).date()
    (export := tmp_path / "export.csv").write_text(f"date,model,cost\n{today.replace(day=1)},m,0\n{today},m,2\n")
    assert "The ledger agrees with the export." in lines(await gateway.command("spend", "reconcile", export))


async def test_status_shows_plans_and_jobs(gateway, provider):
    resets = int(time.time()) + 3600

    async def half_used(request, seen):
        return web.json_response(whole(CHAT), headers={"x-codex-primary-used-percent": "50"})

    provider.script += [half_used, refusing(429, type="usage_limit_reached", resets_at=resets)]
    for model in ("idle/m", "busy/m"):
        await gateway.call(body=chat(model=model))
    await gateway.request("POST", "/maitre/jobs", json={"body": chat(model="tier:user")})
    shown = lines(await gateway.command("status"))
    until = datetime.fromtimestamp(resets, UTC).strftime("%Y-%m-%d %H:%M")
    assert shown[-4].startswith("plan busy: capped")
    assert f"resets {until} UTC" in shown[-4]
    assert shown[-3:] == [
        "plan idle: healthy, 50% used, $3.00 a month",
        "plan vague: healthy, $3.00 a month",
        "jobs: 1 needs_input",
    ]
