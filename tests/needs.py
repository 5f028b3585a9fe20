import contextlib
import os

import pytest

from devtools import Unavailable


@contextlib.contextmanager
def skipped_if_unavailable():
    """A real component that this machine cannot have skips its tests, except in CI."""
    try:
        yield
    except Unavailable as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))
