-- The parent and its items, as the user of a plain job queue would keep them.
-- Functions let every peer run the same statements with cached plans, whatever its client library.
-- They forbid sequential scans because a plan cached during the warm-up would otherwise cripple the timed run.

CREATE TABLE parents (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    total integer NOT NULL,
    done integer NOT NULL DEFAULT 0,
    closes integer NOT NULL DEFAULT 0
);

CREATE TABLE items (
    parent integer NOT NULL,
    n integer NOT NULL,
    state text NOT NULL DEFAULT 'pending',
    result jsonb,
    PRIMARY KEY (parent, n)
) WITH (fillfactor = 70);

CREATE FUNCTION open_parent(size integer) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE opened integer;
BEGIN
    INSERT INTO parents (total) VALUES (size) RETURNING id INTO opened;
    INSERT INTO items (parent, n) SELECT opened, generate_series(0, size - 1);
    RETURN opened;
END $$;

CREATE FUNCTION claim_item(p integer, i integer) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    UPDATE items SET state = 'processing' WHERE parent = p AND n = i AND state = 'pending';
    RETURN FOUND;
END $$;

CREATE FUNCTION settle_item(p integer, i integer, value jsonb) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE closed boolean;
BEGIN
    WITH settled AS (
        UPDATE items SET state = 'succeeded', result = value
        WHERE parent = p AND n = i AND state = 'processing' RETURNING 1
    )
    UPDATE parents SET done = done + 1, closes = closes + (done + 1 >= total)::integer
    FROM settled WHERE id = p RETURNING done >= total INTO closed;
    IF closed THEN PERFORM pg_notify('closed', p::text); END IF;
END $$;

-- For the references: many results of one parent at once, with one update of the parent's row.
-- Rows are addressed one by one through the key, since a join's plan would hang on the table's statistics.
CREATE FUNCTION settle_items(p integer, ns integer[], results jsonb[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE closed boolean;
BEGIN
    WITH settled AS (
        INSERT INTO items (parent, n, result) SELECT p, * FROM unnest(ns, results)
        ON CONFLICT (parent, n) DO UPDATE SET state = 'succeeded', result = excluded.result
        WHERE items.state <> 'succeeded' RETURNING 1
    ), counted AS (SELECT count(*) AS k FROM settled)
    UPDATE parents SET done = done + k, closes = closes + (done + k >= total)::integer
    FROM counted WHERE id = p AND k > 0 RETURNING done >= total INTO closed;
    IF closed THEN PERFORM pg_notify('closed', p::text); END IF;
END $$;
