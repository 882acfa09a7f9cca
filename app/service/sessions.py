"""Browser sessions. A session grants only read access, and does not reveal the API token that it came from.

Its format is `<token ID>.<expiry>.<signature>`. The signing key is the API token's stored hash, so revoking that token
ends the session. The admin's has ID 0 and is signed with the admin token. One cookie stores a browser's sessions.
"""

import hashlib
import re
import time
from dataclasses import dataclass

from itsdangerous import Signer

from hubscore.app.service.context import Service
from hubscore.app.store import tokens

SESSION_COOKIE = "hubscore_passes"
SESSION_SECONDS = 30 * 86400
_MAX_SESSIONS = 40  # fits the 4 kB cookie limit
_SESSION_PATTERN = re.compile(r"(?P<token_id>\d{1,9})\.(?P<expiry>\d{1,11})\.[\w-]+", re.ASCII)


@dataclass(frozen=True)
class Session:
    value: str
    hub_id: int | None  # None for the admin session, which can read every hub
    hub: str | None


def _create_signer(key: tokens.TokenSigningKey) -> Signer:
    # TimestampSigner would reject a new session on an API host whose clock is behind that of the signing host.
    return Signer(key.secret, "hubscore.session", key_derivation="hmac", digest_method=hashlib.sha256)


def _get_admin_keys(service: Service) -> list[tokens.TokenSigningKey]:
    token = service.settings.admin_token
    return [tokens.TokenSigningKey(0, token.get_secret_value(), None, None)] if token else []


def create_session(service: Service, token: str) -> Session | None:
    """Return a new session, or None if `token` is invalid."""
    is_admin = service.settings.is_admin_token(token)
    with service.db.connect() as connection:
        keys = _get_admin_keys(service) if is_admin else tokens.list_signing_keys(connection, token=token)
    if not keys:
        return None
    key, expiry = keys[0], int(time.time()) + SESSION_SECONDS
    return Session(_create_signer(key).sign(f"{key.id}.{expiry}").decode(), key.hub_id, key.hub)


def read_sessions(service: Service, cookie: str) -> list[Session]:
    """Return the valid, unexpired sessions in `cookie`."""
    matches = filter(None, map(_SESSION_PATTERN.fullmatch, cookie.split("~")[:_MAX_SESSIONS]))
    token_ids = {match[0]: int(match["token_id"]) for match in matches if int(match["expiry"]) > time.time()}
    if not token_ids:
        return []
    hub_keys = service.run_query(tokens.list_signing_keys, list(token_ids.values()))
    keys = {key.id: key for key in (*_get_admin_keys(service), *hub_keys)}
    return [
        Session(value, key.hub_id, key.hub)
        for value, token_id in token_ids.items()
        if (key := keys.get(token_id)) and _create_signer(key).validate(value)
    ]


def format_cookie(sessions: list[Session]) -> str:
    """Return the cookie value for `sessions`, omitting the oldest if there are too many."""
    return "~".join(session.value for session in sessions[-_MAX_SESSIONS:])
