CREATE TABLE messages (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    parent integer NOT NULL,
    n integer NOT NULL,
    claimed boolean NOT NULL DEFAULT false
);
CREATE INDEX ON messages (id) WHERE NOT claimed;

CREATE FUNCTION submit(size integer) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE opened integer := open_parent(size);
BEGIN
    INSERT INTO messages (parent, n) SELECT opened, generate_series(0, size - 1);
    RETURN opened;
END $$;

-- A worker with nothing to do between its two commits: claim a set, then settle it.
CREATE PROCEDURE drain(batch integer) LANGUAGE plpgsql AS $$
DECLARE ids bigint[];
BEGIN
    LOOP
        WITH taken AS (
            UPDATE messages SET claimed = true WHERE id = ANY (ARRAY(
                SELECT id FROM messages WHERE NOT claimed ORDER BY id LIMIT batch FOR UPDATE SKIP LOCKED
            )) RETURNING id
        )
        SELECT array_agg(id) INTO ids FROM taken;
        EXIT WHEN ids IS NULL;
        COMMIT;
        PERFORM settle_items(parent, array_agg(n), array_agg(jsonb_build_object('n', n)))
        FROM messages WHERE id = ANY (ids) GROUP BY parent ORDER BY parent;
        DELETE FROM messages WHERE id = ANY (ids);
        COMMIT;
    END LOOP;
END $$;
