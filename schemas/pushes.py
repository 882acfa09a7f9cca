"""Request and response bodies of a push: a snapshot of a checkout that the service applies as one revision."""

from typing import Annotated, Literal

from pydantic import AwareDatetime, Base64Bytes, BaseModel, Field, StrictBool, StringConstraints

from hubscore.schemas.base import StrictModel, Text
from hubscore.schemas.hubs import HubUpdate, ObservationSource, RejectedFile

MAX_ANCESTORS, MAX_FILES, MAX_REFUSALS = 1000, 200_000, 10_000
MAX_BATCH_BYTES = 2**25  # of the files of one request that are sent compressed
DIGEST_PATTERN = r"^[0-9a-f]{40,64}$"
HexDigest = Annotated[str, StringConstraints(pattern=DIGEST_PATTERN)]
WithdrawalPolicy = Literal["auto", "prune", "keep"]


class Commit(StrictModel):
    """The git commit of a checkout."""

    id: HexDigest
    time: AwareDatetime = Field(description="The committer date.")
    ancestors: list[HexDigest] = Field([], max_length=MAX_ANCESTORS, description="The most recent ones.")

    def is_older_than(self, other: Commit) -> bool:
        """Compare by ancestry, or by time where neither checkout has the other's commit, as in shallow clones."""
        if self.id == other.id or other.id in self.ancestors:
            return False
        return self.id in other.ancestors or self.time < other.time


class ManifestFile(StrictModel):
    path: Text = Field(description="Relative to the checkout, with forward slashes.")
    sha256: HexDigest


class InlineFile(StrictModel):
    path: Text
    content: Base64Bytes


class PushManifest(StrictModel):
    """A checkout's settings and the hashes of its data files."""

    settings: HubUpdate = Field(HubUpdate(), description="Only tasks, target_data and models are used.")
    repository: Text | None = Field(None, description="The repository that admin.json names.")
    commit: Commit | None = None
    submissions: list[ManifestFile] = Field([], max_length=MAX_FILES)
    observations: dict[ObservationSource, ManifestFile] = Field({})
    location_tables: list[InlineFile] = Field([], max_length=10, description="The first with location names is used.")
    unread: list[Text] = Field([], max_length=MAX_FILES, description="Paths of files that exist but cannot be sent.")
    refusals: list[RejectedFile] = Field([], max_length=MAX_REFUSALS, description="Files that the client refused.")
    mode: Literal["replace", "merge"] = "replace"
    withdraw: WithdrawalPolicy = "auto"
    force: StrictBool = False

    @property
    def unsent_paths(self) -> list[str]:
        """The files that exist but have no usable content. What the hub stored of them stays."""
        return [*self.unread, *(file.path for file in self.refusals)]


class ChangeCounts(BaseModel):
    added: int = 0
    changed: int = 0
    removed: int = 0


class PushReport(BaseModel):
    """What an applied push changed."""

    revision: int
    n_stored: int = Field(0, description="Submission files whose forecasts the hub now has.")
    forecasts: ChangeCounts = Field(default_factory=ChangeCounts)
    observations: dict[ObservationSource, ChangeCounts] = Field({}, description="For each source that was read.")
    withdrawn: list[str] = Field([], description="Submissions, as <round>-<model>, whose files were deleted.")
    retained: list[str] = Field([], description="Submissions that stay although the checkout has no file for them.")
    warnings: list[str] = []
    new_refusals: list[RejectedFile] = []
    known_refusals: list[RejectedFile] = Field([], description="Those that an earlier push reported.")
    failure: str | None = Field(None, description="Set if none of the checkout's data could be stored.")


class MissingFiles(BaseModel):
    """The files to upload before the manifest is posted again."""

    push_id: str
    submissions: list[str] = Field(description="Paths, as in the manifest.")
    observations: list[ObservationSource]
    history_commits: dict[ObservationSource, str] = Field({}, description="The last commit of each stored history.")
    max_body_bytes: int


class PushResponse(BaseModel):
    """Exactly one field is set."""

    missing: MissingFiles | None = None
    report: PushReport | None = None
    newer_commit: str | None = Field(None, description="The last pushed commit, if the manifest's is older.")
