ALTER TABLE hubs ADD pushed_digests JSON DEFAULT '{}' NOT NULL;

ALTER TABLE hub_configs
    ADD named_target_column TEXT,
    ADD target_data JSON,
    ADD models JSON DEFAULT '{}' NOT NULL,
    ADD ensemble JSON DEFAULT '{}' NOT NULL,
    ADD baseline TEXT,
    ADD ignore JSON DEFAULT '[]' NOT NULL,
    ADD designations JSON DEFAULT '{}' NOT NULL,
    ADD member_lists JSON DEFAULT '{}' NOT NULL,
    ADD labels JSON DEFAULT '{}' NOT NULL,
    ADD found JSON DEFAULT '{}' NOT NULL;

ALTER TABLE submissions ADD arrived_in INTEGER, ADD pushed BOOLEAN;
UPDATE submissions s SET arrived_in = first.added_in
FROM (SELECT hub_id, model_id, round, min(added_in) AS added_in FROM submissions GROUP BY 1, 2, 3) first
WHERE (s.hub_id, s.model_id, s.round) = (first.hub_id, first.model_id, first.round);
ALTER TABLE submissions ALTER arrived_in SET NOT NULL;
CREATE INDEX submissions_by_slot ON submissions (hub_id, model_id, round);

ALTER TABLE oracle_parts
    ADD source TEXT DEFAULT 'oracle-output' NOT NULL,
    DROP CONSTRAINT oracle_parts_pkey,
    ADD PRIMARY KEY (hub_id, source, month, added_in);

CREATE TABLE confirmations (
    hub_id INTEGER NOT NULL,
    source TEXT NOT NULL,
    month TEXT NOT NULL,
    runs JSON NOT NULL,
    days TEXT[] NOT NULL,
    PRIMARY KEY (hub_id, source, month),
    FOREIGN KEY (hub_id) REFERENCES hubs (id) ON DELETE CASCADE
);

CREATE TABLE refusals (
    hub_id INTEGER NOT NULL,
    path TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    causes TEXT[] NOT NULL,
    whole BOOLEAN NOT NULL,
    reported_at TIMESTAMP WITH TIME ZONE NOT NULL,
    PRIMARY KEY (hub_id, path),
    FOREIGN KEY (hub_id) REFERENCES hubs (id) ON DELETE CASCADE
);
