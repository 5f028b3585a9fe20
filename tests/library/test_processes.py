"""The library in a user's own process: its exit, threads, forks and event loops."""

import asyncio
import subprocess
import sys

import psutil
import pytest

import maitre
from devtools.servers import at_home
from tests.harness import chat, one_queue, until
from tests.standin import hanging_mid_stream


async def script(gateway, code):
    command = [sys.executable, "-c", f"import asyncio, maitre\nask, url = {chat()!r}, {gateway.url!r}\n{code}"]
    options = {"env": at_home(gateway.home), "capture_output": True, "text": True, "timeout": 60}
    done = await asyncio.to_thread(subprocess.run, command, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


OPEN_STREAM = "events = maitre.Client().stream(ask)\nnext(events)"
BROKEN_OFF = """
async def main():
    async with maitre.AsyncClient(url) as client:
        async for event in client.stream(ask):
            break
asyncio.run(main())
"""
LATE_THREAD = """
import threading
def work():
    threading.main_thread().join()
    with maitre.slot("local"), maitre.Client() as client:
        print(client.call(ask).text)
threading.Thread(target=work).start()
"""
FORK_IN_A_SLOT = """
import multiprocessing, signal
with maitre.slot("local"):
    multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True).start()
async def again():
    async with asyncio.timeout(20), maitre.slot("local"):
        print("granted")
asyncio.run(again())
"""


@pytest.mark.parametrize("code", [OPEN_STREAM, BROKEN_OFF], ids=["open", "broken off"])
async def test_a_process_that_exits_cuts_its_calls(serve, provider, code):
    provider.usual = hanging_mid_stream
    await script(await serve(one_queue(provider.url)), code)
    await until(lambda: provider.seen[0].cut)


async def test_a_thread_may_outlive_the_main_thread(serve, provider):
    assert await script(await serve(one_queue(provider.url)), LATE_THREAD) == "Hello there\n"


async def test_a_forked_child_does_not_keep_its_parents_slot(serve, provider):
    gateway = await serve(one_queue(provider.url, 'lease_ttl = "5m"\nidle_yield = "never"'))
    code = "import warnings\nwarnings.simplefilter('ignore', DeprecationWarning)" + FORK_IN_A_SLOT
    assert await script(gateway, code) == "granted\n"


async def test_a_loop_that_ends_closes_its_connections(provider):
    client, port = maitre.AsyncClient(provider.url), int(provider.url.split(":")[2].removesuffix("/v1"))
    for _ in range(3):
        assert (await asyncio.to_thread(asyncio.run, client.call(chat()))).text == "Hello there"
    assert not [each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port]


async def test_a_key_is_trimmed_and_a_bad_one_is_not_shown(provider):
    async with maitre.AsyncClient(provider.url, key="sk-made-up\n") as client:
        await client.call(chat())
    assert provider.seen[0].headers["authorization"] == "Bearer sk-made-up"
    with pytest.raises(ValueError, match=r"^key holds characters that no key has$"):
        maitre.AsyncClient(provider.url, key="sk-made\nup")
