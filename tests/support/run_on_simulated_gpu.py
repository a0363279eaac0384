"""Run every GPU code path on `simulated_gpu`, and print the names of the operators that ran there.

python -m tests.support.run_on_simulated_gpu PHOTOS DATASET OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import agespan
from agespan.config.recipe import load_recipe
from agespan.manifests.dataset import Dataset
from agespan.synth.backends.dreambooth.losses import LOSS_FUNCTIONS
from agespan.synth.backends.registry import get_model_sources, get_regularization_groups
from agespan.synth.jobs import DetectionJob, IdentityJob, RegularizationJob, WorkerConfig, Workload
from agespan.synth.worker import tasks
from tests.support import simulated_gpu
from tests.support.common import MINIMAL_OVERRIDES, save_safety_checker

BASE_OVERRIDES = MINIMAL_OVERRIDES | {
    "personalize.steps": 2,
    "personalize.batch": 1,
    "sample.groups": ["old"],
    "edit.steps": 2,
    "finetune.steps": 2,
    "editor": {"size": 32, "width": 16, "steps": 1, "batch": 2},
    "gates": ["quality"],
    "models.quality": load_recipe("demo").models.matcher.source,
    "limits.quality": 0,
}
OVERRIDES_BY_BUILD = {
    "full": {
        "personalize": {
            "text_encoder": True,
            "max_grad_norm": 1,
            "age_captions": True,
            "losses": dict.fromkeys(LOSS_FUNCTIONS, 1),
        },
        "sample": {
            "tuning_scale": 0.5,
            "steering": 0.1,
            "corrections": 1,
            "head_start": 0.5,
            "head_start_from": "photos",
            "identity_guidance": 0.1,
            "refinement": {"steps": 1},
        },
    },
    "lora": {
        "personalize": {"lora_rank": 2, "lora_layers": "all"},
        "sample": {"scheduler": "ddim", "guided": 0.5, "deep_every": 2},
    },
    "editing": {"engine": "diffusion"},
}


def check_mixed_devices_raise():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=simulated_gpu.DEVICE) + torch.ones(2)


def build_identities(photos, output_directory, overrides):
    """Run all jobs of a build of two identities on one worker, with a safety checker that flags nothing."""
    recipe = load_recipe("demo", BASE_OVERRIDES, [(overrides, Path())])
    checker_directory = output_directory / "checker"
    save_safety_checker(checker_directory, checker_directory, threshold=2)
    model_paths = get_model_sources(recipe) | {"safety_checker": str(checker_directory)}
    config = WorkerConfig(recipe, Dataset(output_directory), model_paths, use_gpu=True, thread_count=1)
    worker = tasks.start_worker(config)
    for group in get_regularization_groups(recipe):
        tasks.prepare_regularization(worker, RegularizationJob(group, None))
    jobs = []
    for identity, identity_directory in enumerate(sorted(photos.iterdir())[:2]):
        photo_paths = sorted(str(path) for path in identity_directory.iterdir())[:2]
        detections = tasks.detect_identity_faces(worker, DetectionJob(identity, photo_paths))
        jobs.append(IdentityJob(identity, "test", detections.face_detections, [], "build"))
    for result in tasks.build_identities(worker, jobs, Workload(identity_count=2, jobs_per_call=2)):
        assert result.summary.failure is None
        assert "cpu" not in result.execution_paths.values(), result.execution_paths


def run_commands(photos, dataset, output_directory):
    """Fine-tune a matcher, train an editor, and edit a photo with each engine."""
    options = {"recipe": "demo", "overrides": BASE_OVERRIDES | {"device": "cuda", "workers": 1}}
    editor_directory = output_directory / "editor"
    agespan.finetune(dataset, output_directory / "finetune", **options)
    agespan.train_editor(dataset, editor_directory, **options)
    photo = min(photos.glob("*/*"))
    agespan.edit(photo, output_directory / "diffusion.png", ages=[60], **options)
    agespan.edit(photo, output_directory / "network.png", ages=[30], editor=editor_directory, **options)


def main(photos, dataset, output_directory):
    check_mixed_devices_raise()
    with (
        patch("agespan.synth.worker.state.check_gpu"),
        patch("agespan.torch_utils.device_selection._count_usable_gpus", return_value=1),
        patch("agespan.cluster.placement.get_loader_count", return_value=0),
    ):
        for build_name, overrides in OVERRIDES_BY_BUILD.items():
            build_identities(photos, output_directory / build_name, overrides)
        run_commands(photos, dataset, output_directory)
    print(*sorted(simulated_gpu.operation_names))


if __name__ == "__main__":
    main(*(Path(argument) for argument in sys.argv[1:]))
