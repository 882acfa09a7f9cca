"""CLI commands. Their implementations are imported lazily, so that client commands do not load the server."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from pydantic import ValidationError

from hubscore.app.settings import Settings
from hubscore.schemas.errors import HubscoreError, InvalidInputError
from hubscore.schemas.formatting import decode_text, escape_unprintable
lazy from hubscore.app.cli.client import ServiceClient
lazy from hubscore.app.cli.demo import run_demo
lazy from hubscore.app.cli.local import run_on_checkout, write_predevals
lazy from hubscore.app.cli.push import PushOptions, push_hub
lazy from hubscore.app.cli.run import run_job
lazy from hubscore.app.cli.submission import parse_metadata_fields, write_from_checkout, write_from_service
lazy from hubscore.app.cli.validate import print_verdicts
lazy from hubscore.app.logs import configure_logging
lazy from hubscore.app.serve import run_server
lazy from hubscore.app.store.db import Database
lazy from hubscore.app.store.migrate import migrate_database
lazy from hubscore.app.worker.main import run_worker
lazy from hubscore.schemas.options import SubmissionOptions
lazy from hubscore.schemas.pushes import WithdrawalPolicy

cli = typer.Typer(
    help="Model importance, ensemble subsets and scores for forecast hubs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_HUB_HELP = "The hub's name in the service at HUBSCORE_URL."
_SOURCE_ERROR = "specify either --hub NAME or --dir CHECKOUT; --observations and --column need --dir"
_PRUNE_HELP = "Withdraw all pushed data that the checkout lacks, or no submission."
_ANALYSES_HELP = "Create the standing scores, importance and ensemble analyses. Default: on the first push only."
ObservationsOption = Annotated[
    list[Path] | None,
    typer.Option(exists=True, dir_okay=False, help="A file of observations, in place of target-data. Repeatable."),
]
ColumnRenamesOption = Annotated[
    list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename a column of those files, or of the time series.")
]
CheckoutOption = Annotated[
    Path | None, typer.Option("--dir", exists=True, file_okay=False, help="A hub's checkout; needs no service.")
]
PortOption = Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")]


def _load_settings(**defaults: str) -> Settings:
    try:
        settings = Settings()
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidInputError(f"HUBSCORE_{str(first['loc'][0]).upper()}: {first['msg']}") from None
    return settings.model_copy(update={k: v for k, v in defaults.items() if k not in settings.model_fields_set})


def _prepare_server(command: str, **defaults: str) -> Settings:
    """Check the platform, configure logging and return the settings. Call it before any lazy server import is used."""
    if sys.platform != "linux":
        raise InvalidInputError(f"hubscore {command} needs Linux; the other commands work on any platform")
    settings = _load_settings(**defaults)
    configure_logging(settings.log_level)
    return settings


@cli.command()
def serve(
    host: str = "127.0.0.1",
    port: PortOption = 8000,
    workers: Annotated[int, typer.Option(min=0, help="0 runs the API without workers.")] = 2,
) -> None:
    """Migrate the database, then run the API and its workers."""
    settings = _prepare_server("serve")
    run_server(settings, host, port, workers)


@cli.command()
def worker(supervised: Annotated[bool, typer.Option(hidden=True)] = False) -> None:
    """Run jobs from the queue."""
    settings = _prepare_server("worker")
    run_worker(settings, supervised)


@cli.command()
def migrate() -> None:
    """Migrate the database to this release's schema."""
    settings = _prepare_server("migrate")
    migrate_database(Database(settings.require_database_url()))
    print("The database is up to date.")


@cli.command()
def demo(
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="8000, or a free one with --exit.")] = None,
    exit: Annotated[bool, typer.Option("--exit", help="Stop once the jobs are done.")] = False,
) -> None:
    """Serve a synthetic hub, and run each kind of job on it."""
    settings = _prepare_server("demo", log_level="warning")
    run_demo(settings, (0 if exit else 8000) if port is None else port, exit)


def _parse_renames(columns: list[str] | None) -> dict[str, str]:
    pairs = [text.rpartition("=") for text in columns or ()]
    if not all(old and new for old, _, new in pairs):
        raise InvalidInputError("--column takes OLD=NEW, such as value=observation")
    return {old: new for old, _, new in pairs}


@cli.command()
def push(
    checkout: Annotated[Path, typer.Argument(metavar="DIR", exists=True, file_okay=False)],
    hub: Annotated[str, typer.Option(help=_HUB_HELP)],
    mode: Annotated[
        Literal["replace", "merge"], typer.Option(help="merge keeps forecasts that were removed from a changed file.")
    ] = "replace",
    prune: Annotated[bool | None, typer.Option("--prune/--keep", help=_PRUNE_HELP)] = None,
    force: Annotated[bool, typer.Option("--force", help="Push an older commit, or another hub's checkout.")] = False,
    observations: ObservationsOption = None,
    column: ColumnRenamesOption = None,
    analyses: Annotated[bool | None, typer.Option("--analyses/--no-analyses", help=_ANALYSES_HELP)] = None,
) -> None:
    """Synchronize the service with a hub's checkout, uploading only what changed."""
    policy: WithdrawalPolicy = "auto" if prune is None else "prune" if prune else "keep"
    options = PushOptions(mode, policy, force, observations or (), _parse_renames(column), analyses)
    push_hub(ServiceClient(_load_settings(), hub), checkout, options)


