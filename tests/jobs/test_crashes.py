import asyncio
import contextlib
import os
import random
import sqlite3
from collections import Counter

import pytest

from tests.harness import until
from tests.jobs.work import job, said, saying, submit, until_counts
from tests.money.paid import metered, spend

KILLS = int(os.environ.get("MAITRE_TEST_KILLS", 15))
JOBS = 100 * KILLS


@pytest.mark.timeout(60 + 10 * KILLS)
@pytest.mark.parametrize("database_url", [None])
async def test_no_kill_loses_a_job_or_settles_an_attempt_twice(serve, provider):
    """Half of the jobs are under a budget, and so have holds."""
    rng, allowed = random.Random(6), asyncio.Semaphore(0)

    async def echo(request, seen):
        await allowed.acquire()  # so that the jobs last through all the kills
        return await saying(said)(request, seen)

    provider.usual = echo
    gateway = await serve(metered(provider.url, 'usd = 1000\ncaller = "even"', rules="slots = 8"))
    orders = [job(str(n), {"max_tokens": 5}, caller=("even", "odd")[n % 2], max_attempts=100) for n in range(JOBS)]
    ids = await submit(gateway, orders)
    for _ in range(KILLS):
        target = len(provider.seen) + rng.randrange(1, 90)
        for _ in range(90):
            allowed.release()
        await until(lambda: len(provider.seen) >= target)  # noqa: B023
        gateway.process.kill()
        await gateway.restart()
    provider.usual = saying(said)
    for _ in range(JOBS):
        allowed.release()
    await until_counts(gateway, done=JOBS)
    assert (await spend(gateway))["held_usd"] == 0
    jobs = []
    for start in range(0, JOBS, 1000):
        jobs += (await gateway.admin("POST", "/maitre/jobs/get", json={"ids": ids[start : start + 1000]})).json["jobs"]
    assert [each["result"]["choices"][0]["message"]["content"] for each in jobs] == [str(n) for n in range(JOBS)]
    with contextlib.closing(sqlite3.connect(gateway.home / "spend.db")) as db:
        ledger = db.execute("SELECT attempt, call, basis FROM ledger WHERE calls OR correction").fetchall()
    bases, sent = Counter(basis for _, _, basis in ledger), Counter(said(seen) for seen in provider.seen)
    assert len({attempt for attempt, _, _ in ledger}) == len(ledger) >= sum(each["attempts"] for each in jobs)
    assert {call for _, call, basis in ledger if basis == "billed"} == {each["call"] for each in jobs}
    assert bases["billed"] == JOBS and bases["uncertain"] >= len(provider.seen) - JOBS > 0
    assert all(sent[str(n)] <= each["attempts"] for n, each in enumerate(jobs))
