"""What a sync reads from spend.db."""

import secrets
from typing import Any

from maitre.core.sync import LINE_NAMES
from maitre.store.sql import AMONG, Connection, Many

# In the order of `LINE_MEASURES`.
_MEASURES = (
    "fee",
    "usd",
    "subscription_value",
    "cache_savings + batch_savings + dedup_savings",
    "routing_savings",
    "calls",
    "unpriced",
    "input",
    "output",
)


def identity(db: Connection, through: int) -> tuple[str, int]:
    """The ledger's id and base. One that is behind what the hub has was restored, so its versions start anew above."""
    db.execute("INSERT INTO identity VALUES (1, ?, 0) ON CONFLICT DO NOTHING", (secrets.token_hex(16),))
    query = "UPDATE identity SET base = ? WHERE base + (SELECT coalesce(max(number), 0) FROM ledger) < ?"
    db.execute(query, (through, through))
    id, base = db.execute("SELECT id, base FROM identity").fetchone()
    return id, base


def changed_days(db: Connection, after: int) -> tuple[dict[str, int], list[tuple[Any, ...]]]:
    """The last entry's number for each day that has one above `after`; and those days' lines, dearest first."""
    days = dict(iter(db.execute("SELECT day, max(number) FROM ledger WHERE number > ? GROUP BY day", (after,))))
    names = ", ".join(("day", *LINE_NAMES))
    query = f"""SELECT {names}, {", ".join(f"sum({measure})" for measure in _MEASURES)} FROM totals
        WHERE by_session = 0 AND day {AMONG} GROUP BY {names} ORDER BY sum(fee) DESC, sum(usd) DESC, {names}"""
    return days, list(db.execute(query, (Many(days),)))


def keep_alerts(db: Connection, budget: str, before: int, after: int) -> None:
    """A share of a cap shrinks whenever others spend. That is no new cap, so its warnings are not given again."""
    query = """INSERT INTO alerts SELECT budget, caller, period, CAST(? AS INTEGER), percent FROM alerts
        WHERE budget = ? AND usd = ? ON CONFLICT DO NOTHING"""
    db.execute(query, (after, budget, before))
    db.execute("DELETE FROM alerts WHERE budget = ? AND usd = ?", (budget, before))
