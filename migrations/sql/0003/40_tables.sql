ALTER TABLE fanout.task
    -- The task that this one is a rerun of, which may have been deleted since.
    ADD rerun_of bigint,
    -- The types of the frame that it was submitted with, by column: see model/frames.py.
    ADD column_types json;

ALTER TABLE fanout.item
    -- Lets a reader size a page without fetching the data. Null if an earlier revision stored it, within 64 KiB.
    ADD data_bytes integer,
    -- A person's values, by column.
    ADD correction json;
