-- A row is written before its call is sent. With no reply, the call may have run and its answer is not known.
CREATE TABLE repeats (
    caller TEXT NOT NULL,
    key TEXT NOT NULL,
    fingerprint BLOB NOT NULL,
    call TEXT NOT NULL,
    at INTEGER NOT NULL,  -- epoch milliseconds
    size INTEGER NOT NULL DEFAULT 0,
    reply BLOB,
    PRIMARY KEY (caller, key)
);
CREATE INDEX repeats_at ON repeats (at);
CREATE INDEX repeats_stored ON repeats (at, size) WHERE size > 0;
