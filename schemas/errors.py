"""The error hierarchy of the engine, the API and the CLI, serializable as RFC 9457 problem documents."""

from collections.abc import Iterable, Sequence
from http import HTTPStatus

from pydantic import BaseModel, Field, ValidationError

from hubscore.schemas.error_wording import describe_errors, reword_message

MAX_ISSUES = 100


class ValidationIssue(BaseModel):
    """One error or warning, with its location in the input."""

    detail: str
    file: str | None = None
    line: int | None = Field(None, description="The line of a CSV file, else the row, counted from 1.")
    column: str | None = None

    def __str__(self) -> str:
        parts = (self.file, self.line and f"line {self.line}", self.column and f"column {self.column}")
        location = ", ".join(part for part in parts if part)
        return f"{location}: {self.detail}" if location else self.detail


class ProblemDocument(BaseModel):
    type: str = "about:blank"
    title: str = Field(examples=["Unprocessable Content"])
    status: int = Field(examples=[422])
    detail: str = Field(examples=["line 2, column value: 'twelve' is not a finite number"])
    errors: list[ValidationIssue] = []


class HubscoreError(Exception):
    status = 500

    def __init__(self, detail: str, errors: Sequence[ValidationIssue] = ()) -> None:
        super().__init__(detail)
        self.detail = detail
        self.errors = list(errors[:MAX_ISSUES])

    def to_document(self) -> ProblemDocument:
        title = HTTPStatus(self.status).phrase
        return ProblemDocument(title=title, status=self.status, detail=self.detail, errors=self.errors)


class UnauthorizedError(HubscoreError):
    status = 401


class ForbiddenError(HubscoreError):
    status = 403


class NotFoundError(HubscoreError):
    status = 404


class RequestTimeoutError(HubscoreError):
    status = 408


class ConflictError(HubscoreError):
    status = 409


class GoneError(HubscoreError):
    status = 410


class PayloadTooLargeError(HubscoreError):
    status = 413


class InvalidInputError(HubscoreError, ValueError):
    status = 422

    @classmethod
    def from_issues(cls, issues: Sequence[ValidationIssue], total: int = 0) -> InvalidInputError:
        """Build an error whose detail is the first issue. `total` includes issues beyond `MAX_ISSUES`."""
        remaining = max(total, len(issues)) - 1
        return cls(f"{issues[0]} (and {remaining} more)" if remaining else str(issues[0]), issues)

    @classmethod
    def from_pydantic(cls, error: ValidationError, *prefix: str) -> InvalidInputError:
        """Convert a pydantic error. `prefix` is the path of the validated value in the request."""
        return cls.from_issues(
            [build_field_issue((*prefix, *path), text) for path, text in describe_errors(error.errors())]
        )

    @classmethod
    def from_details(cls, details: Iterable[str], file: str | None) -> InvalidInputError:
        return cls.from_issues([ValidationIssue(detail=detail, file=file) for detail in details])


class ServiceUnavailableError(HubscoreError):
    status = 503


class InsufficientStorageError(HubscoreError):
    status = 507


def build_field_issue(path: Sequence[int | str], message: str) -> ValidationIssue:
    message = reword_message(message)
    return ValidationIssue(detail=f"{'.'.join(map(str, path))}: {message}" if path else message)
