"""Providers that speak HTTP oddly, badly, or over TLS."""

import asyncio
import gzip
import json
import ssl
import subprocess

import pytest

from tests.harness import chat, one_queue
from tests.standin import CHAT, Standin, whole

BODY = json.dumps(whole(CHAT)).encode()
OK = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
LARGE = json.dumps({"data": "x" * 20_000_000}).encode()


@pytest.fixture
async def raw(serve):
    """A gateway to a server that answers each call with the next of some bytes, without reading its body."""
    replies, connections = [], []

    async def answer(reader, writer):
        connections.append(writer)
        if (await reader.readline()).startswith(b"POST"):
            reply, stay = replies.pop(0)
            await asyncio.sleep(0.02)
            writer.write(reply)
            if stay:
                return
            writer.write_eof()
            await reader.read()
        writer.close()

    server = await asyncio.start_server(answer, "127.0.0.1", 0)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    gateway = await serve(one_queue(url, provider='timeout = "1s"\nself_hosted = false\nmodels = ["*"]'))

    async def call(reply, body=None, stay=False):
        replies.append((reply, stay))
        answer = await gateway.call(body=body)
        await asyncio.sleep(0.05)  # for the gateway to see the connection end
        return answer

    yield call
    server.close()
    for writer in connections:
        writer.close()


async def test_every_framing_is_read(raw):
    chunked = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\nTrailer: x\r\n\r\n" % (len(BODY), BODY)
    early = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
    for reply in (b"HTTP/1.0 200 OK\r\n\r\n" + BODY, b"HTTP/1.1 200 OK\r\n" + chunked, early + OK):
        answer = await raw(reply)
        assert (answer.raw, "link" in answer.headers) == (BODY, False)
    assert (await raw(b"HTTP/1.1 200 OK\r\n\r\n" + LARGE)).raw == LARGE
    assert (await raw(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(LARGE))).raw == LARGE


async def test_a_broken_reply_is_a_502_and_never_part_of_an_answer(raw):
    head = b"HTTP/1.1 200 OK\r\n"
    encoded = [head + b"Content-Encoding: %b\r\n\r\nnonsense" % name for name in (b"gzip", b"br")]
    for reply in (b"", b"SSH-2.0\r\n", OK[:-5], head + b"X: " + b"y" * 900_000, head + b"X: \x01\r\n\r\n", *encoded):
        assert (await raw(reply)).code == "upstream_unreachable"
    assert (await raw(head + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(b" " * 300 * 2**20, 1))).status == 502


async def test_a_reply_that_nobody_asked_for_reaches_nobody(raw):
    assert (await raw(OK + OK.replace(b"Hello", b"Other"), stay=True)).raw == BODY
    assert (await raw(OK)).raw == BODY


async def test_a_provider_that_stops_reading_times_out(raw):
    assert (await raw(b"", chat("x" * 20_000_000), stay=True)).code == "upstream_timeout"


async def test_tls_is_verified(serve, home, monkeypatch):
    key, certificate = home / "key.pem", home / "certificate.pem"
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run([*make, "-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"], check=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    provider = await Standin().start(context)
    by_address = provider.url.replace("http:", "https:")
    by_name = by_address.replace("127.0.0.1", "localhost")
    untrusting = await serve(one_queue(by_name))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    for gateway in (untrusting, await serve(one_queue(by_address))):
        assert "certificate verify failed" in (await gateway.call()).json["error"]["message"]
    gateway = await serve(one_queue(by_name))
    assert [(await gateway.call(body=chat(stream=stream))).status for stream in (False, True)] == [200, 200]
    assert len(provider.seen) == 2
    await provider.stop()


async def test_a_gateway_that_is_its_own_provider_says_so(serve):
    gateway = await serve("")
    await gateway.save_config(one_queue(gateway.url))
    assert "this gateway itself" in (await gateway.call()).json["error"]["message"]
