"""The same answers from both databases, for text that is special to SQL or to a pattern."""

import contextlib

import pytest

from maitre.core.budget import Budget
from maitre.store import reports
from maitre.store import spend as sql
from maitre.store.database import Database
from maitre.store.sql import StoreError

CALLERS = ["a%b", "a_b", "a[x]b", "a\\b", "A'b", "aéb", "ab"]


@pytest.fixture
def database(home, database_url):
    with contextlib.closing(Database(home / "spend.db", database_url)) as opened:
        yield opened


def test_patterns_and_order_are_the_same(database):
    def callers(pattern):
        selection = reports.Selection({"caller": pattern})
        return [row["caller"] for row in database.read_now(lambda db: reports.sums(db, selection, ("caller",), 99))]

    entries = [sql.Entry(name, 0, 0, "2026-01-01", name, "", "p", "m", usd=2**40) for name in CALLERS]
    database.write_now(lambda db: sql.append(db, entries))
    assert callers("*") == sorted(CALLERS) and callers("a?b") == ["a%b", "a\\b", "a_b", "aéb"]
    for name in CALLERS:
        assert callers(name + "*") == [name]
    account = Budget("b", 1, "total", caller="a*").account(None, "2026-01-01")
    assert database.read_now(lambda db: sql.balance(db, account)).spent == 6 * 2**40
    with pytest.raises(StoreError, match="append-only"):
        database.write_now(lambda db: db.execute("DELETE FROM ledger"))


def test_a_newer_database_is_left_alone(database, home, database_url):
    database.write_now(
        lambda db: db.execute("UPDATE versions SET version = 99" if database_url else "PRAGMA user_version = 99")
    )
    with pytest.raises(StoreError, match="newer maitre"):
        Database(home / "spend.db", database_url)
