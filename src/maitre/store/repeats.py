"""The keys of calls that were sent, and their replies, in queue.db."""

from msgspec import Struct

from maitre.store.sql import Connection

KEYS_LAST_MS = 24 * 3_600_000
REPLIES_LAST_MS = 3_600_000
MOST_STORED = 256 * 2**20

Key = tuple[str, str]  # the caller, and its Idempotency-Key


class Sent(Struct):
    fingerprint: bytes
    call: str
    reply: bytes | None


def find(db: Connection, key: Key) -> Sent | None:
    row = db.execute("SELECT fingerprint, call, reply FROM repeats WHERE caller = ? AND key = ?", key).fetchone()
    return Sent(*row) if row else None


def mark(db: Connection, key: Key, fingerprint: bytes, call: str, now: int) -> None:
    db.execute("INSERT INTO repeats VALUES (?, ?, ?, ?, ?, 0, NULL)", (*key, fingerprint, call, now))


def keep(db: Connection, key: Key, reply: bytes, now: int) -> None:
    db.execute(
        "UPDATE repeats SET reply = ?, size = ?, at = ? WHERE caller = ? AND key = ?", (reply, len(reply), now, *key)
    )


def forget(db: Connection, key: Key) -> None:
    db.execute("DELETE FROM repeats WHERE caller = ? AND key = ?", key)


def prune(db: Connection, now: int) -> None:
    """Drop old keys, and the replies that are old or beyond the newest `MOST_STORED` bytes."""
    db.execute("DELETE FROM repeats WHERE at < ?", (now - KEYS_LAST_MS,))
    db.execute(
        """UPDATE repeats SET reply = NULL, size = 0 WHERE rowid IN (
            SELECT id FROM (SELECT rowid AS id, at, sum(size) OVER (ORDER BY at DESC, rowid DESC) AS newer
                FROM repeats WHERE size > 0)
            WHERE at < ? OR newer > ?)""",
        (now - REPLIES_LAST_MS, MOST_STORED),
    )
