"""Chunked JSON parsing is independent of the chunk boundaries."""

import json
import random

import pytest

from hubscore.engine.ingestion import file_formats
from hubscore.engine.ingestion.file_formats import read_table
from hubscore.engine.ingestion.value_parsing import parse_text_column
from hubscore.schemas.errors import InvalidInputError

VALUES_AND_TEXTS = [
    ("x", "x"),
    ("a},{b", "a},{b"),
    ('é"}, {"x', 'é"}, {"x'),
    (2, "2"),
    (3.0, "3"),
    (0.025, "0.025"),
    (2**70, str(2**70)),
    (2**53 + 1, str(2**53 + 1)),
    (True, "true"),
    (False, "false"),
    (None, None),
]


@pytest.mark.parametrize("seed", range(60))
def test_rows_are_independent_of_chunk_size(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(file_formats, "_JSON_CHUNK_BYTES", rng.choice([1, 40, 300, 10**6]))
    choices = {name: rng.sample(VALUES_AND_TEXTS, rng.choice([1, 2, 4])) for name in "abc"}
    cells = [{name: rng.choice(pairs) for name, pairs in choices.items() if rng.random() < 0.8} for _ in range(40)]
    rows = [{name: value for name, (value, _) in row.items()} for row in cells]
    others = [{"a": "no row"}] * 9
    document = rng.choice([rows, {"rows": rows}, {"before": others, "rows": rows, "after": others, "next": None}])
    table = read_table(json.dumps(document, indent=rng.choice([None, 1])).encode()).table
    for name in choices:
        column = parse_text_column(table[name])
        assert [column[row] for row in range(len(table))] == [row.get(name, (None, None))[1] for row in cells]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 30_000, "cannot be read"),
        ('{"rows":' * 30_000, "cannot be read"),
        ('[{"a":1},{"a":2},{"a":oops},{"a":4}]', "counted from row 3"),
        ('[{"a":1},{"a":2}', "cannot be read"),
        ('[{"a":1}][{"a":2},{"a":3}]', "cannot be read"),
        ('[{"a":1},{"a":[{"b":1},{"b":2}]}]', "must be text, a number"),
        ('[{"a":1},2]', "must be an object"),
        ('{"next":"more","rows":[{"a":1},{"a":2}]}', "one page"),
        ('{"rows":3}', "no rows"),
    ],
    ids=lambda text: text[:30],
)
def test_error_message_names_the_cause(monkeypatch, text, message):
    monkeypatch.setattr(file_formats, "_JSON_CHUNK_BYTES", 1)
    with pytest.raises(InvalidInputError, match=message):
        read_table(text.encode())
