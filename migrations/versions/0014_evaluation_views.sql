CREATE OR REPLACE VIEW dashboard.history WITH (security_barrier) AS
SELECT h.name AS hub, a.name AS analysis, nullif(e.round, '') AS round, e.revision, e.version, e.finished_at,
       e.output_type, r.fields ->> 'model_id' AS model_id,
       r.fields ->> e.target_column AS target,
       c.metric, (r.fields ->> c.metric)::float8 AS value,
       r.fields ->> 'season' AS season, r.fields ->> 'scale' AS scale
FROM history e
JOIN analyses a ON a.id = e.analysis_id
JOIN visible_hubs h ON h.id = a.hub_id
CROSS JOIN json_array_elements(e.rows) AS r (fields)
JOIN json_each_text(e.column_types) AS c (metric, kind)
    ON c.kind IN ('number', 'integer') AND c.metric IS DISTINCT FROM e.target_column;

CREATE VIEW dashboard.additions AS
SELECT hub, job_id, revision, model_id, round, reference_date, target, horizon, location, target_end_date,
       task, output_type,
       result_number(number_names, numbers, place, 'importance') AS importance,
       result_number(number_names, numbers, place, 'std_error') AS std_error,
       result_number(number_names, numbers, place, 'score') AS score,
       result_number(number_names, numbers, 1, 'ensemble_score') AS ensemble_score
FROM result_cells WHERE table_name = 'additions';

-- `result_cells.model_id` is the table's last key.
CREATE VIEW dashboard.pairs AS
SELECT hub, job_id, revision, task ->> 'model_id' AS model_id, model_id AS other_model_id, target,
       (task ->> 'n_tasks')::bigint AS n_tasks,
       result_number(number_names, numbers, place, 'relative_interaction') AS relative_interaction,
       result_number(number_names, numbers, place, 'error_correlation') AS error_correlation
FROM result_cells WHERE table_name = 'pairs';
