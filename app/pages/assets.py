"""Static scripts and stylesheets, and the Content-Security-Policy that allows only these."""

import gzip
import hashlib
import re
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}
ASSET_NAMES = ("pages.css", "plotly.css", "pages.js", "plotly.min.js")

# Plotly sets an empty style attribute on each heatmap; this hash allows that value only.
_EMPTY_STRING_HASH = "sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU="
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src data: blob:; "
    f"style-src-attr 'unsafe-hashes' '{_EMPTY_STRING_HASH}'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'"
)


@dataclass(frozen=True)
class Asset:
    content: bytes
    media_type: str

    @cached_property
    def version(self) -> str:
        return hashlib.sha256(self.content).hexdigest()[:12]

    @cached_property
    def gzipped(self) -> bytes:
        """The compressed content; cached because unauthenticated clients can request plotly's 5 MB."""
        return gzip.compress(self.content, 4)


@cache
def load_asset(name: str) -> Asset:
    path = _STATIC_DIRECTORY / name
    if name == "plotly.min.js":
        spec = find_spec("plotly")  # avoids importing plotly: only this file is needed
        assert spec and spec.origin
        path = Path(spec.origin).with_name("package_data") / name
    return Asset(path.read_bytes(), _MEDIA_TYPES[path.suffix])


def preload_assets() -> None:
    """Read, hash and compress all assets ahead of the first request."""
    for name in ASSET_NAMES:
        _ = load_asset(name).version, load_asset(name).gzipped
    get_inline_style_ids()


@cache
def get_inline_style_ids() -> list[str]:
    """Return the IDs of the inline map styles that plotly injects unless elements with these IDs exist."""
    return re.findall(r'getElementById\("(\w{64})"\)', load_asset("plotly.min.js").content.decode())
