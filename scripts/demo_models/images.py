"""Render, align and augment the cartoon images that the demo's models are trained on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import torch
from insightface.utils.face_align import arcface_dst
from numpy.typing import NDArray
from torch import Tensor

from agespan.demo_data.canvas import FRAME_SIZE, FloatArray
from agespan.demo_data.faces import RenderedFace, compute_landmarks, render_face
from agespan.demo_data.parameters import CartoonIdentity, RenderOptions

Pixels = NDArray[Any]

LANDMARK_TEMPLATE: FloatArray = arcface_dst.astype(np.float64)
MIN_AGE = 3
MAX_AGE = 85
PORTRAIT_SIZE = 64
"""The side of the generator's images, in pixels."""

_SNAPSHOT_SIZE = 160
_FRAME_MARGIN = 8
_ALIGNMENT_AGE = 33
# The first seed integer of the training identities. `write_photos` uses 0, so the demo's identities are unseen.
_TRAINING_SEED_PREFIX = 1


def sample_identity(rng: np.random.Generator) -> CartoonIdentity:
    """Sample a training identity."""
    return CartoonIdentity.from_seed(_TRAINING_SEED_PREFIX, int(rng.integers(2**32)))


def render_random_face(age: float, rng: np.random.Generator) -> RenderedFace:
    """Render a new identity, either as a snapshot or with the size and framing of the generator's output."""
    if rng.random() < 0.5:
        return render_face(sample_identity(rng), age, RenderOptions.sample_snapshot(rng), _SNAPSHOT_SIZE)
    return render_face(sample_identity(rng), age, RenderOptions.sample_portrait(rng), PORTRAIT_SIZE)


def render_aligned_portrait(identity: CartoonIdentity, age: float, rng: np.random.Generator) -> Pixels:
    """Render a training image for the generator, with a small random alignment error.

    The alignment uses the identity's adult landmarks at every `age`, which keeps a child's head inside the frame.
    """
    adult_landmarks = compute_landmarks(identity, _ALIGNMENT_AGE)
    transform = estimate_similarity_transform(adult_landmarks, LANDMARK_TEMPLATE + _FRAME_MARGIN)
    centre = np.full(2, (FRAME_SIZE - 1) / 2)
    centre_offset = transform @ np.append(centre, 1) - centre
    shift_x, shift_y = (centre_offset + rng.normal(0, 0.25, 2)) / FRAME_SIZE
    portrait_options = RenderOptions.sample_portrait(rng)
    scale = transform[0, 0] * rng.normal(1, 0.005)
    options = replace(portrait_options, scale=scale, shift=(shift_x, shift_y))
    return np.asarray(render_face(identity, age, options, PORTRAIT_SIZE).image)


def estimate_similarity_transform(source_points: FloatArray, target_points: FloatArray) -> FloatArray:
    """Return the 2 × 3 rotation, scaling and translation that maps `source_points` closest to `target_points`."""
    # With points as complex numbers, this is the least-squares fit of target = factor * source + offset.
    source = source_points @ (1, 1j)
    target = target_points @ (1, 1j)
    centred_source = source - source.mean()
    factor = np.vdot(centred_source, target) / np.vdot(centred_source, centred_source)
    offset = target.mean() - factor * source.mean()
    return np.array([[factor.real, -factor.imag, offset.real], [factor.imag, factor.real, offset.imag]])


def apply_random_blur(pixels: Pixels, max_sigma: float, rng: np.random.Generator) -> Pixels:
    return cv2.GaussianBlur(pixels, (5, 5), rng.uniform(0.1, max_sigma))


def stack_images(images: Sequence[Pixels]) -> Tensor:
    """Stack RGB `images` into a float tensor of shape (N, 3, H, W), with values in [0, 255]."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).float()


def normalize_images(images: Tensor) -> Tensor:
    """Map values from [0, 255] to [-1, 1]."""
    return images / 127.5 - 1
