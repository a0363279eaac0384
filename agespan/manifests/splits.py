"""Assign identities to splits, and select the photos that are held out as each identity's gallery."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from agespan.common.errors import InputError
from agespan.common.grouping import group_by
from agespan.common.hashing import derive_seed
from agespan.common.settings import Settings
from agespan.manifests.age_groups import get_age_group
from agespan.manifests.schema import Split

UnitFraction = Annotated[float, Field(ge=0, le=1)]

_FRACTION_TOLERANCE = 1e-9
_MIN_SPLIT_SIZE = 2
"""Error rates need two identities, and so does training a classifier."""


class SplitSettings(Settings):
    """The recipe's `split` section. `validation` and `test` are fractions of the identities."""

    validation: UnitFraction = 0.15
    test: UnitFraction = 0.25
    gallery: PositiveInt = 3
    protocol: Literal["spread", "largest_group"] = "spread"

    @model_validator(mode="after")
    def _check_fraction_sum(self) -> Self:
        if self.validation + self.test > 1 + _FRACTION_TOLERANCE:
            raise ValueError("validation and test add up to more than 1")
        return self

    @property
    def has_training_split(self) -> bool:
        return self.validation + self.test < 1 - _FRACTION_TOLERANCE

    def compute_gallery_size(self, split: Split, photo_count: int) -> int:
        """Return how many of an identity's `photo_count` photos are held out: about half, and at most `gallery`.

        Real-to-real (Ori-Ori) pairs need two gallery photos, and the generator needs at least one other photo.
        """
        if split == "train":
            return 0
        return min(self.gallery, (photo_count + 1) // 2, photo_count - 1)

    def select_gallery_indices(self, split: Split, ages: Sequence[float | None]) -> list[int]:
        """Return the indices of an identity's gallery photos.

        `ages` has the labelled age of each photo, or None. The photos must be in random order, since the first ones are
        selected if there are too few distinct ages.
        """
        labelled_ages = {index: age for index, age in enumerate(ages) if age is not None}
        indices_by_age = sorted(labelled_ages, key=labelled_ages.__getitem__)
        indices_by_group = group_by(indices_by_age, lambda index: get_age_group(labelled_ages[index]))
        if self.protocol == "largest_group" and len(indices_by_group) > 1:
            source_indices = max(indices_by_group.values(), key=len)
            return [index for index in range(len(ages)) if index not in source_indices]

        gallery_size = self.compute_gallery_size(split, len(ages))
        if gallery_size < 2 or len(set(labelled_ages.values())) < gallery_size:
            return list(range(gallery_size))
        # Evenly spaced ranks from the youngest to the oldest give the widest age gaps between real photos.
        last_rank = len(indices_by_age) - 1
        ranks = [round(step * last_rank / (gallery_size - 1)) for step in range(gallery_size)]
        return sorted(indices_by_age[rank] for rank in ranks)


@dataclass(frozen=True)
class IdentityEntry:
    """A row of `private/identities.parquet`."""

    identity: int
    name: str
    split: Split
    twin: int | None = None
    """The number of another identity that appears to be a duplicate of this one."""


def assign_splits(
    photo_counts: dict[str, int],
    settings: SplitSettings,
    seed: int,
    stored_entries: list[IdentityEntry],
    duplicate_pairs: Sequence[tuple[str, str]] = (),
    *,
    training_names: Iterable[str] = (),
    placeholders: Sequence[IdentityEntry] = (),
    requested_splits: Mapping[str, Split] | None = None,
) -> list[IdentityEntry]:
    """Return `stored_entries` unchanged, followed by an entry for each new name in `photo_counts`.

    The first of these rules that applies determines the split of a new name:

    1. Names linked by `duplicate_pairs` share a split.
    2. `requested_splits`, from a photo table, has the name.
    3. A name in `training_names` is assigned to train.
    4. The name fills the splits up to the fractions in `settings`, in an order that depends on `seed`.

    `placeholders` are removed identities. Their numbers are not reused, and they count towards the minimum split sizes,
    so that a removal causes no error. Raise InputError if the rules conflict or the splits are too small.
    """
    requested_splits = {name: split for name, split in (requested_splits or {}).items() if name in photo_counts}
    is_fully_requested = bool(requested_splits) and len(requested_splits) == len(photo_counts)
    stored_splits = {entry.name: entry.split for entry in stored_entries}
    splits: dict[str, Split] = dict.fromkeys(training_names, "train")
    _check_requested_splits(requested_splits, splits | stored_splits)

    if is_fully_requested:
        remaining_counts = Counter[Split]()
    else:
        remaining_counts = _compute_holdout_sizes(len(photo_counts) + len(placeholders), settings)
    splits |= requested_splits
    splits |= _assign_duplicate_splits(duplicate_pairs, stored_splits | requested_splits, settings)

    new_names = photo_counts.keys() - stored_splits.keys()
    remaining_counts.subtract(entry.split for entry in stored_entries)
    remaining_counts.subtract(splits[name] for name in new_names & splits.keys())
    for name in sort_by_holdout_priority(new_names - splits.keys(), seed):
        unfilled_splits = [split for split, count in remaining_counts.items() if count > 0]
        can_be_held_out = photo_counts[name] > 1
        splits[name] = unfilled_splits[0] if unfilled_splits and can_be_held_out else "train"
        remaining_counts[splits[name]] -= 1

    first_identity = max((entry.identity for entry in chain(stored_entries, placeholders)), default=-1) + 1
    new_identities = _assign_identity_numbers(new_names, first_identity, seed)
    identities = {entry.name: entry.identity for entry in stored_entries} | new_identities
    duplicate_names = {second: first for first, second in duplicate_pairs} | dict(duplicate_pairs)
    entries = list(stored_entries)
    for name, identity in new_identities.items():
        duplicate_identity = identities[duplicate_names[name]] if name in duplicate_names else None
        entries.append(IdentityEntry(identity, name, splits[name], duplicate_identity))

    _check_test_split_size([*entries, *placeholders], settings, is_fully_requested)
    return entries


def sort_by_holdout_priority(names: Iterable[str], seed: int) -> list[str]:
    """Return `names` in the pseudorandom order in which they fill the test split and then the validation split."""
    return sorted(names, key=lambda name: derive_seed(seed, "split", name))


def _assign_identity_numbers(names: Iterable[str], first_identity: int, seed: int) -> dict[str, int]:
    """Number `names` from `first_identity` in a pseudorandom order, so that a number reveals neither name nor split."""
    shuffled_names = sorted(names, key=lambda name: derive_seed(seed, "number", name))
    return {name: identity for identity, name in enumerate(shuffled_names, first_identity)}


def _compute_holdout_sizes(identity_count: int, settings: SplitSettings) -> Counter[Split]:
    """Return the sizes of the test and validation splits, in the order in which they are filled.

    The minimum sizes of the test and training splits take precedence over validation. Raise InputError if
    `identity_count` is below their sum.
    """
    min_test_count = _MIN_SPLIT_SIZE if settings.test else 0
    min_validation_count = _MIN_SPLIT_SIZE if settings.validation else 0
    if not settings.has_training_split:
        min_train_count = 0
    elif settings.test:
        min_train_count = _MIN_SPLIT_SIZE
    else:
        min_train_count = 1
    if identity_count < min_test_count + min_train_count:
        raise InputError(
            f"Too few identities: there are {identity_count} with usable photos, and these splits need "
            f"{min_test_count + min_train_count}. Add identities, or build without a test split: --set split.test=0."
        )

    max_holdout_count = identity_count - min_train_count
    test_count = max(round(settings.test * identity_count), min_test_count)
    test_count = min(test_count, max_holdout_count)
    validation_count = max(round(settings.validation * identity_count), min_validation_count)
    validation_count = min(validation_count, max_holdout_count - test_count)
    if validation_count < _MIN_SPLIT_SIZE:
        validation_count = 0
    return Counter({"test": test_count, "validation": validation_count})


def _assign_duplicate_splits(
    duplicate_pairs: Sequence[tuple[str, str]], fixed_splits: Mapping[str, Split], settings: SplitSettings
) -> dict[str, Split]:
    """Return a split for each name in `duplicate_pairs`, the same for all names that are linked transitively.

    Linked names get the split that one of them has in `fixed_splits`. Otherwise they are assigned to train if there is
    a training split, since in a held-out split they would count as each other's impostors. Raise InputError if linked
    names have different fixed splits.
    """
    default_split = _get_first_enabled_split(settings)
    splits: dict[str, Split] = {}
    for linked_names in _find_connected_components(duplicate_pairs):
        fixed_names = sorted(linked_names & fixed_splits.keys())
        names_by_split = {fixed_splits[name]: name for name in fixed_names}
        if len(names_by_split) > 1:
            raise _make_split_conflict_error(names_by_split.values(), linked_names - fixed_splits.keys())
        split = fixed_splits[fixed_names[0]] if fixed_names else default_split
        splits |= dict.fromkeys(linked_names, split)
    return splits


def _get_first_enabled_split(settings: SplitSettings) -> Split:
    """Return the first of train, test and validation whose fraction is above 0."""
    if settings.has_training_split:
        return "train"
    return "test" if settings.test else "validation"


def _find_connected_components(pairs: Sequence[tuple[str, str]]) -> list[set[str]]:
    """Return the sets of names that `pairs` links transitively, in order of first appearance."""
    if not pairs:
        return []
    from scipy.cluster.hierarchy import DisjointSet  # Imported lazily: it is slow, and rarely needed.

    components = DisjointSet(chain.from_iterable(pairs))
    for first_name, second_name in pairs:
        components.merge(first_name, second_name)
    return components.subsets()


def _make_split_conflict_error(conflicting_names: Iterable[str], new_names: set[str]) -> InputError:
    """Describe duplicates in different splits. `new_names` are those of their duplicates that have no split yet."""
    subject = f"'{min(new_names)}' seems to be the same identity as" if new_names else "One identity seems to be"
    quoted_names = " and ".join(repr(name) for name in conflicting_names)
    return InputError(
        f"{subject} both {quoted_names}, who are in different splits. Correct their photos' labels, or remove them."
    )


def _check_requested_splits(requested_splits: Mapping[str, Split], stored_splits: Mapping[str, Split]) -> None:
    """Raise InputError if a name has different splits in the two mappings."""
    for name, split in requested_splits.items():
        if stored_splits.get(name, split) != split:
            raise InputError(
                f"The table's split column puts '{name}' in {split}, but the dataset has them in "
                f"{stored_splits[name]}, and a split never changes. Correct or remove the column, or choose "
                "another --out."
            )


def _check_test_split_size(entries: Iterable[IdentityEntry], settings: SplitSettings, is_fully_requested: bool) -> None:
    """Raise InputError if the test split is too small. A table that assigns every split may leave it empty."""
    test_count = sum(entry.split == "test" for entry in entries)
    if is_fully_requested:
        if test_count == 1:
            raise InputError("The table's split column has one test identity with usable photos. Error rates need two.")
    elif settings.test and test_count < _MIN_SPLIT_SIZE:
        raise InputError(
            "Too few photos: the test split needs two identities with at least two usable photos each, one to train "
            "the generator and one to hold out. Add photos, or build without a test split: --set split.test=0."
        )
