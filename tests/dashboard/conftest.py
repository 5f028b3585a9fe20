import contextlib

import pytest

from devtools.browser import chromium, strict_page
from tests.needs import skipped_if_unavailable


@pytest.fixture
async def page():
    async with contextlib.AsyncExitStack() as stack:
        with skipped_if_unavailable():
            browser = await stack.enter_async_context(chromium())
        page = await stack.enter_async_context(strict_page(browser))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
