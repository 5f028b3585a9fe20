"""A real browser: Playwright, driving the Chromium on PATH."""

import contextlib
import shutil
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

from playwright.async_api import Browser, ConsoleMessage, Page, Request, async_playwright

from devtools import Unavailable

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.asynccontextmanager
async def chromium() -> AsyncIterator[Browser]:
    """It resolves no names, so give it 127.0.0.1."""
    if (program := next(filter(None, map(shutil.which, _NAMES)), None)) is None:
        raise Unavailable("chromium is not on PATH: install it (`apt install chromium`).")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser,
    ):
        yield browser


@contextlib.asynccontextmanager
async def strict_page(browser: Browser, **options: Any) -> AsyncIterator[Page]:
    """A page with nothing cached. It fails at the end if a script threw, broke the CSP, or asked another host."""
    faults: list[str] = []

    def logged(message: ConsoleMessage) -> None:
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def asked(request: Request) -> None:
        if urlsplit(request.url).hostname != "127.0.0.1":
            faults.append(f"It asked for {request.url}")

    async with await browser.new_context(**options) as context:
        page = await context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", logged)
        page.on("request", asked)
        yield page
    if faults:
        raise AssertionError(f"The page had faults: {faults}")
