-- A limit's token bucket and its window: when the rate, or the pace that was found, lets the next call start.

CREATE OR REPLACE FUNCTION fanout.bounds_of(p_key text) RETURNS fanout.allowance
LANGUAGE plpgsql STABLE AS $$
DECLARE
    a fanout.allowance;
BEGIN
    SELECT * INTO STRICT a FROM fanout.allowance WHERE kind = 'limit' AND name = split_part(p_key, '/', 1);
    RETURN a;
END $$;

-- Calls reach the provider a little unevenly, so a period is taken as 6% longer. That is at most 0.25 s, since the
-- unevenness does not grow with the period.
CREATE OR REPLACE FUNCTION fanout.window_of(a fanout.allowance) RETURNS float8
LANGUAGE sql IMMUTABLE AS $$ SELECT a.period + least(a.period * 0.06, 0.25) $$;

-- The seconds by which one unit of cost delays the next call. A pace that was found with light calls may be far too low
-- for a heavy one, so it delays none by over a minute.
CREATE OR REPLACE FUNCTION fanout.unit_of(a fanout.allowance, p fanout.limit_state) RETURNS float8
LANGUAGE sql IMMUTABLE AS $$
    SELECT greatest(fanout.window_of(a) / a.rate, CASE WHEN p.found_rate > 0 THEN 1 / greatest(p.found_rate, p.last_cost / 60) END)
$$;

-- When the latest call has been paid for. One that was granted under a higher rate delays the next by a period at most,
-- and none delays it by more than a period or a day.
CREATE OR REPLACE FUNCTION fanout.next_turn(a fanout.allowance, p fanout.limit_state) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT p.granted_at + fanout.seconds(least(
        CASE WHEN a.rate < p.last_rate THEN least(p.last_cost, a.rate) ELSE p.last_cost END * fanout.unit_of(a, p),
        greatest(fanout.window_of(a), 86400)))
$$;

-- Credit lets the next call start sooner, and is then taken off its cost.
CREATE OR REPLACE FUNCTION fanout.next_start(a fanout.allowance, p fanout.limit_state) RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT fanout.next_turn(a, p) - fanout.seconds(least(p.credit * fanout.unit_of(a, p), 1e9)) $$;

-- The unused rate that is saved up, to at most p_most. A call that is paid from it does not delay the next.
-- A provider that has refused calls takes less than was declared, so nothing is saved until the pace has recovered.
CREATE OR REPLACE FUNCTION fanout.saved_up(a fanout.allowance, p fanout.limit_state, p_most numeric, moment timestamptz) RETURNS numeric
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN p_most > 0 AND p.found_rate IS NULL AND a.rate < 'infinity' THEN least(p_most, p.saved + greatest(0,
        (date_part('epoch', moment) - date_part('epoch', fanout.next_turn(a, p))) / fanout.unit_of(a, p)))::numeric ELSE 0 END
$$;

-- When the window has room for this cost. Even spacing alone would let one heavy call follow a period of light ones.
CREATE OR REPLACE FUNCTION fanout.fits_at(a fanout.allowance, p fanout.limit_state, p_cost numeric) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT at + fanout.seconds(fanout.window_of(a)) FROM fanout.limit_window
        WHERE limit_key = p.limit_key AND charged_before < p.charged + least(p_cost - p.credit - ceil(a.rate)::numeric, 0)
        ORDER BY charged_before DESC LIMIT 1);
END $$;

-- The cost that a room may start between two statements: 10 ms of the rate. Null if there is no rate.
CREATE OR REPLACE FUNCTION fanout.room_cost(a fanout.allowance) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$ SELECT (nullif(a.rate, 'infinity') / fanout.window_of(a) / 100)::numeric $$;
