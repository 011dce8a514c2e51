-- An order is one of a provider's batches. A root's message at position -6, its collector, gathers the requests of its
-- whole tree into orders and brings their answers back: see requests.sql. The message holds what its last turn learned.

CREATE OR REPLACE FUNCTION fanout.has_orders(p_root bigint) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM fanout.provider_order WHERE root_id = p_root);
END $$;

CREATE OR REPLACE FUNCTION fanout.needs_collector(t fanout.task) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN fanout.has_orders(t.id)
        OR (t.state = 'pending' AND EXISTS (SELECT FROM fanout.provider_order WHERE heir_id = t.id))
        OR (t.state <> 'paused' AND EXISTS (SELECT FROM fanout.request WHERE root_id = t.id AND order_id IS NULL));
END $$;

-- Give a root's collector a turn now or, if it is having one, another after that. The caller holds the root's row.
CREATE OR REPLACE FUNCTION fanout.wake_collector(t fanout.task) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF fanout.needs_collector(t) AND NOT fanout.enqueue_control(t, -6) THEN
        UPDATE fanout.queue SET due_at = NULL, deferrals = 1 WHERE message_id = fanout.message_id(t.id, -6);
        PERFORM pg_notify('fanout_work', t.queue);
    END IF;
END $$;

-- However its turn ended, it comes back while it is needed. Then a closed task goes on to its on_finish.
CREATE OR REPLACE FUNCTION fanout.settle_collector(m fanout.queue, p_outcome text, p_payload text, p_delay float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = m.task_id;
    IF fanout.needs_collector(t) THEN
        m.message := CASE WHEN p_outcome = 'parked' THEN p_payload::json ELSE m.message END;
        PERFORM fanout.requeue(m, 'released', CASE WHEN m.deferrals = 0 THEN coalesce(p_delay, CASE WHEN p_outcome = 'failed' THEN 60 END) END);
        UPDATE fanout.queue SET deferrals = 0 WHERE message_id = m.message_id AND m.deferrals > 0;
    ELSE
        DELETE FROM fanout.queue WHERE message_id = m.message_id;
        IF t.finishing AND NOT fanout.has_message(t.id, -3) THEN
            PERFORM fanout.enqueue_control(t, -2);
        END IF;
        UPDATE fanout.queue SET due_at = NULL WHERE message_id = fanout.message_id(t.id, -2) AND due_at IS NOT NULL;
        PERFORM pg_notify('fanout_work', t.queue) WHERE FOUND;
    END IF;
END $$;

-- A task is closing. Returns whether it must stay `finishing` for its collector, which cancels and collects its orders.
CREATE OR REPLACE FUNCTION fanout.close_economy(t fanout.task) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM fanout.request WHERE root_id = t.id AND order_id IS NULL AND (position >= 0 OR task_id = t.id);
    DELETE FROM fanout.queue WHERE message_id = fanout.message_id(t.id, -6) AND owner IS NULL AND NOT fanout.has_orders(t.id);
    PERFORM fanout.wake_collector(t);
    RETURN fanout.has_message(t.id, -6);
END $$;

CREATE OR REPLACE FUNCTION fanout.is_collector(p_root bigint, p_token bigint) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM fanout.queue WHERE message_id = fanout.message_id(p_root, -6) AND token = p_token);
END $$;

-- A root that is cancelling or closed still orders for an on_finish, its own or a subtask's, which could not end otherwise.
CREATE OR REPLACE FUNCTION fanout.may_order(t fanout.task) RETURNS boolean
LANGUAGE sql AS $$ SELECT t.state NOT IN ('pending', 'paused') AND t.full_price_at > clock_timestamp() $$;

-- Whether the collector of t should cancel an order.
CREATE OR REPLACE FUNCTION fanout.is_unwanted(o fanout.provider_order, t fanout.task) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (t.full_price_at > clock_timestamp()) IS NOT TRUE
        OR (t.state = 'cancelling' AND t.id = o.root_id AND EXISTS (SELECT FROM fanout.request WHERE order_id = o.id AND position >= 0))
        OR NOT EXISTS (SELECT FROM fanout.request WHERE order_id = o.id AND fanout.wants_answers(task_id, position));
END $$;

