"""The live processes of one state folder, and whether each is on the green commit."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

from maitre.core.clock import now_ms, time_of
from maitre.core.home import Home
from maitre.store import fleet as store
from maitre.store.database import Database
from maitre.store.fleet import Green, Process

State = Literal["green", "stale", "unknown"]


def snapshot(home: Home) -> dict[str, Any]:
    """What `maitre fleet --json` prints. It blocks. A process's `command` and `repo` are private to this machine."""
    pointer = green(home)
    return {"green": pointer and pointer.commit, "processes": [describe(each, pointer) for each in processes(home)]}


def describe(process: Process, pointer: Green | None) -> dict[str, Any]:
    shown = ("pid", "name", "commit", "dirty", "version", "supervisor", "repo", "command")
    about = {name: getattr(process, name) for name in shown}
    return about | {"state": state_of(process, pointer), "started": time_of(process.started)}


def state_of(process: Process, pointer: Green | None) -> State:
    if pointer is None:
        return "unknown"
    if process.commit == pointer.commit and not process.dirty:
        return "green"
    return "stale" if process.repo == pointer.repo else "unknown"


def processes(home: Home) -> list[Process]:
    if not home.fleet_db.exists():
        return []
    with _opened(home) as database:
        return database.write_now(store.prune)


def green(home: Home) -> Green | None:
    if not home.fleet_db.exists():
        return None
    with _opened(home) as database:
        return database.read_now(store.green)


def add(home: Home, process: Process) -> None:
    home.create()
    with _opened(home) as database:
        database.write_now(store.prune)  # or a fleet that nobody lists would only grow
        database.write_now(lambda db: store.add(db, process))


def promote(home: Home, passed: Green) -> None:
    with _opened(home) as database:
        database.write_now(lambda db: store.promote(db, passed, now_ms()))


@contextlib.contextmanager
def _opened(home: Home) -> Iterator[Database]:
    """Never kept open: it would leave threads in a user's program, which may fork."""
    with contextlib.closing(Database(home.fleet_db)) as database:
        yield database
