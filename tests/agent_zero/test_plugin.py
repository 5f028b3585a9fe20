"""The installed plugin, in a stand-in for Agent Zero, against a real gateway."""

import asyncio
import subprocess
import sys

import pytest

from devtools.processes import free_port
from devtools.servers import MAITRE
from tests.agent_zero import host
from tests.agent_zero.host import HandledException, InterventionException
from tests.harness import one_queue, until
from tests.standin import CHAT, events, hanging_mid_stream, open_stream, overload_event, refusing, streaming

WARM = 'warm = true\nidle_yield = "10m"\nturn_grace = "10m"'


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero") / "usr"
    (folder / "plugins").mkdir(parents=True)
    subprocess.run([*MAITRE, "install", "agent-zero", folder], check=True)
    return folder / "plugins" / "maitre"


@pytest.fixture
def keys():
    return {}


@pytest.fixture
def agent_at(plugin, keys, monkeypatch):
    monkeypatch.syspath_prepend(plugin.parents[2])
    for name, module in host.modules(keys).items():
        monkeypatch.setitem(sys.modules, name, module)
    yield lambda url, *args, model=None, **settings: host.Agent(
        plugin, host.Model(url, **model or {}), *args, **settings
    )
    for name in [name for name in sys.modules if name.partition(".")[0] == "usr"]:
        del sys.modules[name]


@pytest.fixture
async def gateway(serve, provider):
    return await serve(one_queue(provider.url))


async def showing(agent, text, call=None):
    """Start a call, and return it once the progress line has this text."""
    task = asyncio.create_task(call or agent.chat())
    await until(lambda: text in agent.log.progress or task.done())
    assert text in agent.log.progress
    return task


def keys_sent(agent):
    return [given["extra_headers"]["idempotency-key"] for given in agent.model.tries]


@pytest.mark.parametrize("kind", ["chat", "utility"])
async def test_the_place_in_line_is_progress_not_an_error(agent_at, gateway, provider, kind):
    gate, blocker = await gateway.occupy(provider)
    other = await gateway.enqueue()
    agent = agent_at(gateway.url)
    call = await showing(agent, "A0: queued, number 2 in line", getattr(agent, kind)())
    gate.open()
    assert await call == "Hello there"
    await asyncio.gather(blocker, other)
    assert (agent.log.progress, agent.log.items) == ("Calling", [])
    (given,) = agent.model.tries
    assert given["max_retries"] == given["a0_retry_attempts"] == given["client"].max_retries == 0
    assert "sk-" not in provider.seen[-1].headers["authorization"]


@pytest.mark.parametrize(
    ("queue", "code"), [("max_depth = 0", "queue_full"), ('max_wait = "300ms"', "queue_timeout")], ids=["429", "event"]
)
async def test_a_refused_call_goes_again_and_runs_once(agent_at, serve, provider, queue, code):
    gateway = await serve(one_queue(provider.url, queue))
    gate, blocker = await gateway.occupy(provider)
    agent = agent_at(gateway.url, model={"extra_headers": {"x-stainless-read-timeout": "0.1"}}, backoff_min="300ms")
    call = await showing(agent, f"({code})")
    gate.open()
    assert await call == "Hello there"
    await blocker
    assert len(keys_sent(agent)) > len(set(keys_sent(agent))) == 1
    assert [len(seen.body["messages"]) for seen in provider.seen] == [1, 2]
    assert not agent.log.items


@pytest.mark.parametrize(("queue", "code"), [("", "deadline"), ("max_depth = 0", "queue_full")])
async def test_the_deadline_ends_the_wait_with_a_warning(agent_at, serve, provider, queue, code):
    gateway = await serve(one_queue(provider.url, queue))
    gate, blocker = await gateway.occupy(provider)
    agent = agent_at(gateway.url, deadline="1s")
    with pytest.raises(HandledException):
        await agent.chat()
    assert [(item["type"], item["content"].endswith(f"({code})")) for item in agent.log.items] == [("warning", True)]
    await gateway.until_depth(0)
    gate.open()
    await blocker
    assert provider.names == ["blocker"]


@pytest.mark.parametrize(("queue", "shown"), [("", "queued"), ("max_depth = 0", "retrying")])
@pytest.mark.parametrize("how", ["message", "message in a utility call", "kill"])
async def test_a_wait_can_be_interrupted(agent_at, serve, provider, queue, shown, how):
    gateway = await serve(one_queue(provider.url, queue))
    gate, blocker = await gateway.occupy(provider)
    agent = agent_at(gateway.url)
    call = await showing(agent, shown, agent.utility() if "utility" in how else None)
    if how == "kill":
        call.cancel()
    else:
        agent.intervention = "Stop"
    with pytest.raises(asyncio.CancelledError if how == "kill" else InterventionException):
        await call
    assert agent.heard == (["Stop"] if how == "message" else [])
    assert (agent.log.progress, agent.log.items) == ("Calling", [])
    await gateway.until_depth(0)
    gate.open()
    await blocker
    assert provider.names == ["blocker"]


async def test_a_background_call_is_silent_and_last(agent_at, gateway, provider):
    gate, blocker = await gateway.occupy(provider)
    quiet, agent = agent_at(gateway.url), agent_at(gateway.url)
    quiet.intervention = "For the agent's own loop"
    background = asyncio.create_task(quiet.utility(background=True))
    await gateway.until_depth(1)
    call = await showing(agent, "number 1 in line")
    gate.open()
    await asyncio.gather(background, call, blocker)
    assert quiet.log.shown == ["Calling"]


