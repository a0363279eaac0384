"""The schemas of `manifest.parquet` and `dataset.json`. Field names and their order are part of the stored format."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import pyarrow as pa
from pydantic import BaseModel

from agespan.common.hashing import compute_fingerprint
from agespan.manifests.age_groups import RECONSTRUCTION, AgeTarget

FORMAT_VERSION = 2
"""Raise it when the last release cannot read or safely change what a build writes. Earlier versions stay readable."""

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
Role = Literal["source", "gallery", "sample", "probe"]
Sex = Literal["female", "male"]
SEXES: tuple[Sex, ...] = get_args(Sex)
PHOTO_COPY_REASON = "copy of a photo"
SEX_COLUMNS = ("measured_sex", "sex_confidence")
"""Only a dataset with a sex model stores these, so that the files and hashes of any other do not depend on them."""


def get_key_prefix(identity: int) -> str:
    """Return the prefix of every sample key of `identity`."""
    return f"{identity:06d}_"


@dataclass(frozen=True)
class ManifestRow:
    """One image, or one rejected sample. docs/dataset.md describes the columns."""

    key: str
    identity: int
    split: Split
    kind: Literal["real", "synthetic", "edited"]
    role: Role
    group: str | None = None
    target_age: float | None = None
    exact_age: bool = False
    labelled_age: float | None = None
    measured_age: float | None = None
    similarity: float | None = None
    turn: float | None = None
    quality: float | None = None
    resemblance: float | None = None
    reason: str | None = None
    failed_gate: str | None = None
    shard: str | None = None
    sha256: str | None = None
    portrait_sha256: str | None = None
    prompt: str | None = None
    steering: float | None = None
    seed: int | None = None
    personalize_seed: int | None = None
    source: str | None = None
    lpips: float | None = None
    measured_sex: Sex | None = None
    sex_confidence: float | None = None

    @property
    def target(self) -> AgeTarget:
        """The age that was requested for this generated image."""
        if self.exact_age:
            return AgeTarget.from_age(int(self.target_age or 0))
        return AgeTarget(self.group or RECONSTRUCTION)

    @property
    def sample_index(self) -> int:
        """The index of this image among its identity's images for the same target, with which `key` ends."""
        return int(self.key.rpartition("_")[2])

    @property
    def is_aged(self) -> bool:
        """Whether this is a generated image with a changed age. An unchanged edit counts as a reconstruction."""
        return self.kind != "real" and self.group != RECONSTRUCTION and not self.is_unchanged

    @property
    def is_unchanged(self) -> bool:
        """Whether this is an edit that nearly copies its source photo, as an edit to the source's age does."""
        return self.kind == "edited" and self.reason == PHOTO_COPY_REASON

    @property
    def is_in_age_statistics(self) -> bool:
        """Whether this is an accepted image or an unchanged edit. Omitting the latter would understate age errors."""
        return not self.reason or self.is_unchanged

    @property
    def age(self) -> float | None:
        """`labelled_age` if there is one, and otherwise `measured_age`."""
        return self.measured_age if self.labelled_age is None else self.labelled_age

    @property
    def stored_key(self) -> str:
        """The key in the row's shard: `key` without the prefix, ending in `+`, that `FaceSet.merge_with` adds."""
        return self.key.rpartition("+")[2]

    @property
    def age_error(self) -> float | None:
        """The absolute difference of `measured_age` and `target_age` in years, or None if either is missing."""
        if self.measured_age is None or not self.target_age:
            return None
        return abs(self.measured_age - self.target_age)

    @property
    def passed(self) -> bool:
        """Whether the image passed every gate. A probe that fails a gate is stored, but has not passed."""
        return not (self.reason or self.failed_gate)

    def has_same_source_photo(self, other: ManifestRow) -> bool:
        """Return whether both rows are the same photo or edits of it. Such a pair matches trivially."""
        return (self.source or self.key) == (other.source or other.key)


_NON_STRING_COLUMN_TYPES = {
    "exact_age": pa.bool_(),
    **dict.fromkeys(("identity", "seed", "personalize_seed"), pa.int64()),
    **dict.fromkeys(("target_age", "labelled_age", "measured_age"), pa.float64()),
    **dict.fromkeys(("similarity", "turn", "quality", "resemblance", "steering", "lpips"), pa.float64()),
    "sex_confidence": pa.float64(),
}
MANIFEST_SCHEMA = pa.schema(
    (column, _NON_STRING_COLUMN_TYPES.get(column, pa.string())) for column in ManifestRow.__annotations__
)


def select_manifest_schema(stored_columns: Iterable[str]) -> pa.Schema:
    """Return `MANIFEST_SCHEMA` without those of `SEX_COLUMNS` that are not in `stored_columns`."""
    absent_columns = set(SEX_COLUMNS).difference(stored_columns)
    return pa.schema(field for field in MANIFEST_SCHEMA if field.name not in absent_columns)


def to_stored_record(values_by_column: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's values as they are stored and hashed, which is without any null in `SEX_COLUMNS`."""
    record = dict(values_by_column)
    for column in SEX_COLUMNS:
        if record.get(column) is None:
            record.pop(column, None)
    return record


class ModelInfo(BaseModel):
    """The provenance of a model that a build used."""

    source: str
    sha256: str
    terms: str
    """The licence terms."""


class ShardInfo(BaseModel):
    """The size, hash and sample count of a shard file."""

    bytes: int
    sha256: str
    samples: int


class DatasetInfo(BaseModel):
    """The content of `dataset.json`."""

    format_version: int = FORMAT_VERSION
    complete: bool = False
    """False until a build has finished."""
    drawn: bool = False
    """Whether the source images are demo data."""
    terms: str | None = None
    """The licence terms of the source photos, if their layout identifies a known collection."""
    recipe: dict[str, Any]
    earlier_recipes: list[dict[str, Any]] = []
    """For each extension of the dataset, oldest first: the quotas and targets of `recipe` before it, by dotted key."""
    models: dict[str, ModelInfo]
    """By model role."""
    identities: dict[Split, list[int]] = {}
    manifest_sha256: str | None = None
    shards: dict[str, ShardInfo] = {}
    """By path relative to the dataset's root."""
    seal: str | None = None
    """A hash of `manifest_sha256` and `shards`, computed when the manifest and the shards were known to agree."""
    measures: dict[str, Any] = {}
    """Image metrics of the whole dataset."""

    @property
    def has_valid_seal(self) -> bool:
        """Whether `manifest_sha256` and `shards` are unchanged since `with_seal` was called."""
        return self.seal == self._compute_seal()

    def with_seal(self) -> Self:
        """Return a copy whose `seal` asserts that the manifest and the shards agree."""
        return self.model_copy(update={"seal": self._compute_seal()})

    def _compute_seal(self) -> str:
        return compute_fingerprint(self.model_dump(include={"manifest_sha256", "shards"}))
