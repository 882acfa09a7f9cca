"""Validation of files against a hub's checkout."""

import os
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path

from hubscore.engine.hub.rules import HubRules
from hubscore.engine.ingestion.checkout import Checkout
from hubscore.engine.validation.report import Report
from hubscore.engine.validation.validator import (
    METADATA_DIRECTORY,
    METADATA_SUFFIXES,
    InputFile,
    Validator,
    list_metadata_models,
)
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.validation import Verdict

type PathLike = str | os.PathLike[str]


def validate_submission(
    file: PathLike, hub: PathLike = ".", *, window: bool = True, derived_task_ids: Collection[str] = ()
) -> Verdict:
    """Validate a submission or a model's metadata file, as R's hubValidations does.

    Args:
        file: its path. A relative path that does not exist is looked for in `hub` and its model output directory.
        hub: the directory of the hub's checkout.
        window: whether the current time must be within the round's submission window.
        derived_task_ids: task ids that follow from others, in addition to those that tasks.json declares.

    Returns:
        The verdict: `is_valid`, and the lists `failures`, `warnings` and `skipped`, each with a `check` and a `detail`.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as hub:
        ...     Path(hub, "hub-config").mkdir()
        ...     verdict = validate_submission("team-model/2026-01-03-team-model.csv", hub)
        >>> [(failure.check, failure.detail) for failure in verdict.failures]
        [('valid_config', 'the hub has no tasks.json')]
    """
    return validate_files([Path(file)], Path(hub), window, derived_task_ids)[0]


def validate_files(paths: Sequence[Path], root: Path, window: bool, derived_task_ids: Collection[str]) -> list[Verdict]:
    """Return a verdict for each path. A metadata file among `paths` counts as present, even outside the checkout."""
    if not (root / "hub-config").is_dir():
        raise InvalidInputError(f"{root} is not a hub: it has no hub-config directory")
    try:
        checkout = Checkout(root)
        rules, settings = HubRules(checkout.read_tasks()), checkout.read_validation_settings()
        rules.validate()
    except InvalidInputError as error:
        return [_build_config_failure(path, error) for path in paths]
    files = [_locate_file(path, checkout) for path in paths]
    names = _list_names(root / METADATA_DIRECTORY)
    names += [file.name for file in files if file.directories is None and not file.absence_reason]
    submitted_at = datetime.now(UTC) if window else None
    validator = Validator(rules, settings, list_metadata_models(names), submitted_at, derived_task_ids)
    return list(map(validator.validate_file, files))


def _build_config_failure(path: Path, error: InvalidInputError) -> Verdict:
    report = Report(path.as_posix())
    for detail in list(map(str, error.errors)) or [error.detail]:
        report.add_failure("valid_config", detail)
    return report.build_verdict()


def _list_names(directory: Path) -> list[str]:
    try:
        return [path.name for path in directory.iterdir()]
    except OSError:
        return []


def _locate_file(given: Path, checkout: Checkout) -> InputFile:
    root, metadata_directory = checkout.root.resolve(), (checkout.root / METADATA_DIRECTORY).resolve()
    output_directory = checkout.model_output_directory.resolve()
    candidates = (given, *(base / given for base in (root, output_directory, metadata_directory)))
    found = next(filter(os.path.lexists, candidates), given)
    path = found.parent.resolve() / found.name
    is_metadata = path.is_relative_to(metadata_directory) or (
        path.suffix.lower() in METADATA_SUFFIXES and not path.is_relative_to(output_directory)
    )
    directory = metadata_directory if is_metadata else output_directory
    hub_directories = {root, directory}
    is_in_hub = not hub_directories.isdisjoint(parent.resolve() for parent in Path(os.path.abspath(found)).parents)  # noqa: PTH100
    absence_reason = None
    if not path.is_file():
        absence_reason = "it is not a regular file" if os.path.lexists(path) else "the file does not exist"
    elif is_in_hub and not any(map(path.resolve().is_relative_to, hub_directories)):
        absence_reason = "it is a link to a file outside the hub"  # a pull request could add one
    directories = Path(os.path.relpath(path.parent, directory)).parts if is_in_hub else None
    siblings = _list_names(path.parent) if is_in_hub else ()
    return InputFile(given.as_posix(), path.name, path.read_bytes, is_metadata, directories, siblings, absence_reason)
