-- The providers at which a job's calls can wait for batches.
ALTER TABLE fanout.job ADD economy text[] NOT NULL DEFAULT '{}';

-- A user has asked that it be given up, should its batch be out of reach at the next look.
ALTER TABLE fanout.provider_order ADD expendable boolean NOT NULL DEFAULT false;
