"""The folder that keeps slow downloads and builds between runs."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

CHECKOUT = Path(__file__).resolve().parent.parent


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """Return the cache's folder `name`, which `build` fills on first use while other callers wait.

    It is built in place, because environments cannot be moved, and counts only once it is marked
    complete: an interrupted build starts again.
    """
    cache = Path(os.environ.get("MAITRE_DEV_CACHE") or CHECKOUT / ".cache").resolve()
    cache.mkdir(parents=True, exist_ok=True)
    folder = cache / name
    complete = folder / ".complete"
    with FileLock(cache / f"{name}.lock"):
        if not complete.exists():
            if folder.exists():
                shutil.rmtree(folder)
            build(folder)
            complete.touch()
    return folder
