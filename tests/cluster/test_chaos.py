"""Three gateways under load, while they are killed and frozen and the database restarts."""

import asyncio
import contextlib
import itertools
import os
import random
import signal
from decimal import Decimal

import aiohttp

from tests.harness import chat, until
from tests.jobs.work import job, said, submit, until_counts
from tests.money.paid import entries, metered, spend
from tests.standin import answering

SLOTS, RATE, JOBS = 4, 40, 150
FAULTS = int(os.environ.get("MAITRE_TEST_FAULTS", 6))


async def test_limits_budgets_and_jobs_hold_through_faults(cluster, postgres, provider):
    rng = random.Random(8)

    async def answer(request, seen):
        await asyncio.sleep(rng.uniform(0.02, 0.2))
        return await answering(output=10)(request, seen)

    async def load(number):
        for n in itertools.count():
            gateway, caller = rng.choice(gateways), rng.choice(["capped", "capped", "free"])
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(8):
                    await gateway.call(caller, body=chat(f"call {number}.{n}", max_tokens=50), caller=caller)
            await asyncio.sleep(0.05)

    async def kill(gateway):
        gateway.process.kill()
        await gateway.restart()

    async def freeze(gateway):
        gateway.process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(rng.choice([1, 5]))
        finally:
            gateway.process.send_signal(signal.SIGCONT)

    async def restart_database(_):
        await asyncio.to_thread(postgres.stop)
        await asyncio.to_thread(postgres.start)

    provider.usual = answer
    rules = f'slots = {SLOTS}\nlimits = [{{ requests = {RATE}, per = "2s" }}]'
    gateways = await cluster(3, metered(provider.url, 'usd = 1\ncaller = "capped"', rules=rules), ttl=4)
    await submit(gateways[0], [job(f"job {n}", {"max_tokens": 50}, max_attempts=100) for n in range(JOBS)])
    loads = [asyncio.create_task(load(number)) for number in range(8)]
    for fault in itertools.islice(itertools.cycle([kill, freeze, restart_database]), FAULTS):
        before = len(provider.seen)
        await until(lambda: len(provider.seen) > before + 30, 60)  # noqa: B023
        await fault(rng.choice(gateways))
    for task in loads:
        task.cancel()
    await until_counts(gateways[0], done=JOBS)

    async def nothing_is_held():
        return not (await spend(gateways[0]))["held_usd"] and not (await gateways[0].queue())["holders"]

    await until(nothing_is_held)
    times = [seen.at for seen in provider.seen]
    assert (
        provider.most_running <= SLOTS
        and min(late - early for early, late in zip(times, times[RATE:], strict=False)) >= 2
    )
    capped = await spend(gateways[1], "caller=capped")
    assert Decimal("0.01") * provider.names.count("capped") <= capped["real_usd"] <= 1 and capped["real_usd"] > Decimal(
        "0.3"
    )
    ledger = [entry for entry in await entries(gateways[2]) if entry["caller"] == "anonymous"]
    sent = [said(seen) for seen in provider.seen if said(seen).startswith("job")]
    certain = {entry["attempt"] for entry in ledger if entry["status"] == 200}
    possible = {entry["attempt"] for entry in ledger if entry["calls"]}
    assert len(set(sent)) == JOBS <= len(certain) <= len(sent) <= len(possible)
