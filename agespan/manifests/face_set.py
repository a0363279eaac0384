"""Aligned faces from any source, in the one form that training and evaluation read."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Self

from agespan.common.hashing import derive_seed
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.schema import ManifestRow


@dataclass(frozen=True)
class FaceSet:
    """Manifest rows whose images can be read without their dataset, with the private data that describes them."""

    rows: list[ManifestRow]
    """The `shard` of each row is an absolute path or URL, or None if the row has no image."""
    names_by_identity: Mapping[int, str] = field(default_factory=dict)
    extra_columns_by_key: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The additional cells of the user's photo table, by the key of a real photo."""
    skip_reasons_by_path: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Read all rows of `dataset`.

        If its real photos were removed for sharing, their rows are kept without images, since their hashes still
        identify who is in the dataset.
        """
        has_real_photos = dataset.has_real_photos
        rows = []
        for row in dataset.read_rows():
            if row.kind == "real" and not has_real_photos:
                rows.append(replace(row, shard=None, role="source"))
            elif row.shard:
                rows.append(replace(row, shard=str(dataset.root / row.shard)))
            else:
                rows.append(row)
        store = BuildStateStore(dataset)
        return cls(rows, store.read_identity_names(), store.read_extra_columns())

    @property
    def identities(self) -> list[int]:
        """The identity numbers that have a row, in ascending order."""
        return sorted({row.identity for row in self.rows})

    def get_identity_name(self, identity: int) -> str:
        """Return the name of `identity`, or a label with its number if the name is unknown."""
        return self.names_by_identity.get(identity, f"person {identity}")

    def filter_rows(self, predicate: Callable[[ManifestRow], object]) -> Self:
        """Return a copy with only the rows for which `predicate` is true."""
        return replace(self, rows=[row for row in self.rows if predicate(row)])

    def select_split(self, split: str) -> Self:
        return self.filter_rows(lambda row: row.split == split)

    def subsample_identities(self, max_row_count: int) -> Self:
        """Keep whole identities, in a fixed pseudorandom order, while they total at most `max_row_count` rows."""
        row_counts = Counter(row.identity for row in self.rows)
        identities = sorted(row_counts, key=derive_seed)
        cumulative_counts = accumulate(row_counts[identity] for identity in identities)
        selected_identities = {
            identity for identity, count in zip(identities, cumulative_counts, strict=True) if count <= max_row_count
        }
        return self.filter_rows(lambda row: row.identity in selected_identities)

    def merge_with(self, other: FaceSet, matched_identities: Mapping[int, int]) -> Self:
        """Return a copy with the rows of `other` appended, under a key prefix that keeps all keys unique.

        `matched_identities` maps identities of `other` to identities of this set. The rest get unused numbers.
        """
        identity_offset = max([*self.identities, *self.names_by_identity], default=-1) + 1
        new_identities = {
            identity: matched_identities.get(identity, identity_offset + identity) for identity in other.identities
        }
        key_prefix = f"{len(self.rows)}+"  # `ManifestRow.stored_key` removes it.
        new_rows = [replace(row, key=key_prefix + row.key, identity=new_identities[row.identity]) for row in other.rows]
        new_names = {new_identities[identity]: other.get_identity_name(identity) for identity in other.identities}
        return replace(self, rows=self.rows + new_rows, names_by_identity={**new_names, **self.names_by_identity})

    def get_column_values(self, column: str, rows: Iterable[ManifestRow]) -> list[str]:
        """Return the value of the extra `column` for each of `rows`.

        A row without a value, such as a generated image, gets the one on which its identity's photos agree, or "".
        """
        values_by_key = {}
        values_by_identity = defaultdict[int, set[str]](set)
        for row in self.rows:
            value = self.extra_columns_by_key.get(row.key, {}).get(column)
            if row.kind == "real" and value:
                values_by_key[row.key] = value
                values_by_identity[row.identity].add(value)
        agreed_values = {identity: values.pop() for identity, values in values_by_identity.items() if len(values) == 1}
        return [values_by_key.get(row.key) or agreed_values.get(row.identity, "") for row in rows]
