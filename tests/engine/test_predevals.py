"""The predevals bundle, compared with the scores and importance jobs and with R's output."""

import json
import math
from pathlib import PurePosixPath

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import aggregate, model_importance, read_hub, score
from hubscore.engine.ingestion.file_formats import read_table
from hubscore.engine.jobs.predevals import scoring
from hubscore.engine.jobs.predevals.bundle import build_bundle, validate_config
from hubscore.engine.jobs.predevals.config import parse_config
from hubscore.engine.library.inputs import build_hub_from_tables
from hubscore.engine.runner import Runner
from hubscore.schemas.errors import InvalidInputError
from tests.support.datasets import ORACLE, ROWS, require_real_hub
from tests.support.predevals_cases import (
    MODELS,
    NUMERIC_ROWS,
    ROUNDS,
    TARGET,
    infer_tasks_json,
    make_config_yaml,
    read_scores,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(tasks.json does not list|no model metadata):UserWarning")
LOG = {"fun": "log_shift", "args": {"offset": 1}, "label": "log"}
LOCATIONS = sorted(ROWS["location"].unique())


def make_hub(rows=NUMERIC_ROWS, oracle=ORACLE, **tasks):
    tables = (None if frame is None else read_table(frame.write_csv().encode(), "rows.csv") for frame in (rows, oracle))
    return build_hub_from_tables(*tables, infer_tasks_json(rows, **tasks))


HUB = make_hub()


def make_test_bundle(text, hub=HUB):
    validate_config(hub, config := parse_config(text))
    return build_bundle(hub, config, Runner())


def read_bundle_table(bundle, path="All", target=TARGET):
    return read_scores(bundle.files[f"scores/{target}/{path}/scores.csv"])


def read_options(bundle):
    return json.loads(bundle.files["predevals-options.json"])


def assert_columns_equal(actual, expected, keys, **columns):
    expected = expected.select(*keys, **columns).sort(keys)
    assert_frame_equal(actual.select(expected.columns), expected, check_dtypes=False, rel_tol=1e-12)


@pytest.mark.parametrize("by", [[], ["location"], ["horizon"]])
@pytest.mark.parametrize("column", ["target", "outcome"])
def test_files_match_job_aggregates(by, column):
    gap = (pl.col("model_id") == MODELS[1]) & (pl.col("location") == LOCATIONS[0])
    hub = make_hub(
        NUMERIC_ROWS.filter(~gap).rename({"target": column}), ORACLE.rename({"target": column}), column=column
    )
    bundle, keys = make_test_bundle(make_config_yaml({"transform": LOG}), hub), ["model_id", *by]
    actual, skill = read_bundle_table(bundle, "/".join(["All", *by])), "wis_scaled_relative_skill"
    assert actual.columns == [*keys, skill, f"{skill}__log", "wis", "wis__log", "bias", "importance", "n"]
    for suffix, transform in (("", None), ("__log", {"fun": "log_shift", "offset": 1})):
        rows = score(hub, output_type="quantile", transform=transform)
        means = aggregate(rows, by=keys, relative=["wis"], baseline=MODELS[0])
        assert_columns_equal(
            actual, means, keys, n="n", bias="bias", **{f"{name}{suffix}": name for name in ("wis", skill)}
        )
    importance = aggregate(model_importance(hub, output_type="quantile"), by=keys).filter(pl.col("n") > 0)
    assert_columns_equal(actual, importance, keys, importance="importance")


def test_bundle_is_independent_of_batch_size(monkeypatch):
    expected = make_test_bundle(make_config_yaml({"transform": LOG}))
    monkeypatch.setattr(scoring, "_BATCH_BYTES", 1)
    assert make_test_bundle(make_config_yaml({"transform": LOG})) == expected


def test_example_hub_matches_r_output():
    directory = require_real_hub("predevals")
    bundle = make_test_bundle((directory / "predevals-config.yml").read_bytes(), read_hub(directory))
    assert len(bundle.files) == 16
    for path in list(bundle.files)[1:]:
        name = "_by_".join(path.split("/")[2:-1]).replace(" ", "_")
        expected = read_scores((directory / f"expected/scores_{name}.csv").read_bytes())
        actual = read_scores(bundle.files[path])
        assert_frame_equal(actual.select(expected.columns[:-1]), expected.drop("n"), check_dtypes=False, rel_tol=1e-9)


def test_columns_are_grouped_by_output_type_with_separate_counts():
    text = make_config_yaml({"metrics": ["se_point", "wis", "ae_point", "ae_median"], "relative_metrics": None})
    missing = (pl.col("model_id") == MODELS[1]) & (pl.col("output_type") == "mean")
    bundle = make_test_bundle(text, make_hub(NUMERIC_ROWS.filter(~missing)))
    actual = read_bundle_table(bundle)
    assert actual.columns[1:] == [
        "se_point",
        "wis",
        "ae_median",
        "ae_point",
        "importance",
        "n_mean",
        "n_quantile",
        "n_median",
    ]
    assert actual.row(1, named=True)["se_point"] is None and actual["n_mean"][1] == 0 < actual["n_quantile"][1]
    assert read_options(bundle)["targets"][0]["metrics"] == ["se_point", "wis", "ae_point", "ae_median"]


def test_transform_is_inherited_overridden_or_disabled():
    def get_metrics(**target):
        bundle = make_test_bundle(make_config_yaml({"relative_metrics": None, **target}, transform_defaults=LOG))
        return read_options(bundle)["targets"][0]["metrics"]

    assert get_metrics() == ["wis", "wis__log", "bias"]
    assert get_metrics(transform=False) == ["wis", "bias"]
    assert get_metrics(transform={"fun": "sqrt", "append": False}) == ["wis__sqrt", "bias"]


def test_log_transform_base():
    def compute_scores(**transform):
        target = {"metrics": ["wis", "se_point"], "transform": {**transform, "label": "x", "append": False}}
        return read_bundle_table(make_test_bundle(make_config_yaml(target)))

    assert_frame_equal(compute_scores(fun="log", args={"base": 10}), compute_scores(fun="log10"))
    natural = compute_scores(fun="log")
    assert natural["wis__x"][0] == pytest.approx(compute_scores(fun="log2")["wis__x"][0] * math.log(2))


def test_categories_are_scored_and_an_inherited_transform_is_only_a_warning():
    rows = ROWS.filter(output_type="pmf")
    hub, target = make_hub(rows, target_type="ordinal"), rows["target"][0]
    fields = {"target_id": target, "metrics": ["rps", "log_score"], "relative_metrics": "rps"}
    bundle = make_test_bundle(make_config_yaml(fields, transform_defaults=LOG), hub)
    assert_columns_equal(
        read_bundle_table(bundle, target=target), aggregate(score(hub)), ["model_id"], rps="rps", log_score="log_score"
    )
    assert (
        any("transform" in warning for warning in bundle.warnings)
        and "transform" not in read_options(bundle)["targets"][0]
    )
    with pytest.raises(InvalidInputError, match=r"targets\.0\.metrics: rps needs"):
        make_test_bundle(make_config_yaml(fields), make_hub(rows, target_type="nominal"))
    with pytest.raises(InvalidInputError, match=r"targets\.0\.transform"):
        make_test_bundle(make_config_yaml({**fields, "transform": LOG}), hub)


def test_n_last_counts_listed_rounds_up_to_the_last_with_a_forecast():
    skipped = ROUNDS[-1][:-2] + f"{int(ROUNDS[-1][-2:]) - 1:02}"
    sets = [{"eval_set_name": str(n), "round_filters": {"n_last": n}} for n in (2, 3)]
    sets.append(
        {"eval_set_name": "early", "task_filters": {"reference_date": ROUNDS[0]}, "round_filters": {"n_last": 1}}
    )
    sets.append({"eval_set_name": "late", "round_filters": {"min": skipped}})
    bundle = make_test_bundle(
        make_config_yaml({"disaggregate_by": None}, sets), make_hub(rounds=[skipped, "2099-01-01"])
    )
    rounds = {
        s["eval_set_name"]: read_bundle_table(bundle, f"{s['eval_set_name']}/reference_date")["reference_date"]
        for s in sets
    }
    expected = {"2": ROUNDS[-1:], "3": ROUNDS[-2:], "early": ROUNDS[:1], "late": ROUNDS[-1:]}
    assert {name: sorted(set(values)) for name, values in rounds.items()} == expected
    assert read_options(bundle)["targets"][0]["disaggregate_by"] == ["reference_date"]


def test_groups_without_the_baseline_or_without_other_models():
    baseline, first = pl.col("model_id") == MODELS[0], pl.col("location") == LOCATIONS[0]
    sets = [{"eval_set_name": "All"}, {"eval_set_name": "Without", "task_filters": {"location": LOCATIONS[-1]}}]
    bundle = make_test_bundle(make_config_yaml(sets=sets), make_hub(NUMERIC_ROWS.filter(baseline == first)))
    actual = read_bundle_table(bundle, "All/location")
    assert actual.filter(baseline).select("wis_scaled_relative_skill", "importance").rows() == [(1, None)]
    assert actual.filter(~baseline)["wis_scaled_relative_skill"].is_null().all()
    assert any("baseline has no scores in the set 'Without'" in warning for warning in bundle.warnings)


def test_bundle_without_observations_has_only_the_options_file():
    bundle = make_test_bundle(make_config_yaml(), make_hub(oracle=None))
    assert list(bundle.files) == ["predevals-options.json"] and "observed" in bundle.warnings[-1]
    assert "task_id_text" not in read_options(bundle)


def test_text_is_quoted_and_html_tags_are_escaped():
    names = {MODELS[1]: '<img src=x>, "b"c', MODELS[2]: "007"}
    text = make_config_yaml(
        task_id_text={"location": dict.fromkeys(LOCATIONS, "<b>x")},
        sets=[{"eval_set_name": "All", "task_filters": {"location": LOCATIONS}}],
    )
    bundle = make_test_bundle(
        text.replace(b"'", b""), make_hub(NUMERIC_ROWS.with_columns(pl.col("model_id").replace(names)))
    )
    lines = bundle.files[f"scores/{TARGET}/All/location/scores.csv"].decode().splitlines()
    assert lines[0].startswith('"model_id","location",') and lines[1].startswith(f'"007","{LOCATIONS[0]}",')
    assert any(line.startswith('"< img src=x>, ""b""c",') for line in lines)
    assert read_options(bundle)["task_id_text"] == {"location": dict.fromkeys(LOCATIONS, "< b>x")}


@pytest.mark.parametrize(
    "name",
    ["../../x", "..", "/etc", "a//b", "a#b", "a?b", "5%", "a\\b", '"a', "<i>", "x" * 300, "a/scores.csv", "&lt;"],
)
def test_unsafe_name_is_rejected_for_a_set_and_sanitized_for_a_target(name):
    with pytest.raises(InvalidInputError, match=r"eval_sets\.0\.eval_set_name"):
        make_test_bundle(make_config_yaml(sets=[{"eval_set_name": name}]))
    bundle = make_test_bundle(make_config_yaml({"target_id": name}), make_hub(target_id=name))
    safe = read_options(bundle)["targets"][0]["target_id"]
    assert (
        safe != name and len(read_bundle_table(bundle, target=safe)) == len(MODELS) and not set(safe) & set('#?%\\"<&')
    )
    assert all(str(PurePosixPath(path)) == path and ".." not in path.split("/") for path in bundle.files)


def test_slash_in_set_name_creates_a_subdirectory():
    assert len(
        read_bundle_table(
            make_test_bundle(make_config_yaml(sets=[{"eval_set_name": "2024/25, age <5"}])), "2024/25, age <5"
        )
    )


def make_single_set_config(**fields):
    return make_config_yaml(sets=[{"eval_set_name": "All", **fields}])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "must be YAML with"),
        (b"a: [", "not YAML"),
        (b"a: \xff", "not YAML"),
        (b"a: !!python/name:os.getcwd", "not YAML"),
        (b"a: !!bool maybe", "not YAML"),
        (b"a: &a [*a]", "nested too deeply"),
        (
            b"a0: &a0 [x, x]\n" + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (i + 1, i + 1, i, i) for i in range(40)),
            "aliases",
        ),
        (make_config_yaml() + b"rounds_idx: 0", "rounds_idx: the key is repeated"),
        (make_config_yaml(schema_version="v0.1.0"), "schema_version"),
        (make_config_yaml(rounds_idx=1), "rounds_idx"),
        (make_config_yaml(rounds_idx=None), "rounds_idx"),
        (make_config_yaml(colour="red"), "colour"),
        (make_config_yaml(task_id_text={"location": {LOCATIONS[0]: "Here"}}), "task_id_text.location: no label"),
        (make_config_yaml(task_id_text={"county": {}}), "task_id_text.county"),
        (make_config_yaml({"target_id": "other"}), "targets.0.target_id"),
        (make_config_yaml({"metrics": ["wis", "log_score"]}), "targets.0.metrics: log_score"),
        (make_config_yaml({"metrics": ["wis", "importance"]}), "targets.0.metrics: omit importance"),
        (make_config_yaml({"relative_metrics": "bias"}), "targets.0.relative_metrics"),
        (make_config_yaml({"relative_metrics": "ae_median"}), "targets.0.relative_metrics"),
        (make_config_yaml({"baseline": None}), "targets.0.baseline"),
        (make_config_yaml({"baseline": "no-one"}), "targets.0.baseline"),
        (make_config_yaml({"disaggregate_by": "model_id"}), "targets.0.disaggregate_by"),
        (make_config_yaml({"transform": {"fun": "exp"}}), "targets.0.transform.fun"),
        (make_config_yaml({"transform": {"fun": "sqrt", "args": {"offset": 1}}}), "targets.0.transform: args"),
        (make_config_yaml({"transform": {"fun": "sqrt", "label": "<b>"}}), "targets.0.transform.label"),
        (make_config_yaml(sets=[{"eval_set_name": "a"}, {"eval_set_name": "A"}]), "eval_sets.1.eval_set_name"),
        (make_config_yaml(sets=[{"eval_set_name": "a"}, {"eval_set_name": "a/location"}]), "eval_sets.1.eval_set_name"),
        (make_single_set_config(round_filters={"min": "1999-01-01"}), "eval_sets.0.round_filters.min"),
        (make_single_set_config(round_filters={"n_last": 0}), "eval_sets.0.round_filters.n_last"),
        (make_single_set_config(task_filters={"county": "x"}), "eval_sets.0.task_filters.county"),
        (make_single_set_config(task_filters={"horizon": [99]}), "eval_sets.0.task_filters.horizon"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_config_names_its_key(text, message):
    with pytest.raises(InvalidInputError) as raised:
        make_test_bundle(text)
    assert message in raised.value.detail
