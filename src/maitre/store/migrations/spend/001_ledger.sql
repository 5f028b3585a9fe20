-- Amounts are billionths of a dollar. An absent name is '', and an unknown amount is NULL.

CREATE TABLE ledger (
    number INTEGER PRIMARY KEY,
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
    route TEXT NOT NULL,          -- why it went to this provider and model
    effort TEXT NOT NULL,
    held INTEGER NOT NULL,
    basis TEXT NOT NULL,          -- billed, estimated or uncertain
    usd INTEGER,                  -- metered, which is what caps count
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
    cache_savings INTEGER NOT NULL,
    batch_savings INTEGER NOT NULL,
    dedup_savings INTEGER NOT NULL,
    routing_savings INTEGER NOT NULL,  -- counterfactual: the model that was passed over never ran
    fee INTEGER NOT NULL               -- a plan's, once a month
);
CREATE UNIQUE INDEX ledger_once ON ledger (attempt, correction);
CREATE INDEX ledger_at ON ledger (at);
CREATE TRIGGER no_update BEFORE UPDATE ON ledger BEGIN SELECT RAISE(ABORT, 'it is append-only'); END; -- SQLite only
CREATE TRIGGER no_delete BEFORE DELETE ON ledger BEGIN SELECT RAISE(ABORT, 'it is append-only'); END; -- SQLite only
/* postgres:
CREATE FUNCTION append_only() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''it is append-only''; END';
CREATE TRIGGER no_change BEFORE UPDATE OR DELETE ON ledger EXECUTE FUNCTION append_only();
*/

-- Gateways that share the ledger take turns on this row, and see from it whether another has written.
CREATE TABLE book (turn INTEGER NOT NULL);
INSERT INTO book VALUES (0);

-- Each hold carries the entry that it becomes if its gateway dies.
CREATE TABLE holds (
    attempt TEXT PRIMARY KEY,
    owner TEXT NOT NULL,  -- a gateway's life, or a provider batch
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
    requested_model TEXT NOT NULL,
    route TEXT NOT NULL,
    session TEXT NOT NULL,
    usd INTEGER NOT NULL,
    fee INTEGER NOT NULL,
    estimated INTEGER NOT NULL,
    uncertain INTEGER NOT NULL,
    subscription_value INTEGER NOT NULL,
    cache_savings INTEGER NOT NULL,
    batch_savings INTEGER NOT NULL,
    dedup_savings INTEGER NOT NULL,
    routing_savings INTEGER NOT NULL,
    calls INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    unpriced INTEGER NOT NULL,
    flagged INTEGER NOT NULL,
    input INTEGER NOT NULL,
    output INTEGER NOT NULL,
    cache_read INTEGER NOT NULL,
    cache_write INTEGER NOT NULL,
    reasoning INTEGER NOT NULL,
    PRIMARY KEY (by_session, day, caller, project, provider, model, intent, requested_model, route, session)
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
    number INTEGER PRIMARY KEY,
    at INTEGER NOT NULL,
    call TEXT NOT NULL,
    caller TEXT NOT NULL,
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    hook TEXT NOT NULL,
    code TEXT NOT NULL,
    reason TEXT NOT NULL
);

-- What each plan last said of its quota.
CREATE TABLE plans (provider TEXT PRIMARY KEY, quota TEXT NOT NULL) WITHOUT ROWID;

-- Whether answers were good. A later verdict on the same attempt or sample replaces the earlier one.
CREATE TABLE verdicts (
    judged TEXT PRIMARY KEY,  -- the attempt, or a sample that any of the subject's attempts may answer
    attempt TEXT NOT NULL,
    at INTEGER NOT NULL,
    intent TEXT NOT NULL,
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    effort TEXT NOT NULL,
    source TEXT NOT NULL,  -- caller, schema, expected, command or model-labelled
    good INTEGER NOT NULL,
    input INTEGER NOT NULL,
    output INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX verdicts_by_subject ON verdicts (intent, provider, model, effort, at);

-- What a hub knows this ledger by, whichever gateway sends it. At most one row, made at the first sync.
CREATE TABLE identity (
    one INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    base INTEGER NOT NULL  -- added to an entry's number to make a version; it rises if the ledger is restored
);
