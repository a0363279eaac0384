"""Run `agespan` with each sampled image replaced by a photo after it is decoded.

    python -m tests.support.substitution REPLACEMENT_DIRECTORY run PHOTOS --out DIR …

Random weights generate no face, so without this the stages after decoding would have no work. The VAE and the
safety checker still run.
"""

import sys
from contextlib import AbstractContextManager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING
from unittest.mock import patch

import numpy as np
from PIL import Image, ImageOps

from agespan.manifests.images import Pixels, read_photo
from agespan.synth.jobs import WorkerConfig
from agespan.synth.worker.tasks import start_worker

if TYPE_CHECKING:
    from torch import Tensor

    from agespan.synth.worker.state import Worker

_MAX_PHOTO_COUNT = 128


def read_replacements(directory: Path, resolution: int) -> list[Pixels]:
    """Return up to `_MAX_PHOTO_COUNT` photos under `directory`, padded to squares of `resolution` pixels."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())[:_MAX_PHOTO_COUNT]
    return [np.asarray(ImageOps.pad(Image.fromarray(read_photo(path)), (resolution, resolution))) for path in paths]


def start_substituting_worker(replacement_directory: Path, config: WorkerConfig) -> Worker:
    """Start a worker that replaces its backend's frames with photos from `replacement_directory`.

    Edits are not replaced, because they are blended into a photo that already has a face.
    """
    if config.use_gpu and config.recipe.cluster.gpu_share < 1:
        import torch

        # Without a limit the allocator would keep cached blocks that a GPU of that size must release.
        torch.cuda.set_per_process_memory_fraction(config.recipe.cluster.gpu_share)
    worker = start_worker(config)
    replacements = cycle(read_replacements(replacement_directory, worker.backend.frame_size))
    filter_frames = worker.filter_frames

    def substitute_images(frames: Tensor) -> list[Pixels | str]:
        return [image if isinstance(image, str) else next(replacements) for image in filter_frames(frames)]

    worker.filter_frames = substitute_images  # type: ignore[method-assign]
    return worker


def substitute_photos(replacement_directory: Path) -> AbstractContextManager[object]:
    """Return a context in which builds start their workers with `start_substituting_worker`."""
    start_function = partial(start_substituting_worker, replacement_directory.absolute())
    return patch("agespan.synth.worker.tasks.start_worker", start_function)


if __name__ == "__main__":
    from agespan.cli import app
    from tests.support import substitution  # Workers unpickle the function by the name of its module.

    with substitution.substitute_photos(Path(sys.argv[1])):
        app(sys.argv[2:], "agespan")
