-- Each role keeps its rights, so that its pods keep working, and gains none that was taken from everyone.
-- A new table or sequence gets the rights of an old one. A routine gets those that its name had or, if the name is new,
-- those of one that every worker calls.
DO $$
DECLARE
    before CONSTANT jsonb := current_setting('fanout.before');
    statement text;
BEGIN
    FOR statement IN
        WITH routines AS (
            SELECT oid::regprocedure AS routine, coalesce(proacl, acldefault('f', proowner)) AS has,
                coalesce(before -> 'routines' ->> proname, before -> 'routines' ->> 'register_worker')::aclitem[] AS had
            FROM pg_proc WHERE pronamespace = 'fanout'::regnamespace
        ), rights(privilege, object, grantee, is_grantable) AS (
            SELECT a.privilege_type, new.oid::regclass::text, a.grantee, a.is_grantable
            FROM pg_class new JOIN pg_class old USING (relkind, relnamespace), aclexplode(old.relacl) a
            WHERE old.oid IN ('fanout.queue'::regclass, 'fanout.claim_token'::regclass)
                AND new.oid <> ALL ((before ->> 'relations')::oid[]) AND a.grantee <> new.relowner
            UNION ALL
            SELECT 'EXECUTE', 'ROUTINE ' || routine, a.grantee, a.is_grantable FROM routines, aclexplode(had) a WHERE had <> has
        )
        SELECT format('REVOKE ALL ON ROUTINE %s FROM PUBLIC', routine) FROM routines WHERE had <> has
        UNION ALL
        SELECT format('GRANT %s ON %s TO %s %s', privilege, object, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
            CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
        FROM rights
        ORDER BY 1 DESC -- Revoking comes first.
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
