import contextlib
import os

import pytest

from devtools import Unavailable
from devtools.browser import chromium, strict_page


@pytest.fixture
async def page():
    async with contextlib.AsyncExitStack() as stack:
        try:
            browser = await stack.enter_async_context(chromium())
        except Unavailable as error:
            if os.environ.get("CI") == "true":
                raise
            pytest.skip(str(error))
        page = await stack.enter_async_context(strict_page(browser))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
