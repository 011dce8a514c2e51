-- Version 0.2.0 reads this table to learn that the schema is too new for it, so it stays, with no rows.
DELETE FROM fanout.compatibility;
