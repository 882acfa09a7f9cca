"""The manual's array examples, run verbatim on a calibration with some failed runs."""

import json
import os
import subprocess

import numpy as np
import pytest

from tests.support.datasets import require_program
from tests.support.documents import read_code_block
from tests.support.harness import ServiceTestClient

PAGE = "docs/subset.md"
N_MEMBERS, NO_DRAWS, NO_LIKELIHOOD, INFINITE_DRAWS = 50, 0, 7, 20

# Reads the arrays that the test wrote, with the same dimnames as MOSAIC's.
R_ARRAYS = """
array_of <- function(name, ...) array(readBin(name, "double", prod(...)), c(...))
locations <- c("AGO", "MOZ")
dates <- as.Date("2025-01-04") + 7 * 0:5
cases <- array_of("cases", 2, 6, 50, 4)
deaths <- array_of("deaths", 2, 6, 50, 4)
observed_cases <- array_of("observed_cases", 2, 6)
observed_deaths <- array_of("observed_deaths", 2, 6)
dimnames(cases) <- list(locations, NULL, NULL, NULL)
dimnames(observed_cases) <- list(locations, NULL)
log_likelihoods <- c(array_of("log_likelihoods", 50))
"""


@pytest.fixture
def arrays():
    """A calibration whose members are in random order, with errors that grow as the likelihood falls."""
    rng = np.random.default_rng(0)
    error = rng.permutation(N_MEMBERS) / 25
    variables = {"log_likelihoods": -error, "seeds": 1000 + np.arange(N_MEMBERS)}
    for channel, size in (("cases", 100), ("deaths", 10)):
        observed = rng.uniform(size, 3 * size, (2, 6)).round()
        draws = rng.poisson(observed[:, :, None, None] * (1 + error[:, None]), (2, 6, N_MEMBERS, 4)).astype(float)
        draws[:, :, NO_DRAWS], draws[:, :, INFINITE_DRAWS], draws[0, 1, 3, 2], observed[1, 5] = (
            np.nan,
            np.inf,
            np.nan,
            np.nan,
        )
        variables |= {channel: draws, f"observed_{channel}": observed}
    variables["log_likelihoods"][[NO_DRAWS, NO_LIKELIHOOD, INFINITE_DRAWS]] = 1, np.nan, -np.inf
    return variables


def run_python_example(arrays):
    namespace = dict(arrays)
    exec(read_code_block(PAGE, "From arrays, in Python", "python"), namespace)
    return namespace["chosen"]


def test_python_example_selects_the_most_likely_valid_members(arrays):
    selected = run_python_example(arrays)
    valid = np.setdiff1d(range(N_MEMBERS), [NO_DRAWS, NO_LIKELIHOOD, INFINITE_DRAWS])
    assert selected.optimal_indices.tolist() == valid[np.argsort(-arrays["log_likelihoods"][valid])][:30].tolist()
    assert list(selected.left_out) == [NO_DRAWS, NO_LIKELIHOOD, INFINITE_DRAWS]


def test_r_example_matches_python_example(arrays, stack, tmp_path):
    rscript, _ = require_program("Rscript"), require_program("curl")
    api = ServiceTestClient(stack.start_server(worker_count=1).url)
    for name, array in arrays.items():
        (tmp_path / name).write_bytes(array.astype(float).tobytes("F"))
    (tmp_path / "post.sh").write_text(read_code_block(PAGE, "From arrays, in R", "sh"))
    steps = [
        R_ARRAYS,
        read_code_block(PAGE, "From arrays, in R", "r"),
        'stopifnot(system("sh -e post.sh") == 0)',
        read_code_block(PAGE, "Back in R", "r"),
        'writeBin(c(best), "best"); jsonlite::write_json(list(chosen, weights), "chosen.json", digits = NA)',
    ]
    (tmp_path / "recipe.R").write_text("\n".join(steps))
    environment = os.environ | {"HUBSCORE_URL": api.url, "HUBSCORE_TOKEN": api.token, "no_proxy": "*"}
    process = subprocess.run([rscript, "recipe.R"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0 and "Warning" not in process.stderr, process.stdout + process.stderr

    expected, (selected, weights) = run_python_example(arrays), json.loads((tmp_path / "chosen.json").read_text())
    summary = json.loads((tmp_path / "done.json").read_text())["summary"]
    assert [index - 1 for index in selected] == summary["optimal_indices"] == expected.optimal_indices.tolist()
    assert weights == pytest.approx(expected.weights)
    assert summary["optimal_score"] == pytest.approx(expected.summary["optimal_score"])
    np.testing.assert_array_equal(np.fromfile(tmp_path / "best"), expected.draws["cases"].ravel("F"))
