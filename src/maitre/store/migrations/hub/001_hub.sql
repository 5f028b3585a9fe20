-- Amounts are billionths of a dollar, and times epoch milliseconds. The prefix lets a hub share a gateway's database.

CREATE TABLE hub_settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE hub_organisations (name TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE hub_catalog (
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    price TEXT NOT NULL,
    as_of TEXT NOT NULL,
    ingested_at INTEGER NOT NULL,
    PRIMARY KEY (provider, model)
) WITHOUT ROWID;

-- Every table from here on belongs to organisations.

CREATE TABLE hub_tokens (
    sha256 TEXT PRIMARY KEY,
    org TEXT NOT NULL,
    id TEXT NOT NULL,
    member TEXT NOT NULL,
    role TEXT NOT NULL,  -- ingest or admin
    created INTEGER NOT NULL,
    revoked INTEGER
) WITHOUT ROWID;
CREATE INDEX hub_tokens_by_member ON hub_tokens (org, member);

CREATE TABLE hub_gateways (
    org TEXT NOT NULL,
    id TEXT NOT NULL,
    member TEXT NOT NULL,
    at INTEGER NOT NULL,    -- when it made this status, by its own clock
    seen INTEGER NOT NULL,
    status TEXT NOT NULL,
    PRIMARY KEY (org, id, member)
) WITHOUT ROWID;

CREATE TABLE hub_ledgers (
    org TEXT NOT NULL,
    id TEXT NOT NULL,
    member TEXT NOT NULL,
    through INTEGER NOT NULL,  -- every version up to this one has arrived
    PRIMARY KEY (org, id)
) WITHOUT ROWID;

-- Each ledger's days, as last sent. The next three tables are sums of them, kept in the same transaction.
CREATE TABLE hub_days (
    org TEXT NOT NULL,
    ledger TEXT NOT NULL,
    day TEXT NOT NULL,
    version INTEGER NOT NULL,
    lines BLOB NOT NULL,
    PRIMARY KEY (org, ledger, day)
);

-- For reports.
CREATE TABLE hub_sums (
    org TEXT NOT NULL,
    dimension TEXT NOT NULL,  -- ledger, project, provider, model or decision
    day TEXT NOT NULL,
    name TEXT NOT NULL,
    metered_usd INTEGER NOT NULL,
    subscription_value_usd INTEGER NOT NULL,
    savings_usd INTEGER NOT NULL,
    counterfactual_savings_usd INTEGER NOT NULL,
    calls INTEGER NOT NULL,
    unpriced INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    PRIMARY KEY (org, dimension, day, name)
) WITHOUT ROWID;

-- For caps. Days that have passed are deleted.
CREATE TABLE hub_charges (
    org TEXT NOT NULL,
    per TEXT NOT NULL,
    period TEXT NOT NULL,
    ledger TEXT NOT NULL,
    project TEXT NOT NULL,
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    usd INTEGER NOT NULL,
    PRIMARY KEY (org, per, period, ledger, project, provider, model)
) WITHOUT ROWID;

CREATE TABLE hub_fees (
    org TEXT NOT NULL,
    ledger TEXT NOT NULL,
    day TEXT NOT NULL,
    plan TEXT NOT NULL,
    usd INTEGER NOT NULL,
    PRIMARY KEY (org, ledger, day, plan)
) WITHOUT ROWID;

-- What admins set: caps, prices and plans, each as JSON.
CREATE TABLE hub_rules (
    org TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    definition TEXT NOT NULL,
    PRIMARY KEY (org, kind, name)
) WITHOUT ROWID;

-- A transaction sees and writes the rows of the one organisation that it has named. FORCE binds the tables' owner too.
/* postgres:
DO $$
DECLARE kind text;
BEGIN
    FOREACH kind IN ARRAY ARRAY['tokens', 'gateways', 'ledgers', 'days', 'sums', 'charges', 'fees', 'rules'] LOOP
        EXECUTE format('ALTER TABLE hub_%s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY', kind);
        EXECUTE format('CREATE POLICY own ON hub_%s USING (org = current_setting(''maitre.org'', true))', kind);
    END LOOP;
END $$;
CREATE POLICY presented ON hub_tokens FOR SELECT USING (sha256 = current_setting('maitre.token', true));
*/
