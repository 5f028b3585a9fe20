"""Reports on a ledger of a million rows, and the making of that ledger."""

import contextlib
import functools
import random
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

import httpx2

from devtools.processes import scratch_folder
from devtools.servers import gateway
from maitre.core.clock import day_of, now_ms
from maitre.store import spend as sql
from maitre.store.database import Database
from maitre.store.reports import DIMENSIONS

ROWS, DAYS, CALLERS, MODELS, CALLS_A_SESSION = 1_000_000, 30, 20, 5, 50
RUNS, TARGET_MS = 5, 200
_kept = contextlib.ExitStack()


def _entries(now: int) -> Iterator[sql.Entry]:
    rng = random.Random(0)
    for number in range(ROWS):
        if number % CALLS_A_SESSION == 0:
            caller, model, session = rng.randrange(CALLERS), rng.randrange(MODELS), f"session_{rng.getrandbits(64):x}"
        at = now - (ROWS - number) * DAYS * 86_400_000 // ROWS
        who = (f"agent:{caller}", f"project-{caller % 3}", "bench", f"model-{model}", session, f"intent-{model % 2}")
        yield sql.Entry(
            f"call_{number:x}.1", 0, at, day_of(at), *who, f"call_{number:x}", usd=50_000, calls=1, input=250
        )


@functools.cache
def _full_ledger() -> Path:
    database = Database(_kept.enter_context(scratch_folder()) / "spend.db")
    with contextlib.closing(database):
        entries = list(_entries(now_ms()))
        database.write_now(lambda db: sql.append(db, entries))
    return database.path


def fill_ledger(home: Path) -> None:
    """Give a gateway's home a month of a million calls."""
    shutil.copy(_full_ledger(), home)


def main() -> None:
    print(f"| A report on {DAYS} days and {ROWS:,} rows | ms | Under {TARGET_MS} ms |\n| --- | --- | --- |")
    with (
        gateway('[[budgets]]\nusd = 100\nper = "month"', prepare=fill_ledger) as server,
        httpx2.Client(trust_env=False) as client,
    ):
        for by in (*DIMENSIONS, "day,model"):
            replies = [client.get(f"{server.url}/maitre/spend?since={DAYS + 1}d&by={by}") for _ in range(RUNS)]
            if replies[0].json()["calls"] != ROWS:
                raise RuntimeError(f"The report by {by} is wrong: {replies[0].text[:300]}")
            ms = statistics.median(reply.elapsed.total_seconds() for reply in replies) * 1000
            print(f"| By {by} | {ms:.0f} | {'met' if ms < TARGET_MS else '**missed**'} |")


if __name__ == "__main__":
    main()
