-- What carry_rights.sql needs to know of the schema as it was. A setting holds it, since the role may have no right to
-- make a temporary table.
SELECT set_config('fanout.before', jsonb_build_object(
    'relations', (SELECT array_agg(oid)::text FROM pg_class WHERE relnamespace = 'fanout'::regnamespace),
    'routines', (SELECT jsonb_object_agg(proname, coalesce(proacl, acldefault('f', proowner))::text)
        FROM pg_proc WHERE pronamespace = 'fanout'::regnamespace))::text, true);
