ALTER TABLE hubs ADD first_revision INTEGER DEFAULT '0' NOT NULL;
ALTER TABLE revisions ADD uuid UUID DEFAULT gen_random_uuid() NOT NULL;
INSERT INTO revisions SELECT id, 0, NULL, 0, 0, 0 FROM hubs;

-- SELECT on this view is the grant that shows private hubs. Unlike a role, it needs no CREATEROLE; unlike EXECUTE on a
-- function, it is denied after a restore without privileges. It is outside the schema `dashboard`, so that
-- GRANT ON ALL TABLES omits it.
CREATE VIEW private_hubs WITH (security_barrier) AS SELECT name AS hub FROM hubs WHERE NOT public;

CREATE VIEW visible_hubs AS
SELECT id, name FROM hubs WHERE public OR has_table_privilege('private_hubs'::regclass, 'SELECT');

CREATE OR REPLACE VIEW dashboard.analyses WITH (security_barrier) AS
SELECT h.name AS hub, a.name AS analysis, s.job_id, s.revision, s.stale, s.kind
FROM served_runs s JOIN analyses a ON a.id = s.analysis_id JOIN visible_hubs h ON h.id = a.hub_id
WHERE s.kind <> 'predevals';

CREATE OR REPLACE VIEW dashboard.history WITH (security_barrier) AS
SELECT h.name AS hub, a.name AS analysis, nullif(e.round, '') AS round, e.revision, e.version, e.finished_at,
       e.output_type, r.fields ->> 'model_id' AS model_id,
       r.fields ->> e.target_column AS target,
       c.metric, (r.fields ->> c.metric)::float8 AS value
FROM history e
JOIN analyses a ON a.id = e.analysis_id
JOIN visible_hubs h ON h.id = a.hub_id
CROSS JOIN json_array_elements(e.rows) AS r (fields)
JOIN json_each_text(e.column_types) AS c (metric, kind)
    ON c.kind IN ('number', 'integer') AND c.metric IS DISTINCT FROM e.target_column;

CREATE OR REPLACE VIEW dashboard.submissions WITH (security_barrier) AS
SELECT h.name AS hub, s.model_id, nullif(s.round, '') AS round, s.arrived_in, s.added_in, s.removed_in
FROM submissions s JOIN visible_hubs h ON h.id = s.hub_id;

CREATE OR REPLACE VIEW dashboard.revisions WITH (security_barrier) AS
SELECT h.name AS hub, r.revision, r.made_at, r.observations_added, r.observations_changed, r.observations_removed
FROM revisions r JOIN visible_hubs h ON h.id = r.hub_id WHERE r.revision > 0;

CREATE VIEW visible_result_tables WITH (security_barrier) AS
SELECT t.id, t.name, t.column_types, t.number_names, t.item_names, t.absent_items,
       h.name AS hub, j.id AS job_id, j.revision, j.summary
FROM result_tables t
JOIN jobs j ON j.id = t.job_id AND j.status = 'succeeded'
JOIN visible_hubs h ON h.id = j.hub_id;

-- Join conditions do not cross a security barrier, so one around this view would make a join with dashboard.analyses
-- read every job's rows. Instead, rows are fetched only for the tables that have passed the barrier above: OFFSET 0
-- prevents the planner from scanning result_rows first, where a caller's function would see the rows of private hubs.
CREATE OR REPLACE VIEW result_cells AS
SELECT t.name AS table_name, t.hub, t.job_id, t.revision, t.item_names[i.item] AS model_id,
       r.fields ->> s.round_column AS round,
       r.fields ->> s.target_column AS target,
       CASE t.column_types ->> 'horizon' WHEN 'integer' THEN (r.fields ->> 'horizon')::bigint END AS horizon,
       r.fields ->> 'location' AS location,
       CASE t.column_types ->> 'reference_date'
           WHEN 'date' THEN (r.fields ->> 'reference_date')::date END AS reference_date,
       CASE t.column_types ->> 'target_end_date'
           WHEN 'date' THEN (r.fields ->> 'target_end_date')::date END AS target_end_date,
       r.fields - 'output_type' AS task, s.output_type,
       t.number_names, r.numbers, i.place, r.fields ->> 'output_type' AS row_output_type
FROM visible_result_tables t
CROSS JOIN LATERAL (
    SELECT t.summary ->> 'round_column' AS round_column, t.summary ->> 'output_type' AS output_type,
           coalesce(t.summary ->> 'target_column', 'target') AS target_column
    OFFSET 0  -- keeps the summary from being parsed for every cell
) s
CROSS JOIN LATERAL (SELECT fields, items, numbers FROM result_rows WHERE table_id = t.id OFFSET 0) r
-- The place of an absent item is past the end of the numbers, which makes them null.
CROSS JOIN unnest(r.items || t.absent_items) WITH ORDINALITY AS i (item, place);
