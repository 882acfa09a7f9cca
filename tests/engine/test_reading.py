"""Format variants parse to the same forecasts, and invalid files raise an error that names the cause."""

import json
from functools import partial

import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.packed import unpack_forecasts
from hubscore.engine.ingestion.file_formats import read_table
from hubscore.engine.ingestion.model_output import UploadOrigin, read_model_output
from hubscore.schemas.errors import InvalidInputError, PayloadTooLargeError
from tests.support.datasets import IS_FIRST_ROW, QUANTILES, ROWS, replace_values
from tests.support.harness import encode_csv, encode_parquet, write_to_bytes

ID, OUTPUT_TYPE, DATES = pl.col("output_type_id"), pl.col("output_type"), pl.col("reference_date", "target_end_date")
TYPED = ROWS.with_columns(DATES.str.to_date(), pl.col("horizon").cast(pl.Int8), pl.col("value").cast(pl.Float64))


def read_upload(data, name=None, **options):
    return read_model_output([read_table(data, name)], HubConfig(), **options)


def get_read_error(data, name=None, **options):
    with pytest.raises(InvalidInputError) as caught:
        read_upload(data, name, **options)
    return caught.value


def build_csv_with_date_format(date_format):
    return encode_csv(ROWS.with_columns(DATES.str.to_date().dt.strftime(date_format)))


FORMAT_VARIANTS = {
    "bom and crlf": b"\xef\xbb\xbf" + encode_csv(ROWS, line_terminator="\r\n"),
    "cr": encode_csv(ROWS, line_terminator="\r"),
    "tabs": encode_csv(ROWS, separator="\t"),
    "decimal commas": encode_csv(
        ROWS.with_columns(pl.col("value", "output_type_id").str.replace(r"\.", ",")), separator=";"
    ),
    "commas in values alone": encode_csv(ROWS.with_columns(pl.col("value").str.replace(r"\.", ",")), separator=";"),
    "no-break spaces": encode_csv(ROWS).replace(b" ", "\xa0".encode()),
    "title": b"Forecasts, week 1\n\nsep=,\n" + encode_csv(ROWS),
    "empty rows": encode_csv(ROWS).replace(b"\n", b"\n\n,,,,,,,,\n  \n", 3),
    "empty columns": encode_csv(ROWS).replace(b"\n", b",,\n"),
    "row numbers": encode_csv(ROWS.with_row_index("Unnamed: 0")),
    "header case": encode_csv(ROWS.rename(lambda name: f" {name.replace('_', ' ').title()}")),
    "type case": encode_csv(ROWS.with_columns(OUTPUT_TYPE.str.to_uppercase())),
    "padding": encode_csv(ROWS.select(pl.all().str.replace("(.+)", " $1 ")), quote_style="always"),
    "NA": encode_csv(ROWS, null_value="NA"),
    "shuffled": encode_csv(ROWS.select(ROWS.columns[::-1]).sample(fraction=1, shuffle=True, seed=1)),
    "float horizons": encode_csv(ROWS.with_columns(pl.col("horizon") + ".0")),
    "level spellings": encode_csv(
        replace_values(replace_values(ROWS, ID == "0.1", output_type_id="1e-1"), ID == "80", output_type_id="80.0")
    ),
    "month first": build_csv_with_date_format("%-m/%-d/%y"),
    "day first": build_csv_with_date_format("%d/%m/%Y"),
    "dotted dates": build_csv_with_date_format("%d.%m.%Y"),
    "month names": build_csv_with_date_format("%b %d, %Y"),
    "compact dates": build_csv_with_date_format("%Y%m%d"),
    "midnights": build_csv_with_date_format("%Y-%m-%dT00:00:00Z"),
    "parquet": encode_parquet(TYPED),
    "parquet with delta text": write_to_bytes(
        partial(pyarrow.parquet.write_table, ROWS.to_arrow()),
        use_dictionary=False,
        column_encoding={"location": "DELTA_BYTE_ARRAY", "target": "DELTA_LENGTH_BYTE_ARRAY"},
    ),
    "parquet timestamps": encode_parquet(
        TYPED.with_columns(DATES.cast(pl.Datetime), pl.col("location").cast(pl.Categorical))
    ),
    "arrow file": write_to_bytes(TYPED.write_ipc, compression="zstd"),
    "arrow stream": write_to_bytes(TYPED.write_ipc_stream),
    "json": write_to_bytes(TYPED.write_json),
    "json page": json.dumps({"rows": ROWS.to_dicts(), "next": None}).encode(),
    "json without nulls": json.dumps([{k: v for k, v in row.items() if v} for row in ROWS.to_dicts()]).encode(),
}


