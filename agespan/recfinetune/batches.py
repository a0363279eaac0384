"""Sample and augment a matcher's training batches.

A batch depends only on the seed and the step, so neither the worker count nor an interruption changes it.
"""

from typing import NamedTuple

import albumentations as A
import numpy as np
import torch
from torch import Tensor

from agespan.config.finetune import FinetuneSettings
from agespan.manifests.images import Pixels
from agespan.manifests.shard_index import Indices, ShardIndex

_SEED_LIMIT = 2**31
_YEARS_PER_DECADE = 10
# OpenCV's constants.
_BORDER_REPLICATE = 1
_INTER_CUBIC = 2
_INTER_AREA = 3


class MatcherBatch(NamedTuple):
    """One rank's slice of a batch."""

    images: Tensor
    """N × 112 × 112 × 3 RGB bytes."""
    labels: Tensor
    sampled_classes: Tensor
    """The classes that the head trains in this step, in ascending order. They are the same on every rank."""


class MatcherBatchDataset(torch.utils.data.Dataset[MatcherBatch]):
    """Maps a step number to the `rank_slice` of that step's batch."""

    def __init__(self, faces: ShardIndex, settings: FinetuneSettings, seed: int, rank_slice: slice) -> None:
        self._faces = faces
        self._settings = settings
        self._seed = seed
        self._rank_slice = rank_slice
        self._real_indices = np.flatnonzero(faces.is_real)
        self._generated_indices = np.flatnonzero(~faces.is_real)
        if not len(self._real_indices):
            self._real_fraction = 0.0
        elif not len(self._generated_indices):
            self._real_fraction = 1.0
        else:
            self._real_fraction = settings.real_share
        self._augmentation = _create_augmentation(flip_only=not settings.augment)

    def __getitem__(self, step: int) -> MatcherBatch:
        # Every rank makes the random draws of the whole batch, and reads only its slice.
        rng = np.random.default_rng([self._seed, step])
        face_indices = self.sample_face_indices(rng)
        augmentation_seeds = rng.integers(_SEED_LIMIT, size=len(face_indices))
        labels = self._faces.labels[face_indices]
        classes = self._sample_classes(labels, rng)

        images = self._faces.read_images(face_indices[self._rank_slice])
        augmented_images = [
            self._augment_image(image, seed)
            for image, seed in zip(images, augmentation_seeds[self._rank_slice], strict=True)
        ]
        return MatcherBatch(
            images=torch.from_numpy(np.stack(augmented_images)),
            labels=torch.from_numpy(labels[self._rank_slice].copy()),
            sampled_classes=torch.from_numpy(classes),
        )

    def sample_face_indices(self, rng: np.random.Generator) -> Indices:
        """Return the indices of one whole batch, as consecutive pairs that normally show one identity.

        Each face is a real photo with probability `finetune.real_share`.
        """
        batch_size = self._settings.batch
        pair_count = (batch_size + 1) // 2
        is_real = rng.random((pair_count, 2)) < self._real_fraction
        indices = []
        for first_is_real, second_is_real in is_real.tolist():
            first_index = rng.choice(self._get_indices_of_kind(first_is_real))
            second_index = self._sample_second_index(first_index, second_is_real, rng)
            indices += [first_index, second_index]
        return np.array(indices[:batch_size])

    def _sample_second_index(self, first_index: int, is_real: bool, rng: np.random.Generator) -> int:
        """Sample another face of the same identity, with a weight that grows with its age gap from the first.

        If the identity has no other face of the kind that `is_real` selects, sample one of any identity.
        """
        faces = self._faces
        identity_indices = faces.get_identity_indices(faces.labels[first_index])
        is_candidate = (identity_indices != first_index) & (faces.is_real[identity_indices] == is_real)
        candidates = identity_indices[is_candidate]
        if not len(candidates):
            candidates = rng.choice(self._get_indices_of_kind(is_real), 1)
        age_gaps = np.abs(faces.ages[candidates] - faces.ages[first_index])
        known_age_gaps = np.nan_to_num(age_gaps).astype(float)
        weights = 1 + self._settings.age_gaps * known_age_gaps / _YEARS_PER_DECADE
        return rng.choice(candidates, p=weights / weights.sum())

    def _get_indices_of_kind(self, is_real: bool) -> Indices:
        return self._real_indices if is_real else self._generated_indices

    def _sample_classes(self, labels: Indices, rng: np.random.Generator) -> Indices:
        """Return the sorted union of `labels` and up to `finetune.classes` random classes."""
        class_count = self._faces.identity_count
        sample_size = min(self._settings.classes, class_count)
        return np.union1d(labels, rng.choice(class_count, sample_size, replace=False))

    def _augment_image(self, image: Pixels, seed: int) -> Pixels:
        self._augmentation.set_random_seed(int(seed))
        return self._augmentation(image=image)["image"]


def _create_augmentation(*, flip_only: bool) -> A.Compose:
    """Return a random flip and, unless `flip_only`, the camera differences between photos taken years apart."""
    if flip_only:
        return A.Compose([A.HorizontalFlip()])
    interpolations = {"downscale": _INTER_AREA, "upscale": _INTER_CUBIC}
    transforms = [
        A.HorizontalFlip(),
        A.Affine(
            scale=(0.95, 1.05), translate_percent=(-0.03, 0.03), rotate=(-4, 4), border_mode=_BORDER_REPLICATE, p=0.3
        ),
        A.ColorJitter(brightness=(0.75, 1.25), contrast=(0.75, 1.25), saturation=(0.7, 1.3), hue=(-0.02, 0.02), p=0.3),
        A.ToGray(p=0.1),
        A.Downscale(scale_range=(0.35, 0.8), interpolation_pair=interpolations, p=0.15),
    ]
    return A.Compose(transforms)
