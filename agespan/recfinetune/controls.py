"""The arms of an experiment and their training sets, which differ only in their generated images.

An arm is one matcher that the report compares. The names are keys of `report.json`.
"""

import random
from collections.abc import Sequence

from agespan.common.errors import InputError
from agespan.manifests.schema import ManifestRow

ORIGINAL_ARM = "before"
"""The matcher before fine-tuning."""
TUNED_ARM = "after"
"""Trained on the real photos and all aged images."""
REAL_ONLY_ARM = "real_only"
"""Trained on the real photos alone."""
UNAGED_ARM = "unaged"
"""Trained on the real photos and generated images without a target age, at most as many as there are aged images."""
FEWER_AGED_ARM = "fewer_aged"
"""Trained on the real photos and as many aged images as `UNAGED_ARM` has unaged ones, if that is not all of them."""

CONTROL_ARMS = (REAL_ONLY_ARM, UNAGED_ARM, FEWER_AGED_ARM)
TRAINED_ARMS = (TUNED_ARM, *CONTROL_ARMS)

type TrainingSets = dict[str, list[ManifestRow]]
"""The rows on which each arm trains, by arm name."""

_MIN_TRAINING_IDENTITIES = 2


def build_training_sets(rows: Sequence[ManifestRow], *, include_controls: bool, seed: int) -> TrainingSets:
    """Return the training set of `TUNED_ARM` and, with `include_controls`, of each control that `rows` allow.

    Raise InputError if a set has too few identities, or if the controls lack aged or unaged images.
    """
    stored_rows = [row for row in rows if row.shard]
    real_rows = [row for row in stored_rows if row.kind == "real"]
    aged_rows = [row for row in stored_rows if row.is_aged]
    unaged_rows = [row for row in stored_rows if row.kind != "real" and not row.is_aged]
    training_sets = {TUNED_ARM: real_rows + aged_rows}
    if include_controls:
        training_sets |= _build_control_sets(real_rows, aged_rows, unaged_rows, seed)
    for training_rows in training_sets.values():
        check_training_identity_count(len({row.identity for row in training_rows}))
    return training_sets


def check_training_identity_count(identity_count: int) -> None:
    """Raise InputError if `identity_count` classes are too few for a classification loss."""
    if identity_count < _MIN_TRAINING_IDENTITIES:
        raise InputError(
            f"Too few identities: fine-tuning needs at least {_MIN_TRAINING_IDENTITIES} in the training split, which "
            f"has {identity_count}."
        )


def _build_control_sets(
    real_rows: list[ManifestRow], aged_rows: list[ManifestRow], unaged_rows: list[ManifestRow], seed: int
) -> TrainingSets:
    if real_rows and {row.kind for row in aged_rows} == {"edited"}:
        return {REAL_ONLY_ARM: real_rows}  # An edit without ageing is the photo itself.
    if not aged_rows or not unaged_rows:
        missing_kind = "unaged" if aged_rows else "aged"
        raise InputError(
            f"--controls measures the effect of aged images, but the training data has no {missing_kind} images."
        )
    rng = random.Random(seed)
    sample_size = min(len(aged_rows), len(unaged_rows))
    control_sets = {}
    if real_rows:
        control_sets[REAL_ONLY_ARM] = real_rows
    control_sets[UNAGED_ARM] = real_rows + rng.sample(unaged_rows, sample_size)
    if sample_size < len(aged_rows):
        control_sets[FEWER_AGED_ARM] = real_rows + rng.sample(aged_rows, sample_size)
    return control_sets
