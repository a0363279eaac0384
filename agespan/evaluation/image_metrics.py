"""Measure the realism of a set of images (FID, KID, Inception Score) and their agreement with prompts (CLIPScore)."""

import io
import json
import warnings
from collections.abc import Callable, Iterable
from itertools import batched, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torchmetrics.image import FrechetInceptionDistance, InceptionScore, KernelInceptionDistance
from torchmetrics.multimodal import CLIPScore
from transformers import CLIPImageProcessorPil, CLIPModel, CLIPProcessor

from agespan.common.errors import wrap_input_errors
from agespan.common.hashing import compute_sha256
from agespan.common.model_formats import check_not_legacy_torch_format
from agespan.manifests.images import Pixels
from agespan.torch_utils.pretrained import load_pretrained_model, load_tokenizer

_BATCH_SIZE = 16
_MIN_IMAGE_COUNT = 2
_KID_SUBSET_COUNT = 100
_MAX_KID_SUBSET_SIZE = 1000
_MAX_SPLIT_COUNT = 10
# The Inception Score of a split is at most its size, so the usual ten splits would lower the score of a small set.
_MIN_SPLIT_SIZE = 1000
_BLANK_IMAGE = np.zeros((64, 64, 3), np.uint8)
_PUBLISHED_WEIGHTS_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"


class _NetworkOutput(NamedTuple):
    features: Tensor
    logits: Tensor


type _FeatureExtractor = Callable[[list[Tensor]], _NetworkOutput]
"""Takes uint8 images of shape (3, height, width), which may differ in size."""


class InceptionMetrics:
    """Computes FID, KID and the Inception Score from one pass over the images."""

    def __init__(self, path: Path, device: torch.device) -> None:
        """Load a timm model directory, or torch-fidelity's weights file, which published results use.

        Raise InputError if `path` is neither, or if the model's output is not finite.
        """
        self._device = device
        with wrap_input_errors(f"Cannot load the Inception model {path}"), torch.random.fork_rng(devices=[]):
            load_network = _load_timm_network if path.is_dir() else _load_torch_fidelity_network
            self._network = load_network(path, device)
            if not all(output.isfinite().all() for output in self._extract_features([_BLANK_IMAGE])):
                raise ValueError("its output is not finite")

    def compute_distribution_scores(
        self, generated: Iterable[Pixels], real: Iterable[Pixels], seed: int
    ) -> dict[str, float | None]:
        """Return `fid`, `kid` and `inception_score` of `generated` against `real`. `seed` selects the subsets.

        A score is None if a set that it needs has fewer than `_MIN_IMAGE_COUNT` images.
        """
        features, logits = self._extract_features(generated)
        real_features = self._extract_features(real).features
        is_comparable = min(len(features), len(real_features)) >= _MIN_IMAGE_COUNT
        # torchmetrics samples its subsets from the global generator.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            torch.default_generator.manual_seed(seed)
            warnings.filterwarnings("ignore", ".*will save all extracted features")
            return {
                "fid": _compute_fid(features, real_features) if is_comparable else None,
                "kid": _compute_kid(features, real_features) if is_comparable else None,
                "inception_score": _compute_inception_score(logits) if len(logits) >= _MIN_IMAGE_COUNT else None,
            }

    @torch.no_grad()
    def _extract_features(self, images: Iterable[Pixels]) -> _NetworkOutput:
        """Return the network's outputs for `images`, in float64 on the CPU."""
        features = []
        logits = []
        for batch in batched(images, _BATCH_SIZE):
            output = self._network([_convert_to_tensor(image, self._device) for image in batch])
            features.append(output.features.cpu())
            logits.append(output.logits.cpu())
        if not features:
            return _NetworkOutput(torch.empty(0), torch.empty(0))
        return _NetworkOutput(torch.cat(features).double(), torch.cat(logits).double())


class ClipScorer:
    """Computes CLIPScore."""

    def __init__(self, path: Path, device: torch.device) -> None:
        """Load the transformers CLIP directory `path`. Raise InputError if it is invalid."""
        self._device = device
        with wrap_input_errors(f"Cannot load the CLIP model {path}"), torch.random.fork_rng(devices=[]):
            self._metric = CLIPScore(lambda: _load_clip(path)).to(device)
            if not np.isfinite(self.compute_clip_score([(_BLANK_IMAGE, "a photo")])):
                raise ValueError("its output is not finite")

    @torch.no_grad()
    def compute_clip_score(self, pairs: Iterable[tuple[Pixels, str]]) -> float:
        """Return 100 times the mean cosine between each image and its text, or 0 if that is negative."""
        self._metric.reset()
        for batch in batched(pairs, _BATCH_SIZE):
            images = [_convert_to_tensor(image, self._device) for image, _ in batch]
            self._metric.update(images, [text for _, text in batch])
        if not self._metric.update_called:
            raise ValueError("CLIPScore needs at least one image")
        return float(self._metric.compute())


def _convert_to_tensor(image: Pixels, device: torch.device) -> Tensor:
    # The array is copied, since it may be read-only or have negative strides.
    return torch.from_numpy(image.copy()).to(device).permute(2, 0, 1)


