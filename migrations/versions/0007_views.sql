-- The run that each standing analysis serves, the one behind a predevals bundle included.
CREATE VIEW served_runs AS
SELECT a.id AS analysis_id, j.id AS job_id, j.revision, j.kind,
       j.revision < h.revision OR j.analysis_version < a.version AS stale
FROM analyses a
JOIN hubs h ON h.id = a.hub_id
JOIN LATERAL (
    SELECT * FROM jobs WHERE analysis_id = a.id AND status = 'succeeded'
    ORDER BY revision DESC, created_at DESC LIMIT 1
) j ON true;

CREATE OR REPLACE VIEW dashboard.analyses AS
SELECT h.name AS hub, a.name AS analysis, s.job_id, s.revision, s.stale, s.kind
FROM served_runs s JOIN analyses a ON a.id = s.analysis_id JOIN hubs h ON h.id = a.hub_id
WHERE s.kind <> 'predevals';

-- A subset job's ensemble has several output types, so each row's own is added.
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
       t.number_names, r.numbers, i.place, r.fields ->> 'output_type' AS row_output_type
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

-- In these views `result_cells.model_id` is the table's last key, which is not always a model.
CREATE VIEW dashboard.ensemble AS
SELECT hub, job_id, revision, task ->> 'model_id' AS model_id, round, reference_date, target, horizon, location,
       target_end_date, task - 'model_id' AS task, row_output_type AS output_type, model_id AS output_type_id,
       result_number(number_names, numbers, place, 'value') AS value
FROM result_cells WHERE table_name = 'ensemble';

CREATE VIEW dashboard.weights AS
SELECT hub, job_id, revision, task ->> 'recipe' AS recipe, round, reference_date, target, model_id,
       result_number(number_names, numbers, place, 'weight') AS weight,
       task ->> 'method' AS method,
       result_number(number_names, numbers, place, 'scale') AS scale,
       result_number(number_names, numbers, place, 'spread') AS spread,
       (task ->> 'n_training_tasks')::bigint AS n_training_tasks
FROM result_cells WHERE table_name = 'weights';

CREATE VIEW dashboard.backtest AS
SELECT hub, job_id, revision, model_id AS recipe, target, task ->> 'benchmark' AS benchmark,
       (task ->> 'n_rounds')::bigint AS n_rounds, (task ->> 'n_tasks')::bigint AS n_tasks,
       result_number(number_names, numbers, place, 'ratio') AS ratio,
       result_number(number_names, numbers, place, 'lower') AS lower,
       result_number(number_names, numbers, place, 'upper') AS upper,
       result_number(number_names, numbers, place, 'log_ratio') AS log_ratio,
       result_number(number_names, numbers, place, 'log_lower') AS log_lower,
       result_number(number_names, numbers, place, 'log_upper') AS log_upper,
       result_number(number_names, numbers, place, 'interval_coverage_50') AS interval_coverage_50,
       result_number(number_names, numbers, place, 'interval_coverage_90') AS interval_coverage_90,
       result_number(number_names, numbers, place, 'interval_coverage_95') AS interval_coverage_95,
       result_number(number_names, numbers, place, 'benchmark_interval_coverage_50')
           AS benchmark_interval_coverage_50,
       result_number(number_names, numbers, place, 'benchmark_interval_coverage_90')
           AS benchmark_interval_coverage_90,
       result_number(number_names, numbers, place, 'benchmark_interval_coverage_95')
           AS benchmark_interval_coverage_95,
       result_number(number_names, numbers, place, 'log_offset') AS log_offset
FROM result_cells WHERE table_name = 'backtest';

CREATE VIEW dashboard.outliers AS
SELECT hub, job_id, revision, model_id, round, reference_date, target, horizon, location, target_end_date,
       task - 'left_out_of' AS task, output_type,
       result_number(number_names, numbers, place, 'size_ratio') AS size_ratio, task ->> 'left_out_of' AS left_out_of
FROM result_cells WHERE table_name = 'outliers';

CREATE VIEW dashboard.exclusions AS
SELECT hub, job_id, revision, model_id, round, reference_date, target, horizon, location, target_end_date,
       task - 'reason' AS task, output_type, task ->> 'reason' AS reason
FROM result_cells WHERE table_name = 'exclusions';

CREATE VIEW dashboard.subset_members AS
SELECT hub, job_id, revision, model_id, (task ->> 'rank')::bigint AS rank, (task ->> 'selected')::boolean AS selected,
       result_number(number_names, numbers, place, 'weight') AS weight,
       result_number(number_names, numbers, place, 'likelihood') AS likelihood,
       (task ->> 'seed')::bigint AS seed,
       result_number(number_names, numbers, place, 'relative_skill') AS relative_skill,
       result_number(number_names, numbers, place, 'coverage') AS coverage,
       task ->> 'left_out' AS left_out
FROM result_cells WHERE table_name = 'members';

CREATE VIEW dashboard.history AS
SELECT h.name AS hub, a.name AS analysis, nullif(e.round, '') AS round, e.revision, e.version, e.finished_at,
       e.output_type, r.fields ->> 'model_id' AS model_id,
       r.fields ->> e.target_column AS target,
       c.metric, (r.fields ->> c.metric)::float8 AS value
FROM history e
JOIN analyses a ON a.id = e.analysis_id
JOIN hubs h ON h.id = a.hub_id
CROSS JOIN json_array_elements(e.rows) AS r (fields)
JOIN json_each_text(e.column_types) AS c (metric, kind)
    ON c.kind IN ('number', 'integer') AND c.metric IS DISTINCT FROM e.target_column;

CREATE VIEW dashboard.revisions AS
SELECT h.name AS hub, r.revision, r.made_at, r.observations_added, r.observations_changed, r.observations_removed
FROM revisions r JOIN hubs h ON h.id = r.hub_id;

CREATE VIEW dashboard.submissions AS
SELECT h.name AS hub, s.model_id, nullif(s.round, '') AS round, s.arrived_in, s.added_in, s.removed_in
FROM submissions s JOIN hubs h ON h.id = s.hub_id;