@cli.command()
def run(
    job: Annotated[typer.FileBinaryRead, typer.Argument(metavar="JOB.json", help="The job's options; - for stdin.")],
    hub: Annotated[str | None, typer.Option(help=_HUB_HELP)] = None,
    checkout: CheckoutOption = None,
    out: Annotated[Path | None, typer.Option(file_okay=False, help="Output directory for tables and files.")] = None,
    observations: ObservationsOption = None,
    column: ColumnRenamesOption = None,
) -> None:
    """Run a job, in the service or on a checkout, and print its result."""
    body = decode_text(job.read(), "the job file").encode()
    if checkout and not hub:
        run_on_checkout(body, checkout, out, observations, _parse_renames(column))
    elif hub and not (checkout or observations or column):
        run_job(ServiceClient(_load_settings(), hub), body, out)
    else:
        raise InvalidInputError(_SOURCE_ERROR)


@cli.command()
def submission(
    out: Annotated[Path, typer.Option(file_okay=False, help="The directory to write the file to.")],
    hub: Annotated[str | None, typer.Option(help=_HUB_HELP)] = None,
    checkout: CheckoutOption = None,
    recipe: Annotated[str | None, typer.Option(help="equal, top or trained. Default: trained.")] = None,
    round_id: Annotated[str | None, typer.Option("--round", help="Default: the latest with enough members.")] = None,
    model_id: Annotated[str | None, typer.Option(help="<team>-<model>. Default: hubscore-<recipe>.")] = None,
    file_format: Annotated[Literal["csv", "parquet", "arrow"] | None, typer.Option("--format")] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Round counts to integers.")] = False,
    min_members: Annotated[int | None, typer.Option(min=1, help="The members that a task needs.")] = None,
    layout: Annotated[
        Literal["published", "all"], typer.Option(help="Follow the published ensemble, or write all that is allowed.")
    ] = "published",
    metadata: Annotated[bool, typer.Option("--metadata", help="Also write the model's metadata file.")] = False,
    field: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A field of that file.")] = None,
    observations: ObservationsOption = None,
    column: ColumnRenamesOption = None,
) -> None:
    """Write a hub's complete, validated ensemble file for one round."""
    selection = {"recipe": recipe, "round": round_id, "model_id": model_id, "min_members": min_members}
    options = SubmissionOptions.from_dict({**selection, "format": file_format, "whole": whole, "layout": layout})
    fields = parse_metadata_fields(field or ()) if metadata or field else None
    if checkout and not hub:
        read_options = {"observations": observations, "columns": _parse_renames(column)}
        write_from_checkout(checkout, read_options, options, out, fields)
    elif hub and not (checkout or observations or column):
        write_from_service(ServiceClient(_load_settings(), hub), options, out, fields)
    else:
        raise InvalidInputError(_SOURCE_ERROR)


@cli.command()
def validate(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Submissions, or models' metadata files.")],
    checkout: Annotated[Path, typer.Option("--dir", exists=True, file_okay=False, help="The hub's checkout.")] = Path(),
    window: Annotated[bool, typer.Option(help="Check that the round's submission window is open.")] = True,
    derived_task_id: Annotated[list[str] | None, typer.Option(help="In addition to those of tasks.json.")] = None,
    output_format: Annotated[Literal["text", "json"], typer.Option("--format")] = "text",
) -> None:
    """Check files against a hub's rules, as hubValidations does. Exit with 1 if any is invalid."""
    if not print_verdicts(files, checkout, window, derived_task_id or (), output_format == "json"):
        raise typer.Exit(1)


@cli.command()
def predevals(
    checkout: Annotated[Path, typer.Argument(metavar="CHECKOUT", exists=True, file_okay=False)],
    config: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="The dashboard's predevals-config.yml.")],
    out: Annotated[Path, typer.Option(file_okay=False, help="The directory for predevals-options.json and scores/.")],
    observations: ObservationsOption = None,
    column: ColumnRenamesOption = None,
) -> None:
    """Write the files of the hubverse's predevals dashboard from a hub's checkout. It needs no service."""
    write_predevals(checkout, config, out, observations, _parse_renames(column))


def main() -> None:
    try:
        cli()
    except HubscoreError as problem:
        lines = [f"error: {problem.detail}", *(f"  {issue}" for issue in problem.errors[1:])]
        sys.exit("\n".join(map(escape_unprintable, lines)))
    except OSError as error:
        sys.exit(escape_unprintable(f"error: {error}"))
