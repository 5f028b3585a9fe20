import asyncio

import anthropic
import openai
import pytest

from tests.dashboard.watching import job, new_key, snapshot, submit, viewer
from tests.harness import chat, one_queue, until
from tests.standin import DIALECT_PATHS, hanging, hanging_mid_stream


async def first(gateway, among):
    return (await gateway.until_queue(lambda queue: queue[among]))[among][0]["call"]


async def cancel(gateway, among):
    return await gateway.admin("POST", f"/maitre/calls/{await first(gateway, among)}/cancel")


async def test_the_sdks_hear_of_it_and_do_not_try_again(serve, provider):
    gateway = await serve(one_queue(provider.url))
    gate, blocker = await gateway.occupy(provider)
    async with (
        openai.AsyncOpenAI(base_url=gateway.url + "/v1", api_key="none") as one,
        anthropic.AsyncAnthropic(base_url=gateway.url, api_key="none") as other,
    ):
        for sdk, create in ((openai, one.chat.completions.create), (anthropic, other.messages.create)):
            call = asyncio.create_task(create(**chat(max_tokens=5)))
            assert (await cancel(gateway, "waiting")).status == 200
            with pytest.raises(sdk.ConflictError, match="was cancelled"):
                await call
    gate.open()
    assert (await blocker).status == 200 and provider.names == ["blocker"]
    gone = await gateway.admin("POST", f"/maitre/calls/{(await blocker).headers['x-maitre-call']}/cancel")
    assert gone.code == "not_found"


async def test_a_running_stream_ends_in_an_error_and_frees_its_slot(serve, provider):
    gateway = await serve(one_queue(provider.url))
    for path in DIALECT_PATHS:
        provider.script.append(hanging_mid_stream)
        async with gateway.http.post(gateway.url + path, json=chat(stream=True)) as response:
            await cancel(gateway, "holders")
            assert b'"code":"cancelled"' in (await response.read()).strip().splitlines()[-1]
        await until(lambda: provider.seen[-1].cut)
        await gateway.until_empty()
    assert (await gateway.admin("GET", "/maitre/spend")).json["calls"] == len(DIALECT_PATHS)


async def test_all_who_joined_it_hear_and_its_key_does_not_run_it_again(serve, provider):
    gateway = await serve(one_queue(provider.url))
    provider.script.append(hanging_mid_stream)
    same = {"json": chat(stream=True), "headers": {"idempotency-key": "k"}}
    responses = [await gateway.http.post(gateway.url + DIALECT_PATHS[0], **same) for _ in range(2)]
    await cancel(gateway, "holders")
    for response in responses:
        assert b'"code":"cancelled"' in await response.read()
    assert (await gateway.request("POST", DIALECT_PATHS[0], **same)).code == "outcome_unknown"
    assert len(provider.seen) == 1


async def test_only_its_caller_or_an_admin_may(serve, provider):
    gateway = await serve(one_queue(provider.url))
    ada, bob = [await new_key(gateway, caller) for caller in ("ada", "bob")]
    _, call = await gateway.occupy(provider, key=ada)
    await submit(gateway, caller="ada")
    for among in ("waiting", "holders"):
        path = f"/maitre/calls/{await first(gateway, among)}/cancel"
        statuses = [(await gateway.request("POST", path, headers={"x-maitre-key": key})).status for key in (bob, ada)]
        assert statuses == [404, 200]
        await gateway.until_depth(0)
    assert (await call).code == "cancelled"


async def test_gateways_that_share_a_queue(serve, provider, postgres):
    config = one_queue(provider.url, rest=f'[server]\ndatabase = "{postgres.database()}"')
    here, there = await serve(config), await serve(config)
    _, call = await there.occupy(provider, caller="elsewhere")
    assert "another gateway" in (await cancel(here, "holders")).json["error"]["message"]
    await cancel(there, "holders")
    assert (await call).code == "cancelled"
    await here.until_empty()

    provider.script.append(hanging)
    id = await submit(there)
    await until(lambda: len(provider.seen) == 2)
    assert (await cancel(here, "holders")).json["job"] == id
    assert (await job(there, id))["status"] == "cancelled"
    await until(lambda: provider.seen[-1].cut)
    async with viewer(here) as response:
        seen = await snapshot(response, lambda seen: seen["money"]["today"]["calls"] == 2)
    assert seen["queues"][0]["timeline"]["leases"][0]["caller"] == "elsewhere"
    assert b'maitre_jobs{status="cancelled"} 1.0' in (await there.request("GET", "/metrics")).raw
