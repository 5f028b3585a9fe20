"""The lease socket, as pi-llm-queue's clients use it."""

import asyncio
import json
import signal
import sys

import pytest

from tests.harness import one_queue

HOLDER = """
import socket, sys, time
peer = socket.socket(socket.AF_UNIX)
peer.connect(sys.argv[1])
peer.sendall(b'{"op": "acquire", "queueKey": "local", "sessionKey": "doomed"}\\n')
while True:
    time.sleep(0.05)
    peer.sendall(b'{"op": "renew"}\\n')
"""


class Peer:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    def send(self, op, session=None, queue="local", **fields):
        keys = {"queueKey": queue, "sessionKey": session} if session else {}
        self.writer.write(json.dumps({"op": op} | keys | fields).encode() + b"\n")

    async def read(self):
        return json.loads(await self.reader.readline())

    async def ask(self, *args, **fields):
        self.send(*args, **fields)
        return await self.read()

    async def line(self, name="local"):
        [queue] = [queue for queue in (await self.ask("status"))["queues"] if queue["queueKey"] == name]
        return [[entry["sessionKey"] for entry in queue[part]] for part in ("holders", "waiting")], queue["switches"]


@pytest.fixture
async def connect():
    peers = []

    async def open_peer(gateway):
        peers.append(Peer(*await asyncio.open_unix_connection(gateway.home / "maitre.sock")))
        return peers[-1]

    yield open_peer
    for peer in peers:
        peer.writer.close()


async def test_leases_go_by_role_and_belong_to_their_connection(serve, provider, connect):
    gateway = await serve(one_queue(provider.url, 'idle_yield = "never"'))
    first, second = await connect(gateway), await connect(gateway)
    granted = {"op": "granted", "queueKey": provider.url, "sessionKey": "a", "leaseTtlMs": 30000, "idleYieldMs": 0}
    assert await first.ask("acquire", "a", provider.url) == await first.ask("acquire", "a", provider.url) == granted
    for session, role in (("child", "child"), ("child", "child"), ("parent", "parent"), ("gone", "parent")):
        second.send("acquire", session, role=role)
    second.send("cancel", "gone")
    assert await second.ask("release", "a") == {"op": "ok"}
    assert (await second.ask("renew", "a"))["granted"] is False
    assert (await first.ask("renew", "a"))["granted"] is True
    assert await second.line() == ([["a"], ["parent", "child"]], 0)
    second.send("role", "parent", role="child")
    assert await second.line() == ([["a"], ["child", "parent"]], 0)
    first.send("bye")
    assert (await second.read())["sessionKey"] == "child"
    assert await second.line() == ([["child"], ["parent"]], 1)


async def test_leases_and_calls_share_slots_and_a_holders_call_runs_on_its_lease(serve, provider, connect):
    gateway = await serve(one_queue(provider.url))
    peer = await connect(gateway)
    await peer.ask("acquire", "mine")
    waiter = await gateway.enqueue("other")
    assert (await gateway.call("own", session="mine", max_wait=0)).status == 200
    await peer.ask("release", "mine")
    await waiter
    assert provider.names == ["own", "other"]


async def test_an_idle_holder_that_reports_activity_yields_and_is_told(serve, connect):
    gateway = await serve('[server]\nlog_file = "events.jsonl"\n[defaults]\nidle_yield = "100ms"')
    idle, waiter = await connect(gateway), await connect(gateway)
    assert (await idle.ask("acquire", "a", "unknown", activity=True))["idleYieldMs"] == 100
    assert (await waiter.ask("acquire", "b", "unknown"))["op"] == "granted"
    assert (await idle.ask("renew", "a", "unknown"))["granted"] is False
    [evicted] = await gateway.events("evict")
    assert (evicted["queueKey"], evicted["sessionKey"], evicted["reason"]) == ("unknown", "a", "idle")


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_holder_that_is_killed_or_frozen_frees_its_slot(serve, provider, fate):
    gateway = await serve(one_queue(provider.url, 'lease_ttl = "1s"'))
    holder = await asyncio.create_subprocess_exec(sys.executable, "-c", HOLDER, gateway.home / "maitre.sock")
    try:
        await gateway.until_queue(lambda queue: queue["holders"])
        assert (await gateway.call(max_wait="1.5s")).code == "queue_timeout"
        holder.send_signal(fate)
        assert (await gateway.call()).status == 200
    finally:
        if holder.returncode is None:
            holder.kill()
        await holder.wait()


async def test_garbage_harms_no_other_client(serve, provider, connect):
    gateway = await serve(one_queue(provider.url))
    good, bad = await connect(gateway), await connect(gateway)
    await good.ask("acquire", "a")
    lines = [b"\xff\x00", b"[]", b"null", b'{"op": "close"}', b'{"op": "acquire"}', b'{"x":' + b"[" * 50_000]
    lines += [b'{"op": "acquire", "queueKey": 1}', b'{"op":"acquire","queueKey":"http://[","sessionKey":"\\u001b"}']
    for line in lines:
        bad.writer.write(line + b"\n")
        assert (await bad.read()).keys() == {"op", "reason"}
    bad.writer.write(b"x" * 100_002)
    assert await bad.reader.read() == b""
    assert await good.line() == ([["a"], []], 0)
