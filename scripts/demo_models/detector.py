"""Train a face detector with SCRFD's outputs, for images that are padded with black and resized to 128 pixels."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from agespan.demo_data.canvas import FloatArray
from agespan.demo_data.faces import RenderedFace
from scripts.demo_models.images import MAX_AGE, MIN_AGE, Pixels, apply_random_blur, render_random_face, stack_images
from scripts.demo_models.training import create_conv_block, export_onnx, seed_generators, train_model

INPUT_SIZE = 128
STRIDE = 8
FACE_COUNT = 3000
STEP_COUNT = 2600
BATCH_SIZE = 16

ANCHOR_POSITIONS = np.mgrid[0:INPUT_SIZE:STRIDE, 0:INPUT_SIZE:STRIDE][::-1].reshape(2, -1).T
"""The (x, y) pixel position of each cell's anchor, in the order of the network's outputs."""

_CELL_OUTPUT_COUNT = 15
_SCORE_COLUMNS = slice(0, 1)
_BOX_COLUMNS = slice(1, 5)
_LANDMARK_COLUMNS = slice(5, _CELL_OUTPUT_COUNT)
_REGRESSION_RADIUS_PIXELS = 9


class Scene(NamedTuple):
    """A training image and its labels."""

    pixels: Pixels
    face_points: list[FloatArray]
    """Seven (x, y) points per face: two box corners and five landmarks."""


class Detector(nn.Module):
    """Predicts, for each cell, a logit, four distances to the box's sides and ten landmark offsets, in strides."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            create_conv_block(3, 8, stride=2),
            create_conv_block(8, 16, stride=2),
            create_conv_block(16, 32, stride=2),
            create_conv_block(32, 32),
        )
        self.context = nn.Sequential(
            create_conv_block(32, 48, stride=2),
            create_conv_block(48, 48),
            create_conv_block(48, 32),
            nn.Upsample(scale_factor=2),
        )
        self.head = nn.Sequential(create_conv_block(32, 32), nn.Conv2d(32, _CELL_OUTPUT_COUNT, 3, padding=1))

    def forward(self, images: Tensor) -> Tensor:
        fine_features = self.fine(images)
        return self.head(fine_features + self.context(fine_features))


class ScrfdAdapter(nn.Module):
    """Converts the output of `detector` to SCRFD's nine: scores, boxes and landmarks, at strides 8, 16 and 32.

    At this input size, stride 8 covers every face size, so the outputs of the other strides are always 0.
    """

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        cells = self.detector(images)
        finest_level = torch.cat([cells[:, :1].sigmoid(), cells[:, 1:]], dim=1)
        # Pooling gives the zeros a shape that follows the input size in the exported graph.
        empty_levels = [functional.max_pool2d(finest_level, factor) * 0 for factor in (2, 4)]
        level_rows = []
        for level in (finest_level, *empty_levels):
            # SCRFD has two anchors per cell. They are equal here, and non-maximum suppression keeps one.
            anchors = torch.cat([level, level], dim=1)
            level_rows.append(anchors.permute(0, 2, 3, 1).reshape(-1, _CELL_OUTPUT_COUNT))
        column_groups = (_SCORE_COLUMNS, _BOX_COLUMNS, _LANDMARK_COLUMNS)
        return tuple(rows[:, columns] for columns in column_groups for rows in level_rows)


def generate_background(size: int, rng: np.random.Generator) -> Pixels:
    """Return a square of grey or colour noise, whose resolution ranges from one flat colour to single pixels."""
    resolution = int(rng.choice([1, 3, 8, 24, size, 2 * size]))
    channel_count = rng.choice([1, 3])
    noise = rng.integers(0, 256, (resolution, resolution, channel_count), dtype=np.uint8)
    rgb_noise = np.broadcast_to(noise, (resolution, resolution, 3)).copy()
    return cv2.resize(rgb_noise, (size, size))


