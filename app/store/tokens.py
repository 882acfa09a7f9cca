"""Hub tokens. They are long and random, so storing an unsalted hash is sufficient."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from hubscore.app.store import hubs
from hubscore.app.store.db import Database
from hubscore.app.store.schema import hubs as hub_table
from hubscore.app.store.schema import tokens
from hubscore.schemas.errors import NotFoundError
from hubscore.schemas.tokens import NewToken, TokenInfo, TokenRequest, TokenScope

# Use the database clock, so that all API hosts agree.
_EXPIRED = sa.func.coalesce(tokens.c.expires_at <= sa.func.now(), False)
_BY_HASH = sa.select(tokens.c.hub_id, tokens.c.scope, _EXPIRED).where(tokens.c.sha256 == sa.bindparam("sha256"))


@dataclass(frozen=True)
class TokenGrant:
    """The permissions of a token."""

    hub_id: int
    scope: TokenScope
    expired: bool


@dataclass(frozen=True)
class TokenSigningKey:
    """The key that signs the session cookies issued for a token."""

    id: int
    secret: str
    hub_id: int | None
    hub: str | None


def generate_secret() -> str:
    return "hs_" + secrets.token_urlsafe(32)


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def create_token(db: Database, hub_id: int, request: TokenRequest) -> NewToken:
    secret = generate_secret()
    insert = tokens.insert().values(hub_id=hub_id, sha256=_hash_token(secret), **request.model_dump())
    with db.transaction() as connection:
        hubs.lock_hub(connection, hub_id, exclusive=False)  # the hub may be deleted concurrently
        return NewToken(**connection.execute(insert.returning(tokens)).one()._asdict(), token=secret)


def find_grant(connection: sa.Connection, token: str) -> TokenGrant | None:
    row = connection.execute(_BY_HASH, {"sha256": _hash_token(token)}).first()
    return TokenGrant(*row) if row else None


def list_signing_keys(connection: sa.Connection, ids: Sequence[int] = (), token: str = "") -> list[TokenSigningKey]:
    """List the signing keys of the unexpired tokens that match `ids` or `token`."""
    query = sa.select(tokens.c.id, tokens.c.sha256, tokens.c.hub_id, hub_table.c.name).join(hub_table).where(~_EXPIRED)
    query = query.where(tokens.c.id.in_(ids) | (tokens.c.sha256 == _hash_token(token)))
    return [TokenSigningKey(*row) for row in connection.execute(query)]


def list_tokens(db: Database, hub_id: int) -> list[TokenInfo]:
    with db.connect() as connection:
        rows = connection.execute(sa.select(tokens).where(tokens.c.hub_id == hub_id).order_by(tokens.c.id))
        return [TokenInfo(**row._asdict()) for row in rows]


def revoke_token(db: Database, hub_id: int, token_id: int) -> None:
    with db.connect() as connection:
        if not connection.execute(tokens.delete().where(tokens.c.hub_id == hub_id, tokens.c.id == token_id)).rowcount:
            raise NotFoundError(f"the hub has no token {token_id}")
