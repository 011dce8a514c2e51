-- The message whose call met `outage_error`.
ALTER TABLE fanout.pace ADD outage_item uuid;
UPDATE fanout.pace SET outage_item = failed_items[1] WHERE outage_error IS NOT NULL;
CREATE INDEX pace_outage_item ON fanout.pace (outage_item) WHERE outage_item IS NOT NULL;
