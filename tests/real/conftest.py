import os
from contextlib import ExitStack, contextmanager

import pytest

from devtools import servers
from tests.needs import skipped_if_unavailable


def started(server):
    """Yield the running server."""
    with ExitStack() as stack:
        with skipped_if_unavailable():
            running = stack.enter_context(server)
        yield running


def in_front_of(upstream):
    return servers.gateway(None, "--upstream", f"{upstream.url}/v1")


@pytest.fixture(scope="session", autouse=True)
def no_http_proxy():
    """The clients would send even loopback calls to the developer's HTTP proxy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])))
        yield


@pytest.fixture(scope="module")
def llama():
    # Without the prompt cache, the same call always gives the same text and the same token counts.
    flags = ["--parallel", "1", "--no-cache-prompt", "--threads", "1", "--embeddings", "--pooling", "mean"]
    yield from started(servers.llama_server(*flags))


@pytest.fixture
def llama_with():
    """Starts a llama.cpp with the given flags, on one thread, since other tests run beside it."""
    with ExitStack() as stack:
        yield lambda *flags: stack.enter_context(contextmanager(started)(servers.llama_server("-t", "1", *flags)))


@pytest.fixture(scope="module")
def llama_gateway(llama):
    with in_front_of(llama) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def ollama_server():
    yield from started(servers.ollama())


@pytest.fixture(scope="module")
def ollama_gateway(ollama_server):
    with in_front_of(ollama_server) as gateway:
        yield gateway
