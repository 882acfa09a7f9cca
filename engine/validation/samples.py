"""The `spl_` checks: how a submission's samples span its tasks, and how many there are."""

from collections.abc import Sequence

import polars as pl

from hubscore.engine.hub.model_tasks import RoundRules
from hubscore.engine.validation.report import LINE, Report, Row, describe_task, describe_values, quote_value
from hubscore.engine.validation.rows import OutputRows

_ID = "output_type_id"


def check_samples(report: Report, samples: Sequence[OutputRows], rules: RoundRules) -> None:
    """Check the sample rows of each model task that has any."""
    _check_unique_ids(report, samples)
    report.stop_if_failed("spl_mt_unique")
    compound_columns = [_detect_compound_columns(report, output, rules) for output in samples]
    report.stop_if_failed("spl_compound_taskid_set")
    # `spl_compound_tid` cannot fail: each sample is constant in the detected columns by definition.
    for output, columns in zip(samples, compound_columns, strict=True):
        _check_coverage(report, output, [name for name in rules.key_columns if name not in columns])
        _check_id_length(report, output)
    report.stop_if_failed("spl_non_compound_tid")
    _check_sample_counts(report, samples, compound_columns)


def _check_unique_ids(report: Report, samples: Sequence[OutputRows]) -> None:
    first_rows = pl.concat(output.rows.group_by(_ID).agg(pl.min(LINE)) for output in samples).sort(LINE)
    repeated = first_rows.with_columns(_first=pl.first(LINE).over(_ID)).filter(~pl.col(_ID).is_first_distinct())

    def describe(row: Row) -> str:
        return f"sample {quote_value(row[_ID])} is also in another model task ({report.position_unit} {row['_first']})"

    report.add_row_failures("spl_mt_unique", repeated, _ID, describe)


def _detect_compound_columns(report: Report, output: OutputRows, rules: RoundRules) -> list[str]:
    """Return the task columns that every sample holds constant, apart from those that the whole model task does."""
    check, configured = "spl_compound_taskid_set", output.spec.compound_taskid_set
    varying = [name for name in rules.key_columns if output.rows[name].n_unique() > 1]
    constancy = output.rows.group_by(_ID).agg(pl.min(LINE), *(pl.col(name).n_unique() == 1 for name in varying))
    constancy, columns = constancy.sort(LINE), []
    for name in varying:
        constant, spanning = constancy.filter(name), constancy.filter(~pl.col(name))
        if len(constant) and configured is not None and name not in configured:
            detail = (
                f"sample {quote_value(constant[_ID][0])} has only one {name}, but the hub's compound_taskid_set "
                f"({describe_values(configured) or 'empty'}) requires each sample to span every {name}"
            )
            report.add_failure(check, detail, constant[LINE][0], _ID)
        elif len(constant) and len(spanning):
            detail = (
                f"sample {quote_value(spanning[_ID][0])} spans several values of {name}, but sample "
                f"{quote_value(constant[_ID][0])} ({report.position_unit} {constant[LINE][0]}) has one"
            )
            report.add_failure(check, detail, spanning[LINE][0], _ID)
        columns += [name] * spanning.is_empty()
    return columns


def _check_coverage(report: Report, output: OutputRows, columns: list[str]) -> None:
    """Check that all samples have the same combinations of the non-compound `columns`."""
    if not columns:
        return
    combinations = output.rows.unique(columns, keep="first", maintain_order=True)
    counts = output.rows.group_by(_ID).agg(pl.min(LINE), _count=pl.struct(columns).n_unique())
    varying = [name for name in columns if combinations[name].n_unique() > 1]

    def describe(row: Row) -> str:
        own = output.rows.filter(pl.col(_ID).eq_missing(row[_ID]))
        missing = combinations.join(own, columns, "anti", nulls_equal=True, maintain_order="left").row(0, named=True)
        other = f"sample {quote_value(missing[_ID])} has ({report.position_unit} {missing[LINE]})"
        return f"sample {quote_value(row[_ID])} lacks {describe_task(missing, varying)}, which {other}"

    incomplete = counts.filter(pl.col("_count") < len(combinations)).sort(LINE)
    report.add_row_failures("spl_non_compound_tid", incomplete, _ID, describe)


def _check_id_length(report: Report, output: OutputRows) -> None:
    """Only warn, because hubs accept such files: R ignores `max_length`."""
    if (limit := output.spec.max_id_length) and len(rows := output.rows.filter(pl.col(_ID).str.len_chars() > limit)):
        detail = f"sample id {quote_value(rows[_ID][0])} is longer than max_length, {limit}"
        report.add_warning("valid_vals", detail, rows[LINE][0], _ID)


def _check_sample_counts(report: Report, samples: Sequence[OutputRows], compound_columns: list[list[str]]) -> None:
    ranges = [(output.spec.min_samples or 1, output.spec.max_samples or 2**63) for output in samples]
    first_counts = []
    for output, columns, (low, high) in zip(samples, compound_columns, ranges, strict=True):
        counts = output.rows.group_by(*columns, "output_type").agg(pl.min(LINE), _count=pl.col(_ID).n_unique())
        first_counts.append(_check_model_task_counts(report, counts.sort(LINE), columns, low, high))
    if unequal := [(count, line) for count, line in first_counts if count != first_counts[0][0]]:
        (count, line), (first_count, first_line) = unequal[0], first_counts[0]
        detail = (
            f"this model task has {count} samples, and that of {report.position_unit} {first_line} has {first_count}"
        )
        if max(low for low, _ in ranges) <= min(high for _, high in ranges):
            report.add_failure("spl_n", f"{detail}: a file must have one sample count", line, _ID)
        else:
            reason = "as tasks.json requires, but R's hubValidations refuses a file with more than one sample count"
            report.add_warning("spl_n", f"{detail}, {reason}", line, _ID)


def _check_model_task_counts(
    report: Report, counts: pl.DataFrame, columns: list[str], low: int, high: int
) -> tuple[int, int]:
    """Return the most frequent sample count of the compound tasks, and the first line that has it."""
    usual_count = counts["_count"].mode().sort()[-1]

    def describe(row: Row) -> str:
        count = row["_count"]
        bound = f"the minimum is {low}" if count < low else f"the maximum is {high}"
        reason = f"other tasks have {usual_count}" if low <= count <= high else bound
        return f"the sample count of {describe_task(row, columns)} is {count}, but {reason}"

    is_valid = (pl.col("_count") == usual_count) & pl.lit(low <= usual_count <= high)
    report.add_row_failures("spl_n", counts.filter(~is_valid), _ID, describe)
    return usual_count, counts.filter(_count=usual_count)[LINE][0]
