"""A SQLite file in WAL mode, with versioned migrations and one thread that writes to it."""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from maitre.core.errors import CallError

T = TypeVar("T")
_MIGRATIONS = Path(__file__).with_name("migrations")
_PATIENCE = 2  # seconds to wait for another program's lock
_ADVICE = {
    "SQLITE_BUSY": "Close the program that has it locked",
    "SQLITE_FULL": "Free some disk space",
    "SQLITE_IOERR": "Check that its disk has room, and works",
    "SQLITE_NOTADB": "Restore it from a snapshot, or move it away to start a new one",
    "SQLITE_CORRUPT": "Restore it from a snapshot, or move it away to start a new one",
}


class StoreError(CallError):
    def __init__(self, message: str) -> None:
        super().__init__("store_unavailable", message, retry_after=2)


class Database:
    """Commits survive `kill -9`. They are not synced one by one, so a power cut can lose the last of them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=path.name)
        with self._explained("opened"):
            os.close(os.open(path, os.O_CREAT, 0o600))
            self._connection = sqlite3.connect(path, _PATIENCE, isolation_level=None, check_same_thread=False)
            self._connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 16777216"
            )
            self._migrate()

    def write(self, work: Callable[[sqlite3.Connection], T]) -> asyncio.Future[T]:
        """Run one transaction, after those asked for before it."""
        return asyncio.get_running_loop().run_in_executor(self._thread, self.transact, work)

    def transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        connection = self._connection
        with self._explained("written"):
            connection.execute("BEGIN IMMEDIATE")
            with connection:
                return work(connection)

    def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run on one consistent view, without holding up the writer. It blocks, so give it a thread."""
        with self._explained("read"), contextlib.closing(sqlite3.connect(self.path, _PATIENCE)) as connection:
            connection.execute("BEGIN")
            return work(connection)

    def close(self) -> None:
        self._thread.shutdown()
        self._connection.close()

    def _migrate(self) -> None:
        scripts = sorted((_MIGRATIONS / self.path.stem).glob("*.sql"))
        (version,) = self._connection.execute("PRAGMA user_version").fetchone()
        if version > len(scripts):
            raise StoreError(f"{self.path} was written by a newer maitre; upgrade maitre")
        for number, script in enumerate(scripts[version:], version + 1):
            self._connection.executescript(f"BEGIN; {script.read_text()}; PRAGMA user_version = {number}; COMMIT")

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            kind = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
            advice = _ADVICE.get(kind, "Check the file and its folder")
            raise StoreError(f"{self.path} cannot be {action}: {error}. {advice}") from None


def snapshot(path: Path, target: Path) -> None:
    """Copy a database as it was at one moment, even while a gateway writes to it."""
    target.touch(0o600, exist_ok=False)
    try:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as connection:
            connection.execute("VACUUM INTO ?", (str(target.absolute()),))
    except sqlite3.DatabaseError as error:
        target.unlink()
        raise StoreError(f"{path} cannot be copied: {error}") from None
