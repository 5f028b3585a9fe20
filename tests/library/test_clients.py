import asyncio
import email.utils
import subprocess
import sys
import threading
import time

import anthropic
import httpx2
import openai
import pytest

import maitre
from devtools.processes import free_port
from devtools.servers import MAITRE, at_home
from tests.harness import chat, one_queue, until
from tests.money.paid import dime, metered
from tests.standin import DIALECT_PATHS, answering, events, hanging, open_stream, refusing

QUICK = {"backoff": (0.01, 0.05)}


@pytest.mark.parametrize(
    ("headers", "least", "most"),
    [
        ({"Retry-After": "0.2"}, 0.15, 0.25),
        ({"retry-after-ms": "150", "Retry-After": "100"}, 0.1, 0.2),
        ({"Retry-After": email.utils.formatdate(0)}, 0, 0.05),
        ({"Retry-After": "soon"}, 0, 0.05),
        ({"Retry-After": "-5"}, 0, 0.05),
        ({}, 0, 0.05),
    ],
)
async def test_a_429_is_waited_out(provider, headers, least, most):
    provider.script, states = [refusing(429, headers)], []
    async with maitre.AsyncClient(provider.url, on_state=states.append, **QUICK) as client:
        assert (await client.call(chat())).text == "Hello there"
    [retrying] = [state for state in states if state.kind == "retrying"]
    assert least <= retrying.delay <= most and states[-1].kind == "running"
    assert len(provider.seen) == 2 and len({seen.headers["idempotency-key"] for seen in provider.seen}) == 1


async def test_failures_have_their_own_types(serve, provider):
    client = maitre.AsyncClient(provider.url, **QUICK)
    provider.usual = refusing(429)
    with pytest.raises((maitre.SaturatedError, maitre.DeadlineError)):
        await client.call(chat(), deadline=1)
    assert len(provider.seen) > 2
    for behaviour, kind in [
        (refusing(429, {"Retry-After": "60"}), maitre.SaturatedError),
        (hanging, maitre.DeadlineError),
        (refusing(500), maitre.ProviderError),
        (refusing(429, code="insufficient_quota"), maitre.BudgetError),
    ]:
        provider.usual, provider.seen = behaviour, []
        with pytest.raises(kind):
            await client.call(chat(), deadline=1)
        assert len(provider.seen) == 1
    gateway = await serve(metered(provider.url, "usd = 0.01"))
    with pytest.raises(maitre.BudgetError, match="could cost"):
        await maitre.AsyncClient(gateway.url).call(dime())
    with pytest.raises(maitre.RequestError):
        await maitre.AsyncClient(gateway.url).call(chat(), provider="nobody")
    with pytest.raises(maitre.UnreachableError):
        await maitre.AsyncClient(f"http://127.0.0.1:{free_port()}", **QUICK).call(chat())
    with pytest.raises(ValueError, match="priority"):
        maitre.Client(priorty=1)


async def test_a_waiting_call_shows_its_place_and_cancels_at_once(serve, provider):
    gateway, states = await serve(one_queue(provider.url)), []
    gate, blocker = await gateway.occupy(provider)
    first = await gateway.enqueue("first")
    call = asyncio.create_task(maitre.AsyncClient(gateway.url).call(chat(), on_state=states.append))
    await until(lambda: maitre.State("queued", 2) in states)
    call.cancel()
    await gateway.until_depth(1)
    gate.open()
    await asyncio.gather(blocker, first)
    assert call.cancelled() and provider.names == ["blocker", "first"]


async def test_cancelling_a_running_call_stops_the_provider(serve, provider):
    gateway, provider.usual = await serve(one_queue(provider.url)), hanging
    call = asyncio.create_task(maitre.AsyncClient(gateway.url + "/with/caller=me").call(chat()))
    await until(lambda: provider.running)
    call.cancel()
    await until(lambda: provider.seen[0].cut)


async def test_a_full_queue_is_waited_out_in_order(serve, provider):
    gateway, states = await serve(one_queue(provider.url, "max_depth = 0")), []
    gate, blocker = await gateway.occupy(provider)
    client = maitre.AsyncClient(gateway.url, queue=2, on_state=states.append)
    first = asyncio.create_task(client.call(chat("first")))
    await until(lambda: any(state.kind == "retrying" for state in states))
    second = asyncio.create_task(client.call(chat("second")))
    await until(lambda: any(state.reason == "client-side queue" for state in states))
    with pytest.raises(maitre.SaturatedError, match="client-side"):
        await client.call(chat())
    gate.open()
    await asyncio.gather(blocker, first, second)
    assert [seen.body["messages"][0]["content"] for seen in provider.seen[1:]] == ["first", "second"]


async def test_a_lost_reply_is_fetched_from_a_gateway_and_never_run_again(serve, provider, breaking):
    gateway = await serve(one_queue(provider.url))
    url, broken = await breaking(gateway.url, b"Hello")
    assert (await maitre.AsyncClient(url, **QUICK).call(chat())).text == "Hello there"
    assert broken and len(provider.seen) == 1
    url, broken = await breaking(provider.url, b"Hello")
    with pytest.raises(maitre.UnreachableError, match="may have run"):
        await maitre.AsyncClient(url, **QUICK).call(chat())
    assert len(provider.seen) == 2


@pytest.mark.parametrize("path", DIALECT_PATHS)
async def test_a_broken_stream_goes_on_where_it_broke(serve, provider, breaking, path):
    heard = asyncio.Event()

    async def in_two_parts(request, seen):
        before, content, end = events(path)
        stream = await open_stream(request, *before, *content[:-1])
        await heard.wait()
        await stream.write(b"".join([content[-1], *end]))
        return stream

    gateway, provider.script, said = await serve(one_queue(provider.url)), [in_two_parts], ""
    url, broken = await breaking(gateway.url, b" there")
    async for event in maitre.AsyncClient(url, **QUICK).stream(chat(), endpoint=path):
        if said := said + event.text:
            heard.set()
    assert said == "Hello there" and broken and len(provider.seen) == 1


