"""The `dashboard` views match the API, including for multi-part jobs and a renamed target column."""

from uuid import uuid4

import polars as pl
import psycopg
import pytest
from polars.testing import assert_frame_equal
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from hubscore.app.store.db import Database
from hubscore.app.store.migrate import migrate_database
from tests.support.datasets import ORACLE, QUANTILES, ROWS
from tests.support.documents import read_code_block
from tests.support.harness import ServiceStack, ServiceTestClient, encode_csv
from tests.support.predevals_cases import MODELS, ROUNDS, infer_tasks_json

HUB = "/v1/hubs/flusight"
LABEL_COLUMNS = ["model_id", "reference_date", "target", "horizon", "location", "target_end_date"]


def add_second_target(rows, value_column):
    scaled = rows.with_columns(pl.col(value_column).cast(float).mul(10).cast(str), target=pl.lit("other"))
    return pl.concat([rows, scaled]).rename({"target": "outcome"})


@pytest.fixture(scope="module")
def service(cluster, tmp_path_factory):
    model, round_ = pl.col("model_id"), pl.col("reference_date")
    with_outlier = pl.when(model == MODELS[1], round_ == ROUNDS[2]).then(1000).otherwise(1) * pl.col("value").cast(
        float
    )
    missing = (model == MODELS[0]) & (round_ == ROUNDS[0])
    rows = add_second_target(QUANTILES.filter(~missing).with_columns(value=with_outlier.cast(str)), "value")
    oracle = add_second_target(
        ORACLE.filter(pl.col("target_end_date") != ROUNDS[1], output_type="quantile"), "oracle_value"
    )
    with ServiceStack(cluster, tmp_path_factory.mktemp("views"), part_bytes=1) as stack:
        api = ServiceTestClient(stack.start_server(worker_count=1).url)
        settings = {"tasks": infer_tasks_json(rows, column="outcome"), "public": True, "non_members": MODELS[-1:]}
        api.request_json("PUT", HUB, json=settings)
        api.upload_rows(HUB, rows)
        api.request_json("PUT", f"{HUB}/oracle-output", content=encode_csv(oracle))
        for hub in (HUB, api.create_hub(ROWS, ORACLE)):
            api.request_json("POST", f"{hub}/default-analyses")
            api.request_json(
                "PUT", f"{hub}/analyses/subset", json={"kind": "subset", "output_type": "quantile", "min_n": 1}
            )
        analyses = {
            name: api.request_json("GET", f"{HUB}/analyses/{name}", params={"wait": 120})
            for name in ("scores", "importance", "ensemble", "subset")
        }
        assert api.request_json("GET", f"/v1/jobs/{analyses['importance']['job_id']}")["n_parts"] > 1
        for name in analyses:
            api.request_json("GET", f"{hub}/analyses/{name}", params={"wait": 120})
        yield api, stack


def run_query(stack, query, **options):
    with psycopg.connect(stack.database_url, **options) as connection:
        return pl.read_database(query, connection, infer_schema_length=None)


def assert_view_equals(view_rows, table):
    assert len(table)
    assert_frame_equal(view_rows.select(table.columns), table, check_row_order=False, check_dtypes=False)


@pytest.mark.parametrize(
    ("analysis", "table", "view"),
    [
        *(("ensemble", name, name) for name in ("ensemble", "weights", "backtest", "outliers")),
        ("importance", "importance", "importance"),
        *(("importance", name, name) for name in ("additions", "pairs", "exclusions")),
        ("subset", "ensemble", "ensemble"),
        ("subset", "members", "subset_members"),
    ],
)
def test_view_equals_its_table(service, analysis, table, view):
    api, stack = service
    joined = f"dashboard.{view} v JOIN dashboard.analyses USING (hub, job_id)"
    view_rows = run_query(stack, f"SELECT v.* FROM {joined} WHERE hub = 'flusight' AND analysis = '{analysis}'")
    assert_view_equals(
        view_rows, api.get_frame(f"{HUB}/analyses/{analysis}/{table}").rename({"outcome": "target"}, strict=False)
    )
    if "task" in view_rows.columns:
        assert set(view_rows["task"].struct.fields) == {*LABEL_COLUMNS[1:], "outcome"} - {"target"}


def test_history_revisions_and_submissions(service):
    api, stack = service
    view_rows = run_query(stack, "SELECT * FROM dashboard.history WHERE hub = 'flusight' AND analysis = 'scores'")
    table = api.get_frame(f"{HUB}/analyses/scores/history").rename({"outcome": "target"})
    table = table.drop("job_id", "finished_at")
    assert_view_equals(
        view_rows,
        table.unpivot(
            index=["round", "revision", "version", "model_id", "target", "season", "scale"], variable_name="metric"
        ),
    )
    view_rows = run_query(stack, "SELECT * FROM dashboard.revisions WHERE hub = 'flusight'")
    assert_view_equals(view_rows, api.get_frame(f"{HUB}/revisions").select("revision", "^observations_.*$"))
    view_rows = run_query(stack, "SELECT * FROM dashboard.submissions WHERE hub = 'flusight' AND removed_in IS NULL")
    assert_view_equals(view_rows, api.get_frame(f"{HUB}/submissions").select("model_id", "round", "added_in"))


