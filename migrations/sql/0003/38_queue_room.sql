-- A claim gives each message a second entry. With room for that, no page has to be split.
ALTER INDEX fanout.queue_pkey SET (fillfactor = 45);
