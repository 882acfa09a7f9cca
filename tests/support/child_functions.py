"""Functions that the process pool tests run. They are in a separate module because child processes import it."""

import os
import re
import time

import numpy as np
import sqlalchemy as sa

from hubscore.schemas.errors import InvalidInputError, ValidationIssue

LEAKED_ARRAYS = []


def get_pid(context):
    return os.getpid()


def run_query(context, statement):
    with context.db.connect() as connection:
        return connection.scalar(sa.text(statement)), context.settings.max_queued_jobs


def raise_invalid_input(context):
    raise InvalidInputError("invalid value", [ValidationIssue(detail="invalid cell", line=3)])


def raise_key_error(context):
    return {}["secret"]


def exit_process(context):
    os._exit(7)


def leak_memory(context, mebibytes):
    LEAKED_ARRAYS.extend(np.ones(2**17) for _ in range(mebibytes))
    time.sleep(0.2)
    return os.getpid()


def report_progress_forever(context):
    for step in range(10**6):
        context.report_progress(step / 10**6)
        time.sleep(0.001)


def hold_gil(context):
    time.sleep(0.06)
    context.report_progress(0.5)
    re.match(r"(a+)+$", "a" * 60 + "b")
