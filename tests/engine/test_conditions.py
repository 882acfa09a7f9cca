"""Values of `filter`, `exclude` and `ignore` that match nothing, and the wording of option errors."""

import re
from dataclasses import replace

import pytest

from hubscore.engine import run_job
from hubscore.schemas.errors import InvalidInputError
from tests.support.evaluation_cases import NEW_ROUNDS, build_hub

SCORES = {"kind": "scores", "metrics": ["wis"]}
HUB = build_hub(labels={"location": {"02": "Alaska"}})


def list_locations(hub=HUB, **request):
    result = run_job(SCORES | request, hub)
    return sorted(set(result.tables["scores"]["location"])), result.summary["warnings"]


def test_number_matches_a_code_with_leading_zeros():
    assert list_locations(filter={"location": [2, 4.0]}) == (["02", "04"], [])
    assert list_locations(exclude={"location": [2]}) == (["01", "04", "US"], [])
    assert list_locations(build_hub(ignore=[{"location": [2]}])) == (["01", "04", "US"], [])
    assert list_locations(filter={"location": {"min": 2, "max": 10}}) == (["02", "04"], [])
    assert list_locations(exclude={"location": {"min": 2}}) == (["01", "US"], [])


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"location": ["01", "2"]}, "the location '2'. Did you mean '02'?"),
        ({"location": ["01", "us"]}, "the location 'us'. Did you mean 'US'?"),
        ({"location": ["01", "alaska"]}, "the location 'alaska'. Did you mean '02'?"),
        ({"location": ["01", None, 99]}, "the location 'null', '99'"),
        ({"horizon": [0, 7]}, "the horizon '7'"),
        ({"reference_date": ["2025-11-22", "2025-11-23"]}, "the reference_date '2025-11-23'"),
    ],
)
def test_unmatched_value_is_reported(conditions, expected):
    for option in ("filter", "exclude"):
        assert list_locations(**{option: conditions})[1] == [f"{option}: no forecast has {expected}"]
    for name, setting in (("ignore", [conditions]), ("evaluation", {"exclude": conditions})):
        hub = build_hub(labels=HUB.config.labels, **{name: setting})
        (warning,) = list_locations(hub)[1]
        assert warning.startswith(f"the hub's {name}") and warning.endswith(expected)


def test_filter_that_leaves_nothing_names_its_value():
    for conditions, expected in (
        ({"location": ["2"]}, "Did you mean '02'"),
        ({"target": ["Flu"]}, "Did you mean 'flu'"),
    ):
        with pytest.raises(InvalidInputError, match=f"nothing to score.*{expected}"):
            list_locations(filter=conditions)


def test_matched_values_cost_one_further_round():
    requested = []

    def read_forecasts(inventory, predicates):
        requested.extend(inventory.rounds)
        return HUB.read_forecasts(inventory, predicates)

    list_locations(replace(HUB, read_forecasts=read_forecasts), season="latest", exclude={"location": ["US"]})
    assert requested == [*NEW_ROUNDS, NEW_ROUNDS[-1]]


@pytest.mark.parametrize(
    ("request_body", "expected"),
    [
        ({}, "kind is required"),
        ({"kind": "score"}, "kind: 'score' is not one of 'importance', 'subset', 'scores', 'ensemble'"),
        (
            SCORES | {"filter": {"location": "01"}},
            'filter.location: must be a list of values, such as ["01"], or a range',
        ),
        (
            SCORES | {"exclude": [{"date": [["a"]]}]},
            "exclude.0.date.0: must be a string, or true or false, or an integer",
        ),
        (SCORES | {"filter": {"horizon": {"mn": 1}}}, "filter.horizon.mn: unknown option"),
        (SCORES | {"filter": {"location": ["a\n"]}}, "filter.location.0: must not contain control characters"),
        (SCORES | {"compound_taskid_set": "all"}, "compound_taskid_set: must be a list, or 'hub'"),
        (SCORES | {"compound_taskid_set": [1]}, "compound_taskid_set.0: must be a string"),
        (SCORES | {"as_of": "1/2/2025"}, "as_of: must be a date such as 2025-01-31"),
        ({"kind": "subset", "central_method": {"flu": "mode"}}, "central_method.flu: must be 'median' or 'mean'"),
        ({"kind": "ensemble", "recipes": {"a b": "top"}}, "recipes.a b: must start with a letter or digit"),
    ],
)
def test_option_error_is_one_sentence(request_body, expected):
    with pytest.raises(InvalidInputError, match=re.escape(expected)) as error:
        run_job(request_body, HUB)
    assert len(error.value.errors) == 1 and not re.search(r"\w\[|Input should", error.value.detail)