def test_documented_role_reads_only_views_and_documented_query_separates_hubs_and_targets(service):
    api, stack = service
    grants, query = (
        read_code_block("docs/dashboards.md", "SQL views", "sql").replace("dashboards", "readers").split("\n\n")
    )
    stack.execute_sql(grants)
    table = api.get_frame(f"{HUB}/analyses/importance/importance/aggregate", horizon=1)
    assert_view_equals(
        run_query(stack, query, user="readers"), table.select("model_id", "importance", target="outcome")
    )
    for (view,) in stack.execute_sql("SELECT viewname FROM pg_views WHERE schemaname = 'dashboard'"):
        assert len(run_query(stack, f"SELECT * FROM dashboard.{view} LIMIT 1", user="readers"))
    assert stack.execute_sql("SELECT has_table_privilege('readers', 'tokens', 'SELECT')") == [(False,)]


@pytest.fixture
def role(service):
    """A new role with the documented grants for public hubs."""
    name = f"role_{uuid4().hex}"
    grants = read_code_block("docs/dashboards.md", "SQL views", "sql").split("\n\n")[0]
    service[1].execute_sql(grants.replace("dashboards", name))
    return name


def list_views(stack):
    return [
        name
        for (name,) in stack.execute_sql("SELECT 'dashboard.' || viewname FROM pg_views WHERE schemaname = 'dashboard'")
    ]


def test_private_hubs_need_the_documented_grant(service, role):
    _, stack = service
    query = " UNION ".join(f"SELECT '{view}' AS name, hub FROM {view}" for view in list_views(stack))
    all_rows = run_query(stack, query)
    public_rows = all_rows.filter(hub="flusight")
    assert len(all_rows) - len(public_rows) >= 10
    assert_view_equals(run_query(stack, query, user=role), public_rows)
    stack.execute_sql(read_code_block("docs/dashboards.md", "Private hubs", "sql").replace("dashboards", role))
    assert_view_equals(run_query(stack, query, user=role), all_rows)
    stack.execute_sql(f"REVOKE SELECT ON private_hubs FROM {role}")
    assert_view_equals(run_query(stack, query, user=role), public_rows)


@pytest.mark.parametrize("disabled_plans", [[], ["nestloop", "indexscan", "bitmapscan"]])
def test_function_in_where_clause_receives_only_visible_values(service, role, disabled_plans):
    _, stack = service
    public_jobs = stack.execute_sql("SELECT j.id::text FROM jobs j JOIN hubs h ON h.id = hub_id WHERE public")
    with psycopg.connect(stack.database_url, user=role, options="-c jit=off") as connection:
        received = set()
        connection.add_notice_handler(lambda notice: received.add(notice.message_primary))
        connection.execute("""CREATE FUNCTION pg_temp.log_value(value text) RETURNS boolean STABLE COST 0.0001
                              LANGUAGE plpgsql AS $$ BEGIN RAISE NOTICE '%', value; RETURN true; END $$""")
        for plan in disabled_plans:
            connection.execute(f"SET enable_{plan} = off")
        for view in list_views(stack):
            columns = {column.name for column in connection.execute(f"SELECT * FROM {view} LIMIT 0").description}
            for column in columns & {"hub", "job_id", "task", "model_id", "made_at", "finished_at"}:
                received.clear()
                query = f"SELECT DISTINCT {column}::text FROM {view} WHERE pg_temp.log_value({column}::text)"
                visible = {value for (value,) in (*connection.execute(query), *public_jobs)}
                # Only the private hub has the task column `target`. A public task can be logged without yielding a row.
                assert received and not any('"target":' in value for value in received), (view, column)
                assert column == "task" or received <= visible, (view, column)


def count_scanned_rows(plan, table):
    own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return own * (plan.get("Relation Name") == table) + sum(count_scanned_rows(p, table) for p in plan.get("Plans", ()))


def test_query_on_one_job_or_analysis_reads_only_its_rows(service, role):
    api, stack = service
    for _ in range(2):
        job = api.run_job(HUB, {"kind": "importance"})
    stack.execute_sql("ANALYZE")
    tables = "table_id IN (SELECT id FROM result_tables WHERE job_id = %s AND name = 'importance')"
    row_count = stack.count_rows("result_rows", tables, job["id"])
    joined = "JOIN dashboard.analyses USING (hub, job_id) WHERE hub = 'flusight' AND analysis = 'importance'"
    with psycopg.connect(stack.database_url, user=role) as connection:
        for clause in (f"WHERE job_id = '{job['id']}'", joined):
            query = f"EXPLAIN (ANALYZE, FORMAT JSON) SELECT * FROM dashboard.importance {clause}"
            plan = connection.execute(query).fetchone()[0][0]["Plan"]
            assert 0 < count_scanned_rows(plan, "result_rows") < 1.5 * row_count, clause


def test_owner_without_createrole_can_migrate_and_grant(stack):
    owner, database = f"owner_{uuid4().hex}", conninfo_to_dict(stack.database_url)["dbname"]
    stack.execute_sql(f"CREATE ROLE {owner} LOGIN NOCREATEROLE; ALTER DATABASE {database} OWNER TO {owner}")
    owner_url = make_conninfo(stack.database_url, user=owner)
    migrate_database(db := Database(owner_url))
    db.engine.dispose()
    with psycopg.connect(owner_url) as connection:
        connection.execute("INSERT INTO hubs (name) VALUES ('private'); GRANT SELECT ON private_hubs TO pg_monitor")
        assert connection.execute("SELECT name FROM visible_hubs").fetchall() == [("private",)]
