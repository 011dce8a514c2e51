-- The names under which `refresh` reaches a cached step that called providers: its own, and theirs.
ALTER TABLE fanout.cache ADD refreshed_by text[];
