"""Accepted inputs, errors and warnings of the library functions."""

import doctest
import inspect
import shutil
import subprocess
import sys
from datetime import date
from typing import Annotated, Literal, get_args, get_origin, get_type_hints, is_typeddict

import pandas as pd
import polars as pl
import pyarrow.dataset
import pytest
from polars.testing import assert_frame_equal
from pydantic import BaseModel

from hubscore import engine
from hubscore.engine import (
    ExclusionWarning,
    aggregate,
    importance_summary,
    importance_winners,
    model_importance,
    optimize_ensemble_subset,
    run_job,
    score,
    synthetic_hub,
)
from hubscore.engine.library import keywords
from hubscore.engine.library.jobs import resolve_hub
from hubscore.schemas.aggregates import ImportanceAggregate, ScoresAggregate
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import EnsembleOptions, ImportanceOptions, ScoresOptions, SubmissionOptions, SubsetOptions
from tests.support.datasets import (
    IS_FIRST_ROW,
    LOMO,
    ORACLE,
    QUANTILES,
    ROOT,
    ROWS,
    TOY_DIRECTORY,
    build_tasks_json,
    require_real_hub,
)
from tests.support.documents import read_code_block

EXPECTED = run_job(ImportanceOptions(output_type="quantile"), ROWS, ORACLE)
TABLE = EXPECTED.tables["importance"]
FRAME_CONVERTERS = {
    "lazy": pl.DataFrame.lazy,
    "arrow": pl.DataFrame.to_arrow,
    "stream": lambda frame: frame.to_arrow().to_reader(),
    "dataset": lambda frame: pyarrow.dataset.dataset(frame.to_arrow()),
    "pandas": pl.DataFrame.to_pandas,
    "shuffled pandas": lambda frame: frame.to_pandas().sample(frac=1, random_state=0),
    "indexed pandas": lambda frame: frame.to_pandas().set_index(["location", "target"]),
    "categorical pandas": lambda frame: frame.to_pandas().astype({"location": "category", "target": "category"}),
}


@pytest.mark.parametrize("convert", FRAME_CONVERTERS.values(), ids=FRAME_CONVERTERS)
def test_all_frame_types_yield_the_same_result(convert):
    assert_frame_equal(model_importance(convert(ROWS), convert(ORACLE), output_type="quantile"), TABLE)
    assert_frame_equal(aggregate(convert(TABLE), ["location", "model_id"]), aggregate(TABLE, ["location", "model_id"]))
    assert_frame_equal(importance_summary(convert(TABLE)), importance_summary(EXPECTED))


def test_pandas_inferred_dtypes_are_accepted():
    options = {"dtype": {"location": str}, "parse_dates": ["target_end_date"]}
    rows, oracle = (pd.read_csv(TOY_DIRECTORY / name, **options) for name in ("model-output.csv", "oracle-output.csv"))
    levels = rows["output_type"] == "quantile"
    rows = pd.concat([rows[levels].astype({"output_type_id": float}), rows[~levels]])  # numbers and text in one column
    assert_frame_equal(model_importance(rows, oracle, output_type="quantile"), TABLE)


def test_dict_options_and_hub_input_are_accepted():
    hub = resolve_hub(QUANTILES, ORACLE, None)
    assert_frame_equal(run_job(LOMO, hub).tables["importance"], TABLE)
    assert_frame_equal(model_importance(hub), TABLE)
    assert_frame_equal(score(hub), score(QUANTILES, ORACLE))
    assert optimize_ensemble_subset(hub).summary == optimize_ensemble_subset(QUANTILES, ORACLE).summary
    with pytest.raises(InvalidInputError, match="must be omitted when model_output is a Hub"):
        score(hub, ORACLE)


def test_result_is_accepted_instead_of_its_table():
    assert_frame_equal(aggregate(EXPECTED), aggregate(TABLE))
    assert_frame_equal(importance_winners(EXPECTED), importance_winners(TABLE))


@pytest.mark.filterwarnings("ignore:The hub has no model metadata")
def test_custom_round_and_target_columns_propagate_to_aggregate():
    names = {"reference_date": "issued", "location": "outcome"}
    oracle = ORACLE.filter(output_type="quantile")
    rows, oracle = (frame.drop("target").rename(names, strict=False) for frame in (QUANTILES, oracle))
    tasks = build_tasks_json("quantile", None, **{name: rows[name].unique().to_list() for name in names.values()})
    tasks["rounds"][0]["round_id"] = "issued"
    keys = [{"target_keys": {"outcome": name}} for name in rows["outcome"].unique()]
    tasks["rounds"][0]["model_tasks"][0]["target_metadata"] = keys
    table = model_importance(rows, oracle, tasks=tasks)
    expected = aggregate(TABLE, ["model_id", "location"], interval=0.9).rename({"location": "outcome"})
    assert_frame_equal(aggregate(table, interval=0.9), expected)
    explicit = aggregate(table.to_pandas(), round_column="issued", target_column="outcome", interval=0.9)
    assert_frame_equal(explicit, expected)


