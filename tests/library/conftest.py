import asyncio
import contextlib
import os

import pytest


@pytest.fixture(autouse=True)
def scratch_environment(monkeypatch, home):
    for name in [name for name in os.environ if name.startswith(("MAITRE_", "PI_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MAITRE_HOME", str(home))
    monkeypatch.setenv("PI_CODING_AGENT_DIR", str(home))


@pytest.fixture
async def breaking():
    """Starts a proxy to a server, which breaks the first connection on which the server says `mark`."""
    servers = []

    async def start(url, mark):
        broken = []

        async def pipe(reader, writer, watched):
            with contextlib.closing(writer), contextlib.suppress(ConnectionError):
                while data := await reader.read(65536):
                    if watched and mark in data and not broken:
                        broken.append(data)
                        return
                    writer.write(data)

        async def relay(reader, writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(url.split(":")[2].split("/")[0]))
            await asyncio.gather(pipe(reader, far_writer, False), pipe(far_reader, writer, True))

        servers.append(await asyncio.start_server(relay, "127.0.0.1", 0))
        return f"http://127.0.0.1:{servers[-1].sockets[0].getsockname()[1]}/v1", broken

    yield start
    for server in servers:
        server.close()
