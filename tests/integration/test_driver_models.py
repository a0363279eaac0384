"""`finetune` must keep no model on the driver's GPU while that GPU is assigned to its training workers."""

import gc

import agespan
from agespan.biometrics.detect import Detector
from agespan.biometrics.embed import Matcher
from agespan.biometrics.networks.backbone import Backbone
from agespan.cluster.driver_gpu import DriverGpu
from agespan.cluster.training_launcher import TrainingLauncher


def count_live_models():
    gc.collect()
    return sum(type(instance) in (Backbone, Detector, Matcher) for instance in gc.get_objects())


def test_finetune_can_unload_every_model_before_training(photos, tmp_path, monkeypatch):
    open_scope = DriverGpu.open_scope
    run_training = TrainingLauncher.run_training
    unload_callbacks = []
    model_counts = []

    def record_unload_callback(driver_gpu, unload_models):
        unload_callbacks.append(unload_models)
        return open_scope(driver_gpu, unload_models)

    def unload_models_and_train(launcher, *arguments):
        [unload_models] = unload_callbacks
        unload_models()
        model_counts.append(count_live_models())
        return run_training(launcher, *arguments)

    monkeypatch.setattr(DriverGpu, "open_scope", record_unload_callback)
    monkeypatch.setattr(TrainingLauncher, "run_training", unload_models_and_train)
    initial_count = count_live_models()
    overrides = {"workers": 1, "finetune.steps": 1, "finetune.batch": 8}
    agespan.finetune(photos, tmp_path / "out", recipe="demo", overrides=overrides)
    assert model_counts == [initial_count]