-- An order as store/run/orders.py reads it, for the collector of t.
CREATE OR REPLACE FUNCTION fanout.describe_order(o fanout.provider_order, t fanout.task) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    RETURN json_build_object('id', o.id, 'kind', o.kind, 'label', o.label, 'calls', o.calls, 'bytes', o.bytes, 'note', o.note, 'batch', o.batch,
        'collected', o.collected, 'age', date_part('epoch', clock_timestamp() - o.created_at), 'sent_at', date_part('epoch', o.sent_at),
        'missed_for', date_part('epoch', clock_timestamp() - o.missed_at), 'unwanted', fanout.is_unwanted(o, t));
END $$;

CREATE OR REPLACE FUNCTION fanout.orders_of(p_root bigint) RETURNS SETOF json
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT fanout.describe_order(o, t) FROM fanout.task t, fanout.provider_order o
    WHERE t.id = p_root AND (o.root_id = p_root OR o.heir_id = p_root) ORDER BY o.id;
END $$;

-- What waits to be ordered, by kind. The round is `complete` when nothing in the tree is about to ask for more.
CREATE OR REPLACE FUNCTION fanout.round_of(p_root bigint) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    moment timestamptz := clock_timestamp();
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_root;
    -- One statement, so that an item is seen either at work or with its requests.
    RETURN (
        SELECT json_build_object('may_order', fanout.may_order(t), 'piles', coalesce(json_agg(piles), '[]'),
            'full_price_in', CASE WHEN isfinite(t.full_price_at) THEN date_part('epoch', t.full_price_at - moment) END,
            -- A subtask's requests may have let its root start more, which the collector's own settle sees to.
            'complete', count(*) > 0 AND (t.next_position < t.total AND (fanout.may_start(t)).more > 0) IS NOT TRUE AND NOT EXISTS (
                SELECT FROM (SELECT t.id UNION ALL SELECT id FROM fanout.unfinished_below(t)) tree, LATERAL (
                    SELECT FROM fanout.queue WHERE message_id BETWEEN fanout.message_id(tree.id, 0) AND fanout.message_id(tree.id, -1)
                        AND (position NOT IN (-3, -5, -6) AND coalesce(due_at, moment) <= moment) IS TRUE LIMIT 1) busy))
        FROM (
            SELECT kind, count(*) AS calls, sum(weight) AS weight, sum(bytes) AS bytes,
                date_part('epoch', moment - max(left_at)) AS quiet_for, date_part('epoch', moment - min(left_at)) AS waited
            FROM fanout.request WHERE root_id = p_root AND order_id IS NULL GROUP BY kind ORDER BY min(id)) piles);
END $$;

