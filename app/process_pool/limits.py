"""Resource limits of a call, and the errors that end a call early."""

from dataclasses import dataclass

from hubscore.schemas.errors import HubscoreError, InvalidInputError


@dataclass(frozen=True)
class ResourceLimits:
    """Memory and time limits. Error messages have the form "`subject` needs more than ...: `advice`"."""

    memory_bytes: int  # resident memory above the child's usage before the call
    seconds: float  # wall-clock time from when a child starts the call
    subject: str = "the request"
    advice: str = "ask for less at once"


class ResourceLimitError(InvalidInputError):
    """The call exceeded a limit and was stopped."""


class MemoryLimitError(ResourceLimitError):
    @classmethod
    def from_limits(cls, limits: ResourceLimits) -> MemoryLimitError:
        size = f"{limits.memory_bytes / 2**20:,.0f} MiB"
        return cls(f"{limits.subject} needs more than {size} of memory, which is the limit: {limits.advice}")


class TimeLimitError(ResourceLimitError):
    @classmethod
    def from_limits(cls, limits: ResourceLimits) -> TimeLimitError:
        return cls(f"{limits.subject} takes more than {limits.seconds:g} seconds, which is the limit: {limits.advice}")


class UnhandledChildError(HubscoreError):
    """The call raised an unexpected exception. The child has logged the traceback."""


class ChildExitError(HubscoreError):
    """The child exited without a response: it was killed, or native code crashed."""


class CallCancelledError(Exception):
    """The caller cancelled the call."""
