"""Validation of uploaded files against a hub's stored rules."""

import re
from collections.abc import Collection, Sequence
from datetime import datetime

from hubscore.app.service.context import Service
from hubscore.app.service.uploads import UploadedFile
from hubscore.app.store import hubs
from hubscore.app.store.hubs import StoredHub
from hubscore.engine.validation.validator import (
    METADATA_DIRECTORY,
    METADATA_SUFFIXES,
    InputFile,
    Validator,
    list_metadata_models,
)
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.validation import Verdict


def validate_uploads(
    service: Service,
    hub: StoredHub,
    files: Sequence[UploadedFile],
    submitted_at: datetime | None,
    derived_task_ids: Collection[str],
) -> list[Verdict]:
    """Return a verdict for each file. A metadata file among `files` counts as the hub's."""
    if not files or not all(file.name for file in files):
        raise InvalidInputError("send each file under its name in a multipart body, as `curl -F file=@NAME` does")
    config = service.run_query(hubs.get_config, hub.id, hub.revision)
    paths = [re.split(r"[/\\]", file.name or "") for file in files]
    names = [path[-1] for path in paths]
    model_ids = {*config.models, *list_metadata_models(names)}
    max_rows = service.settings.max_upload_rows
    validator = Validator(config.rules, config.validation_settings, model_ids, submitted_at, derived_task_ids, max_rows)
    verdicts = []
    for file, (*directories, name) in zip(files, paths, strict=True):
        is_metadata = METADATA_DIRECTORY in directories or name.lower().endswith(METADATA_SUFFIXES)
        base = METADATA_DIRECTORY if is_metadata else "model-output"
        below_base = directories[directories.index(base) + 1 :] if base in directories else None
        file.stream.seek(0)
        verdicts.append(
            validator.validate_file(InputFile(file.name or "", name, file.stream.read, is_metadata, below_base, names))
        )
    return verdicts
