CREATE TABLE processes (
    pid INTEGER PRIMARY KEY,
    birth TEXT NOT NULL,  -- tells it from a later process with the same pid
    started INTEGER NOT NULL,  -- epoch milliseconds
    name TEXT NOT NULL,
    version TEXT NOT NULL,
    command TEXT NOT NULL,
    supervisor TEXT,
    repo TEXT,
    loaded TEXT,  -- the commit
    dirty INTEGER NOT NULL
);

-- The last row is the green pointer.
CREATE TABLE promotions (
    id INTEGER PRIMARY KEY,
    at INTEGER NOT NULL,
    repo TEXT NOT NULL,
    passed TEXT NOT NULL  -- the commit
);
