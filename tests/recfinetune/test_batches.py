"""The sampling and loading of a matcher's training batches."""

import numpy as np
import pytest

from agespan.config.finetune import FinetuneSettings
from agespan.manifests.images import decode_jpeg
from agespan.manifests.shard_index import ShardIndex
from agespan.manifests.shards import iter_stored_images
from agespan.recfinetune.batches import MatcherBatchDataset
from agespan.torch_utils.loop import create_data_loader


@pytest.fixture(scope="module")
def shard_index(training_rows):
    return ShardIndex(training_rows)


def create_batches(shard_index, rank_slice=slice(None), **settings):
    return MatcherBatchDataset(shard_index, FinetuneSettings(**settings), seed=0, rank_slice=rank_slice)


def test_each_image_has_the_label_of_its_identity(shard_index, training_rows):
    identities = sorted({row.identity for row in training_rows})
    labelled_images = {
        (identities[label], shard_index.read_images([index])[0].tobytes())
        for index, label in enumerate(shard_index.labels)
    }
    expected = {(row.identity, decode_jpeg(jpeg).tobytes()) for row, jpeg in iter_stored_images(training_rows)}
    assert labelled_images == expected


def test_rank_receives_its_slice_of_the_batch_and_all_sampled_classes(shard_index):
    rank_slice = slice(1, None, 2)
    whole_batch = create_batches(shard_index, batch=9, classes=1)[3]
    rank_batch = create_batches(shard_index, rank_slice, batch=9, classes=1)[3]
    assert rank_batch.images.equal(whole_batch.images[rank_slice])
    assert rank_batch.labels.equal(whole_batch.labels[rank_slice])
    assert rank_batch.sampled_classes.equal(whole_batch.sampled_classes)


def test_sampled_classes_include_every_label(shard_index):
    batch = create_batches(shard_index, batch=9, classes=1)[3]
    assert set(batch.labels.tolist()) <= set(batch.sampled_classes.tolist())


def test_batches_differ_between_steps(shard_index):
    batches = create_batches(shard_index, batch=9)
    assert not batches[4].images.equal(batches[3].images)


def test_loader_processes_yield_the_same_batches_without_pickling(shard_index):
    batches = create_batches(shard_index, batch=4)
    batches.unpicklable_attribute = lambda: None
    steps = range(3, 7)
    loader = create_data_loader(batches, steps, loader_count=2, use_gpu=False)
    for step, loaded_batch in zip(steps, loader, strict=True):
        assert loaded_batch.images.equal(batches[step].images)


class TestPairSampling:
    @pytest.fixture(scope="class")
    @classmethod
    def pairs_by_gap_weight(cls, shard_index):
        """The N × 2 face indices of a large batch, for two values of `finetune.age_gaps`."""
        pairs = {}
        for gap_weight in (0, 10):
            batches = create_batches(shard_index, batch=4000, real_share=0.2, age_gaps=gap_weight)
            pairs[gap_weight] = batches.sample_face_indices(np.random.default_rng(0)).reshape(-1, 2)
        return pairs

    def test_fraction_of_real_photos_equals_real_share(self, shard_index, pairs_by_gap_weight):
        for pairs in pairs_by_gap_weight.values():
            assert shard_index.is_real[pairs].mean() == pytest.approx(0.2, abs=0.02)

    def test_each_pair_has_one_identity(self, shard_index, pairs_by_gap_weight):
        for pairs in pairs_by_gap_weight.values():
            first_labels, second_labels = shard_index.labels[pairs].T
            assert (first_labels == second_labels).all()

    def test_age_gaps_setting_increases_the_mean_gap(self, shard_index, pairs_by_gap_weight):
        mean_gaps = {
            gap_weight: np.abs(np.diff(shard_index.ages[pairs])).mean()
            for gap_weight, pairs in pairs_by_gap_weight.items()
        }
        assert mean_gaps[10] > 1.2 * mean_gaps[0]
