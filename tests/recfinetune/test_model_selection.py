"""The selection of a checkpoint on the validation split."""

import torch

from agespan.biometrics.networks.backbone import Backbone
from agespan.recfinetune.model_selection import CheckpointEvaluator, select_best_candidate
from agespan.torch_utils.checkpoints import CheckpointStore
from tests.support.common import DEMO_MODELS

ORIGINAL = {"real": 0.1, "synthetic": 0.5}
WORSE_ON_REAL_PHOTOS = {"real": 0.12, "synthetic": 0.0}


def test_candidate_interpolates_between_original_and_checkpoint(faces, tmp_path):
    backbone = Backbone(DEMO_MODELS.matcher)
    name, parameter = next(backbone.named_parameters())
    original_weight = parameter.detach().clone()
    checkpoints = CheckpointStore(tmp_path)
    checkpoints.save_weights(5, {**backbone.state_dict(), name: original_weight + 1})
    evaluator = CheckpointEvaluator(faces.select_split("validation"), backbone, torch.device("cpu"))

    blended_backbone = evaluator.load_candidate(checkpoints, {"step": 5, "blend": 0.5})
    torch.testing.assert_close(blended_backbone.get_parameter(name), original_weight + 0.5)
    restored_backbone = evaluator.load_candidate(checkpoints, {"step": 0, "blend": 0.0})
    torch.testing.assert_close(restored_backbone.get_parameter(name), original_weight)


def test_original_is_selected_over_worse_equal_and_unmeasured_candidates():
    equal_candidate = dict(ORIGINAL)
    unmeasured_candidate = {"real": None, "synthetic": None}
    assert select_best_candidate(ORIGINAL, [WORSE_ON_REAL_PHOTOS, equal_candidate, unmeasured_candidate]) is ORIGINAL


def test_lowest_error_sum_is_selected_among_candidates_that_keep_the_real_error():
    second_best = {"real": 0.1, "synthetic": 0.3}
    best = {"real": 0.02, "synthetic": 0.35}
    assert select_best_candidate(ORIGINAL, [WORSE_ON_REAL_PHOTOS, second_best, best]) is best
