-- A budget holds for each call through a provider: the call reserves its estimate before it is sent.

-- What the calls in flight are expected to add to a root's spending, or null if there are none. So are those in open
-- orders. The caller holds its row.
CREATE OR REPLACE FUNCTION fanout.reserved(p_root bigint) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM fanout.reservation r WHERE root_id = p_root
        AND token IS DISTINCT FROM (SELECT q.token FROM fanout.queue q WHERE q.message_id = r.message_id);
    RETURN (SELECT jsonb_object_agg(key, amount) FROM (
        SELECT key, sum(value::numeric) AS amount FROM (
            SELECT amounts FROM fanout.reservation WHERE root_id = p_root
            UNION ALL SELECT amounts FROM fanout.provider_order WHERE root_id = p_root AND NOT collected) held, jsonb_each(amounts)
        GROUP BY key) sums);
END $$;

-- For each request, in order: reserve its amounts or, if they are null, give its reservation up. The answer is true if
-- it may go ahead, null if it must wait for the calls in flight, and false if its task is paused.
-- With nothing in flight, a call goes ahead if the share p_needs of its estimate fits. Otherwise it pauses its root.
CREATE OR REPLACE FUNCTION fanout.reserve(
    p_roots bigint[], p_ids uuid[], p_tokens bigint[], p_numbers integer[], p_amounts jsonb[], p_needs numeric[]
) RETURNS boolean[]
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    n integer;
    reserved jsonb;
    short text;
    answers boolean[] := array_fill(false, ARRAY[cardinality(p_roots)]);
BEGIN
    FOR t IN SELECT * FROM fanout.task WHERE id = ANY (p_roots) ORDER BY id FOR NO KEY UPDATE LOOP
        -- A request whose reply was lost is judged afresh.
        DELETE FROM fanout.reservation r USING unnest(p_roots, p_tokens, p_numbers) given(root, token, number)
        WHERE given.root = t.id AND (r.root_id, r.token, r.number) = (t.id, given.token, given.number);
        reserved := fanout.reserved(t.id);
        FOREACH n IN ARRAY array_positions(p_roots, t.id) LOOP
            CONTINUE WHEN p_amounts[n] IS NULL OR t.paused_by = 'budget';
            SELECT key INTO short FROM jsonb_each(t.budget), LATERAL (
                SELECT value::numeric - coalesce((t.spent -> key)::numeric, 0) - coalesce((reserved -> key)::numeric, 0)) r(remainder)
            WHERE p_amounts[n] ? key
                AND (remainder <= 0 OR remainder < (p_amounts[n] -> key)::numeric * CASE WHEN reserved IS NULL THEN p_needs[n] ELSE 1 END);
            IF short IS NULL THEN
                INSERT INTO fanout.reservation VALUES (t.id, p_tokens[n], p_numbers[n], p_ids[n], p_amounts[n]);
                reserved := fanout.add_amounts(reserved, p_amounts[n]);
                answers[n] := true;
            ELSIF reserved IS NOT NULL THEN
                answers[n] := NULL;
            ELSE
                PERFORM fanout.pause_for_budget(t.id, fanout.budget_is_spent(t, short, 'call'));
                t.paused_by := 'budget';
            END IF;
        END LOOP;
    END LOOP;
    RETURN answers;
END $$;
