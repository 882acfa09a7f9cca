"""A hub's complete submission file, for scripts and notebooks."""

from typing import Unpack

from hubscore.engine.hub.hub import Hub
from hubscore.engine.jobs.kind import HubFile
from hubscore.engine.jobs.submission.hub_file import build_hub_submission
from hubscore.engine.library.inputs import Frame
from hubscore.engine.library.jobs import resolve_hub
from hubscore.engine.library.keywords import SubmissionKeywords
from hubscore.schemas.options import SubmissionOptions


def build_submission(model_output: Hub | Frame, **options: Unpack[SubmissionKeywords]) -> HubFile:
    """Build one round's file with every target and output type, as `hubscore submission` does.

    Args:
        model_output: A `Hub` from `read_hub`, or forecasts.
        **options: Fields of `SubmissionOptions`; see docs/submission.md.

    Returns:
        The file's `name` and `content`, with its `warnings` and `notes`.

    Example:
        >>> from hubscore.engine import synthetic_hub
        >>> build_submission(synthetic_hub(rounds=8)[0], recipe="equal").name
        '2025-12-06-hubscore-equal.csv'
    """
    hub = resolve_hub(model_output, None, None, needs_oracle=False)
    return build_hub_submission(hub, SubmissionOptions.from_dict(dict(options)), backtest=True)
