"""Settings, each read from the environment variable HUBSCORE_<NAME>."""

import os
import secrets
from pathlib import Path

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from hubscore.schemas.errors import InvalidInputError


def _get_default_data_dir() -> Path:
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        return Path("/var/lib/hubscore")
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "hubscore"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="HUBSCORE_", env_ignore_empty=True, hide_input_in_errors=True)

    database_url: SecretStr | None = None
    admin_token: SecretStr | None = None
    data_dir: Path = Field(default_factory=_get_default_data_dir)

    url: str = "http://127.0.0.1:8000"
    token: SecretStr | None = None

    public_url: str | None = Field(None, pattern=r"^https?://[\w.:\[\]-]+(/[\w~-][\w.~-]*)*/?$")

    max_body_bytes: PositiveInt = 2**30
    max_upload_rows: PositiveInt = 50_000_000
    max_job_bytes: PositiveInt = 8 * 2**30
    max_job_seconds: PositiveFloat = 3600
    max_result_rows: PositiveInt = 20_000_000
    max_queued_jobs: PositiveInt = 1000
    max_wait_seconds: PositiveFloat = 300
    request_bytes: PositiveInt = 512 * 2**20
    max_request_seconds: PositiveFloat = 600
    client_stall_seconds: PositiveFloat = 60

    threads: PositiveInt | None = None
    part_seconds: PositiveFloat = 2
    part_bytes: PositiveInt = 200 * 2**20
    cache_bytes: PositiveInt = 2**30
    stall_seconds: PositiveFloat = 20
    analysis_delay_seconds: float = Field(2, ge=0)
    alive_file: Path | None = None
    log_level: str = Field("info", pattern="(?i)^(debug|info|warning|error)$")

    def is_admin_token(self, token: str) -> bool:
        expected = self.admin_token.get_secret_value() if self.admin_token else ""
        return bool(expected) and secrets.compare_digest(token.encode(), expected.encode())

    def require_database_url(self) -> str:
        if not self.database_url:
            raise InvalidInputError("set HUBSCORE_DATABASE_URL, such as postgresql://user:password@host/hubscore")
        return self.database_url.get_secret_value()
