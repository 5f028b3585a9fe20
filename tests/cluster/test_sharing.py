import asyncio
import json
import random
import signal
from decimal import Decimal

from tests.harness import chat, one_queue, until
from tests.jobs.work import ended, get, job, submit, text_of, until_counts
from tests.money.paid import dime, entries, metered, spend
from tests.standin import answering, hanging, refusing


async def test_priority_status_and_ranks_are_the_whole_clusters(cluster, provider):
    a, b, c = await cluster(3, one_queue(provider.url))
    gate, blocker = await a.occupy(provider)
    calls = [await a.enqueue(f"slow {n}", priority="background", session=f"s{n}") for n in range(2)]
    await b.until_depth(2)
    calls.append(await b.enqueue("urgent"))
    await c.until_depth(3)
    assert (await c.admin("POST", "/maitre/sessions/s1/promote")).json["waiting"] == 1
    await b.until_queue(lambda queue: [waiter["priority"] for waiter in queue["waiting"]] == [0, 0, 100])
    calls.append(await b.enqueue("later", priority="background", session="s1"))
    gate.open()
    await asyncio.gather(blocker, *calls)
    assert provider.names == ["blocker", "slow 1", "urgent", "later", "slow 0"] and provider.most_running == 1

    async def all_counted():
        return (await spend(c))["calls"] == 5

    await until(all_counted)


async def test_an_unlabelled_sessions_lease_holds_at_any_gateway(cluster, provider):
    a, b = await cluster(2, one_queue(provider.url, 'warm = true\nidle_yield = "60s"'))
    provider.script, turns = [answering(tool=True)], chat("A long task")["messages"]
    await a.call("first", body=chat("A long task"))
    await a.until_queue(lambda queue: queue["holders"] and not queue["holders"][0]["running"])
    other = await a.enqueue("other", body=chat("Something else"))
    await b.until_depth(1)
    turns += [{"role": "assistant", "content": "ls"}, {"role": "user", "content": "a.txt"}]
    await b.call("second", body=chat(messages=turns))
    other.cancel()
    assert provider.names == ["first", "second"]


async def test_pauses_keys_and_caps_are_shared(cluster, provider):
    provider.usual = answering(output=100)
    a, b = await cluster(2, metered(provider.url, ""))
    gate = provider.gate(provider.usual)
    calls = [gateway.start(body=dime(), headers={"Idempotency-Key": "k"}) for gateway in (a, b, a, b)]
    await until(lambda: provider.running)
    gate.open()
    assert {answer.status for answer in await asyncio.gather(*calls)} == {200} and len(provider.seen) == 1
    await a.admin("PUT", "/maitre/budgets/cap", json={"usd": 1})

    async def heard_of():
        return (await b.admin("GET", "/maitre/budgets")).json["budgets"]

    await until(heard_of)
    answers = await asyncio.gather(*(gateway.call(body=dime()) for gateway in (a, b) * 15))
    assert sorted(answer.status for answer in answers) == [200] * 9 + [402] * 21
    await a.admin("DELETE", "/maitre/budgets/cap")
    provider.script = [refusing(429, {"Retry-After": "600"})]
    paused = a.start()
    await b.until_queue(lambda queue: queue["paused_s"] > 500)
    paused.cancel()


async def test_a_frozen_gateway_loses_what_it_had_and_cannot_finish_it(cluster, provider):
    provider.usual = answering(output=100)
    [a, b] = await cluster(2, metered(provider.url, rules="slots = 2"), ttl=4)
    b.process.terminate()  # so that the first owns the queue, and takes the job
    await until(lambda: b.process.poll() is not None)
    gate = provider.gate(answering(output=50))
    id = await submit(a, job(body={"max_tokens": 100}))
    await until(lambda: provider.running == 1)
    provider.script, call = [hanging], a.start(body=dime())
    await until(lambda: provider.running == 2)
    await b.restart()
    assert (await spend(b))["held_usd"] == Decimal("0.2")  # starting one gateway leaves another's holds alone
    a.process.send_signal(signal.SIGSTOP)
    try:
        gate.open()
        assert (await b.call(body=dime())).status == 200
        assert (await ended(b, id))["attempts"] == 2
    finally:
        a.process.send_signal(signal.SIGCONT)
    assert (await call).code == "store_unavailable"

    async def serves_again():
        return (await a.call(body=dime())).status == 200

    await until(serves_again)
    assert (await get(a, id))["result"]["usage"]["completion_tokens"] == 100
    firsts = [entry for entry in await entries(a) if not entry["correction"]]
    assert len(firsts) == len(provider.seen) == 5 and (await spend(a))["held_usd"] == 0