def _load_timm_network(directory: Path, device: torch.device) -> _FeatureExtractor:
    config = json.loads((directory / "config.json").read_bytes())
    # timm would download the model of an architecture such as `hf-hub:owner/name`.
    if not str(config.get("architecture", "")).isidentifier():
        raise ValueError("it is not a timm model directory")
    with torch.device("meta"):
        model: Any = timm.create_model(config["architecture"], num_classes=config["num_classes"])
    # timm's loader would accept missing tensors, in order to skip Inception's auxiliary head.
    weights = load_file(directory / "model.safetensors")
    missing_keys = model.load_state_dict(weights, strict=False, assign=True).missing_keys
    if missing_keys:
        raise ValueError(f"it lacks {len(missing_keys)} tensors, such as {missing_keys[0]}")
    model.to(device, torch.float32).eval()
    preprocessing = config["pretrained_cfg"]
    mean = torch.tensor(preprocessing["mean"], device=device).view(3, 1, 1)
    std = torch.tensor(preprocessing["std"], device=device).view(3, 1, 1)
    size = preprocessing["input_size"][1:]

    def extract_features(images: list[Tensor]) -> _NetworkOutput:
        batch = torch.cat([interpolate(image[None] / 255, size, mode="bilinear", antialias=True) for image in images])
        feature_maps = model.forward_features((batch - mean) / std)
        return _NetworkOutput(model.forward_head(feature_maps, pre_logits=True), model.forward_head(feature_maps))

    return extract_features


def _load_torch_fidelity_network(path: Path, device: torch.device) -> _FeatureExtractor:
    content = path.read_bytes()
    # The format of the published weights is too old for `weights_only`, so they are trusted by their hash.
    is_published = compute_sha256(content) == _PUBLISHED_WEIGHTS_SHA256
    if not is_published:
        check_not_legacy_torch_format(path)
    state_dict = torch.load(io.BytesIO(content), "cpu", weights_only=not is_published)
    # torch-fidelity unpickles its file without restriction, so it receives a copy that holds only weights.
    weights_file = io.BytesIO()
    torch.save(state_dict, weights_file)
    weights_file.seek(0)
    model = FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"], weights_file).to(device)

    def extract_features(images: list[Tensor]) -> _NetworkOutput:
        # The model resizes its input as the original implementation does, so a batch has images of one size.
        batches = (torch.stack(list(group)) for _, group in groupby(sorted(images, key=Tensor.size), Tensor.size))
        features, logits = zip(*(model(batch) for batch in batches), strict=True)
        return _NetworkOutput(torch.cat(features), torch.cat(logits))

    return extract_features


class _PrecomputedFeatures(nn.Identity):
    """Replaces the network of a torchmetrics metric, which then takes features in place of images."""

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        self.num_features = features.size(1)


def _compute_fid(generated: Tensor, real: Tensor) -> float:
    # Fewer images than features span a subspace. FID is the same in it, and takes no seconds for zero eigenvalues.
    projected = torch.linalg.qr(torch.cat([generated, real]).T, "r").R.T
    projected_generated, projected_real = projected.split([len(generated), len(real)])
    metric = FrechetInceptionDistance(_PrecomputedFeatures(projected))
    metric.update(projected_generated, real=False)
    metric.update(projected_real, real=True)
    return max(float(metric.compute()), 0.0)  # Rounding errors make the FID of equal sets slightly negative.


def _compute_kid(generated: Tensor, real: Tensor) -> float:
    subset_size = min(len(generated), len(real), _MAX_KID_SUBSET_SIZE)
    metric = KernelInceptionDistance(_PrecomputedFeatures(real), _KID_SUBSET_COUNT, subset_size)
    metric.update(generated, real=False)
    metric.update(real, real=True)
    mean, _ = metric.compute()
    return float(mean)


def _compute_inception_score(logits: Tensor) -> float:
    split_count = min(max(len(logits) // _MIN_SPLIT_SIZE, 1), _MAX_SPLIT_COUNT)
    metric = InceptionScore(_PrecomputedFeatures(logits), splits=split_count)
    metric.update(logits)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"std\(\)")  # A single split has no deviation, which is not reported anyway.
        mean, _ = metric.compute()
    return float(mean)


class _ClipEncoderAdapter(nn.Module):
    """Returns the plain embeddings that torchmetrics expects, which transformers 5 wraps in an output object."""

    def __init__(self, clip: CLIPModel) -> None:
        super().__init__()
        self.clip = clip
        self.config = clip.config

    def get_image_features(self, pixels: Tensor) -> Tensor:
        return self.clip.get_image_features(pixels).pooler_output

    def get_text_features(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.clip.get_text_features(tokens, mask).pooler_output


def _load_clip(directory: Path) -> tuple[_ClipEncoderAdapter, CLIPProcessor]:
    # The configuration is read first, since transformers would interpret a missing directory as a hub id.
    config = json.loads((directory / "config.json").read_bytes())
    if config.get("model_type") != "clip":
        raise ValueError("it is not a CLIP model with both an image and a text encoder")
    clip = load_pretrained_model(CLIPModel, directory)
    tokenizer = load_tokenizer(directory)
    image_processor = CLIPImageProcessorPil.from_pretrained(directory, local_files_only=True)
    return _ClipEncoderAdapter(clip), CLIPProcessor(image_processor, tokenizer)