@pytest.mark.slow
def test_documented_metrocast_example(tmp_path, monkeypatch):
    season, checkout = require_real_hub("metrocast-season"), tmp_path / "flu-metrocast"
    shutil.copytree(
        require_real_hub("metrocast"), checkout, ignore=shutil.ignore_patterns("model-output", "target-data")
    )
    (checkout / "target-data").mkdir()
    shutil.copy(season / "oracle-output.csv", checkout / "target-data")
    for (model, day), rows in pl.read_parquet(season / "model-output.parquet").group_by("model_id", "reference_date"):
        (checkout / "model-output" / model).mkdir(parents=True, exist_ok=True)
        rows.drop("model_id").write_csv(checkout / "model-output" / model / f"{day}-{model}.csv")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(read_code_block("docs/library.md", "Example: who helped Flu MetroCast in 2025/26", "python"), namespace)
    rows, ranking = namespace["rows"], namespace["ranking"]
    assert not {"epiENGAGE-ensemble_mean", "epiENGAGE-lop_norm"} & set(ranking["model_id"])
    means = rows.group_by("model_id").agg(pl.col("importance").fill_null(0).mean())
    assert_frame_equal(ranking.select(means.columns), means, check_row_order=False)
    document = (ROOT / "docs/library.md").read_text()
    for row in ranking.iter_rows(named=True):
        numbers = [f"{row[name]:.4f}" for name in ("importance", "relative_importance")]
        numbers.append("{relative_importance_lower:.3f} to {relative_importance_upper:.3f}".format(**row))
        assert (
            f"| {row['rank'] or ''} | {row['model_id']} | {' | '.join(numbers)} | {row['coverage']:.2f} |" in document
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run_job({"kind": "importance", "subset_wt": "x"}, ROWS, ORACLE), "subset_wt"),
        (lambda: run_job({"kind": "scores", "typo": 1}, ROWS, ORACLE), "typo: unknown option"),
        (lambda: run_job({}, ROWS, ORACLE), "kind"),
        (lambda: score(ROWS), "oracle_output is required"),
        (lambda: score("model-output.csv", ORACLE), "model_output must be a polars, pandas or Arrow frame, not str"),
        (lambda: score(ROWS, ORACLE["location"]), "oracle_output must be"),
        (lambda: aggregate(ROWS), "lack the column importance"),
        (lambda: aggregate(TABLE, round_column="week"), "unknown column 'week'"),
        (lambda: importance_winners(run_job({"kind": "scores"}, QUANTILES, ORACLE)), "no table importance"),
        (lambda: synthetic_hub(output_types=["quantiles"]), "output_types must be a list of .*'quantiles'"),
        (lambda: synthetic_hub(output_types=[]), "output_types must be"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(InvalidInputError, match=message):
        call()


@pytest.mark.parametrize(("function", "kind"), [(score, "scores"), (model_importance, "importance")])
def test_exclusion_warning_points_to_the_call_site(function, kind):
    rows = QUANTILES.filter(~IS_FIRST_ROW)
    with pytest.warns(ExclusionWarning, match="1 incomplete") as caught:
        function(rows, ORACLE)
    assert caught[-1].filename == __file__
    assert_frame_equal(caught[-1].message.exclusions, run_job({"kind": kind}, rows, ORACLE).tables["exclusions"])


def collect_leaf_types(hint):
    """Return the primitive types, literal values and field names of which `hint` consists."""
    if get_origin(hint) is Literal:
        return set(get_args(hint))
    if is_typeddict(hint) or (isinstance(hint, type) and issubclass(hint, BaseModel)):
        fields = get_type_hints(hint) if is_typeddict(hint) else {n: f.annotation for n, f in hint.model_fields.items()}
        return set(fields).union(*map(collect_leaf_types, fields.values()))
    parts = get_args(hint)[:1] if get_origin(hint) is Annotated else get_args(hint)
    return set().union(*map(collect_leaf_types, parts)) if parts else {str if hint is date else hint}


@pytest.mark.parametrize(
    ("keywords_type", "models"),
    [
        (keywords.ImportanceKeywords, [ImportanceOptions]),
        (keywords.ScoresKeywords, [ScoresOptions]),
        (keywords.SubsetKeywords, [SubsetOptions]),
        (keywords.EnsembleKeywords, [EnsembleOptions]),
        (keywords.SubmissionKeywords, [SubmissionOptions]),
        (keywords.AggregateKeywords, [ImportanceAggregate, ScoresAggregate]),
    ],
)
def test_keywords_agree_with_the_options(keywords_type, models):
    fields = {name: field.annotation for model in models for name, field in model.model_fields.items()}
    expected = {
        name: collect_leaf_types(hint) for name, hint in fields.items() if name not in ("kind", "revision", "by")
    }
    assert {name: collect_leaf_types(hint) for name, hint in get_type_hints(keywords_type).items()} == expected


@pytest.mark.slow
def test_mypy_checks_caller_options(tmp_path):
    (tmp_path / "caller.py").write_text(
        "import polars as pl\n"
        "from hubscore.engine import aggregate, model_importance\n"
        "rows = model_importance(pl.LazyFrame(), pl.DataFrame(), transform='log', filter={'horizon': {'min': 0}})\n"
        "aggregate(rows, 'model_id', na_action='zero', interval=0.95)\n"
        "model_importance(rows, rows, subset_wt='shapley')\n"
        "aggregate(rows, intervals=0.95)\n"
    )
    command = [sys.executable, "-m", "mypy", "--no-error-summary", str(tmp_path / "caller.py")]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in output.splitlines() if ": error:" in line] == ["5", "6"], output


@pytest.mark.parametrize("name", [name for name in engine.__all__ if inspect.isfunction(getattr(engine, name))])
@pytest.mark.slow
def test_docstring_example_passes(name):
    (example,) = doctest.DocTestFinder().find(getattr(engine, name))
    results = doctest.DocTestRunner().run(example)
    assert results.attempted and not results.failed


@pytest.mark.slow
def test_exports_are_listed_without_loading_polars_or_numpy():
    code = (
        "import sys, hubscore.engine as engine, hubscore.engine.ingestion.checkout, hubscore.app.cli.push\n"
        "assert set(engine.__all__) <= set(dir(engine))\n"
        "assert not {'polars', 'numpy'} & sys.modules.keys()\n"
        "from hubscore.engine import *\n"
        "assert callable(charts)\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
