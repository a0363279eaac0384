"""Run an `EditEngine` on frames in host memory, in batches that fit in GPU memory."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from agespan.biometrics.age_network import AgeNetwork
from agespan.common.batches import get_balanced_batch_size
from agespan.manifests.images import Pixels
from agespan.synth.backends.editing.engine import EditEngine, EditRequest
from agespan.synth.backends.editing.mask import compute_age_masks
from agespan.torch_utils.conversion import to_frames, to_pixels
from agespan.torch_utils.execution import StageRunner
from agespan.torch_utils.memory import MemoryBudget

type EditMask = NDArray[np.float32]
"""One value for each pixel of a frame, from 0 (preserve) to 1 (editable)."""

_WHOLE_GPU_BUDGET = MemoryBudget()
_TRIAL_REQUEST = EditRequest(source_age=30, target_age=60, seed=0)


class EncodedSource(NamedTuple):
    """A frame that an engine has encoded, once for all its edits."""

    reconstruction: Pixels | None
    """The engine's output without any edit, or None if that is not finite."""
    mask: Tensor
    codes: Sequence[Tensor]


class FrameEditor:
    """Computes masks, and batches the calls to an engine as the stage `editing` of its `runner`."""

    def __init__(
        self,
        engine: EditEngine,
        age_network: AgeNetwork | None,
        max_batch_size: int,
        budget: MemoryBudget = _WHOLE_GPU_BUDGET,
        edits_per_call: int | None = None,
    ) -> None:
        """Choose a batch size that fits `budget` and divides `edits_per_call` evenly.

        `age_network` computes the masks. Without it, `encode_frames` requires them.
        """
        self.engine = engine
        self.runner = StageRunner(engine.device)
        self._age_network = age_network.to(engine.device) if age_network else None
        self._is_compiled = False
        max_batch_size = budget.estimate_batch_size(self._run_trial, max_batch_size, engine.device)
        self._batch_size = get_balanced_batch_size(edits_per_call or max_batch_size, max_batch_size)

    def compile_engine(self) -> None:
        """Compile the engine's modules. A repeated call has no effect."""
        if not self._is_compiled:
            self.engine.compile_modules(self.runner)
            self._is_compiled = True

    def encode_frames(self, frames: Sequence[Pixels], masks: Sequence[EditMask] = ()) -> list[EncodedSource]:
        """Return the encoding of each of `frames`. `masks` are used only if there is no age network."""
        sources: list[EncodedSource] = []
        for start in range(0, len(frames), self._batch_size):
            rows = slice(start, start + self._batch_size)
            sources += self.runner.run_stage("editing", partial(self._encode_batch, frames[rows], masks[rows]))
        return sources

    def generate_edits(self, requests: Iterable[tuple[EncodedSource, EditRequest]]) -> Iterator[list[Pixels | None]]:
        """Yield the edited frames of `requests` in batches, with None for each that is not finite."""
        for batch in batched(requests, self._batch_size):
            autotune = self._is_compiled and len(batch) == self._batch_size
            yield self.runner.run_stage("editing", partial(self._edit_batch, batch), autotune=autotune)

    @torch.no_grad()
    def _encode_batch(self, frames: Sequence[Pixels], masks: Sequence[EditMask]) -> list[EncodedSource]:
        batch = to_frames(frames, self.engine.device)
        if self._age_network:
            batch_masks = compute_age_masks(self._age_network, batch)
        else:
            batch_masks = torch.from_numpy(np.stack(masks))[:, None].to(batch.device)
        reconstructions, codes = self.engine.encode_frames(batch)
        return [
            EncodedSource(reconstruction, batch_masks[index], [code[index] for code in codes])
            for index, reconstruction in enumerate(to_pixels(reconstructions))
        ]

    @torch.no_grad()
    def _edit_batch(self, batch: Sequence[tuple[EncodedSource, EditRequest]]) -> list[Pixels | None]:
        sources, requests = zip(*batch, strict=True)
        codes = [torch.stack(rows) for rows in zip(*(source.codes for source in sources), strict=True)]
        masks = torch.stack([source.mask for source in sources])
        return to_pixels(self.engine.generate_edits(codes, masks, requests))

    def _run_trial(self, batch_size: int) -> None:
        """Encode and edit black frames, to allocate the memory that `batch_size` needs."""
        size = self.engine.size
        frames = [np.zeros((size, size, 3), np.uint8)] * batch_size
        masks = [np.zeros((size, size), np.float32)] * batch_size
        self._edit_batch([(source, _TRIAL_REQUEST) for source in self._encode_batch(frames, masks)])
