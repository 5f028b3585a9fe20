"""Opening a server's port."""

import errno
import logging

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger

from maitre.core.errors import MaitreError


async def listen(runner: web.BaseRunner, host: str, port: int, advice: str) -> str:
    """Returns the URL at which this machine reaches it. `advice` says how to choose another address."""
    server_logger.addFilter(_is_our_fault)
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
    except OSError as error:
        reason = "another program has that port" if error.errno == errno.EADDRINUSE else error.strerror
        raise MaitreError(f"Cannot listen on {host}:{port}: {reason}. {advice}") from None
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for a client's malformed HTTP, which has had its 400, and quotes what may be a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))
