"""HTTP to providers: one connection pool, with every network failure turned into a `CallError`."""

import asyncio
import functools
import secrets
from types import TracebackType
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from maitre.backends.credentials import Headers, key_headers
from maitre.core.errors import CallError
from maitre.core.provider import Dialect, Provider
from maitre.core.units import show_duration
from maitre.dialects.routes import upstream_url

VIA = "1.1 maitre-" + secrets.token_hex(4)  # on every request, so that one which comes back is known
_VIA = ("Via", VIA)
MAX_REPLY = 256 * 2**20
_FITS_THE_SOCKET = 32 * 1024
_CONNECT_TIMEOUT = 10
_KEEP_ALIVE = 4  # llama.cpp and uvicorn close an idle connection after 5 s
_NOT_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL)


class NotSent(CallError):
    """The provider never saw the request."""


class Exchange:
    """One request and its reply. Leaving the block early closes the connection, which stops the provider."""

    __slots__ = ("_large", "_provider", "_request", "response")

    def __init__(self, provider: Provider, request: Any, size: int) -> None:
        self._large = size > _FITS_THE_SOCKET
        self._provider = provider
        self._request = request

    async def __aenter__(self) -> "Exchange":
        try:
            if self._large:  # aiohttp's clock starts only when the request is out, and a server may stop reading
                async with asyncio.timeout(self._provider.timeout):
                    self.response: aiohttp.ClientResponse = await self._request
            else:
                self.response = await self._request
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._failure(error) from None
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self.response.content.is_eof():
            self.response.release()
        else:
            self.response.close()

    async def chunk(self) -> bytes:
        """The next bytes of the reply, decompressed. Empty at its end."""
        try:
            return await self.response.content.readany()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._failure(error) from None

    async def whole(self) -> bytes:
        chunks, size = [], 0
        while not self.response.content.at_eof():
            chunks.append(await self.chunk())
            if (size := size + len(chunks[-1])) > MAX_REPLY:
                message = f"Provider {self._provider.name!r} sent a reply above 256 MB"
                raise CallError("upstream_unreachable", message, final=True)
        return b"".join(chunks)

    def _failure(self, error: Exception) -> CallError:
        provider = self._provider
        if isinstance(error, _NOT_CONNECTED):
            reason = getattr(error, "os_error", None) or error
            message = f"Cannot reach provider {provider.name!r} at {provider.base_url} ({reason}). Is it running?"
            return NotSent("upstream_unreachable", message)
        if isinstance(error, TimeoutError):
            message = (
                f"Provider {provider.name!r} was silent for {show_duration(provider.timeout)}. "
                "The call may have run. If it needs longer, raise the provider's timeout"
            )
            return CallError("upstream_timeout", message, final=True)
        message = f"Provider {provider.name!r} broke off its reply ({type(error).__name__}). The call may have run"
        return CallError("upstream_unreachable", message)


class Http:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE), cookie_jar=aiohttp.DummyCookieJar()
        )

    def exchange(
        self, provider: Provider, method: str, path: str, query: str, headers: Headers, data: bytes | None
    ) -> Exchange:
        """Redirects are never followed: a key must reach no host but its provider's."""
        request = self._session.request(
            method,
            _url(provider.base_url, path, query),
            headers=[*headers, _VIA],
            data=aiohttp.BytesPayload(data, content_type="application/json") if data else None,
            allow_redirects=False,
            timeout=_timeout(provider.timeout),
        )
        return Exchange(provider, request, len(data or b""))

    async def ask(
        self, provider: Provider, path: str, body: object = None, *, clients_own: Headers | None = None
    ) -> tuple[int, Any]:
        """A request of maitre's own: its status, and its JSON if it has any."""
        dialect: Dialect = "anthropic" if provider.dialects[0] == "anthropic" else "openai"
        headers = [*key_headers(provider, dialect, clients_own or []), ("Content-Type", "application/json")]
        if dialect == "anthropic":
            headers.append(("anthropic-version", "2023-06-01"))
        path, _, query = path.partition("?")
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        async with self.exchange(provider, method, path, query, headers, data) as exchange:
            try:
                return exchange.response.status, msgspec.json.decode(await exchange.whole())
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                return exchange.response.status, None

    async def notify(self, url: str, body: object) -> str | None:
        """Post to a webhook. Returns what went wrong, without the URL, which is often a secret."""
        timeout = aiohttp.ClientTimeout(total=_CONNECT_TIMEOUT)
        try:
            async with self._session.post(url, json=body, allow_redirects=False, timeout=timeout) as response:
                return None if response.status < 300 else f"it answered {response.status}"
        except (aiohttp.ClientError, TimeoutError) as error:
            return type(error).__name__

    async def close(self) -> None:
        await self._session.close()


@functools.lru_cache(maxsize=256)
def _url(base_url: str, path: str, query: str) -> URL:
    url = URL(upstream_url(base_url, path))
    return URL(f"{url}?{query}", encoded=True) if query else url


@functools.lru_cache(maxsize=64)
def _timeout(silence: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT, sock_read=silence)
