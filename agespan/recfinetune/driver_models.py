"""The models that the driver runs during an experiment."""

import tempfile
from pathlib import Path

from agespan.biometrics.embed import Matcher
from agespan.biometrics.networks.backbone import Backbone
from agespan.biometrics.runtime import InferenceRuntime
from agespan.cluster.driver_gpu import DriverGpu
from agespan.common.storage.paths import StoragePath
from agespan.config.models import MatcherSettings
from agespan.recfinetune.data_splits import DataSplits
from agespan.recfinetune.model_selection import CheckpointEvaluator
from agespan.torch_utils.devices import get_device
from agespan.torch_utils.precision import get_compute_dtype


class DriverModels:
    """Loads each model on first use, and caches it until `unload_models`.

    The driver may have to release its GPU to the training workers, and may use another device afterwards. Therefore no
    caller may keep a reference to a model while training runs.
    """

    def __init__(self, matcher_settings: MatcherSettings, driver_gpu: DriverGpu) -> None:
        """`matcher_settings` describe the original matcher, and must have a local source."""
        self.matcher_settings = matcher_settings
        self._driver_gpu = driver_gpu
        self._backbone: Backbone | None = None
        self._original_matcher: Matcher | None = None
        self._evaluator: CheckpointEvaluator | None = None

    def unload_models(self) -> None:
        self._backbone = None
        self._original_matcher = None
        self._evaluator = None

    def create_runtime(self) -> InferenceRuntime:
        """Return a runtime on the device that the driver may currently use."""
        return InferenceRuntime(self._driver_gpu.acquire())

    def load_backbone(self) -> Backbone:
        """Return the trainable form of the original matcher. Raise InputError if it cannot be trained or exported."""
        if self._backbone is None:
            device = get_device(self._driver_gpu.local_gpu_count > 0)
            self._backbone = Backbone(self.matcher_settings, get_compute_dtype(device))
        return self._backbone

    def load_original_matcher(self) -> Matcher:
        """Return the original matcher, for inference."""
        if self._original_matcher is None:
            self._original_matcher = Matcher(self.matcher_settings, self.create_runtime())
        return self._original_matcher

    def load_evaluator(self, splits: DataSplits) -> CheckpointEvaluator:
        """Return the evaluator of the validation split. Every call must pass the same `splits`."""
        if self._evaluator is None:
            device = get_device(self._driver_gpu.acquire())
            validation_faces = splits.primary_faces.select_split("validation")
            self._evaluator = CheckpointEvaluator(validation_faces, self.load_backbone(), device)
        return self._evaluator

    def load_exported_matcher(self, path: StoragePath) -> Matcher:
        """Return the ONNX matcher at `path`, which may be a URL. It is not cached."""
        with tempfile.TemporaryDirectory() as temporary_directory:  # onnxruntime reads only local files.
            local_path = Path(temporary_directory, "matcher.onnx")
            local_path.write_bytes(path.read_bytes())
            return Matcher(MatcherSettings(source=str(local_path)), self.create_runtime())
