-- Amounts are billionths of a dollar. An absent name is '', and an unknown amount is NULL.

CREATE TABLE ledger (
    attempt TEXT NOT NULL,
    correction INTEGER NOT NULL,  -- 1: what a late bill adds to, or takes from, an uncertain charge
    at INTEGER NOT NULL,          -- epoch milliseconds, when the attempt began
    day TEXT NOT NULL,            -- the same in UTC, which decides its period
    caller TEXT NOT NULL,
    project TEXT NOT NULL,
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    session TEXT NOT NULL,
    intent TEXT NOT NULL,
    call TEXT NOT NULL,
    endpoint TEXT NOT NULL,
    requested_model TEXT NOT NULL,
    held INTEGER NOT NULL,
    basis TEXT NOT NULL,          -- billed, estimated or uncertain
    usd INTEGER,
    rates TEXT NOT NULL,
    flags TEXT NOT NULL,
    status INTEGER NOT NULL,      -- the provider's; 0 if it gave none
    calls INTEGER NOT NULL,       -- 1 for a call's last attempt, if it was sent
    input INTEGER NOT NULL,
    output INTEGER NOT NULL,
    cache_read INTEGER NOT NULL,
    cache_write INTEGER NOT NULL,
    reasoning INTEGER NOT NULL,
    subscription_value INTEGER NOT NULL,
    cache_savings INTEGER NOT NULL
);
CREATE UNIQUE INDEX ledger_once ON ledger (attempt, correction);
CREATE INDEX ledger_at ON ledger (at);
CREATE TRIGGER ledger_no_update BEFORE UPDATE ON ledger BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
CREATE TRIGGER ledger_no_delete BEFORE DELETE ON ledger BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;

-- Each hold carries the entry that it becomes if its gateway dies.
CREATE TABLE holds (
    attempt TEXT PRIMARY KEY,
    day TEXT NOT NULL,
    caller TEXT NOT NULL,
    project TEXT NOT NULL,
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    usd INTEGER NOT NULL,
    entry BLOB NOT NULL
) WITHOUT ROWID;

-- The ledger summed by day, in the same transaction, so that no cap or report reads the ledger itself.
-- Every entry counts twice: with by_session = 0 and no session, and with by_session = 1 under its session.
CREATE TABLE totals (
    by_session INTEGER NOT NULL,
    day TEXT NOT NULL,
    caller TEXT NOT NULL,
    project TEXT NOT NULL,
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    intent TEXT NOT NULL,
    session TEXT NOT NULL,
    usd INTEGER NOT NULL,
    estimated INTEGER NOT NULL,
    uncertain INTEGER NOT NULL,
    subscription_value INTEGER NOT NULL,
    cache_savings INTEGER NOT NULL,
    calls INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    unpriced INTEGER NOT NULL,
    flagged INTEGER NOT NULL,
    input INTEGER NOT NULL,
    output INTEGER NOT NULL,
    cache_read INTEGER NOT NULL,
    cache_write INTEGER NOT NULL,
    reasoning INTEGER NOT NULL,
    PRIMARY KEY (by_session, day, caller, project, provider, model, intent, session)
) WITHOUT ROWID;
CREATE INDEX totals_of_caller ON totals (caller, day) WHERE by_session = 0;

-- Those that were set at run time.
CREATE TABLE budgets (name TEXT PRIMARY KEY, definition TEXT NOT NULL, day TEXT NOT NULL) WITHOUT ROWID;

-- Warnings that were given, so that a restart does not repeat them.
CREATE TABLE alerts (
    budget TEXT NOT NULL,
    caller TEXT NOT NULL,
    period TEXT NOT NULL,
    usd INTEGER NOT NULL,
    percent INTEGER NOT NULL,
    PRIMARY KEY (budget, caller, period, usd, percent)
) WITHOUT ROWID;

CREATE TABLE refusals (
    at INTEGER NOT NULL,
    call TEXT NOT NULL,
    caller TEXT NOT NULL,
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    hook TEXT NOT NULL,
    code TEXT NOT NULL,
    reason TEXT NOT NULL
);
