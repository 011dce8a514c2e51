-- Every upgrade starts from no routines, so that functions/ may rename and reshape them freely.
-- The one that the manual names is replaced in place, since users' views and functions may depend on it.
DO $$
DECLARE
    doomed text;
BEGIN
    FOR doomed IN
        SELECT format('TRIGGER %I ON %s', t.tgname, t.tgrelid::regclass)
        FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid WHERE p.pronamespace = 'fanout'::regnamespace
        UNION ALL
        SELECT format('ROUTINE %s', oid::regprocedure) FROM pg_proc
        WHERE pronamespace = 'fanout'::regnamespace AND oid IS DISTINCT FROM to_regprocedure('fanout.demand(text[])')
    LOOP
        EXECUTE 'DROP ' || doomed;
    END LOOP;
END $$;
