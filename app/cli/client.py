"""The HTTP client used by `push`, `run` and `demo`."""

import re
import time
from email.message import Message
from pathlib import Path
from typing import Any, override
from urllib.parse import urljoin

import httpx
from rich.console import Console
from rich.progress import Progress
from rich.text import Text

from hubscore.app.settings import Settings
from hubscore.schemas.errors import (
    HubscoreError,
    InvalidInputError,
    ProblemDocument,
    ServiceUnavailableError,
    UnauthorizedError,
)
from hubscore.schemas.formatting import escape_unprintable
from hubscore.schemas.responses import NAME_PATTERN


class _TextConsole(Console):
    """Prints model and file names, which are user input, without interpreting markup or terminal escape codes."""

    def __init__(self, stderr: bool) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)

    @override
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escape_unprintable(text, allowed="\n"), **options)


stdout, stderr = _TextConsole(stderr=False), _TextConsole(stderr=True)
_RETRY_DELAYS_SECONDS = (0.5, 1, 2, 4, 8)


def create_progress_display() -> Progress:
    return Progress(console=stderr, transient=True, disable=not stderr.is_terminal)


class ServiceClient:
    def __init__(self, settings: Settings, hub: str, use_proxies: bool = True) -> None:
        if not settings.token:
            raise UnauthorizedError("set HUBSCORE_TOKEN to the hub's write token, or the admin's")
        if not re.fullmatch(NAME_PATTERN, hub):
            raise InvalidInputError("--hub takes up to 63 letters, digits, dots, hyphens and underscores")
        if not settings.url.startswith(("http://", "https://")):
            raise InvalidInputError("HUBSCORE_URL must start with http:// or https://")
        self.url, self.hub_path = settings.url.rstrip("/"), f"/v1/hubs/{hub}"
        headers = {"Authorization": f"Bearer {settings.token.get_secret_value().strip()}"}
        timeout = httpx.Timeout(900, connect=10)
        self._http = httpx.Client(base_url=self.url, headers=headers, timeout=timeout, trust_env=use_proxies)
        self._has_connected = False

    def resolve_link(self, link: str) -> str:
        """Return the absolute URL of a response link, which already includes any path prefix."""
        return urljoin(self.url, link)

    def request_json(self, method: str, path: str, **options: Any) -> Any:
        """Return the response's JSON or raise its error."""
        response = self._request_with_retries(method, path, options)
        try:
            return response.json() if response.content else None
        except ValueError:
            raise self._build_error(response) from None

    def fetch_file(self, url: str, **query: Any) -> tuple[str, httpx.Response]:
        """Return the file name in Content-Disposition, and the complete response."""
        response, disposition = self._request_with_retries("GET", url, {"params": query}), Message()
        disposition["Content-Disposition"] = response.headers.get("Content-Disposition", "")
        if not (name := Path(disposition.get_filename("")).name):
            raise self._build_error(response)
        return name, response

    def download_file(self, url: str, directory: Path, name: str, **query: str) -> str:
        """Stream a file to `directory`, and return `name`."""
        try:
            # Use a temporary name so that a truncated download is not mistaken for a complete one.
            with self._http.stream("GET", url, params=query) as response:
                response.raise_for_status()
                with (partial_path := directory / f"{name}.part").open("wb") as file:
                    file.writelines(response.iter_bytes())
        except httpx.HTTPError as error:
            raise ServiceUnavailableError(f"cannot download {url}: {error}") from None
        return partial_path.replace(directory / name).name

    def _request_with_retries(self, method: str, path: str, options: dict[str, Any]) -> httpx.Response:
        """Retry on outages: all CLI requests are idempotent."""
        for delay in _RETRY_DELAYS_SECONDS:
            try:
                return self._send_request(method, path, options)
            except ServiceUnavailableError:
                if not self._has_connected:
                    raise  # more likely a wrong URL than an outage
                time.sleep(delay)
        return self._send_request(method, path, options)

    def _send_request(self, method: str, path: str, options: dict[str, Any]) -> httpx.Response:
        try:
            response = self._http.request(method, path, **options)
        except httpx.TransportError as error:
            raise ServiceUnavailableError(f"cannot reach {self.url} (HUBSCORE_URL): {type(error).__name__}") from None
        self._has_connected = True
        if not response.is_success:
            raise self._build_error(response)
        return response

    def _build_error(self, response: httpx.Response) -> HubscoreError:
        try:
            document = ProblemDocument.model_validate_json(response.content)
            problem = HubscoreError(document.detail, document.errors)
        except ValueError:
            problem = HubscoreError(f"{self.url} returned status {response.status_code} with a non-hubscore body")
        problem.status = response.status_code
        return ServiceUnavailableError(problem.detail) if response.status_code in (502, 503, 504) else problem
