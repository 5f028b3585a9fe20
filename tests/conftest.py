import asyncio
import contextlib
import tempfile
from pathlib import Path

import aiohttp
import pytest

from devtools import servers
from tests.harness import Gateway
from tests.standin import Standin


@pytest.fixture
async def standin():
    """Starts stand-in providers."""
    started = []

    async def start(*args):
        started.append(await Standin(*args).start())
        return started[-1]

    yield start
    for provider in started:
        await provider.stop()


@pytest.fixture
async def provider(standin):
    return await standin()


@pytest.fixture
async def serve():
    """Starts gateways. A traceback in one's output fails the test."""
    with contextlib.ExitStack() as stack:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            started = []

            async def start(config=None, *args):
                server = await asyncio.to_thread(stack.enter_context, servers.gateway(config, *args))
                started.append(Gateway(server, http, stack))
                return started[-1]

            yield start
        outputs = [gateway.output() for gateway in started if not gateway.may_trace]
        await asyncio.to_thread(stack.close)
    assert not [output for output in outputs if "Traceback" in output]


@pytest.fixture
def home():
    """A scratch MAITRE_HOME, short enough for a socket's path."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
