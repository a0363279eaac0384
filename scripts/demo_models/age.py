"""Train an age estimator with the interface of insightface's `genderage.onnx`."""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from agespan.demo_data.faces import RenderedFace
from scripts.demo_models.images import (
    MAX_AGE,
    MIN_AGE,
    Pixels,
    apply_random_blur,
    normalize_images,
    render_random_face,
    stack_images,
)
from scripts.demo_models.training import create_conv_block, export_onnx, seed_generators, train_model

INPUT_SIZE = 96
FACE_COUNT = 5000
STEP_COUNT = 1800
BATCH_SIZE = 32


class AgeEstimator(nn.Module):
    """Maps RGB values in [0, 255] to two gender logits, which are always 0 for cartoon faces, and age / 100."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            create_conv_block(3, 8, stride=2),
            create_conv_block(8, 16, stride=2),
            create_conv_block(16, 32, stride=2),
            create_conv_block(32, 48, stride=2),
            create_conv_block(48, 48, stride=2),
            nn.Flatten(),
            nn.Linear(48 * 3 * 3, 64),
            nn.ReLU(),
            nn.Linear(64, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        # The constants are near the mean and standard deviation of the training labels.
        scaled_ages = 0.44 + 0.2 * self.layers(normalize_images(images))
        return scaled_ages * torch.tensor([0.0, 0.0, 1.0])


def crop_face_box(face: RenderedFace, rng: np.random.Generator) -> Pixels:
    """Crop 1.5 times the face box, as insightface's `Attribute` does, with random blur and box errors."""
    corners = face.box.reshape(2, 2)
    box_size = np.ptp(corners, axis=0).max()
    scale = INPUT_SIZE / (1.5 * box_size) * rng.uniform(0.93, 1.07)
    offset_x, offset_y = INPUT_SIZE / 2 - scale * corners.mean(axis=0) + rng.normal(0, 1.5, 2)
    transform = np.array([[scale, 0, offset_x], [0, scale, offset_y]])
    border_mode = cv2.BORDER_CONSTANT if rng.random() < 0.8 else cv2.BORDER_REPLICATE
    pixels = apply_random_blur(np.asarray(face.image), max_sigma=1.2, rng=rng)
    return cv2.warpAffine(pixels, transform, (INPUT_SIZE, INPUT_SIZE), borderMode=border_mode)


def train_age_estimator(output_directory: Path) -> None:
    """Train the age estimator, and write `age.onnx` to `output_directory`."""
    rng = seed_generators(3)
    ages = rng.uniform(MIN_AGE, MAX_AGE, FACE_COUNT)
    faces = [render_random_face(age, rng) for age in ages]
    model = AgeEstimator()

    def compute_loss() -> Tensor:
        indices = rng.integers(FACE_COUNT, size=BATCH_SIZE)
        images = stack_images([crop_face_box(faces[index], rng) for index in indices])
        channel_gains = 1 + 0.03 * torch.randn(BATCH_SIZE, 3, 1, 1)
        pixel_noise = 6 * torch.rand(()) * torch.randn_like(images)
        predictions = model(images * channel_gains + pixel_noise)[:, 2]
        targets = torch.from_numpy(ages[indices] / 100).float()
        return functional.l1_loss(predictions, targets)

    train_model(model, compute_loss, STEP_COUNT, learning_rate=5e-3)
    export_onnx(model, output_directory / "age.onnx", INPUT_SIZE, ["gender_age"], {0: "batch"})