-- Once a root's economy is over, let some of its items go on at full price. Returns whether there were any.
CREATE OR REPLACE FUNCTION fanout.release_requests(p_root bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    ids bigint[];
BEGIN
    PERFORM FROM fanout.task WHERE id = p_root FOR NO KEY UPDATE;
    IF fanout.has_economy(p_root) THEN
        RETURN false;
    END IF;
    ids := ARRAY(SELECT id FROM fanout.request WHERE root_id = p_root AND order_id IS NULL LIMIT 1000);
    PERFORM fanout.lock_askers(ids);
    PERFORM fanout.remove_requests(ids);
    RETURN ids <> '{}';
END $$;

-- Store the intent to order the next requests of a kind: as many as fit one batch and the budget, under which they count
-- from now on. Returns the order, or null. With p_last, a root pauses if its budget has room for none and nothing is out.
CREATE OR REPLACE FUNCTION fanout.gather_order(p_root bigint, p_token bigint, p_kind text, p_weight integer, p_bytes bigint, p_last boolean)
RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
    o fanout.provider_order;
    reserved jsonb;
    room record;
    seen record;
    chosen record;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_root FOR NO KEY UPDATE;
    IF (fanout.may_order(t) AND fanout.is_collector(p_root, p_token)) IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    reserved := fanout.reserved(p_root);
    SELECT min(amount) FILTER (WHERE key = 'usd') AS usd, min(amount) FILTER (WHERE key = 'tokens') AS tokens INTO room FROM (
        SELECT key, value::numeric - coalesce((t.spent -> key)::numeric, 0) - coalesce((reserved -> key)::numeric, 0) FROM jsonb_each(t.budget)
        WHERE t.state = 'processing') r(key, amount);
    -- The process that left a request may have seen no answer, while the task has some on record.
    SELECT avg((call ->> 'usd')::numeric / CASE WHEN call ? 'batch' THEN 1 ELSE 2 END) AS usd, avg((call ->> 'tokens')::numeric) AS tokens,
        avg(octet_length(request::text)) AS bytes INTO seen
    FROM (
        SELECT call, request FROM fanout.step
        WHERE t.budget IS NOT NULL AND task_id = ANY (t.id || ARRAY(SELECT id FROM fanout.task WHERE parent_id = t.id ORDER BY id LIMIT 200))
            AND call ->> 'provider' = p_kind::json ->> 'provider' AND starts_with(call ->> 'model', p_kind::json ->> 'model')
            AND NOT call ?| '{reused,discarded}' LIMIT 100) calls;

    WITH next AS MATERIALIZED (
        SELECT id, task_id, position, bytes, weight, guessed AND seen.tokens IS NULL AS blind, fanout.wants_answers(task_id, position) AS wanted,
            coalesce(CASE WHEN guessed THEN seen.usd * greatest(1, bytes / seen.bytes) END, usd) AS usd,
            coalesce(CASE WHEN guessed THEN seen.tokens * greatest(1, bytes / seen.bytes) END, tokens) AS tokens
        FROM fanout.request r WHERE root_id = p_root AND order_id IS NULL AND kind = p_kind AND (position < 0 OR t.state = 'processing')
            AND (shared_as IS NULL OR id = (SELECT id FROM fanout.request WHERE root_id = p_root AND shared_as = r.shared_as ORDER BY id LIMIT 1))
        ORDER BY task_id, position LIMIT p_weight FOR UPDATE SKIP LOCKED
    ), unwanted AS (
        DELETE FROM fanout.request WHERE id = ANY (ARRAY(SELECT id FROM next WHERE NOT wanted))
    ), judged AS (
        SELECT *, n = 1 OR (weight_so_far <= p_weight AND bytes_so_far <= p_bytes) AS fits,
            -- As in fanout.reserve, a call that is alone needs most of its estimate, and none of a blind guess.
            -- Many such guesses may all be too low, so together they need four times as much.
            CASE WHEN room.usd <= 0 OR room.usd < usd_so_far * needs OR (room.usd IS NOT NULL AND unpriced) THEN 'usd'
                WHEN room.tokens <= 0 OR room.tokens < tokens_so_far * needs THEN 'tokens' END AS short
        FROM (
            SELECT *, row_number() OVER w AS n, sum(weight) OVER w AS weight_so_far, sum(bytes) OVER w AS bytes_so_far,
                sum(usd) OVER w AS usd_so_far, sum(tokens) OVER w AS tokens_so_far, bool_or(usd IS NULL) OVER w AS unpriced,
                CASE WHEN row_number() OVER w = 1 AND reserved IS NULL THEN CASE WHEN blind THEN 0 ELSE 0.9 END
                    WHEN bool_or(blind) OVER w THEN 4 ELSE 1 END AS needs
            FROM next WHERE wanted WINDOW w AS (ORDER BY task_id, position, id)) sums
    )
    SELECT array_agg(id) FILTER (WHERE taken) AS ids, sum(bytes) FILTER (WHERE taken) AS bytes, min(short) FILTER (WHERE n = 1) AS short,
        bool_or(unpriced) FILTER (WHERE n = 1) AS unpriced,
        jsonb_strip_nulls(jsonb_build_object('usd', sum(usd) FILTER (WHERE taken), 'tokens', sum(tokens) FILTER (WHERE taken))) AS amounts
    INTO chosen FROM (SELECT *, fits AND short IS NULL AS taken FROM judged) j;

    IF chosen.ids IS NULL THEN
        PERFORM fanout.pause_for_budget(t.id, CASE WHEN chosen.unpriced AND chosen.short = 'usd'
            THEN format('its budget is in usd, and the model %s has no known price', p_kind::json ->> 'model')
            ELSE fanout.budget_is_spent(t, chosen.short, 'call') END)
        WHERE chosen.short IS NOT NULL AND p_last AND reserved IS NULL;
        RETURN NULL;
    END IF;
    INSERT INTO fanout.provider_order (root_id, kind, calls, bytes, amounts)
    VALUES (t.id, p_kind, cardinality(chosen.ids), chosen.bytes, chosen.amounts) RETURNING * INTO o;
    UPDATE fanout.request SET order_id = o.id WHERE id = ANY (chosen.ids);
    RETURN fanout.describe_order(o, t);
END $$;

-- The last word before the provider may have an order. Returns whether to go ahead.
CREATE OR REPLACE FUNCTION fanout.send_order(p_root bigint, p_token bigint, p_order bigint, p_note jsonb) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_root FOR NO KEY UPDATE;
    UPDATE fanout.provider_order o SET sent_at = clock_timestamp(), note = p_note
    WHERE id = p_order AND NOT collected AND fanout.is_collector(p_root, p_token) AND fanout.may_order(t) AND NOT fanout.is_unwanted(o, t);
    RETURN FOUND;
END $$;

-- Nothing more will come of an order, so it counts under the budget no longer. With p_unsent, that holds only if it
-- has not been sent meanwhile. Returns whether it holds.
CREATE OR REPLACE FUNCTION fanout.end_order(p_order bigint, p_unsent boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE fanout.provider_order SET collected = true WHERE id = p_order AND (sent_at IS NULL OR NOT p_unsent);
    RETURN FOUND;
END $$;

-- Forget an order that has no requests left, and no files.
CREATE OR REPLACE FUNCTION fanout.forget_order(p_order bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    heir fanout.task;
BEGIN
    SELECT * INTO heir FROM fanout.task WHERE id = (SELECT heir_id FROM fanout.provider_order WHERE id = p_order) FOR NO KEY UPDATE;
    DELETE FROM fanout.provider_order WHERE id = p_order;
    IF heir.id IS NOT NULL AND NOT EXISTS (SELECT FROM fanout.provider_order WHERE heir_id = heir.id) THEN
        UPDATE fanout.queue SET due_at = clock_timestamp() WHERE message_id = fanout.message_id(heir.id, -1) AND due_at IS NOT NULL;
        PERFORM pg_notify('fanout_work', heir.queue);
    END IF;
END $$;

-- Whether a new root must wait before it inherits, since its sources have ordered calls for its items. Their scripts may have
-- stopped, so its own collector brings those in. With no economy it cancels them. So then it takes only those that are all
-- for its items, and none if it is a sample or if workers are seeing to them.
CREATE OR REPLACE FUNCTION fanout.awaits_orders(p_task bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    t fanout.task;
BEGIN
    SELECT * INTO t FROM fanout.task WHERE id = p_task;
    IF NOT EXISTS (SELECT FROM fanout.provider_order WHERE root_id = ANY (t.inherits)) THEN
        RETURN false;
    ELSIF NOT EXISTS (SELECT FROM fanout.provider_order WHERE heir_id = t.id) THEN
        PERFORM FROM fanout.task WHERE id = t.id FOR NO KEY UPDATE;
        UPDATE fanout.provider_order SET heir_id = t.id WHERE id = ANY (ARRAY(
            WITH asked AS (
                SELECT o.id, fanout.item_identity(i) AS identity FROM fanout.provider_order o,
                    LATERAL (SELECT task_id, position, about FROM fanout.request WHERE order_id = o.id OFFSET 0) r,
                    LATERAL (SELECT coalesce(ancestor_positions[1], r.position) AS top FROM fanout.task WHERE id = r.task_id LIMIT 1) own,
                    LATERAL (SELECT item AS i FROM fanout.item WHERE task_id = o.root_id AND position = own.top LIMIT 1) found
                WHERE o.root_id = ANY (t.inherits) AND (r.about -> 'refreshed_by' ?| t.refresh) IS NOT TRUE
                    AND (t.economy IS NOT NULL OR (t.sample IS NULL AND (SELECT script_only OR closed_at IS NOT NULL FROM fanout.task WHERE id = o.root_id)))
                UNION ALL SELECT NULL, fanout.item_identity(item) FROM fanout.item WHERE task_id = t.id)
            SELECT id FROM (SELECT id, bool_or(id IS NULL) OVER (PARTITION BY identity) AS shared FROM asked) a
            GROUP BY id HAVING CASE WHEN t.economy IS NULL THEN bool_and(shared) ELSE bool_or(shared) END));
        IF NOT FOUND THEN
            RETURN false;
        END IF;
        UPDATE fanout.task SET has_requests = true WHERE id = t.id;
        PERFORM fanout.enqueue_control(t, -6);
    END IF;
    RETURN true;
END $$;
