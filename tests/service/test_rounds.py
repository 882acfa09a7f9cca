"""Members, agreement and versions of observations, as pushes change a hub."""

import polars as pl
import pytest

from hubscore.engine import read_hub
from hubscore.engine.hub.members import build_agreement_table, build_member_table
from tests.support.checkouts import (
    ORACLE_PATH,
    WEEKS,
    PushedCheckout,
    build_hub_files,
    build_observations,
    build_task_grid,
)
from tests.support.git_repositories import commit_files, run_git
from tests.support.published_hubs import DESIGNATED, TEAM_MODELS, UNDESIGNATED, build_published_hub


@pytest.fixture
def checkout(api, tmp_path):
    return PushedCheckout(api, tmp_path / "hub")


def test_weekly_pushes_give_the_rounds_of_one_read(api, checkout):
    rounds = [("median", TEAM_MODELS[:4]), ("median", TEAM_MODELS[1:]), ("mean", TEAM_MODELS[:1]), None]
    late_path = f"model-output/bee-b/{WEEKS[0]}-bee-b.csv"
    checkout.push(build_published_hub(rounds[:2], {"eel-e": UNDESIGNATED}) | {late_path: None}, "--no-analyses")
    assert api.get_frame(f"{checkout.hub}/agreement")["agreement"][0] < 1
    output = " ".join(checkout.push(build_published_hub(rounds, {"eel-e": UNDESIGNATED})).split())
    inventory = read_hub(checkout.directory).inventory
    assert api.get_frame(f"{checkout.hub}/members").equals(build_member_table(inventory))
    assert api.get_frame(f"{checkout.hub}/agreement").equals(build_agreement_table(inventory))
    assert f"{checkout.get_info()['ensemble']['agreement']:.1%} of its values in 3 rounds" in output
    assert "though not designated: eel-e. Omitted in some rounds, though designated: ant-a." in output
    assert output.endswith(f"so that the metadata decides: {WEEKS[2]}.")


def test_corrected_designation_applies_to_the_latest_round_and_stays_with_it(api, checkout):
    def push_rounds(round_count, flags):
        metadata = {"ant-a": DESIGNATED, "bee-b": flags}
        checkout.push(
            build_hub_files(dict.fromkeys(metadata, 100), build_task_grid(round_count), metadata), "--no-analyses"
        )
        return api.get_frame(f"{checkout.hub}/members").filter(model_id="bee-b")["round"].cast(pl.String).to_list()

    assert push_rounds(2, UNDESIGNATED) == []
    assert push_rounds(2, DESIGNATED) == push_rounds(3, UNDESIGNATED) == [WEEKS[1]]


def test_full_clone_dates_what_a_shallow_clone_pushed_and_later_pushes_add_commits(api, checkout, tmp_path):
    tasks = build_task_grid()

    def commit_oracle(value, week, rows=tasks):
        commit_files(
            checkout.directory, build_hub_files({"ant-a": 100}) | {ORACLE_PATH: build_observations(rows, value)}, week
        )

    def get_versions():
        return api.get_frame(f"{checkout.hub}/oracle-output", versions="all").select("as_of", "oracle_value").rows()

    commit_oracle(1, WEEKS[2])
    commit_oracle(2, WEEKS[3], tasks[:1])
    run_git(tmp_path, "clone", "--depth", "1", checkout.directory.as_uri(), "shallow")
    PushedCheckout(api, tmp_path / "shallow", checkout.name).push({}, "--no-analyses")
    assert api.get_frame(f"{checkout.hub}/oracle-output", versions="all").drop(tasks.columns, strict=False).rows() == [
        (2,)
    ]
    checkout.push()
    commit_oracle(3, WEEKS[4])
    commit_oracle(4, WEEKS[5])
    checkout.push()
    first, second = (
        [(week, value) for week, value in zip(WEEKS[2:], values, strict=False)]
        for values in ([1, 2, 3, 4], [1, None, 3, 4])
    )
    assert (
        get_versions()
        == first + second
        == read_hub(checkout.directory).observations.oracle.select("as_of", "oracle_value").rows()
    )


def test_push_of_nothing_infers_the_rounds_of_a_hub_from_an_earlier_release(api, shared, checkout):
    checkout.push(build_published_hub([("mean", TEAM_MODELS[1:])]), "--no-analyses")
    hub_id = f"(SELECT id FROM hubs WHERE name = '{checkout.name}')"
    shared.execute_sql(f"UPDATE hub_configs SET found = (found::jsonb - 'rounds')::json WHERE hub_id = {hub_id}")
    assert checkout.get_info()["members"] == TEAM_MODELS
    checkout.push()
    assert checkout.get_info()["members"] == TEAM_MODELS[1:]
