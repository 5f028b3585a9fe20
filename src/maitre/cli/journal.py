"""What a batch has submitted and collected, in a file beside its output: the gateway keeps results for a day."""

import fcntl
import os
import tempfile
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from maitre.core.errors import MaitreError
from maitre.core.jsontext import MALFORMED
from maitre.core.money import parse_usd

_KEPT = ("id", "status", "result", "error", "cost_usd", "call")


class Entry(Struct, gc=False):
    row: str  # the fingerprint
    id: str
    status: str
    cost_usd: str | None = None
    offset: int = 0

    @property
    def usd(self) -> int:
        return parse_usd(self.cost_usd or 0)


class Journal:
    """JSON lines, of which the last for each row counts. Results stay on disk."""

    def __init__(self, path: Path | None) -> None:
        """With no path, nothing is kept."""
        self.entries: dict[str, Entry] = {}
        self._file = open(path, "a+b", opener=_privately) if path else tempfile.TemporaryFile()  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MaitreError(f"Another `maitre batch` is writing the same output, and holds {path}") from None
        self._file.seek(0)
        self._size = 0
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n"):  # a crash cut it short; the gateway still has that job
                self._file.truncate(self._size)
                break
            try:
                self._index(line)
            except MALFORMED:
                raise MaitreError(f"Line {number} of {path} is damaged. Delete that line, and run again") from None

    def add(self, row: str, job: dict[str, Any]) -> None:
        kept = {name: job[name] for name in _KEPT if job.get(name) is not None}
        self._file.write(line := msgspec.json.encode({"row": row} | kept) + b"\n")
        self._file.flush()
        self._index(line)

    def job(self, row: str) -> dict[str, Any]:
        """Empty if it was never submitted."""
        if row not in self.entries:
            return {}
        self._file.seek(self.entries[row].offset)
        return msgspec.json.decode(self._file.readline(), type=dict[str, Any])

    def close(self) -> None:
        os.fsync(self._file.fileno())
        self._file.close()

    def _index(self, line: bytes) -> None:
        entry = _decode(line)
        entry.offset, self._size = self._size, self._size + len(line)
        self.entries[entry.row] = entry


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


_decode = msgspec.json.Decoder(Entry).decode
