"""Sample the cross-age verification pairs of a `.bin` export."""

import random
from itertools import batched, chain, combinations, product
from typing import NamedTuple

from agespan.common.errors import InputError
from agespan.common.grouping import group_by
from agespan.manifests.schema import ManifestRow

# As in LFW. A fold has as many impostor pairs as genuine pairs.
_FOLD_COUNT = 10
_MAX_GENUINE_PAIRS_PER_FOLD = 300
_OVERSAMPLING_FACTOR = 2
_MAX_IMPOSTOR_CANDIDATES = 200


class RowPair(NamedTuple):
    """Two images to compare."""

    reference: ManifestRow
    probe: ManifestRow

    @property
    def is_genuine(self) -> bool:
        return self.reference.identity == self.probe.identity


def sample_verification_pairs(rows: list[ManifestRow], seed: int, *, include_real: bool) -> list[RowPair]:
    """Return ten consecutive folds of pairs of `rows`, each with genuine pairs and then as many impostor pairs.

    Every probe is a generated image. Every reference is a gallery photo if `include_real`, and otherwise generated too.
    Raise InputError if there are too few genuine pairs.
    """
    rng = random.Random(seed)
    probes = [row for row in rows if row.kind != "real"]
    references = [row for row in rows if row.role == "gallery"] if include_real else probes
    candidate_pairs = _sample_genuine_candidates(references, probes, rng, include_real)
    pairs_per_fold = min(len(candidate_pairs) // _FOLD_COUNT, _MAX_GENUINE_PAIRS_PER_FOLD)
    identity_count = len({pair.reference.identity for pair in candidate_pairs})
    if pairs_per_fold == 0 or identity_count < 2:
        raise InputError(
            f"A verification set needs {_FOLD_COUNT} cross-age pairs, of two identities or more, and there are "
            f"{len(candidate_pairs)}."
        )

    genuine_pairs = rng.sample(candidate_pairs, pairs_per_fold * _FOLD_COUNT)
    # Sorted by identity, few identities are both in a fold and in the folds from which its threshold is selected.
    genuine_pairs.sort(key=lambda pair: pair.reference.identity)
    probes_by_age_group = group_by(probes, lambda row: row.group)
    pairs: list[RowPair] = []
    for fold in batched(genuine_pairs, pairs_per_fold):
        pairs += fold
        for reference, probe in fold:
            impostor = _sample_impostor(reference.identity, probes_by_age_group[probe.group], probes, rng)
            pairs.append(RowPair(reference, impostor))
    return pairs


def _sample_genuine_candidates(
    references: list[ManifestRow], probes: list[ManifestRow], rng: random.Random, include_real: bool
) -> list[RowPair]:
    """Return genuine pairs whose images differ in age group and source photo, with the same limit for each identity."""
    probes_by_identity = group_by(probes, lambda row: row.identity)
    max_candidate_count = _OVERSAMPLING_FACTOR * _FOLD_COUNT * _MAX_GENUINE_PAIRS_PER_FOLD
    max_pairs_per_identity = max_candidate_count // max(len(probes_by_identity), 1) + 1
    candidate_pairs = []
    for identity, identity_references in group_by(references, lambda row: row.identity).items():
        identity_probes = probes_by_identity.get(identity, [])
        all_pairs = product(identity_references, identity_probes) if include_real else combinations(identity_probes, 2)
        cross_age_pairs = [
            RowPair(reference, probe)
            for reference, probe in all_pairs
            if reference.group != probe.group and not reference.has_same_source_photo(probe)
        ]
        candidate_pairs += rng.sample(cross_age_pairs, min(len(cross_age_pairs), max_pairs_per_identity))
    return candidate_pairs


def _sample_impostor(
    identity: int, same_age_probes: list[ManifestRow], all_probes: list[ManifestRow], rng: random.Random
) -> ManifestRow:
    """Return a probe of an identity other than `identity`, from `same_age_probes` if possible.

    If impostors were from other age groups, age alone would distinguish them from genuine probes.
    """
    candidates = rng.sample(same_age_probes, min(len(same_age_probes), _MAX_IMPOSTOR_CANDIDATES))
    return next(row for row in chain(candidates, all_probes) if row.identity != identity)
