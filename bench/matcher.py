"""Time a training step of an IResNet-50 matcher: agespan's, from shards, and a plain loop's, on a batch in memory."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from agespan.biometrics.framing import CROP_SIZE
from agespan.cluster.placement import get_loader_count
from agespan.common.settings import CompileMode
from agespan.config.finetune import FinetuneSettings
from agespan.config.models import MatcherSettings
from agespan.manifests.images import encode_jpeg
from agespan.manifests.schema import ManifestRow
from agespan.manifests.shard_index import ShardIndex
from agespan.manifests.shards import write_shard
from agespan.recfinetune.margins import MARGINS
from agespan.recfinetune.train import MatcherTrainingJob, train_matcher
from agespan.torch_utils.checkpoints import CheckpointStore
from agespan.torch_utils.execution import should_compile
from bench.measurement import DEVICE, HAS_GPU, read_clock
from bench.networks import EMBEDDING_SIZE, create_iresnet_50

_FACES_PER_IDENTITY = 16
_IDENTITY_COUNT = 1000 if HAS_GPU else 4
_MAX_AGE = 70
_NOISE_SIZE = 14  # Noise of this size, enlarged to a crop, makes a JPEG file about as large as a face does.
_WARM_UP_STEPS = 5 if HAS_GPU else 1
_SETTLING_STEPS = 50 if HAS_GPU else 0  # They consume the batches that the loaders prefetched during `finish_warm_up`.


@dataclass(frozen=True)
class MatcherWorkload:
    """The inputs of both benchmarks."""

    directory: Path
    """Receives the random matcher and the shard."""
    settings: FinetuneSettings
    """Its `steps` is the number of timed steps."""
    compile: CompileMode


def time_matcher_step(workload: MatcherWorkload, finish_warm_up: Callable[[], None]) -> dict[str, float]:
    """Return the mean seconds of a step of `train_matcher`, including the reading and augmentation of its batch."""
    matcher_path = workload.directory / "r50.ckpt"
    weights = {f"model.{name}": tensor for name, tensor in create_iresnet_50().state_dict().items()}
    torch.save({"state_dict": weights}, matcher_path)
    timed_step_count = workload.settings.steps
    # The last step never runs, so no checkpoint is written.
    total_steps = _WARM_UP_STEPS + _SETTLING_STEPS + timed_step_count + 1
    job = MatcherTrainingJob(
        matcher=MatcherSettings(source=str(matcher_path)),
        faces=ShardIndex(_write_noise_shard(workload.directory / "faces.tar")),
        settings=workload.settings.model_copy(update={"steps": total_steps, "checkpoints": 1}),
        seed=0,
        checkpoints=CheckpointStore(workload.directory),
        use_gpu=HAS_GPU,
        loader_count=get_loader_count(os.cpu_count() or 1) if HAS_GPU else 0,
        compile="always" if should_compile(workload.compile, saves_time=HAS_GPU) else "never",
    )
    steps = train_matcher(job)
    return _time_steps(lambda step_count: list(islice(steps, step_count)), timed_step_count, finish_warm_up)


def time_plain_step(workload: MatcherWorkload, finish_warm_up: Callable[[], None]) -> dict[str, float]:
    """Return the mean seconds of an ArcFace step in plain PyTorch, on one batch that is already on the device.

    BatchNorm is frozen here too, so that both benchmarks do the same arithmetic.
    """
    settings = workload.settings
    torch.backends.cudnn.benchmark = True
    network = create_iresnet_50().eval().to(DEVICE)
    centres = nn.Parameter(torch.randn(_IDENTITY_COUNT, EMBEDDING_SIZE, device=DEVICE))
    optimizer = torch.optim.AdamW([*network.parameters(), centres], settings.learning_rate)
    images = torch.randn(settings.batch, 3, CROP_SIZE, CROP_SIZE, device=DEVICE)
    labels = torch.randint(_IDENTITY_COUNT, (settings.batch, 1), device=DEVICE)
    apply_margin, margin = MARGINS["arcface"]
    unused_quality = torch.zeros(settings.batch, 1, device=DEVICE)

    def run_steps(step_count: int) -> None:
        for _ in range(step_count):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=HAS_GPU):
                embeddings = network(images)
            cosines = F.normalize(embeddings.float()) @ F.normalize(centres).T
            penalized_cosines = apply_margin(cosines.gather(1, labels), margin, unused_quality)
            logits = settings.scale * cosines.scatter(1, labels, penalized_cosines)
            F.cross_entropy(logits, labels[:, 0]).backward()
            optimizer.step()
            optimizer.zero_grad()

    return _time_steps(run_steps, settings.steps, finish_warm_up)


def _time_steps(
    run_steps: Callable[[int], object], step_count: int, finish_warm_up: Callable[[], None]
) -> dict[str, float]:
    """Warm up, then return the mean seconds of `step_count` steps under the key `step`."""
    run_steps(_WARM_UP_STEPS)
    finish_warm_up()
    run_steps(_SETTLING_STEPS)
    start_time = read_clock()
    run_steps(step_count)
    return {"step": (read_clock() - start_time) / step_count}


def _write_noise_shard(shard_path: Path) -> list[ManifestRow]:
    """Write a shard of noise images, half of them labelled as real, and return its rows."""
    rng = np.random.default_rng(0)
    rows = [
        ManifestRow(
            key=str(index),
            identity=index // _FACES_PER_IDENTITY,
            split="train",
            kind="real" if index % 2 else "synthetic",
            role="sample",
            measured_age=index % _MAX_AGE,
            shard=str(shard_path),
        )
        for index in range(_IDENTITY_COUNT * _FACES_PER_IDENTITY)
    ]
    write_shard(shard_path, ((row.key, {"jpg": _create_noise_jpeg(rng)}) for row in rows))
    return rows


def _create_noise_jpeg(rng: np.random.Generator) -> bytes:
    noise = rng.integers(0, 256, (_NOISE_SIZE, _NOISE_SIZE, 3), np.uint8)
    image = Image.fromarray(noise).resize((CROP_SIZE, CROP_SIZE))
    return encode_jpeg(np.asarray(image), synthetic=False)
