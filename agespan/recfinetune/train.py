"""Fine-tune a matcher's backbone with a margin loss. Each rank runs this code, with or without Ray."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from agespan.biometrics.framing import CROP_SIZE
from agespan.biometrics.networks.backbone import Backbone
from agespan.common.settings import CompileMode
from agespan.config.finetune import FinetuneSettings
from agespan.config.models import MatcherSettings
from agespan.manifests.shard_index import ShardIndex
from agespan.recfinetune.batches import MatcherBatch, MatcherBatchDataset
from agespan.recfinetune.embedder import CropEmbedder
from agespan.recfinetune.head import PartialFcHead, SampledCentres
from agespan.torch_utils import distributed
from agespan.torch_utils.checkpoints import CheckpointStore
from agespan.torch_utils.devices import get_device
from agespan.torch_utils.execution import StageRunner, should_compile
from agespan.torch_utils.loop import StatefulObject, StepLossHistory, TrainingLoop, get_rank_slice
from agespan.torch_utils.precision import get_compute_dtype

_MIN_IMAGES_PER_RANK_TO_COMPILE = 600_000  # On fewer images, compilation takes longer than it saves.
_MAX_FACES_PER_CLASS_MEAN = 16
_CLASS_MEAN_BATCH_SIZE = 64
_STAGE_NAME = "fine-tuning"


@dataclass(frozen=True)
class MatcherTrainingJob:
    """The inputs of `train_matcher`, which the driver sends to each training worker."""

    matcher: MatcherSettings
    faces: ShardIndex
    settings: FinetuneSettings
    seed: int
    checkpoints: CheckpointStore
    use_gpu: bool = False
    loader_count: int = 0
    """The number of processes that read and augment batches for each worker."""
    compile: CompileMode = "auto"


def train_matcher(job: MatcherTrainingJob) -> Generator[int, None, str | None]:
    """Resume from the last checkpoint, yield the number of each finished step, and return the execution path.

    The backbone's weights are saved at each of `job.settings.checkpoint_steps`. Raise WorkError if the loss diverges.
    """
    settings = job.settings
    device = get_device(job.use_gpu)
    state = job.checkpoints.load_state()
    history = StepLossHistory(state)
    backbone = Backbone(job.matcher, get_compute_dtype(device))
    embedder = CropEmbedder(backbone, device)
    centres = state["head"]["centres"].to(device) if state else compute_class_means(embedder, job.faces)
    use_compiler = _should_compile_backbone(job, backbone, settings.steps - history.completed_steps)
    trainer = MatcherTrainer(embedder, centres, settings, use_compiler=use_compiler)
    loop = TrainingLoop(
        trainer=trainer,
        batches=MatcherBatchDataset(job.faces, settings, job.seed, get_rank_slice()),
        history=history,
        checkpoints=job.checkpoints,
        total_steps=settings.steps,
        checkpoint_steps=settings.checkpoint_steps,
        snapshot_module=backbone,
        use_gpu=job.use_gpu,
        loader_count=job.loader_count,
        divergence_advice="Lower finetune.learning_rate.",
    )
    yield from loop.run_steps(state)
    return trainer.execution_path


class MatcherTrainer:
    """The `Trainer` of a matcher: its backbone under AdamW, and a `PartialFcHead` that starts from `centres`."""

    def __init__(
        self, embedder: CropEmbedder, centres: Tensor, settings: FinetuneSettings, *, use_compiler: bool
    ) -> None:
        self._embedder = embedder
        self._batch_size = settings.batch
        self._head = PartialFcHead(centres, settings)
        self._optimizer = torch.optim.AdamW(embedder.backbone.parameters(), settings.learning_rate, fused=True)
        self._runner = StageRunner(embedder.device)
        if use_compiler:
            self._compile_backbone()
        self._network: nn.Module = embedder
        if distributed.get_world_size() > 1:
            self._network = nn.parallel.DistributedDataParallel(embedder, broadcast_buffers=False)

    @property
    def execution_path(self) -> str | None:
        """`eager` or `compiled`, or None if the backbone has not run."""
        return self._runner.paths.get(_STAGE_NAME)

    def get_stateful_objects(self) -> dict[str, StatefulObject]:
        return {"backbone": self._embedder.backbone, "head": self._head, "adamw": self._optimizer}

    def run_step(self, batch: MatcherBatch, step: int) -> Tensor:
        """Update the backbone and the sampled centres, and return this rank's part of the mean loss."""
        loss, sample = self._runner.run_stage(_STAGE_NAME, partial(self._compute_gradients, batch), autotune=True)
        self._head.update_centres(sample, step)
        self._optimizer.step()
        return loss.detach()

    def _compute_gradients(self, batch: MatcherBatch) -> tuple[Tensor, SampledCentres]:
        """Run the forward and the backward pass. `run_stage` repeats this after a compiler error."""
        self._optimizer.zero_grad()
        images, labels, classes = (tensor.to(self._embedder.device, non_blocking=True) for tensor in batch)
        embeddings = self._network(images)
        sample = self._head.select_centres(classes)
        # The ranks' slices may differ in size, so each divides by the size of the whole batch.
        loss = self._head(embeddings, labels, sample).sum() / self._batch_size
        # The ranks' gradients are averaged. This factor turns the average into their sum.
        scaled_loss = loss * distributed.get_world_size()
        scaled_loss.backward()
        return loss, sample

    def _compile_backbone(self) -> None:
        """Compile both passes before the first step.

        During a step, a rank that fell back to eager mode would repeat collectives that the others had finished.
        """
        self._runner.compile_modules([self._embedder.backbone])
        rank_batch_size = len(range(self._batch_size)[get_rank_slice()])
        crops = torch.zeros(rank_batch_size, CROP_SIZE, CROP_SIZE, 3, dtype=torch.uint8)
        self._runner.run_stage(_STAGE_NAME, lambda: self._embedder(crops).sum().backward(), autotune=True)


def _should_compile_backbone(job: MatcherTrainingJob, backbone: Backbone, remaining_steps: int) -> bool:
    remaining_images = remaining_steps * job.settings.batch
    saves_time = job.use_gpu and remaining_images >= _MIN_IMAGES_PER_RANK_TO_COMPILE * distributed.get_world_size()
    return should_compile(job.compile, saves_time) and not backbone.requires_host_sync


@torch.no_grad()
def compute_class_means(embedder: CropEmbedder, faces: ShardIndex) -> Tensor:
    """Return each identity's normalized mean embedding. The ranks divide the identities among themselves.

    These are the head's initial centres. Random ones would distort the pretrained embedding in the first steps.
    """
    embedding_sums = torch.zeros(faces.identity_count, embedder.backbone.embedding_size)
    for indices in batched(_sample_class_mean_indices(faces), _CLASS_MEAN_BATCH_SIZE):
        images = torch.from_numpy(np.stack(faces.read_images(indices)))
        labels = torch.from_numpy(faces.labels[list(indices)])
        embedding_sums.index_add_(0, labels, F.normalize(embedder(images)).cpu())
    return F.normalize(distributed.all_reduce_sum(embedding_sums.to(embedder.device)))


def _sample_class_mean_indices(faces: ShardIndex) -> Iterator[int]:
    """Yield the indices of up to `_MAX_FACES_PER_CLASS_MEAN` faces for each of this rank's identities."""
    for label in range(faces.identity_count)[get_rank_slice()]:
        shuffled_indices = np.random.default_rng(label).permutation(faces.get_identity_indices(label))
        yield from shuffled_indices[:_MAX_FACES_PER_CLASS_MEAN]
