"""The response that carries a submission file, with its warnings in headers."""

import json
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from fastapi import Response

from hubscore.app.api.table_responses import MEDIA_TYPES
from hubscore.engine.jobs.kind import HubFile

_MEDIA_TYPES = {"csv": "text/csv", "parquet": MEDIA_TYPES["parquet"], "arrow": "application/vnd.apache.arrow.file"}
_MAX_LIST_BYTES = 1500  # for each of two headers: nginx allows a response 4 KiB of headers by default
FILE_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {media: {"schema": {"type": "string", "format": "binary"}} for media in _MEDIA_TYPES.values()}}
}


def _encode_sentences(sentences: Sequence[str]) -> str:
    """Encode as a JSON list in ASCII, shortening all sentences alike until it fits."""
    max_length = _MAX_LIST_BYTES
    while True:
        text = json.dumps([s if len(s) <= max_length else f"{s[:max_length]}..." for s in sentences[:12]])
        if len(text) <= _MAX_LIST_BYTES:
            return text
        max_length = max_length * 9 // 10


def build_file_response(file: HubFile, headers: dict[str, str]) -> Response:
    file_headers = {
        "Content-Disposition": f'attachment; filename="{file.name}"',
        "X-Hubscore-Recipe": file.recipe,
        "X-Hubscore-Model-Id": file.model_id,
        "X-Hubscore-Omitted-Tasks": str(file.omitted_task_count),
        "X-Hubscore-Warnings": _encode_sentences(file.warnings),
        "X-Hubscore-Notes": _encode_sentences(file.notes),
    }
    return Response(file.content, 200, headers | file_headers, _MEDIA_TYPES[PurePosixPath(file.name).suffix[1:]])
