"""The optimized forward and backward pass of a matcher."""

import torch

from agespan.biometrics.networks.backbone import Backbone, normalize_crops
from agespan.config.finetune import FinetuneSettings
from agespan.manifests.shard_index import ShardIndex
from agespan.recfinetune.batches import MatcherBatchDataset
from agespan.recfinetune.embedder import CropEmbedder
from tests.support.common import DEMO_MODELS


def compute_gradients(embeddings, backbone):
    return torch.autograd.grad(embeddings.sin().mean(), list(backbone.parameters()))


def test_cpu_gradients_match_those_of_the_plain_backbone(training_rows):
    backbone = Backbone(DEMO_MODELS.matcher)
    batches = MatcherBatchDataset(ShardIndex(training_rows), FinetuneSettings(batch=19), seed=0, rank_slice=slice(None))
    crops = batches[1].images
    embedder = CropEmbedder(backbone, torch.device("cpu"))
    gradients = compute_gradients(embedder(crops), backbone)
    expected = compute_gradients(backbone(normalize_crops(crops)), backbone)
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-4)
