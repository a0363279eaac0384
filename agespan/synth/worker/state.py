"""The models that one worker loads once and uses for every job."""

from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np
import torch
from torch import Tensor

from agespan.biometrics import copy_detection
from agespan.biometrics.attributes import AttributeEstimator
from agespan.biometrics.detect import Detector
from agespan.biometrics.embed import Embeddings, Matcher
from agespan.biometrics.quality import QualityScorer
from agespan.biometrics.runtime import InferenceRuntime
from agespan.manifests.images import Pixels
from agespan.synth.backends.base import BackendContext
from agespan.synth.backends.registry import get_backend_spec, get_regularization_groups
from agespan.synth.jobs import WorkerConfig, read_regularization
from agespan.synth.worker.safety import load_safety_checker
from agespan.synth.worker.thread_pool import BackgroundThreadPool
from agespan.torch_utils.conversion import to_frames, to_pixels
from agespan.torch_utils.devices import check_gpu, get_device
from agespan.torch_utils.memory import MemoryBudget

UNSAFE_REASON = "unsafe"
NON_FINITE_IMAGE_REASON = "non-finite image"


class Worker:
    """Holds the face analysis models, the safety checker, the background threads and the recipe's backend."""

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        if config.use_gpu:
            check_gpu()
        torch.set_num_threads(config.thread_count)
        cv2.setNumThreads(config.thread_count)

        runtime = InferenceRuntime(config.use_gpu, config.thread_count)
        models = config.local_models
        self.device = get_device(config.use_gpu)
        self.detector = Detector(models.detector, runtime)
        self.matcher = Matcher(models.matcher, runtime)
        self.gate_matcher = Matcher(models.gate_matcher, runtime) if models.gate_matcher else self.matcher
        self.attribute_estimator = AttributeEstimator(models.age, models.sex, runtime)
        self.age_estimator = self.attribute_estimator.age_estimator
        self.quality_scorer = QualityScorer(models.quality, runtime) if "quality" in config.model_paths else None
        self._safety_checker = load_safety_checker(config.model_paths, self.device)
        self.thread_pool = BackgroundThreadPool(config.thread_count)

        # The backend loads last, because it may size its batches by the GPU memory that remains.
        context = BackendContext(
            config=config,
            device=self.device,
            memory_budget=MemoryBudget(config.recipe.cluster.gpu_share, config.oom_level),
            detector=self.detector,
            time_stage=self.thread_pool.time_stage,
            exclusive_gpu=self.thread_pool.pause_tasks,
        )
        self.backend = get_backend_spec(config.recipe.engine).load_backend(context)

    def get_execution_paths(self) -> dict[str, str]:
        """Return how each stage of the backend last ran, and the device of each face analysis model."""
        models = {
            "detector": self.detector.model,
            "matcher": self.gate_matcher.model,
            "age estimator": self.age_estimator.model,
        }
        if sex_classifier := self.attribute_estimator.sex_classifier:
            models["sex classifier"] = sex_classifier.model
        if self.quality_scorer:
            models["quality scorer"] = self.quality_scorer.model
        devices = {name: "cuda" if model.is_on_gpu else "cpu" for name, model in models.items()}
        return {**self.backend.get_execution_paths(), **devices}

    @cached_property
    def regularization_signatures(self) -> Embeddings:
        """The edge signatures of the real regularization photos, which a generated image may not copy either."""
        recipe = self.config.recipe
        signatures = [copy_detection.compute_edge_signatures([])]
        if recipe.regularization.source:
            for group in get_regularization_groups(recipe):
                signatures.append(read_regularization(self.config.dataset, group)["signatures"])
        return np.concatenate(signatures)

    def filter_frames(self, frames: Tensor) -> list[Pixels | str]:
        """Return each of `frames` as pixels, or the reason to reject it. The safety check runs on their device."""
        return self._check_frames(frames)

    def filter_images(self, images: Sequence[Pixels | None]) -> list[Pixels | str]:
        """Return each of `images`, which have one size, or the reason to reject it. None is a non-finite image."""
        finite_images = [image for image in images if image is not None]
        outcomes = iter(self._check_frames(to_frames(finite_images, self.device)) if finite_images else [])
        return [NON_FINITE_IMAGE_REASON if image is None else next(outcomes) for image in images]

    def _check_frames(self, frames: Tensor) -> list[Pixels | str]:
        unsafe_flags = self._safety_checker.find_unsafe(frames) if self._safety_checker else [False] * len(frames)
        outcomes: list[Pixels | str] = []
        for image, is_unsafe in zip(to_pixels(frames), unsafe_flags, strict=True):
            if image is None:
                outcomes.append(NON_FINITE_IMAGE_REASON)
            elif is_unsafe:
                outcomes.append(UNSAFE_REASON)
            else:
                outcomes.append(image)
        return outcomes
