-- Every upgrade starts from no routines, so that functions/ may rename and reshape them freely.
DO $$
DECLARE
    doomed text;
BEGIN
    FOR doomed IN
        SELECT format('TRIGGER %I ON %s', t.tgname, t.tgrelid::regclass)
        FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid WHERE p.pronamespace = 'fanout'::regnamespace
        UNION ALL
        SELECT format('ROUTINE %s', oid::regprocedure) FROM pg_proc WHERE pronamespace = 'fanout'::regnamespace
    LOOP
        EXECUTE 'DROP ' || doomed;
    END LOOP;
END $$;
