"""The gateway as a process: start, reload, and stop without cutting a running call."""

import asyncio
import contextlib
import errno
import gc
import logging
import os
import resource
import signal
from collections.abc import Iterator

import msgspec
from aiohttp import web
from filelock import FileLock, Timeout

from maitre.config.resolve import Config
from maitre.config.source import Source
from maitre.config.tables import ConfigError
from maitre.core.errors import MaitreError
from maitre.core.home import Home, write_private
from maitre.engine.engine import Engine
from maitre.server.control import Control
from maitre.server.gateway import Gateway
from maitre.server.trust import Trust

_READ_BUFFER = 2**20

log = logging.getLogger("maitre")


class AlreadyRunning(MaitreError):
    pass


class Service:
    def __init__(self, home: Home, source: Source) -> None:
        self._home = home
        self._source = source
        self._stop = asyncio.Event()

    async def run(self) -> None:
        seen, self._text = self._source.stamp(), self._source.read()
        config = self._source.parse(self._text)
        self._home.create()
        with _only_gateway(self._home):
            self._trust = Trust(self._home, config.file)
            self._engine = Engine(config)
            self._control = Control(self._engine, self._trust)
            self._gateway = Gateway(self._engine, self._trust, self._control)
            try:
                await self._serve(config, seen)
            finally:
                await self._engine.close()

    async def _serve(self, config: Config, seen: object) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        async with contextlib.AsyncExitStack() as stack:
            url = await self._listen(stack, config)
            write_private(self._home.address_file, msgspec.json.encode({"url": url, "pid": os.getpid()}))
            stack.callback(self._home.address_file.unlink, missing_ok=True)
            self._greet(url, config)
            _tune_collector()
            async with asyncio.TaskGroup() as group:
                reloading = group.create_task(self._reload(seen))
                await self._stop.wait()
                reloading.cancel()
            self._engine.drain()
            if not self._gateway.quiet.is_set():
                log.info("Stopping once the running calls have finished. Signal again to cut them")
            await self._gateway.quiet.wait()

    async def _listen(self, stack: contextlib.AsyncExitStack, config: Config) -> str:
        _raise_file_limit()
        host, port = self._address = config.file.server.listen
        server = web.Server(self._gateway.handle, handler_cancellation=True, access_log=None, read_bufsize=_READ_BUFFER)
        runner = web.ServerRunner(server, shutdown_timeout=0.5)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
        except OSError as error:
            reason = "another program has that port" if error.errno == errno.EADDRINUSE else error.strerror
            raise MaitreError(f"Cannot listen on {host}:{port}: {reason}. Choose with --listen HOST:PORT") from None
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"

    def _greet(self, url: str, config: Config) -> None:
        log.info("maitre is listening on %s. Point clients at %s/v1", url, url)
        for provider in config.providers.values():
            log.info("Provider %r: %s, in queue %r", provider.name, provider.base_url, provider.queue)
        if not config.providers:
            log.warning("No provider yet: use --upstream URL, or add one to %s", self._source.path)
        for problem in self._control.problems():
            log.warning("%s", problem)

    def _on_signal(self) -> None:
        if self._stop.is_set():
            self._gateway.quiet.set()
        self._stop.set()

    async def _reload(self, seen: object) -> None:
        async for _ in self._source.changes(seen):
            try:
                text = self._source.read()
                if self._text.strip() and not text.strip():
                    raise ConfigError(f"{self._source.path}: is empty or missing")
                config = self._source.parse(text)
            except ConfigError as error:
                self._control.config_error = str(error)
                log.error("%s. Keeping the last good config", error)
                continue
            self._text, self._control.config_error = text, None
            self._trust.configure(config.file)
            self._engine.configure(config)
            log.info("Reloaded %s", self._source.path)
            if config.file.server.listen != self._address:
                log.warning("A new [server] listen takes effect at the next start")


@contextlib.contextmanager
def _only_gateway(home: Home) -> Iterator[None]:
    lock = FileLock(home.lock_file, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise AlreadyRunning(f"maitre is already running on {home.state}; `maitre status` shows it") from None
    try:
        yield
    finally:
        lock.release()


def _tune_collector() -> None:
    """A call makes many objects and few cycles, so collecting at the usual pace is mostly waste."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)


def _raise_file_limit() -> None:
    """Every waiting call is an open socket, and the usual soft limit is below one full queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65536, 10240):  # macOS allows no more than the second
        with contextlib.suppress(ValueError, OSError):
            most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
            return
