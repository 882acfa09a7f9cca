"""Access control: the principal that a token or session cookie identifies, its permissions, and hub tokens."""

from dataclasses import dataclass
from typing import Literal

from hubscore.app.service.context import Service
from hubscore.app.service.sessions import read_sessions
from hubscore.app.store import tokens
from hubscore.app.store.hubs import StoredHub
from hubscore.app.store.jobs import JobBrief
from hubscore.schemas.errors import ForbiddenError, NotFoundError, UnauthorizedError
from hubscore.schemas.tokens import NewToken, TokenList, TokenRequest

Permission = Literal["read", "write", "admin"]


@dataclass(frozen=True)
class Principal:
    """The identity of a request, from its token or its session cookie."""

    permission: Permission | None = None  # None without a token
    hub_id: int | None = None
    session_hub_ids: frozenset[int | None] = frozenset()  # hubs that the browser is signed in to; None means all hubs

    @property
    def is_admin(self) -> bool:
        return self.permission == "admin"

    def can_read(self, hub_id: int) -> bool:
        """Return whether the principal may read the hub even if it is private."""
        return self.is_admin or hub_id == self.hub_id or not self.session_hub_ids.isdisjoint((None, hub_id))

    def authorize[T: (StoredHub, JobBrief)](self, required: Permission, resource: T | None, message: str) -> T:
        """Return `resource` (a hub or job) if access is allowed. An inaccessible private one is reported as missing."""
        if resource:
            hub_id = resource.id if isinstance(resource, StoredHub) else resource.hub_id
            is_visible = resource.public or self.can_read(hub_id)
            can_write = (self.permission, self.hub_id) == ("write", hub_id)
            if self.is_admin or (required == "read" and is_visible) or (required == "write" and can_write):
                return resource
            if self.permission and is_visible:
                raise ForbiddenError(
                    "only the admin can do this" if required == "admin" else "this needs the hub's write token"
                )
        if self.permission or (required == "read" and None in self.session_hub_ids):
            raise NotFoundError(message)
        raise UnauthorizedError("a token is required: send the header 'Authorization: Bearer TOKEN'")


def authenticate(service: Service, token: str | None, cookie: str) -> Principal:
    """Return the principal of `token`, or without a token that of the session `cookie`."""
    if token is None:
        return Principal(session_hub_ids=frozenset(session.hub_id for session in read_sessions(service, cookie)))
    if service.settings.is_admin_token(token):
        return Principal("admin")
    if not (grant := service.run_query(tokens.find_grant, token)):
        raise UnauthorizedError("the token is not valid")
    if grant.expired:
        raise UnauthorizedError("the token has expired: ask the admin for a new one")
    return Principal(grant.scope, grant.hub_id)


def create_token(service: Service, hub: StoredHub, request: TokenRequest) -> NewToken:
    return tokens.create_token(service.db, hub.id, request)


def list_tokens(service: Service, hub: StoredHub) -> TokenList:
    return TokenList(tokens=tokens.list_tokens(service.db, hub.id))


def revoke_token(service: Service, hub: StoredHub, token_id: int) -> None:
    tokens.revoke_token(service.db, hub.id, token_id)