async def test_the_client_side_queue_is_shared_and_bounded(agent_at, serve, provider):
    gateway = await serve(one_queue(provider.url, "max_depth = 0"))
    gate, blocker = await gateway.occupy(provider)
    first, second, third = (agent_at(gateway.url, queue=2) for _ in range(3))
    calls = [await showing(first, "retrying"), await showing(second, "number 2 in line")]
    with pytest.raises(HandledException, match="client-side queue is full"):
        await third.chat()
    assert not second.model.tries + third.model.tries
    gate.open()
    await blocker
    assert await asyncio.gather(*calls) == ["Hello there"] * 2


@pytest.mark.parametrize("behaviour", [refusing(500), streaming(*events(CHAT)[1], overload_event(CHAT))])
async def test_a_failure_is_an_error_and_is_not_sent_again(agent_at, gateway, provider, behaviour):
    provider.usual = behaviour
    agent = agent_at(gateway.url)
    with pytest.raises(HandledException):
        await agent.chat()
    assert [item["type"] for item in agent.log.items] == ["error"]
    assert len(agent.model.tries) == len(provider.seen) == 1


async def test_a_providers_400_is_left_for_agent_zero_to_repair(agent_at, gateway, provider):
    provider.usual = refusing(400)
    with pytest.raises(host.WrappedError):
        await agent_at(gateway.url).chat()


async def test_a_wrong_address_fails_soon_and_names_it(agent_at):
    agent = agent_at(url := f"http://127.0.0.1:{free_port()}", backoff_min="10ms")
    with pytest.raises(HandledException, match=url):
        await agent.chat()
    assert len(agent.model.tries) == 3


async def test_a_broken_stream_goes_on_where_it_stopped(agent_at, gateway, provider):
    before, content, end = events(CHAT)
    go_on, writers = asyncio.Event(), []

    async def halting(request, seen):
        response = await open_stream(request, *before, content[0])
        await go_on.wait()
        await response.write(b"".join([*content[1:], *end]))
        return response

    async def copy(reader, writer):
        writers.append(writer)
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def relay(reader, writer):
        back, out = await asyncio.open_connection("127.0.0.1", gateway.url.rpartition(":")[2])
        await asyncio.gather(copy(reader, out), copy(back, writer), return_exceptions=True)

    provider.usual = halting
    async with await asyncio.start_server(relay, "127.0.0.1") as server:
        agent = agent_at(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", backoff_min="10ms")
        call = asyncio.create_task(agent.chat())
        await until(lambda: agent.chunks)
        for writer in writers:
            writer.close()
        await until(lambda: len(agent.model.tries) == 2)
        go_on.set()
        assert await call == "Hello there"
    assert (agent.chunks, len(provider.seen)) == (["Hello", " there"], 1)


async def test_a_model_that_goes_on_after_a_tool_request_is_cut(agent_at, gateway, provider):
    provider.usual = hanging_mid_stream
    assert await agent_at(gateway.url).chat(stop_at="Hello") == "Hello"
    await until(lambda: provider.seen[0].cut)


async def test_an_agent_keeps_its_lease_for_a_turn_and_yields_to_its_own(agent_at, serve, provider):
    gateway = await serve(one_queue(provider.url, WARM))
    parent, child = agent_at(gateway.url, deadline=20), agent_at(gateway.url, 1, deadline=20)

    async def holders():
        return [(holder["caller"], holder["session"], holder["role"]) for holder in (await gateway.queue())["holders"]]

    await parent.chat()
    await parent.utility()
    await parent.chat()
    assert await holders() == [("agent:agent-zero", "chat-A0", "parent")]
    await child.chat()
    assert await holders() == [("agent:agent-zero", "chat-A1", "child")]
    await child.extensions("monologue_end", loop_data=None)
    await gateway.until_empty()


async def test_a_gateway_with_keys(agent_at, serve, provider, keys):
    gateway = await serve(one_queue(provider.url))
    gate, blocker = await gateway.occupy(provider)
    key = (await gateway.command("keys", "add", "zero")).stdout.split()[0]
    agent = agent_at(gateway.url)
    with pytest.raises(HandledException, match="needs a valid maitre key"):
        await agent.chat()
    keys["maitre"] = key
    call = await showing(agent, "number 1 in line")
    gate.open()
    assert await call == "Hello there"
    await blocker


async def test_a_caller_in_the_base_url_is_kept(agent_at, gateway, provider):
    gate, blocker = await gateway.occupy(provider)
    call = await showing(agent_at(gateway.url + "/with/group=g,caller=agent:mine"), "number 1 in line")
    assert (await gateway.queue())["waiting"][0]["caller"] == "agent:mine"
    gate.open()
    await asyncio.gather(call, blocker)


@pytest.mark.parametrize(
    ("name", "value"), [("deadline", "soon"), ("deadline", 0), ("backoff_min", "1h"), ("queue", -1), ("qeue", 1)]
)
async def test_a_wrong_setting_is_named_and_nothing_is_sent(agent_at, name, value):
    agent = agent_at(f"http://127.0.0.1:{free_port()}", **{name: value})
    with pytest.raises(HandledException, match=f"settings are wrong.*{name.partition('_')[0]}"):
        await agent.chat()
    assert ([item["type"] for item in agent.log.items], agent.model.tries) == (["error"], [])


async def test_other_providers_are_left_alone(agent_at):
    agent = agent_at(f"http://127.0.0.1:{free_port()}", model={"provider": "openrouter"})
    data = {"model": agent.model, "background": False}
    await agent.extensions("chat_model_call_before", call_data=data)
    assert data["model"] is agent.model
