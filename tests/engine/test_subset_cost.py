import numpy as np
import pytest

from hubscore.engine import frames_from_arrays
from hubscore.engine.jobs.partitioning import PartSize
from hubscore.engine.jobs.registry import KINDS, execute_job, prepare_job
from hubscore.engine.jobs.task_counts import TaskCounts
from hubscore.engine.library.jobs import resolve_hub
from hubscore.engine.runner import Runner
from hubscore.schemas.options import SubsetOptions
from tests.support import reference_subset as reference

MODELS = reference.generate_hub(1, models=12)
*DRAWS, LIKELIHOODS = reference.generate_calibration(1, members=40)
CALIBRATION = {"likelihoods": LIKELIHOODS, "min_n": 1}


def estimate_costs(frames, **overrides):
    """Return the options and selection, the cost from exact task counts, and the cost bound from the inventory."""
    hub = resolve_hub(*frames, None)
    options, selection = prepare_job(SubsetOptions(**overrides), hub)
    task_counts = (
        TaskCounts.from_forecasts([selection.forecasts], hub.inventory),
        TaskCounts.from_inventory(selection.inventory),
    )
    (counted,), (bounded,) = (
        KINDS["subset"].plan_parts(options, counts, hub, PartSize(4, 2**28)) for counts in task_counts
    )
    return (options, selection), counted.cost, bounded.cost


@pytest.mark.parametrize(
    ("frames", "options"),
    [(MODELS, {}), (DRAWS, CALIBRATION), (DRAWS, CALIBRATION | {"envelope_quantiles": np.linspace(0, 1, 50).tolist()})],
)
def test_row_counts_are_within_the_cost_bounds(frames, options):
    job, counted, bounded = estimate_costs(frames, **options)
    assert max(map(len, execute_job(*job, Runner()).tables.values())) <= counted.rows <= bounded.rows
    assert counted.seconds <= bounded.seconds and counted.bytes <= bounded.bytes


@pytest.mark.parametrize(
    ("frames", "options", "expensive"),
    [
        (MODELS, {}, {"search": "greedy"}),
        (MODELS, {}, {"n_splits": 6}),
        (MODELS, {}, {"agg_fun": "median"}),
        (MODELS, {}, {"ensemble_fun": "linear_pool"}),
        (DRAWS, CALIBRATION, {"objective": "wis"}),
        (DRAWS, CALIBRATION, {"weighting": "tempered"}),
        (DRAWS, CALIBRATION | {"stride": 4}, {"stride": 1}),
    ],
)
def test_more_expensive_options_raise_the_estimate(frames, options, expensive):
    assert estimate_costs(frames, **options)[1].seconds < estimate_costs(frames, **options | expensive)[1].seconds


def test_inventory_bound_covers_members_with_disjoint_cells():
    draws = np.where(np.eye(30)[None, :, :, None] > 0, 1.0, np.nan)
    frames = frames_from_arrays({"cases": draws}, {"cases": np.ones((1, 30))})
    job, _, bounded = estimate_costs(frames, likelihoods=dict.fromkeys(frames[0]["model_id"], 0))
    assert len(execute_job(*job, Runner()).tables["ensemble"]) == bounded.rows == 30 * 7