@pytest.mark.parametrize("name", FORMAT_VARIANTS)
def test_format_variant_parses_to_the_same_forecasts(name):
    assert_frame_equal(
        read_upload(FORMAT_VARIANTS[name]).forecasts, read_upload(encode_csv(ROWS)).forecasts, check_exact=True
    )


def test_thousands_separators_are_parsed_only_if_unambiguous():
    means = ROWS.filter(output_type="mean").head(3).with_columns(value=pl.Series(["1,196.5", "1,000,000", "\u22122"]))
    assert sorted(unpack_forecasts(read_upload(encode_csv(means)).forecasts)["value"]) == [-2, 1196.5, 1e6]


def test_suspicious_columns_produce_warnings():
    upload = read_upload(
        encode_csv(replace_values(QUANTILES, IS_FIRST_ROW, target=None).with_columns(remarks=pl.lit("ok")))
    )
    assert [issue.column for issue in upload.warnings] == ["target", "remarks"]


def test_packing_preserves_every_row():
    expected = ROWS.with_columns(pl.col("value").cast(pl.Float64))
    assert_frame_equal(
        unpack_forecasts(read_upload(encode_csv(ROWS)).forecasts),
        expected,
        check_row_order=False,
        check_column_order=False,
    )


ONE_WEEK = ROWS.filter(reference_date="2025-01-04", horizon="1")
INVALID_FILES = {
    "'twelve' is not a finite number": encode_csv(replace_values(ROWS, IS_FIRST_ROW, value="twelve")),
    "'inf' is not a finite": encode_csv(replace_values(ROWS, IS_FIRST_ROW, value="inf")),
    "value is missing": encode_csv(replace_values(ROWS, IS_FIRST_ROW, value=None)),
    "thousands separator": encode_csv(replace_values(ROWS, IS_FIRST_ROW, value="1,138")),
    "decreasing quantile": encode_csv(replace_values(ROWS, IS_FIRST_ROW, value="9999")),
    "decreasing cdf": encode_csv(replace_values(ROWS, ID == "80", value="0")),
    "sums to": encode_csv(replace_values(ROWS, ID == "low", value="0.5")),
    "not a probability": encode_csv(replace_values(ROWS, ID == "80", value="1.5")),
    "duplicate of line 2": encode_csv(pl.concat([ROWS, ROWS.head(1)])),
    "'50' is not a quantile level": encode_csv(replace_values(ROWS, IS_FIRST_ROW, output_type_id="50")),
    "needs an output_type_id": encode_csv(replace_values(ROWS, IS_FIRST_ROW, output_type_id=None)),
    "'point' is not an output type": encode_csv(replace_values(ROWS, IS_FIRST_ROW, output_type="point")),
    "'=1+1' would run as a formula": encode_csv(replace_values(ROWS, IS_FIRST_ROW, location="=1+1")),
    "'@home' would run as a formula": encode_csv(replace_values(ROWS, IS_FIRST_ROW, model_id="@home")),
    "control character": encode_csv(replace_values(ROWS, IS_FIRST_ROW, location="a\x00b")),
    "'1.5' is not an integer": encode_csv(replace_values(ROWS, IS_FIRST_ROW, horizon="1.5")),
    "'2025-02-30' is not a date": encode_csv(replace_values(ROWS, IS_FIRST_ROW, target_end_date="2025-02-30")),
    "is ambiguous": encode_csv(ONE_WEEK.with_columns(DATES.str.to_date().dt.strftime("%d/%m/%Y"))),
    "reference_date is missing": encode_csv(replace_values(ROWS, IS_FIRST_ROW, reference_date=None)),
    "missing column value": encode_csv(ROWS.drop("value")),
    "missing column output_type_id": encode_csv(ROWS.drop("output_type_id")),
    "missing column model_id": encode_csv(ROWS.drop("model_id")),
    "duplicate column location": encode_csv(ROWS.with_columns(Location="location")),
    "cannot be a task column": encode_csv(ROWS.with_columns(score=1)),
    "is not a column name": encode_csv(ROWS.with_columns(pl.lit(1).alias("=cmd"))),
    "no rows": encode_csv(ROWS.clear()),
    "longer than 200": encode_parquet(ROWS.with_columns(value=pl.lit("1" * 10**5))),
    "distinct errors": encode_csv(ROWS.with_columns(horizon=pl.format("week {}", pl.row_index()))),
    "--data-binary": encode_csv(ROWS).replace(b"\n", b""),
    "is empty": b"\n\n",
    "fields where the header has 9": encode_csv(ROWS)[:-30],
    "not UTF-8": encode_csv(ROWS).decode().encode("utf-16"),
    "cannot be read": encode_parquet(ROWS)[:-20],
    "lists or records": encode_parquet(ROWS.with_columns(pl.concat_list("value"))),
    "one page of a longer table": json.dumps({"rows": ROWS.to_dicts(), "next": "more"}).encode(),
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_error_message_names_the_cause(message):
    assert message in get_read_error(INVALID_FILES[message]).detail


def test_issue_includes_file_line_column_model_and_task():
    data = b"title\n" + encode_csv(replace_values(ROWS, pl.int_range(pl.len()) == 3, value="x")).replace(
        b"\n", b"\n \n\n", 1
    )
    (issue,) = get_read_error(data, "week.csv").errors
    assert (issue.file, issue.column) == ("week.csv", "value")
    assert data.splitlines()[issue.line - 1].endswith(b",x")
    assert "alder-arima" in issue.detail and "location 02" in issue.detail


def test_frequent_error_does_not_hide_a_rare_one():
    last = pl.int_range(pl.len()) == pl.len() - 1
    error = get_read_error(
        encode_csv(replace_values(replace_values(ROWS, OUTPUT_TYPE == "quantile", value="x"), last, horizon="soon"))
    )
    assert len(error.errors) == 100 and f"{len(QUANTILES)} more" in error.detail
    assert "'soon'" in error.errors[-1].detail


def test_sample_with_null_value_is_dropped():
    failed = (OUTPUT_TYPE == "sample") & (ID == "2")
    assert_frame_equal(
        read_upload(encode_csv(replace_values(ROWS, failed, value=None))).forecasts,
        read_upload(encode_csv(ROWS.filter(~failed))).forecasts,
    )


WEEK = ONE_WEEK.filter(model_id="alder-arima").drop("model_id")


@pytest.mark.parametrize("name", ["2025-01-04-a-b.csv", "2025-01-04 -a-b.gz.parquet", r"C:\hub\2025-01-04-a-b.CSV"])
def test_model_id_is_parsed_from_the_file_name(name):
    assert read_upload(encode_csv(WEEK), name).forecasts["model_id"].unique().to_list() == ["a-b"]


def test_round_defaults_to_the_file_name_or_origin():
    without_round = encode_csv(WEEK.drop("reference_date"))
    assert read_upload(without_round, "round_7-a-b.csv").forecasts["round_id"][0] == "round_7"
    assert read_upload(without_round, origin=UploadOrigin("a-b", "2025-01-04")).config.columns["round_id"] == "date"
    assert read_upload(without_round, origin=UploadOrigin("a-b")).config.round_column is None
    assert read_upload(encode_csv(ROWS.drop("reference_date")), "all-of-them.csv").config.round_column is None
    assert "labelled as round 2025-01-11" in get_read_error(encode_csv(WEEK), "2025-01-11-a-b.csv").detail
    assert "model_id column has" in get_read_error(encode_csv(ROWS), origin=UploadOrigin("a-b")).detail


def test_row_limit_is_checked_before_decompression():
    big = pa.table({"value": pa.repeat(1.0, 2_000_000)})
    frame = pl.DataFrame(big)
    for data in (
        encode_parquet(frame),
        write_to_bytes(frame.write_ipc, compression="zstd"),
        write_to_bytes(frame.write_ipc_stream, compression="zstd"),
        b"value\n" + b"\n" * 2000,
        json.dumps([{"value": 1}] * 2000).encode(),
    ):
        with pytest.raises(PayloadTooLargeError, match="1,000 rows"):
            read_table(data, max_rows=1000)


@pytest.mark.parametrize("header", ["round,model_id", "date,observation"])
def test_title_line_above_any_header_is_skipped(header):
    assert read_table(f"Sent in May, by us, late\n{header}\na,1\n".encode()).table.column_names == header.split(",")
