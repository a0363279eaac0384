"""The training of a matcher in one process."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

from agespan import WorkError
from agespan.biometrics.embed import Matcher
from agespan.biometrics.networks.backbone import Backbone
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.finetune import FinetuneSettings
from agespan.manifests.shard_index import ShardIndex
from agespan.recfinetune.embedder import CropEmbedder
from agespan.recfinetune.train import MatcherTrainingJob, compute_class_means, train_matcher
from agespan.torch_utils.checkpoints import CheckpointStore
from tests.support.common import DEMO_MODELS


def create_job(rows, checkpoint_directory, **settings):
    return MatcherTrainingJob(
        matcher=DEMO_MODELS.matcher,
        faces=ShardIndex(rows),
        settings=FinetuneSettings(**settings),
        seed=0,
        checkpoints=CheckpointStore(checkpoint_directory),
    )


def test_class_means_equal_the_matchers_mean_embeddings(training_rows):
    real_faces = ShardIndex([row for row in training_rows if row.kind == "real"])
    matcher = Matcher(DEMO_MODELS.matcher, InferenceRuntime())
    expected = [
        matcher.compute_mean_embedding(real_faces.read_images(real_faces.get_identity_indices(label)))
        for label in range(real_faces.identity_count)
    ]
    embedder = CropEmbedder(Backbone(DEMO_MODELS.matcher), torch.device("cpu"))
    assert compute_class_means(embedder, real_faces).numpy() == pytest.approx(np.stack(expected), abs=1e-4)


class TestFinishedTraining:
    STEP_COUNT = 40

    @pytest.fixture(scope="class")
    @classmethod
    def checkpoints(cls, training_rows, tmp_path_factory):
        directory = tmp_path_factory.mktemp("checkpoints")
        job = create_job(training_rows, directory, steps=cls.STEP_COUNT, batch=32, learning_rate=1e-3)
        assert list(train_matcher(job)) == list(range(1, cls.STEP_COUNT + 1))
        return job.checkpoints

    def test_loss_decreases(self, checkpoints):
        losses = checkpoints.load_losses()
        assert np.mean(losses[-5:]) < 0.7 * np.mean(losses[:5])

    def test_batchnorm_statistics_are_unchanged(self, checkpoints):
        original_buffers = Backbone(DEMO_MODELS.matcher).named_buffers()
        original_statistics = {name: buffer for name, buffer in original_buffers if "running" in name}
        trained_weights = checkpoints.load_weights(self.STEP_COUNT)
        assert original_statistics
        assert all(trained_weights[name].equal(buffer) for name, buffer in original_statistics.items())


def test_resumed_run_equals_uninterrupted_run(training_rows, tmp_path):
    settings = {"steps": 6, "batch": 8, "learning_rate": 1e-3, "loss": "adaface", "classes": 1}
    uninterrupted_job = create_job(training_rows, tmp_path / "uninterrupted", **settings)
    list(train_matcher(uninterrupted_job))
    resumed_job = create_job(training_rows, tmp_path / "resumed", **settings)
    list(islice(train_matcher(resumed_job), 3))  # The last checkpoint is at step 2.
    assert list(train_matcher(resumed_job)) == [3, 4, 5, 6]
    torch.testing.assert_close(
        resumed_job.checkpoints.load_weights(6), uninterrupted_job.checkpoints.load_weights(6), rtol=0, atol=0
    )


@pytest.mark.gpu
def test_compiled_training_matches_eager_training(training_rows, tmp_path, compile_counter):
    use_gpu = torch.cuda.is_available()
    losses_by_mode = {}
    for compile_mode in ("never", "always"):
        job = create_job(training_rows, tmp_path / compile_mode, steps=6, batch=8)
        steps = list(train_matcher(replace(job, use_gpu=use_gpu, compile=compile_mode)))
        assert len(steps) == 6
        losses_by_mode[compile_mode] = job.checkpoints.load_losses()
    assert compile_counter.frame_count == 1
    assert losses_by_mode["always"] == pytest.approx(losses_by_mode["never"], rel=0.03 if use_gpu else 1e-4)


def test_training_continues_eagerly_after_a_compiler_error(training_rows, tmp_path, broken_compiler, caplog):
    job = create_job(training_rows, tmp_path, steps=2, batch=8)
    steps = train_matcher(replace(job, compile="always"))
    assert list(islice(steps, 2)) == [1, 2]
    with pytest.raises(StopIteration, match="eager"):
        next(steps)
    assert "Compilation for fine-tuning failed (OSError: no C compiler)" in caplog.text


def test_diverging_loss_raises_work_error(training_rows, tmp_path):
    job = create_job(training_rows, tmp_path, steps=9, learning_rate=1e30)
    with pytest.raises(WorkError, match="not finite"):
        list(train_matcher(job))
