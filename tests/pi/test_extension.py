"""Real pi processes with the extension, a daemon that they start themselves, and a stand-in model."""

import asyncio
import json
import os
import signal
import socket
import tomllib

import pytest

from tests.harness import command, until
from tests.pi.agent import bash, models, prompts, queued
from tests.standin import MESSAGES

HELLO = "Hello there"
CHILD = "pi --no-session --provider local --model m -p child </dev/null"


def configure(home, defaults="", rest="", listen="127.0.0.1:0"):
    text = f'[server]\nlisten = "{listen}"\nlog_file = "events.jsonl"\n[defaults]\nslots = 1\n{defaults}\n'
    (home / "maitre.toml").write_text(text + rest)


async def holders(home):
    [queue] = json.loads((await command(home, "status", "--json")).stdout)["queues"]
    return queue["holders"]


def events(home, kind):
    lines = map(json.loads, (home / "events.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == kind]


def wait_for(file):
    return bash(f"until test -e {file}; do sleep 0.05; done")


async def test_a_parent_and_the_child_that_it_starts_share_one_slot(pi, home, provider):
    configure(home, 'idle_yield = "never"')
    await command(home, "keys", "add", "someone")  # so that each needs the key that it is lent
    provider.script.append(bash(f"PI_SUBAGENT_CHILD=1 {CHILD}"))
    gate = provider.gate()
    parent = await pi(PI_QUEUE_GROUP="a, b/c")
    await parent.begin("parent")
    await until(lambda: len(provider.seen) == 2, 60)
    [child] = await holders(home)
    assert (child["role"], child["group"], child["caller"], child["running"]) == ("child", "a, b/c", "agent:pi", True)
    gate.open()
    assert await parent.finish() == HELLO
    assert (prompts(provider), provider.most_running) == (["parent", "child", "parent"], 1)
    assert HELLO in provider.seen[2].body["messages"][-1]["content"]  # the child's answer, as the tool's result
    assert all(queued(seen) and seen.headers["authorization"] == "Bearer pi-key" for seen in provider.seen)
    assert await holders(home) == []
    parent.process.stdin.close()
    await until(lambda: not (home / "gateway.json").exists())
    assert [line["sessionKey"] for line in events(home, "switch")] == [child["session"], parent.session]


async def test_a_run_keeps_its_slot_through_a_tool_and_the_queue_commands_reorder_the_line(pi, home, provider):
    configure(home, 'idle_yield = "1s"\nlease_ttl = "2s"\nwarn_after = "3s"')
    holder, first, second = await asyncio.gather(pi(), pi(PI_QUEUE_GROUP="g"), pi(PI_QUEUE_ROLE="child"))
    provider.script.append(wait_for("go"))
    await holder.begin("holder")
    await until(lambda: holder.of("tool_execution_start"))
    await first.begin("first")
    await until(lambda: "queued for local, 1 of 1 in line" in first.status)
    await second.begin("second")
    await until(lambda: "2 of 2 in line" in second.status)
    await until(lambda: any(f"behind {holder.session}" in notice for notice in first.notices))
    assert (await first.command("/queue")).splitlines() == [
        "local: 1 of 1 slots in use, waiting: 1 parent and 1 child, switches: 0",
        f"  holds {holder.session} (parent)",
        f"  #1 {first.session} (parent, g) ← this session",
        f"  #2 {second.session} (child)",
    ]
    assert "as a child" in await first.command("/queue demote")
    assert "as a parent" in await second.command("/queue promote")
    assert "Use /queue" in await second.command("/queue sideways")
    (home / "go").touch()
    assert await asyncio.gather(holder.finish(), first.finish(), second.finish()) == [HELLO] * 3
    assert prompts(provider) == ["holder", "holder", "second", "first"]
    assert first.status == second.status == ""


async def test_a_blocking_tool_yields_the_slot_and_an_interrupt_leaves_the_line(pi, home, provider):
    configure(home, 'idle_yield = "200ms"', rest='[clients]\nblocking_tools = ["bash"]')
    blocked, other = await asyncio.gather(pi(), pi())
    provider.script.append(wait_for("go"))
    gate = provider.gate()
    await blocked.begin("blocked")
    await until(lambda: blocked.of("tool_execution_start"))
    await other.begin("other")
    await until(lambda: len(provider.seen) == 2)
    (home / "go").touch()
    await until(lambda: "1 of 1 in line" in blocked.status)
    await blocked.ask("abort")
    await blocked.finish()
    assert (blocked.status, "0 parent and 0 child" in await other.command("/queue")) == ("", True)
    gate.open()
    assert (await other.finish(), await blocked.run("again")) == (HELLO, HELLO)
    assert prompts(provider) == ["blocked", "other", "again"]


async def test_only_queued_providers_are_rerouted_and_saving_the_config_changes_which(pi, home, provider, standin):
    theirs, second = await standin(), await standin()
    file = models(local=provider.url, theirs=theirs.url, cloud="https://llm.example.org/v1")
    own_url = {"id": "n", "baseUrl": second.url.removesuffix("/v1"), "api": "anthropic-messages"}
    file["providers"]["local"]["models"] = [{"id": "m", "headers": {"x-name": "kept"}}, own_url]
    (home / "models.json").write_text(json.dumps(file))
    (home / "extensions" / "theirs.ts").write_text(
        'export default (pi) => pi.registerProvider("theirs", { headers: { "x-name": "theirs" } });'
    )
    config = home / "maitre.toml"
    start = config.read_text()
    agent = await pi()
    assert await agent.run("Hi") == HELLO
    assert agent.notices == [f"maitre: Added local, local-2 to {config}"]
    assert (queued(provider.seen[0]), provider.names) == (True, ["kept"])
    await agent.ask("set_model", provider="local", modelId="n")
    assert await agent.run("Hi") == HELLO
    assert [(queued(seen), seen.path) for seen in second.seen] == [(True, MESSAGES)]

    rest = f'[providers.theirs]\nbase_url = "{theirs.url}"\n[providers.local]\nbase_url = "{provider.url}"\n'
    config.write_text(start + rest + "[queues.local]\nenabled = false\n")
    await until(lambda: "Reloaded" in (home / "maitre.log").read_text())
    for name in ("local", "theirs"):
        await agent.ask("set_model", provider=name, modelId="m")
        assert await agent.run("Hi") == HELLO
    assert (queued(provider.seen[1]), queued(theirs.seen[0]), theirs.names) == (False, False, ["theirs"])

    config.write_text(start + rest + "[queues.local]\nslot = 2\n")
    await until(lambda: "Keeping the last good" in (home / "maitre.log").read_text())
    assert (await agent.run("Hi"), await agent.run("Hi")) == (HELLO, HELLO)
    assert len([notice for notice in agent.notices if "queues.local.slot" in notice]) == 1


async def test_with_no_config_the_starter_is_written(pi, home, provider, serve):
    gateway = await serve()  # already running, so that nothing takes the default port
    file = models(local=provider.url, cloud="https://llm.example.org/v1", itself="http://localhost:4777/v1")
    (home / "models.json").write_text(json.dumps(file))
    agent = await pi(MAITRE_HOME=str(gateway.home))
    assert (await agent.run("Hi"), queued(provider.seen[0])) == (HELLO, True)
    written = tomllib.loads((gateway.home / "maitre.toml").read_text())
    assert (list(written["providers"]), written["queues"]) == (["cloud", "local"], {"cloud": {"enabled": False}})
    assert "Added cloud (not queued), local" in agent.notices[0]


async def test_a_run_outlives_a_killed_daemon_and_a_new_session_is_queued_too(pi, home, provider):
    provider.gate()
    agent = await pi(MAITRE_PRIORITY="background")
    await agent.begin("Hi")
    await until(lambda: provider.seen)
    os.kill(json.loads((home / "gateway.json").read_text())["pid"], signal.SIGKILL)
    assert await agent.finish() == HELLO
    await agent.ask("new_session")
    gate = provider.gate()
    await agent.begin("Hi")
    await until(lambda: len(provider.seen) == 3)
    [holder] = await holders(home)
    session = (await agent.ask("get_state"))["data"]["sessionId"]
    assert (holder["session"], holder["priority"], session == agent.session) == (session, 100, False)
    gate.open()
    assert (await agent.finish(), all(map(queued, provider.seen))) == (HELLO, True)


@pytest.mark.parametrize("fail_open", [True, False])
async def test_with_no_daemon_calls_go_ahead_unless_the_config_forbids_it(pi, home, provider, fail_open):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        configure(home, listen=listen, rest=f"[clients]\nfail_open = {json.dumps(fail_open)}")
        agent = await pi()
        assert (await agent.run("Hi") == HELLO) == fail_open
        [notice] = agent.notices
        assert "another program has that port" in notice
        assert ("unqueued" if fail_open else "no call is made") in notice
    assert await agent.run("Hi") == HELLO
    assert list(map(queued, provider.seen)) == [False] * fail_open + [True]


async def test_calls_go_ahead_when_maitre_has_been_moved(pi, home, provider):
    (home / "extensions" / "maitre" / "python.json").write_text(json.dumps(str(home / "gone")))
    agent = await pi()
    assert (await agent.run("Hi"), queued(provider.seen[0])) == (HELLO, False)
    assert "run `maitre install pi` again" in await agent.command("/queue")
