-- Times are epoch milliseconds. An owner is a gateway's life or a provider batch; '' is nobody.

-- A row is written before its call is sent. With no reply and no live owner, the call may have run.
CREATE TABLE repeats (
    number INTEGER PRIMARY KEY,
    caller TEXT NOT NULL,
    key TEXT NOT NULL,
    fingerprint BLOB NOT NULL,
    call TEXT NOT NULL,
    owner TEXT NOT NULL,
    at INTEGER NOT NULL,
    size INTEGER NOT NULL DEFAULT 0,
    reply BLOB,
    UNIQUE (caller, key)
);
CREATE INDEX repeats_at ON repeats (at);
CREATE INDEX repeats_stored ON repeats (at, size) WHERE size > 0;

CREATE TABLE jobs (
    id TEXT PRIMARY KEY,        -- they sort by age
    caller TEXT NOT NULL,
    lane TEXT NOT NULL,         -- jobs that wait for the same things; lanes sort by priority
    key TEXT,                   -- its submitter's, so that it is stored once
    requested_model TEXT NOT NULL,
    created INTEGER NOT NULL,
    max_attempts INTEGER NOT NULL,
    fingerprint TEXT,           -- if it may share a result
    status TEXT NOT NULL,
    owner TEXT NOT NULL,        -- also the id of an identical job whose result it waits for
    attempts INTEGER NOT NULL,
    due INTEGER NOT NULL,
    waiting TEXT NOT NULL,      -- why
    error TEXT,
    call TEXT NOT NULL,         -- new with each claim, and so its token
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    usd INTEGER,
    finished INTEGER,
    collected INTEGER NOT NULL, -- 1: its submitter has seen how it ended
    kept_until INTEGER
) WITHOUT ROWID;
CREATE INDEX jobs_free ON jobs (lane, id, due) WHERE status = 'pending' AND owner = '';
CREATE INDEX jobs_owned ON jobs (owner) WHERE owner != '';
CREATE INDEX jobs_status ON jobs (status, caller);
CREATE UNIQUE INDEX jobs_key ON jobs (caller, key) WHERE key IS NOT NULL;
CREATE INDEX jobs_alike ON jobs (fingerprint) WHERE fingerprint IS NOT NULL
    AND (status = 'done' OR owner != '') AND owner NOT LIKE 'job%';
CREATE INDEX jobs_kept ON jobs (kept_until) WHERE kept_until IS NOT NULL;

-- Apart, so that a change of state does not write them again.
CREATE TABLE job_requests (id TEXT PRIMARY KEY, terms BLOB NOT NULL, body BLOB NOT NULL);
CREATE TABLE job_results (id TEXT PRIMARY KEY, result BLOB NOT NULL);

-- Ledger entries, until the ledger has them. One that is stored before its attempt is sent says "uncertain".
CREATE TABLE settlements (attempt TEXT PRIMARY KEY, owner TEXT NOT NULL, entry BLOB NOT NULL) WITHOUT ROWID;

-- A row is written before anything is held or sent for it.
CREATE TABLE provider_batches (
    id TEXT PRIMARY KEY,
    provider TEXT NOT NULL,
    endpoint TEXT NOT NULL,
    headers BLOB NOT NULL,
    status TEXT NOT NULL,  -- preparing, submitting or submitted
    at INTEGER NOT NULL,
    remote TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE batch_items (batch TEXT NOT NULL, job TEXT NOT NULL, entry BLOB NOT NULL, PRIMARY KEY (batch, job));

-- Work that one gateway does for all, for as long as it lives.
CREATE TABLE duties (name TEXT PRIMARY KEY, owner TEXT NOT NULL) WITHOUT ROWID;

/* postgres:
CREATE TABLE gateways (life TEXT PRIMARY KEY, expires REAL NOT NULL, sent INTEGER NOT NULL);
CREATE TABLE queues (
    name TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    expires REAL NOT NULL,
    epoch INTEGER NOT NULL,  -- of its last step
    saved INTEGER NOT NULL,  -- the epoch of `state`
    state BLOB NOT NULL
);
CREATE TABLE events (number INTEGER PRIMARY KEY, queue TEXT NOT NULL, events BLOB NOT NULL);
CREATE INDEX events_queue ON events (queue);
CREATE TABLE steps (
    queue TEXT NOT NULL,
    epoch INTEGER NOT NULL,
    at REAL NOT NULL,
    step BLOB NOT NULL,
    PRIMARY KEY (queue, epoch)
);
*/

-- What is served under /v1/files and /v1/batches. Ids sort by age.
CREATE TABLE files (
    id TEXT PRIMARY KEY,
    caller TEXT NOT NULL,
    name TEXT NOT NULL,
    purpose TEXT NOT NULL,
    created INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    size INTEGER NOT NULL,
    ready INTEGER NOT NULL  -- 0: it is still being written
) WITHOUT ROWID;
CREATE INDEX files_caller ON files (caller, id);
CREATE TABLE file_parts (file TEXT NOT NULL, start INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (file, start));

CREATE TABLE batches (
    id TEXT PRIMARY KEY,
    caller TEXT NOT NULL,
    key TEXT,
    file TEXT NOT NULL,
    terms BLOB NOT NULL,         -- of each of its jobs
    metadata BLOB NOT NULL,
    keep_output INTEGER NOT NULL,
    created INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    step INTEGER NOT NULL,       -- counts its changes, so that each is made once
    status TEXT NOT NULL,
    errors BLOB,
    total INTEGER NOT NULL,
    completed INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    next_byte INTEGER NOT NULL,  -- the lines of its file before this one have their jobs
    next_line INTEGER NOT NULL,  -- 0: all have
    started INTEGER,
    cancelling INTEGER,
    finished INTEGER,
    UNIQUE (caller, key)
);
CREATE INDEX batches_finished ON batches (finished);

-- Lines that are in no output file yet. The job is '' if the batch stopped before it made one.
CREATE TABLE batch_lines (
    batch TEXT NOT NULL,
    line INTEGER NOT NULL,
    name BLOB NOT NULL,
    job TEXT NOT NULL,
    PRIMARY KEY (batch, line)
) WITHOUT ROWID;
