"""The interface between a worker and the backend that generates its images.

A worker loads one `Backend`. For each call from the driver it runs, in this order:

1. `preprocess_face` on each source photo, in background threads;
2. `prepare_workload`, for the identity batch size;
3. `prepare_identities` on each batch, for one `IdentityGenerator` per identity;
4. `create_request`, `generate_images` and `correct_request` on those generators, until the quotas are filled.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from agespan.biometrics.align import Face, Points
from agespan.biometrics.detect import Detector
from agespan.biometrics.framing import Framing
from agespan.manifests.images import Pixels
from agespan.manifests.schema import ManifestRow
from agespan.synth.jobs import WorkerConfig, Workload
from agespan.torch_utils.cuda_graph import ExclusiveGpuContext
from agespan.torch_utils.memory import MemoryBudget


@dataclass(frozen=True)
class BackendContext:
    """The configuration and the services that a worker provides to its backend."""

    config: WorkerConfig
    device: torch.device
    memory_budget: MemoryBudget
    detector: Detector
    time_stage: Callable[[str], AbstractContextManager[None]]
    """Returns a context that adds its duration to the named stage in `JobResult.stage_seconds`."""
    exclusive_gpu: ExclusiveGpuContext
    """Returns a context in which no background thread uses the GPU, as CUDA graph capture requires."""


class SourcePhoto(NamedTuple):
    """A real photo to train on, encode or edit."""

    key: str
    """Its key in the manifest."""
    age: float
    """Its age label if it has one, and otherwise the estimate."""
    face: Face
    """The result of `Backend.preprocess_face`."""
    crop: Pixels
    """The aligned crop, for a matcher."""


class IdentityInput(Protocol):
    """What a backend receives of one identity. It never receives the gallery photos."""

    @property
    def seed(self) -> int:
        """The seed for any random step of training or encoding."""

    def wait_for_source_photos(self) -> Sequence[SourcePhoto]:
        """Return the source photos. Background threads read them, so a later call waits less."""

    def load_adapters(self) -> bytes | None:
        """Return what `save_adapters` stored for the same photos and training, or None. Any other file is deleted."""

    def save_adapters(self, content: bytes) -> None:
        """Store the result of the identity's training in the dataset's private directory."""


class GenerationRequest(NamedTuple):
    """A request for one image."""

    row: ManifestRow
    """Has the `target`, the `seed` and the fields that `BackendSpec.fill_sample_row` set."""
    steering: float = 0
    """The signed strength of the backend's age control, which the manifest records."""


class HostImage(NamedTuple):
    """A generated image in host memory."""

    pixels: Pixels | None
    """None if the model's output was not finite."""
    expected_box: Points | None = None
    """The box that must contain the centre of the identity's face, if the image may also show other faces."""
    lpips: float | None = None
    """The LPIPS distance from the source photo, for an edit."""


type DeferredImage = Callable[[], HostImage]
"""Finishes an image on the CPU. The worker calls it in a background thread, so that the GPU does not wait."""

type ImageBatch = Tensor | Sequence[DeferredImage]
"""Either N × 3 × size × size RGB frames in about [−1, 1] on the backend's device, or N deferred images."""


class IdentityGenerator(ABC):
    """Generates the images of one identity. The worker interleaves calls to the generators of one batch."""

    def create_request(self, row: ManifestRow) -> GenerationRequest:
        """Return the request for the first attempt at the image of `row`."""
        return GenerationRequest(row)

    @abstractmethod
    def generate_images(self, requests: Sequence[GenerationRequest]) -> Iterator[ImageBatch]:
        """Yield one image for each of `requests`, in order, in batches of any size.

        An image must depend only on its request and the identity, so that batching and resuming cannot change it.
        """

    def correct_request(self, request: GenerationRequest, age_error: float) -> GenerationRequest | None:
        """Return a retry of `request`, whose image measured `age_error` years too old, or None to accept it."""
        return None


class Backend(ABC):
    """The generative models of one worker. `BackendSpec.load_backend` creates it, once."""

    framing: Framing
    """The position of the face in its images."""
    frame_size: int
    """The side length of its images, in pixels."""

    def preprocess_face(self, face: Face) -> Face:
        """Return `face` in the frame that the backend reads. Several threads may call this at once."""
        return face.to_framed_face(self.framing, self.frame_size)

    @abstractmethod
    def prepare_workload(self, workload: Workload) -> int:
        """Size batches and compile models for `workload`, and return the number of identities per batch.

        The regularization set is complete by the first call. Later calls should not repeat the work.
        """

    @abstractmethod
    def prepare_identities(self, identities: Sequence[IdentityInput]) -> Sequence[IdentityGenerator | str]:
        """Train on or encode a batch of `identities`, and return a generator or a failure reason for each.

        A reason is stored in the manifest. The generators need to stay valid only until the next call.
        """

    def reuse_training(self, identity: IdentityInput, trained_generator: IdentityGenerator) -> IdentityGenerator:
        """Return a generator with the weights of `trained_generator`, whose recipe differs only in sampling or gates.

        It replaces `prepare_workload` and `prepare_identities`. Only a backend with training steps needs this.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot share its training.")

    @abstractmethod
    def get_execution_paths(self) -> Mapping[str, str]:
        """Return how each of its stages last ran, as in `StageRunner.paths`."""

    def generate_class_images(self, ages: Sequence[int], seeds: Sequence[int]) -> Iterator[Tensor]:
        """Yield batches of frames of arbitrary identities, one for each pair of `ages` and `seeds`.

        Only a backend whose spec has regularization groups without `regularization.source` needs this.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot generate regularization images.")

    def encode_regularization_frames(self, frames: Iterable[Pixels]) -> NDArray[Any]:
        """Consume all `frames` of one age group, and return the array to store as its `latents`.

        The default is a placeholder. Without training, the user's photos serve only to calibrate the age error.
        """
        return np.zeros(sum(1 for _ in frames))
