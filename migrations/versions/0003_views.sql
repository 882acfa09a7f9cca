CREATE SCHEMA dashboard;

-- The run that each standing analysis serves.
CREATE VIEW dashboard.analyses AS
SELECT h.name AS hub, a.name AS analysis, j.id AS job_id, j.revision,
       j.revision < h.revision OR j.analysis_version < a.version AS stale
FROM analyses a
JOIN hubs h ON h.id = a.hub_id
JOIN LATERAL (
    SELECT * FROM jobs WHERE analysis_id = a.id AND status = 'succeeded'
    ORDER BY revision DESC, created_at DESC LIMIT 1
) j ON true;

CREATE VIEW result_cells AS
SELECT t.name AS table_name, h.name AS hub, j.id AS job_id, j.revision, t.item_names[i.item] AS model_id,
       r.fields ->> (j.summary ->> 'round_column') AS round,
       r.fields ->> 'target' AS target,
       CASE jsonb_typeof(r.fields -> 'horizon') WHEN 'number' THEN (r.fields -> 'horizon')::bigint END AS horizon,
       r.fields ->> 'location' AS location,
       CASE t.column_types ->> 'reference_date'
           WHEN 'date' THEN (r.fields ->> 'reference_date')::date END AS reference_date,
       CASE t.column_types ->> 'target_end_date'
           WHEN 'date' THEN (r.fields ->> 'target_end_date')::date END AS target_end_date,
       r.fields - 'output_type' AS task, j.summary ->> 'output_type' AS output_type,
       t.number_names, r.numbers, i.place
FROM result_tables t
JOIN jobs j ON j.id = t.job_id
JOIN hubs h ON h.id = j.hub_id
JOIN result_rows r ON r.table_id = t.id
CROSS JOIN unnest(r.items) WITH ORDINALITY AS i (item, place);

CREATE FUNCTION result_number(names text[], numbers float8[], place bigint, name text) RETURNS float8
LANGUAGE sql IMMUTABLE RETURN nullif(numbers[place][array_position(names, name)], 'NaN');

CREATE VIEW dashboard.importance AS
SELECT hub, job_id, revision, model_id, round, reference_date, target, horizon, location, target_end_date,
       task, output_type,
       result_number(number_names, numbers, place, 'importance') AS importance,
       result_number(number_names, numbers, place, 'std_error') AS std_error,
       result_number(number_names, numbers, place, 'score') AS score,
       result_number(number_names, numbers, place, 'ensemble_score') AS ensemble_score
FROM result_cells WHERE table_name = 'importance';

CREATE VIEW dashboard.scores AS
SELECT hub, job_id, revision, model_id, round, reference_date, target, horizon, location, target_end_date,
       task, output_type, metric, result_number(number_names, numbers, place, metric) AS value
FROM result_cells, unnest(number_names) AS metric WHERE table_name = 'scores';

CREATE VIEW dashboard.subset_evaluation AS
SELECT hub, job_id, revision, (task -> 'n')::integer AS n,
       result_number(number_names, numbers, place, 'score') AS score,
       result_number(number_names, numbers, place, 'ess') AS ess,
       result_number(number_names, numbers, place, 'holdout_score') AS holdout_score,
       task || (
           SELECT jsonb_object_agg(name, nullif(value, 'NaN')) FROM unnest(number_names, numbers) AS m (name, value)
       ) AS fields
FROM result_cells WHERE table_name = 'evaluation';