async def test_the_official_sdks_on_the_transport(serve, provider):
    gateway, threads = await serve(one_queue(provider.url, "max_depth = 0")), set()
    transport = maitre.Transport(caller="sdk", on_state=lambda state: threads.add(threading.current_thread().name))
    gate, blocker = await gateway.occupy(provider)

    def blocking():
        http = httpx2.Client(transport=transport)
        client = openai.OpenAI(base_url=gateway.url + "/v1", api_key="k", max_retries=0, http_client=http)
        chunks = client.chat.completions.create(**chat(stream=True))
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    waiting = asyncio.create_task(asyncio.to_thread(blocking))
    await until(lambda: threads)
    gate.open()
    assert await waiting == "Hello there" and "maitre" not in threads
    await blocker
    http = httpx2.AsyncClient(transport=transport)
    client = anthropic.AsyncAnthropic(base_url=gateway.url, api_key="k", max_retries=0, http_client=http)
    assert (await client.messages.create(**chat(), max_tokens=5)).content[0].text == "Hello there"
    provider.usual = refusing(400, message="Too long")
    with pytest.raises(anthropic.BadRequestError, match="Too long"):
        await client.messages.create(**chat(), max_tokens=5)
    assert (await gateway.admin("GET", "/maitre/spend?caller=sdk")).json["calls"] == 3


async def test_a_refusal_after_keep_alives_is_still_a_refusal(serve, provider):
    gateway = await serve(one_queue(provider.url))
    gate, blocker = await gateway.occupy(provider)
    client = maitre.AsyncClient(gateway.url, headers={"x-stainless-read-timeout": "0.1"})
    with pytest.raises(maitre.SaturatedError, match="max_wait"):
        await anext(client.stream(chat(), max_wait=0.5))
    gate.open()
    await blocker


async def test_eight_processes_start_one_daemon_and_keep_to_its_limit(provider, home):
    async def slowly(request, seen):
        await asyncio.sleep(0.05)
        return await answering()(request, seen)

    provider.usual = slowly
    config = one_queue(provider.url, "slots = 2\nmax_depth = 2", rest='[server]\nlisten = "127.0.0.1:0"')
    (home / "maitre.toml").write_text(config)
    script = f"import maitre\nwith maitre.Client() as c: print([c.call({chat()}).text for _ in range(4)])"
    run = [sys.executable, "-c", script]
    workers = [await asyncio.create_subprocess_exec(*run, env=at_home(home), stdout=subprocess.PIPE) for _ in range(8)]
    said = [(await worker.communicate())[0] for worker in workers]
    assert all(each.count(b"Hello there") == 4 for each in said)
    assert len(provider.seen) == 32 and provider.most_running <= 2
    await until(lambda: not (home / "gateway.json").exists())


async def test_calls_inside_a_slot_run_on_its_lease(serve, provider, monkeypatch):
    gateway = await serve(one_queue(provider.url, 'lease_ttl = "600ms"'))
    monkeypatch.setenv("MAITRE_HOME", str(gateway.home))
    async with maitre.AsyncClient() as client, maitre.slot("local", session="s1"):
        outsider = await gateway.enqueue("outsider")
        await asyncio.to_thread(time.sleep, 1)  # beyond the lease's ttl
        async with maitre.slot("local"):
            await client.call(chat())
        assert [holder["session"] for holder in (await gateway.queue())["holders"]] == ["s1"] and not outsider.done()
    assert (await outsider).status == 200


async def test_a_slot_is_asked_for_again_after_a_crash_and_fails_open(serve, provider, home, monkeypatch):
    gateway = await serve(one_queue(provider.url, rest='[server]\nlisten = "127.0.0.1:0"'))
    monkeypatch.setenv("MAITRE_HOME", str(gateway.home))
    async with maitre.slot("local", session="kept"):
        gateway.process.kill()

        async def held_again():
            return "kept" in (await gateway.command("status", "--json")).stdout

        await until(held_again, 60)
    await until(lambda: not (gateway.home / "gateway.json").exists())
    (home / "file").touch()
    monkeypatch.setenv("MAITRE_HOME", str(home / "file"))
    with maitre.slot("local"), pytest.raises(maitre.UnreachableError), maitre.slot("other", fail_open=False):
        pass


def test_importing_loads_no_server_code_and_every_name_exists():
    script = "import maitre, sys; print({'aiohttp', 'httpx2', 'asyncio'} & set(sys.modules)); from maitre import *"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout == b"set()\n"


async def test_a_daemon_on_demand_awaits_its_first_client_and_stays_for_jobs(provider, home):
    (home / "maitre.toml").write_text(one_queue(provider.url, rest='[server]\nlisten = "127.0.0.1:0"'))
    daemon = await asyncio.create_subprocess_exec(*MAITRE, "serve", "--on-demand", env=at_home(home))
    await until((home / "gateway.json").exists)
    await asyncio.sleep(1.5)  # for its first look at the jobs
    gate = provider.gate(refusing(429, {"Retry-After": "2"}))
    async with maitre.AsyncClient() as client:
        id = (await client.submit(chat())).id
    assert daemon.returncode is None
    gate.open()
    assert await daemon.wait() == 0 and len(provider.seen) == 2
    async with maitre.AsyncClient() as client:
        assert (await client.job(id).result(timeout=0)).text == "Hello there"
    await until(lambda: not (home / "gateway.json").exists())
