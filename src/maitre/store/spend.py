"""The rows of spend.db, and the SQL that writes them."""

from collections.abc import Iterable, Sequence
from sqlite3 import Connection

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from maitre.core.budget import SCOPES, Account, Balance, Budget, Payer
from maitre.core.patterns import as_glob, is_literal

_KEPT_REFUSALS = 100_000


class Entry(Struct, gc=False):
    """One row of the ledger, in the order of its columns."""

    attempt: str
    correction: int
    at: int
    day: str
    caller: str
    project: str
    provider: str
    model: str
    session: str = ""
    intent: str = ""
    call: str = ""
    endpoint: str = ""
    requested_model: str = ""
    held: int = 0
    basis: str = "billed"
    usd: int | None = 0
    rates: str = ""
    flags: str = ""
    status: int = 0
    calls: int = 0
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0
    subscription_value: int = 0
    cache_savings: int = 0

    @property
    def payer(self) -> Payer:
        return Payer(self.caller, self.project, self.provider, self.model, self.day)


class Refusal(Struct, gc=False):
    at: int
    call: str
    caller: str
    provider: str
    model: str
    hook: str
    code: str
    reason: str


# Each column of `totals`, as it is summed from the ledger. A correction takes its whole charge out of `uncertain`.
MEASURES = {
    "usd": "coalesce(usd, 0)",
    "estimated": "CASE WHEN basis = 'estimated' THEN coalesce(usd, 0) + correction * held ELSE 0 END",
    "uncertain": "CASE WHEN correction THEN -held WHEN basis = 'uncertain' THEN coalesce(usd, 0) ELSE 0 END",
    "subscription_value": "subscription_value",
    "cache_savings": "cache_savings",
    "calls": "calls",
    "attempts": "NOT correction AND call != ''",
    "unpriced": "usd IS NULL",
    "flagged": "flags != ''",
    "input": "input",
    "output": "output",
    "cache_read": "cache_read",
    "cache_write": "cache_write",
    "reasoning": "reasoning",
}
_APPEND = f"INSERT INTO ledger VALUES ({', '.join('?' * len(Entry.__struct_fields__))})"
_SUM_UP = [
    f"""INSERT INTO totals
        SELECT {by_session}, day, caller, project, provider, model, intent, {session},
            {", ".join(f"sum({measure})" for measure in MEASURES.values())}
        FROM ledger NOT INDEXED WHERE rowid > ? GROUP BY 2, 3, 4, 5, 6, 7, 8
        ON CONFLICT DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in MEASURES)}"""
    for by_session, session in ((0, "''"), (1, "session"))
]


def append(db: Connection, entries: Sequence[Entry]) -> None:
    (last,) = db.execute("SELECT coalesce(max(rowid), 0) FROM ledger").fetchone()
    db.executemany(_APPEND, map(astuple, entries))
    for statement in _SUM_UP:
        db.execute(statement, (last,))


def last_entries(db: Connection, attempts: Iterable[str]) -> dict[str, Entry]:
    """For those of the attempts that are in the ledger, the latest entry."""
    query = "SELECT * FROM ledger WHERE attempt IN (SELECT value FROM json_each(?)) ORDER BY correction"
    return {row[0]: Entry(*row) for row in db.execute(query, (_as_json(attempts),))}


def add_holds(db: Connection, holds: Sequence[Entry]) -> None:
    rows = [
        (h.attempt, h.day, h.caller, h.project, h.provider, h.model, h.held, msgspec.msgpack.encode(h)) for h in holds
    ]
    db.executemany("INSERT INTO holds VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)


def remove_holds(db: Connection, attempts: Iterable[str]) -> None:
    db.execute("DELETE FROM holds WHERE attempt IN (SELECT value FROM json_each(?))", (_as_json(attempts),))


def holds(db: Connection) -> list[Entry]:
    return [msgspec.msgpack.decode(entry, type=Entry) for (entry,) in db.execute("SELECT entry FROM holds")]


def balances(db: Connection, account: Account) -> dict[str, Balance]:
    """By caller: the one that the account is for, or every one that its budget covers."""
    patterns = {scope: getattr(account.budget, scope) for scope in SCOPES}
    where, values = matching(patterns, account.period, account.period + "~")
    if account.caller is not None:
        where, values = where + " AND caller = ?", [*values, account.caller]
    one_caller = account.caller is not None or is_literal(account.budget.caller)
    query = f"""SELECT caller, sum(spent), sum(held) FROM (
        SELECT caller, usd AS spent, 0 AS held FROM totals {"INDEXED BY totals_of_caller" if one_caller else ""}
            WHERE by_session = 0 AND {where}
        UNION ALL SELECT caller, 0, usd FROM holds WHERE {where}) GROUP BY caller"""
    return {caller: Balance(spent, held) for caller, spent, held in db.execute(query, values * 2)}


def balance(db: Connection, account: Account) -> Balance:
    found = balances(db, account).values()
    return Balance(sum(each.spent for each in found), sum(each.held for each in found))


def matching(patterns: dict[str, str], first_day: str, before_day: str) -> tuple[str, list[str | int]]:
    """A condition and its values. The keys of `patterns` are column names, never a user's text."""
    conditions, values = ["day >= ? AND day < ?"], list[str | int]([first_day, before_day])
    for column, pattern in patterns.items():
        if pattern != "*":
            conditions.append(f"{column} = ?" if is_literal(pattern) else f"{column} GLOB ?")
            values.append(pattern if is_literal(pattern) else as_glob(pattern))
    return " AND ".join(conditions), values


def claim_alert(db: Connection, account: Account, percent: int) -> bool:
    """Whether this warning has yet to be given."""
    row = (account.budget.name, account.caller or "", account.period, account.budget.usd, percent)
    return db.execute("INSERT OR IGNORE INTO alerts VALUES (?, ?, ?, ?, ?)", row).rowcount == 1


def add_refusals(db: Connection, refusals: Sequence[Refusal]) -> None:
    db.executemany("INSERT INTO refusals VALUES (?, ?, ?, ?, ?, ?, ?, ?)", map(astuple, refusals))
    db.execute("DELETE FROM refusals WHERE rowid <= (SELECT max(rowid) FROM refusals) - ?", (_KEPT_REFUSALS,))


def budgets(db: Connection) -> list[Budget]:
    """Those set at run time, less the caps of generated `maitre run` callers that have been still for 30 days."""
    query = f"""SELECT definition FROM budgets
        WHERE name NOT GLOB 'run:*-{"[0-9a-f]" * 6}' OR day > date('now', '-30 days')
        OR EXISTS (SELECT 1 FROM totals INDEXED BY totals_of_caller WHERE by_session = 0
            AND caller = json_extract(definition, '$.caller') AND totals.day > date('now', '-30 days'))"""
    return [msgspec.json.decode(text, type=Budget) for (text,) in db.execute(query)]


def set_budget(db: Connection, name: str, budget: Budget | None) -> None:
    db.execute("DELETE FROM budgets WHERE name = ?", (name,))
    if budget:
        db.execute("INSERT INTO budgets VALUES (?, ?, date('now'))", (name, msgspec.json.encode(budget).decode()))


def _as_json(attempts: Iterable[str]) -> str:
    return msgspec.json.encode(list(attempts)).decode()