def compose_scene(faces: list[RenderedFace], rng: np.random.Generator) -> Scene:
    """Put one or two square tiles side by side on a black image. Each shows one of `faces`, or sometimes noise."""
    if rng.random() < 0.75:
        tile_count = 1
        tile_size = int(rng.choice([rng.integers(80, 91), rng.integers(56, 112)]))
    else:
        tile_count = 2
        tile_size = int(rng.integers(38, 60))
    row_width = tile_count * tile_size
    row_left = int(rng.integers(INPUT_SIZE - row_width + 1))
    top = int(rng.integers(INPUT_SIZE - tile_size + 1))

    pixels = np.zeros((INPUT_SIZE, INPUT_SIZE, 3), np.uint8)
    face_points = []
    for left in range(row_left, row_left + row_width, tile_size):
        if rng.random() < 0.1:
            tile = generate_background(tile_size, rng)
        else:
            face = faces[rng.integers(len(faces))]
            tile = _create_face_tile(face, tile_size, rng)
            points = np.vstack([face.box.reshape(2, 2), face.landmarks])
            face_points.append(points * tile_size / face.image.width + (left, top))
        pixels[top : top + tile_size, left : left + tile_size] = tile
    return Scene(pixels, face_points)


def _create_face_tile(face: RenderedFace, size: int, rng: np.random.Generator) -> Pixels:
    """Resize the image of `face` to `size`, with random blur and channel gains."""
    blurred_pixels = apply_random_blur(np.asarray(face.image), max_sigma=1.1, rng=rng)
    tile = cv2.resize(blurred_pixels, (size, size))
    return (tile * rng.uniform(0.85, 1.1, 3)).clip(0, 255)


def compute_cell_targets(face_points: Sequence[FloatArray]) -> FloatArray:
    """Return a row per cell: the distance in pixels to the nearest face's centre, then its 14 regression targets."""
    targets = np.zeros((len(ANCHOR_POSITIONS), _CELL_OUTPUT_COUNT))
    targets[:, 0] = INPUT_SIZE
    for points in face_points:
        box_centre = points[:2].mean(axis=0)
        distances = np.linalg.norm(ANCHOR_POSITIONS - box_centre, axis=1)
        offsets = (points - ANCHOR_POSITIONS[:, None]) / STRIDE
        offsets[:, 0] *= -1  # SCRFD predicts positive distances to the left and top sides.
        face_targets = np.column_stack([distances, offsets.reshape(len(offsets), -1)])
        is_nearest = distances < targets[:, 0]
        targets[is_nearest] = face_targets[is_nearest]
    return targets


def train_detector(output_directory: Path) -> None:
    """Train the detector, and write `detector.onnx` to `output_directory`."""
    rng = seed_generators(1)
    faces = [render_random_face(rng.uniform(MIN_AGE, MAX_AGE), rng) for _ in range(FACE_COUNT)]
    model = Detector()

    def compute_loss() -> Tensor:
        scenes = [compose_scene(faces, rng) for _ in range(BATCH_SIZE)]
        images = (stack_images([scene.pixels for scene in scenes]) - 127.5) / 128
        targets = torch.from_numpy(np.stack([compute_cell_targets(scene.face_points) for scene in scenes])).float()
        predictions = model(images).flatten(2).transpose(1, 2)
        distances = targets[..., 0]
        # Scores decrease with distance, so that non-maximum suppression keeps the cell nearest to the face's centre.
        target_scores = ((10 - distances) / 6).clamp(0, 1)
        score_loss = functional.binary_cross_entropy_with_logits(predictions[..., 0], target_scores)
        regression_errors = (predictions - targets)[distances < _REGRESSION_RADIUS_PIXELS][:, 1:]
        return 20 * score_loss + regression_errors.abs().mean()

    train_model(model, compute_loss, STEP_COUNT, learning_rate=8e-3)
    output_names = [f"{kind}_{stride}" for kind in ("score", "bbox", "kps") for stride in (8, 16, 32)]
    dynamic_axes = {2: "height", 3: "width"}
    export_onnx(ScrfdAdapter(model), output_directory / "detector.onnx", INPUT_SIZE, output_names, dynamic_axes)
