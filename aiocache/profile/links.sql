-- What follows from the events of all processes together. Temporary tables serve _attribution.py.
CREATE INDEX downloads_by_key ON downloads (cache, key, time);
CREATE INDEX requests_by_key ON requests (cache, key, ended);
CREATE INDEX requests_by_process ON requests (process, began);
CREATE INDEX requests_by_host ON requests (host);
CREATE INDEX hints_by_key ON hints (process, key, time);
CREATE INDEX misses_by_key ON misses (process, key, is_range, time);
CREATE INDEX waits_by_thread ON waits (process, thread, began);

INSERT INTO objects
SELECT cache, key, max(bytes), min(time) FROM (
    SELECT cache, key, bytes, time FROM hits UNION ALL SELECT cache, key, bytes, time FROM downloads
) GROUP BY cache, key;

-- In a cache with room to spare that evicts nothing, a second download follows an `invalidate`.
UPDATE downloads SET is_repeat = 1
WHERE kind != 'renewal'
AND time > (SELECT first_held FROM objects o WHERE o.cache = downloads.cache AND o.key = downloads.key)
AND cache IN (
    SELECT cache FROM objects GROUP BY cache HAVING 2 * sum(bytes) > (
        SELECT min(max(memory, shared, disk)) FROM handles h WHERE h.cache = objects.cache
    )
    UNION
    SELECT cache FROM handles
    WHERE (process, CASE WHEN disk THEN 'disk' WHEN shared THEN 'shared' ELSE 'memory' END)
    IN (SELECT process, tier FROM moves WHERE kind = 'evict')
);

CREATE TEMP TABLE repeats (request INTEGER PRIMARY KEY);
INSERT INTO repeats
SELECT request FROM downloads WHERE is_repeat AND request IS NOT NULL
UNION
SELECT id FROM requests r WHERE (
    SELECT is_repeat FROM downloads d WHERE d.cache = r.cache AND d.key = r.key AND d.time >= r.began
    ORDER BY time LIMIT 1
);

-- From when a process needed a request, its own or another's: from its miss to the next download.
CREATE TEMP TABLE needs (
    process INTEGER, request INTEGER, since REAL, PRIMARY KEY (process, request)
) WITHOUT ROWID;
INSERT INTO needs
SELECT m.process, r.id, min(max(m.time, r.began))
FROM (
    SELECT process, cache, key, time, min(
        lead(time, 1, 9e999) OVER (PARTITION BY process, key ORDER BY time),
        coalesce((
            SELECT min(time) FROM downloads d
            WHERE d.cache = misses.cache AND d.key = misses.key AND d.time >= misses.time
        ), 9e999)
    ) AS until
    FROM misses WHERE NOT is_range
) m
CROSS JOIN requests r ON r.cache = m.cache AND r.key = m.key AND r.began < m.until
-- The upper bound keeps an object that is asked for again and again from taking quadratic time.
AND r.ended BETWEEN m.time AND coalesce((
    SELECT min(ended) FROM requests q WHERE q.cache = m.cache AND q.key = m.key AND q.ended >= m.until
), 9e999)
GROUP BY m.process, r.id;
INSERT OR IGNORE INTO needs
SELECT process, id, began FROM requests r WHERE is_range AND EXISTS (
    SELECT 1 FROM misses m WHERE m.process = r.process AND m.key = r.key AND m.is_range = 1
);
