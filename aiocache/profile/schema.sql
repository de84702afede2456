-- Times are seconds since `trace.began`. A key stands for an object, or for one range of it.
CREATE TABLE trace (began REAL, seconds REAL, events INTEGER);
CREATE TABLE processes (
    id INTEGER PRIMARY KEY, pid INTEGER, machine TEXT, name TEXT, rank TEXT, began REAL, ended REAL,
    ending TEXT, -- 'closed', 'open' (killed, or still running), 'cut' (tracing stopped first)
    ahead TEXT -- What last read ahead by itself: 'stream', 'shards' or ''
);
CREATE TABLE handles (
    id INTEGER PRIMARY KEY, process INTEGER,
    cache INTEGER, -- The same for all handles on one cache of one machine.
    policy TEXT, memory INTEGER, shared INTEGER, disk INTEGER,
    concurrency INTEGER, per_host INTEGER, rate REAL
);
CREATE TABLE hits (
    process INTEGER, cache INTEGER, time REAL, key INTEGER, tier TEXT, bytes INTEGER
);
CREATE TABLE misses (process INTEGER, cache INTEGER, time REAL, key INTEGER, is_range INTEGER);
CREATE TABLE hints (process INTEGER, cache INTEGER, time REAL, key INTEGER);
CREATE TABLE downloads (
    process INTEGER, cache INTEGER, time REAL, key INTEGER, bytes INTEGER,
    kind TEXT, -- 'whole', 'range', 'renewal' (of a stale or unfinished copy)
    request INTEGER, -- Of a range.
    is_repeat INTEGER DEFAULT 0 -- The cache had held it, and had no room to keep it.
);
CREATE TABLE requests (
    id INTEGER PRIMARY KEY, process INTEGER, handle INTEGER, cache INTEGER, key INTEGER,
    host TEXT, url TEXT, is_range INTEGER,
    began REAL, sent REAL, -- Of the attempt that was answered.
    replied REAL, ended REAL, bytes INTEGER,
    retries INTEGER, throttled INTEGER, lost_to_errors REAL, lost_to_throttling REAL,
    outcome TEXT -- 'done', 'failed', 'cancelled', 'open'
);
CREATE TABLE retries (request INTEGER, time REAL, throttled INTEGER);
CREATE TABLE arrivals (request INTEGER, time REAL, bytes INTEGER);
CREATE TABLE moves (
    process INTEGER, time REAL,
    kind TEXT, -- 'evict' from a tier; 'spill' or 'write' (behind) into it
    tier TEXT, entries INTEGER, bytes INTEGER
);
CREATE TABLE waits (
    process INTEGER, thread INTEGER, began REAL, ended REAL,
    kind TEXT -- 'source', 'disk', 'loop'
);
-- A thread's waits without overlaps, each span shared among its causes.
CREATE TABLE blame (
    process INTEGER, thread INTEGER, began REAL, ended REAL, cause TEXT, seconds REAL,
    request INTEGER
);
CREATE TABLE objects (
    cache INTEGER, key INTEGER, bytes INTEGER, first_held REAL, PRIMARY KEY (cache, key)
) WITHOUT ROWID;
CREATE TABLE damage (message TEXT, bytes INTEGER);
