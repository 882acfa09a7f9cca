"""The stored record of each round's ensemble: its method, its members, and how well they reproduce it."""

from typing import Any, NamedTuple, TypedDict

from hubscore.schemas.options import EnsembleMethod, OutputType

type FitKey = tuple[str | None, OutputType]  # target and output type


class RoundFit(NamedTuple):
    """The ensemble of one round, target and output type. Stored as a JSON array."""

    target: str | None
    output_type: OutputType
    methods: list[EnsembleMethod]  # those that explain the published values equally well; empty if none does
    value_count: int  # published values; 0 if the hub published none
    match_count: int  # those that the members reproduce
    added: list[str]  # members that are not designated
    removed: list[str]  # designated models that submitted, but are not members

    @property
    def key(self) -> FitKey:
        return self.target, self.output_type

    @property
    def overrides(self) -> dict[str, bool]:
        """Whether each model that departs from its designation is a member."""
        return dict.fromkeys(self.added, True) | dict.fromkeys(self.removed, False)


class StoredRound(TypedDict):
    digest: str  # of the inputs, so that an unchanged round is not derived again
    fits: list[list[Any]]  # rows of `RoundFit`, by target and then in the order of `OutputType`
