-- As before, but no longer tied to every column of jobs.
CREATE OR REPLACE VIEW dashboard.analyses AS
SELECT h.name AS hub, a.name AS analysis, j.id AS job_id, j.revision,
       j.revision < h.revision OR j.analysis_version < a.version AS stale
FROM analyses a
JOIN hubs h ON h.id = a.hub_id
JOIN LATERAL (
    SELECT id, revision, analysis_version FROM jobs WHERE analysis_id = a.id AND status = 'succeeded'
    ORDER BY revision DESC, created_at DESC LIMIT 1
) j ON true;

ALTER TABLE jobs
    ADD started_at TIMESTAMP WITH TIME ZONE,
    ADD estimated_seconds DOUBLE PRECISION,
    ADD most_seconds DOUBLE PRECISION,
    ADD worked_seconds DOUBLE PRECISION DEFAULT '0' NOT NULL,
    ADD n_parts INTEGER,
    ADD parts_done INTEGER DEFAULT '0' NOT NULL,
    DROP delivery,
    DROP heartbeat_at;

-- These were hashes of every option of that release, which no request gives now.
UPDATE jobs SET request_sha256 = NULL;

CREATE TABLE parts (
    job_id UUID NOT NULL,
    number INTEGER NOT NULL,
    hub_id INTEGER NOT NULL,
    state TEXT DEFAULT 'waiting' NOT NULL,
    tasks JSON,
    seconds DOUBLE PRECISION,
    due_at TIMESTAMP WITH TIME ZONE DEFAULT now() NOT NULL,
    lease UUID,
    attempts INTEGER DEFAULT '0' NOT NULL,
    outages INTEGER DEFAULT '0' NOT NULL,
    heartbeat_at TIMESTAMP WITH TIME ZONE,
    progress DOUBLE PRECISION DEFAULT '0' NOT NULL,
    summary JSON,
    timings JSON,
    inventory BYTEA,
    exclusions BYTEA,
    PRIMARY KEY (job_id, number),
    FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
CREATE INDEX parts_waiting ON parts (hub_id) WHERE state = 'waiting';

-- An analysis has one run that has not started. A run that was handed on is queued too.
DROP INDEX jobs_one_pending_run;
UPDATE jobs SET started_at = now(), status = 'queued', progress = 0 WHERE status = 'running';
CREATE UNIQUE INDEX jobs_one_pending_run ON jobs (analysis_id) WHERE started_at IS NULL AND finished_at IS NULL;

-- Unfinished jobs start again, and the worker that takes one cuts it.
INSERT INTO parts (job_id, number, hub_id, attempts) SELECT id, 0, hub_id, attempts FROM jobs WHERE finished_at IS NULL;
DELETE FROM procrastinate_jobs;
INSERT INTO procrastinate_jobs (queue_name, task_name, args)
SELECT DISTINCT 'default', 'take_turn', jsonb_build_object('hub_id', hub_id) FROM parts;

ALTER TABLE result_tables
    ADD part INTEGER DEFAULT '0' NOT NULL,
    ADD item_column TEXT,
    ADD absent_items INTEGER[] DEFAULT '{}' NOT NULL,
    ADD shared_names TEXT[] DEFAULT '{}' NOT NULL;
UPDATE result_tables SET item_column = CASE
    WHEN column_types -> 'output_type_id' IS NOT NULL THEN 'output_type_id'
    WHEN column_types -> 'model_id' IS NOT NULL THEN 'model_id'
END;

-- Parts store their rows as they end, so only a job's status says that they are all there.
CREATE OR REPLACE VIEW result_cells AS
SELECT t.name AS table_name, h.name AS hub, j.id AS job_id, j.revision, t.item_names[i.item] AS model_id,
       r.fields ->> s.round_column AS round,
       r.fields ->> s.target_column AS target,
       CASE t.column_types ->> 'horizon' WHEN 'integer' THEN (r.fields ->> 'horizon')::bigint END AS horizon,
       r.fields ->> 'location' AS location,
       CASE t.column_types ->> 'reference_date'
           WHEN 'date' THEN (r.fields ->> 'reference_date')::date END AS reference_date,
       CASE t.column_types ->> 'target_end_date'
           WHEN 'date' THEN (r.fields ->> 'target_end_date')::date END AS target_end_date,
       r.fields - 'output_type' AS task, s.output_type,
       t.number_names, r.numbers, i.place
FROM result_tables t
JOIN jobs j ON j.id = t.job_id AND j.status = 'succeeded'
JOIN hubs h ON h.id = j.hub_id
CROSS JOIN LATERAL (
    SELECT j.summary ->> 'round_column' AS round_column, j.summary ->> 'output_type' AS output_type,
           coalesce(j.summary ->> 'target_column', 'target') AS target_column
    OFFSET 0  -- keeps the summary from being parsed for every cell
) s
JOIN result_rows r ON r.table_id = t.id
-- The place of an absent item is past the end of the numbers, which makes them null.
CROSS JOIN unnest(r.items || t.absent_items) WITH ORDINALITY AS i (item, place);

CREATE OR REPLACE VIEW dashboard.importance AS
SELECT hub, job_id, revision, model_id, round, reference_date, target, horizon, location, target_end_date,
       task, output_type,
       result_number(number_names, numbers, place, 'importance') AS importance,
       result_number(number_names, numbers, place, 'std_error') AS std_error,
       result_number(number_names, numbers, place, 'score') AS score,
       result_number(number_names, numbers, 1, 'ensemble_score') AS ensemble_score
FROM result_cells WHERE table_name = 'importance';