async def test_running_calls_outlast_a_short_outage_and_are_cut_by_a_long_one(cluster, postgres, provider):
    provider.usual = answering(output=100)
    [patient], [hasty] = await cluster(1, metered(provider.url)), await cluster(1, metered(provider.url), ttl=4)
    gate = provider.gate(provider.usual)
    running = patient.start(body=dime())
    await until(lambda: provider.running == 1)
    provider.script, doomed = [hanging], hasty.start(body=dime())
    await until(lambda: provider.running == 2)
    await asyncio.to_thread(postgres.stop)
    try:
        gate.open()
        assert (await running).status == 200
        waiting = patient.start(body=dime())
        assert (await doomed).code == (await hasty.call(body=dime())).code == "store_unavailable"
        await until(lambda: provider.seen[1].cut)
        assert len(provider.seen) == 2 and "PostgreSQL" in (await patient.status())["problems"][0]
    finally:
        await asyncio.to_thread(postgres.start)
    assert (await waiting).status == 200
    report = await spend(patient)
    assert (report["real_usd"], report["uncertain_usd"], report["held_usd"]) == (Decimal("0.2"), 0, 0)


async def test_db_copy_moves_the_ledger_and_the_jobs(serve, postgres, provider):
    provider.usual, url = answering(output=100), postgres.database()
    gateway = await serve(metered(provider.url))
    await gateway.call(body=dime())
    done, asked = await submit(gateway, [job(body={"max_tokens": 100}), job(body={"model": "tier:user"})])
    await until_counts(gateway, done=1, needs_input=1)
    assert "running" in (await gateway.command("db", "copy", url)).stderr
    await gateway.command("stop")
    await until(lambda: gateway.process.poll() is not None)
    assert json.loads((await gateway.command("db", "copy", url, "--json")).stdout)["real_usd"] == "0.20"
    assert "already" in (await gateway.command("db", "copy", url)).stderr
    (gateway.home / "maitre.toml").write_text(metered(provider.url) + f'[server]\ndatabase = "{url}"')
    for file in [*gateway.home.glob("spend.db*"), *gateway.home.glob("queue.db*")]:
        file.unlink()
    await gateway.restart()
    await gateway.call(body=dime())
    assert (await spend(gateway))["real_usd"] == Decimal("0.3") and text_of(await get(gateway, done))
    assert (await get(gateway, asked))["status"] == "needs_input"


async def test_the_longest_labels_fit_the_ledger(cluster, provider):
    [gateway], rng = await cluster(1, one_queue(provider.url)), random.Random(0)
    names = ["".join(chr(rng.randrange(0x4E00, 0x9FA0)) for _ in range(85)) for _ in range(5)]
    labels = dict(zip(("caller", "project", "session", "intent"), names, strict=False))
    assert (await gateway.call(body=chat(model=names[-1]), **labels)).status == 200
    assert (await gateway.call(caller=names[0] * 2)).status == 400 and (await spend(gateway))["calls"] == 1


async def test_a_key_that_was_lost_to_another_gateway_is_still_billed(cluster, provider):
    provider.usual = answering(output=100)
    a, b = await cluster(2, metered(provider.url, rules="slots = 2"))
    blockers = [await a.occupy(provider, body=dime()) for _ in range(2)]
    calls = [await gateway.enqueue(body=dime(), headers={"Idempotency-Key": "k"}) for gateway in (a, b)]
    refusal = provider.gate(refusing(500))
    for gate, call in blockers:
        gate.open()
        await call
    await a.until_queue(lambda queue: len(queue["holders"]) == 1 and not queue["depth"])
    refusal.open()
    assert sorted(answer.status for answer in await asyncio.gather(*calls)) == [200, 500]

    async def settled():
        report = await spend(a)
        return (report["real_usd"], report["held_usd"]) == (Decimal("0.104"), 0)

    await until(settled)


async def test_a_gateway_lets_go_of_a_queue_that_it_no_longer_has(cluster, provider):
    a, b = await cluster(2, one_queue(provider.url, "slots = 4"), ttl=6)
    b.process.terminate()  # so that the first owns the queue
    await until(lambda: b.process.poll() is not None)
    await a.call()
    config = (a.home / "maitre.toml").read_text()
    await a.save_config("schema_version = 1\n" + config[config.index("[server]") :])
    (b.home / "maitre.toml").write_text(config.replace("slots = 4", "slots = 2"))
    await b.restart()
    await b.until_queue(lambda queue: queue["slots"] == 2 and queue["depth"] == 0)
    assert (await b.call()).status == 200 and (await b.queue())["slots"] == 2
