"""Commands that run on a hub checkout without the service: `hubscore run --dir` and `hubscore predevals`."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from hubscore.app.cli.client import create_progress_display, stderr, stdout
from hubscore.app.cli.run import print_headline, print_written_files, write_job_file
from hubscore.engine.hub.spreadsheet_text import escape_formulas
from hubscore.engine.jobs.kind import FinishedJob
from hubscore.engine.jobs.predevals.bundle import build_bundle, validate_config
from hubscore.engine.jobs.predevals.config import SCORES_DIRECTORY, SCORES_FILE, parse_config
from hubscore.engine.jobs.registry import KINDS, build_headline, execute_job, prepare_job
from hubscore.engine.library.inputs import read_hub
from hubscore.engine.runner import Runner
from hubscore.schemas.errors import InvalidInputError, NotFoundError
from hubscore.schemas.options import JOB_REQUEST_ADAPTER, SubmissionOptions


def run_on_checkout(
    body: bytes,
    checkout: Path,
    output_directory: Path | None,
    observations: list[Path] | None,
    renames: Mapping[str, str],
) -> None:
    try:
        options = JOB_REQUEST_ADAPTER.validate_json(body)
    except ValidationError as error:
        raise InvalidInputError.from_pydantic(error) from None
    if options.revision is not None:
        raise InvalidInputError("revision applies to a hub in the service, not to a checkout")
    with create_progress_display() as progress:
        bar = progress.add_task("Reading the hub", total=None)
        hub = read_hub(checkout, observations=observations, columns=renames)
        options, selection = prepare_job(options, hub)
        progress.update(bar, description="running", total=1)
        runner = Runner(on_progress=lambda value: progress.update(bar, completed=value))
        result = execute_job(options, selection, runner)
    job = FinishedJob(options.model_dump(mode="json"), result.summary, result.tables.__getitem__)
    print_headline(build_headline(job))
    if output_directory:
        write_job_file(output_directory, job.request, job.summary)
        for name, table in result.tables.items():
            escape_formulas(table).write_csv(output_directory / f"{name}.csv")
        names = [f"{name}.csv" for name in result.tables]
        if build_submission := KINDS[options.kind].build_submission:
            for recipe in result.summary["recipes"]:
                try:
                    file = build_submission(job, hub, SubmissionOptions(recipe=recipe))
                except (InvalidInputError, NotFoundError) as error:
                    stderr.print(f"warning: recipe {recipe} has no submission file: {error.detail}")
                    continue
                (output_directory / file.name).write_bytes(file.content)
                names.append(file.name)
                for warning in file.warnings:
                    stderr.print(f"warning: {file.name}: {warning}")
        print_written_files(names, output_directory)


def write_predevals(
    checkout: Path,
    config_file: Path,
    output_directory: Path,
    observations: list[Path] | None,
    renames: Mapping[str, str],
) -> None:
    """Write the dashboard bundle to `output_directory`, replacing any previous bundle but no other files."""
    config = parse_config(config_file.read_bytes())
    hub = read_hub(checkout, observations=observations, columns=renames)
    validate_config(hub, config)
    bundle = build_bundle(hub, config, Runner())
    for warning in bundle.warnings:
        stderr.print(f"warning: {warning}")
    existing = set((output_directory / SCORES_DIRECTORY).rglob(SCORES_FILE))
    if len(bundle.files) == 1 and existing:
        raise InvalidInputError(f"nothing could be scored, so {output_directory.as_posix()} was not changed")
    for name, content in bundle.files.items():
        path = output_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    # Delete stale score files, which the dashboard would otherwise still display.
    written_inodes = {(output_directory / name).stat().st_ino for name in bundle.files}
    for path in existing:
        if path.stat().st_ino not in written_inodes:
            path.unlink()
    stdout.print(f"Wrote {len(bundle.files)} files to {output_directory.as_posix()}")
