-- The names under which `refresh` reaches a cached step that called providers: its own, and theirs.
ALTER TABLE fanout.cache ADD refreshed_by text[];

-- The bundled jobs' step `ask` holds what their LLM answered, which is now the provider `llm`.
UPDATE fanout.cache SET refreshed_by = '{ask,llm}' WHERE job IN ('extract_documents', 'extract_part') AND step = 'ask';
UPDATE fanout.step SET refreshed_by = '{ask,llm}'
WHERE task_id IN (SELECT id FROM fanout.task WHERE job IN ('extract_documents', 'extract_part')) AND split_part(name, chr(31), 1) = 'ask';
