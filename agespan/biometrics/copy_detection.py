"""Measure whether a generated crop copies a source photo.

This compares edges and not embeddings, because a matcher is trained to ignore pose and expression, which are what
distinguish a new image from a copy.
"""

from collections.abc import Iterable
from itertools import product

import cv2
import numpy as np

from agespan.biometrics.embed import Embeddings, l2_normalize
from agespan.biometrics.preprocessing import FloatArray
from agespan.manifests.images import Pixels

# A signature samples a square grid in the centre of the crop. Distances are in pixels of the crop.
_GRID_SIZE = 32
_GRID_STEP = 3
_GRID_ORIGIN = 9
_SHIFTS = (-3, -1.5, 0, 1.5, 3)  # The landmarks of a copy are detected again, so its alignment differs slightly.
_FINE_SIGMA = 2
_COARSE_SIGMA = 6


def compute_edge_signatures(crops: Iterable[Pixels]) -> Embeddings:
    """Return a unit vector of each aligned crop's edges, which ignores colour, lighting and fine texture."""
    signatures = [_sample_signature(_compute_edge_map(crop)) for crop in crops]
    return np.array(signatures, np.float32).reshape(-1, _GRID_SIZE**2)


def compute_resemblance(crop: Pixels, reference_signatures: Embeddings) -> float:
    """Return the highest cosine between any of `reference_signatures` and `crop`, shifted or mirrored.

    Return −1 if there is no reference.
    """
    edge_map = _compute_edge_map(crop)
    signatures = [
        _sample_signature(view, shift_x, shift_y)
        for view in (edge_map, np.fliplr(edge_map).copy())
        for shift_x, shift_y in product(_SHIFTS, _SHIFTS)
    ]
    cosines = reference_signatures @ np.transpose(signatures)
    return float(cosines.max(initial=-1))


def _compute_edge_map(crop: Pixels) -> FloatArray:
    """Return the difference of Gaussians of `crop` in greyscale."""
    grey = crop.mean(2, dtype=np.float32)
    fine = cv2.GaussianBlur(grey, (0, 0), _FINE_SIGMA)
    coarse = cv2.GaussianBlur(grey, (0, 0), _COARSE_SIGMA)
    return np.subtract(fine, coarse, dtype=np.float32)


def _sample_signature(edge_map: FloatArray, shift_x: float = 0, shift_y: float = 0) -> Embeddings:
    """Return the values of `edge_map` on the shifted grid, as a unit vector."""
    matrix = np.array([[_GRID_STEP, 0, _GRID_ORIGIN + shift_x], [0, _GRID_STEP, _GRID_ORIGIN + shift_y]], np.float32)
    samples = cv2.warpAffine(edge_map, matrix, (_GRID_SIZE, _GRID_SIZE), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    return l2_normalize(samples.view(np.float32).ravel())
