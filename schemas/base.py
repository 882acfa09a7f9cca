"""Base class and text type for request bodies."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from hubscore.schemas.errors import InvalidInputError

# Postgres cannot store NUL, and no name needs a control character.
Text = Annotated[str, StringConstraints(max_length=500, pattern=r"^[^\x00-\x1f]*$")]


class StrictModel(BaseModel):
    """A frozen model that rejects unknown fields and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidInputError.from_pydantic(error) from None
