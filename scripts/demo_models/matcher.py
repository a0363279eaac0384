"""Train a small IResNet matcher.

Like real matchers, it is trained on sharp images of adults with small age gaps, so that aged faces can improve it.
"""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from agespan.demo_data.faces import RenderedFace, render_face
from agespan.demo_data.parameters import RenderOptions
from scripts.demo_models.images import (
    LANDMARK_TEMPLATE,
    Pixels,
    apply_random_blur,
    estimate_similarity_transform,
    normalize_images,
    sample_identity,
    stack_images,
)
from scripts.demo_models.training import export_onnx, seed_generators, train_model

INPUT_SIZE = 112
IDENTITY_COUNT = 2500
STEP_COUNT = 700
IDENTITIES_PER_BATCH = 32
TEMPERATURE = 0.1

_PHOTO_SIZE = 144


class ResidualBlock(nn.Module):
    """A residual block that halves the resolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.BatchNorm2d(in_channels),
            nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.PReLU(out_channels),
            nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        self.shortcut = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 1, stride=2, bias=False),
            nn.BatchNorm2d(out_channels),
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.body(features) + self.shortcut(features)


def create_network() -> nn.Sequential:
    """Return a network that maps aligned crops in [-1, 1] to 128-dimensional embeddings."""
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.PReLU(8),
        ResidualBlock(8, 16),
        ResidualBlock(16, 32),
        ResidualBlock(32, 32),
        nn.BatchNorm2d(32),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 128),
        nn.BatchNorm1d(128),
    )


def render_genuine_pair(rng: np.random.Generator) -> list[RenderedFace]:
    """Render two photos of a new adult identity, at most four years apart."""
    identity = sample_identity(rng)
    mean_age = rng.uniform(22, 50)
    faces = []
    for _ in range(2):
        age = mean_age + rng.uniform(-2, 2)
        faces.append(render_face(identity, age, RenderOptions.sample_portrait(rng), _PHOTO_SIZE))
    return faces


def crop_aligned_face(face: RenderedFace, rng: np.random.Generator) -> Pixels:
    """Return the ArcFace crop of `face`, with random blur and with landmark errors like a detector's."""
    noisy_landmarks = face.landmarks + rng.normal(0, 1.2, (5, 2))
    transform = estimate_similarity_transform(noisy_landmarks, LANDMARK_TEMPLATE)
    crop = cv2.warpAffine(np.asarray(face.image), transform, (INPUT_SIZE, INPUT_SIZE), borderMode=cv2.BORDER_REPLICATE)
    return apply_random_blur(crop, max_sigma=0.7, rng=rng)


def train_matcher(output_directory: Path) -> None:
    """Train the matcher with a contrastive loss, and write `matcher.onnx` to `output_directory`."""
    rng = seed_generators(2)
    genuine_pairs = [render_genuine_pair(rng) for _ in range(IDENTITY_COUNT)]
    model = create_network()

    def compute_loss() -> Tensor:
        identity_indices = rng.choice(IDENTITY_COUNT, IDENTITIES_PER_BATCH, replace=False)
        first_crops = [crop_aligned_face(genuine_pairs[index][0], rng) for index in identity_indices]
        second_crops = [crop_aligned_face(genuine_pairs[index][1], rng) for index in identity_indices]
        # In channels-last format, the narrowest shortcut's backward pass can crash on a CPU (oneDNN issue 6035).
        images = stack_images(first_crops + second_crops).contiguous()
        embeddings = functional.normalize(model(normalize_images(images)))
        logits = embeddings @ embeddings.T / TEMPERATURE
        logits.fill_diagonal_(-torch.inf)
        mate_indices = torch.arange(len(images)).roll(IDENTITIES_PER_BATCH)
        return functional.cross_entropy(logits, mate_indices)

    train_model(model, compute_loss, STEP_COUNT, learning_rate=5e-3)
    export_onnx(model, output_directory / "matcher.onnx", INPUT_SIZE, ["embedding"], {0: "batch"})
