"""Request and response bodies for tokens."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field, field_validator

from hubscore.schemas.base import StrictModel, Text

TokenScope = Literal["read", "write"]


class TokenRequest(StrictModel):
    scope: TokenScope = "read"
    name: Text = Field("", description="A label, such as the owner's name.")
    expires_at: datetime | None = Field(
        None, description="The expiry time, in UTC unless it has an offset. By default, the token never expires."
    )

    @field_validator("expires_at")
    @classmethod
    def _validate_expiry(cls, expiry: datetime | None) -> datetime | None:
        if expiry is None:
            return None
        expiry = expiry if expiry.tzinfo else expiry.replace(tzinfo=UTC)
        if expiry <= datetime.now(UTC):
            raise ValueError(f"{expiry.isoformat()} has already passed")
        # A later time could exceed `datetime.max` in the database's time zone.
        if expiry >= datetime(9999, 1, 1, tzinfo=UTC):
            raise ValueError("for a token that never expires, leave this out")
        return expiry


class TokenInfo(BaseModel):
    id: int
    scope: TokenScope
    name: str
    created_at: datetime
    expires_at: datetime | None


class NewToken(TokenInfo):
    token: str = Field(description="The secret, returned only in this response.")


class TokenList(BaseModel):
    tokens: list[TokenInfo]
