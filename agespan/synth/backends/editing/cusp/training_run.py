"""Run `agespan train-editor`: check the inputs, extract the frames, launch training and export the editor."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from agespan.biometrics.age_network import AgeNetwork
from agespan.biometrics.detect import Detector
from agespan.biometrics.framing import FRAMINGS
from agespan.biometrics.runtime import InferenceRuntime
from agespan.cluster.training_launcher import TrainingLauncher, TrainingTask, WorkerContext
from agespan.common.errors import InputError
from agespan.common.storage.files import wrap_storage_errors
from agespan.common.storage.lease import Lease, acquire_lease
from agespan.common.storage.output_guard import OutputConflictError, check_inputs_outside
from agespan.common.storage.paths import StoragePath
from agespan.config.editing import ArchitectureSettings
from agespan.config.models import AgeSettings
from agespan.config.recipe import Recipe
from agespan.evaluation.sources import FaceSource
from agespan.manifests.shard_index import ShardIndex
from agespan.synth.backends.editing.cusp.results import EditorTrainingRecord, TrainEditorResult
from agespan.synth.backends.editing.cusp.run_directory import EditorDirectory, EditorRunSettings
from agespan.synth.backends.editing.cusp.train import (
    EDITOR_LOSS_NAMES,
    EMA_STATE_KEY,
    EditorTrainingJob,
    run_editor_training,
)
from agespan.synth.backends.editing.cusp.training_data import LabelledImages, TrainingFrames
from agespan.torch_utils.device_selection import count_local_gpus, describe_missing_gpu
from agespan.torch_utils.loop import MeanLossHistory
from agespan.weights import editor_file, resolver

TRAINING_MODEL_ROLES = ("detector", "age")
"""The models of a recipe that training an editor needs."""

_MAX_CPU_SIZE_TIMES_WIDTH = 128 * 128
_LOSS_DECIMALS = 4


class EditorTrainingRun:
    """Trains one editor into one output directory, and resumes after an interruption."""

    def __init__(
        self, source: FaceSource, output_directory: StoragePath, recipe: Recipe, *, overwrite: bool = False
    ) -> None:
        """Check the ages, the hardware, the models and the output directory, and raise InputError if one is unusable.

        Nothing is written yet. With `overwrite`, a stored run that cannot be resumed may be replaced.
        """
        self._source = source
        self._directory = EditorDirectory(output_directory)
        self._recipe = recipe
        self._overwrite = overwrite
        self._images = LabelledImages.from_source(source.content)
        self._launcher = TrainingLauncher(
            recipe.hardware, count_local_gpus(recipe.device), recipe.editor.batch, resuming=output_directory.exists()
        )
        _check_editor_fits_device(recipe, has_gpus=self._launcher.has_gpus)

        model_sources = {role: getattr(recipe.models, role).source for role in TRAINING_MODEL_ROLES}
        self._resolved_models = resolver.resolve_models(model_sources, recipe.models)
        local_sources = {role: str(model.path) for role, model in self._resolved_models.items()}
        self._local_models = recipe.models.replace_sources(local_sources)
        # Raises if the age estimator cannot be converted to a differentiable network.
        AgeNetwork.from_settings(self._local_models.age, FRAMINGS[recipe.editor.framing], recipe.editor.size)

        self._settings = self._compute_run_settings()
        self._check_output_directory()

    def train_editor(self) -> TrainEditorResult:
        """Run the steps that remain up to `editor.steps`, write the editor, and return the result."""
        directory = self._directory
        total_steps = self._recipe.editor.steps
        with wrap_storage_errors(), acquire_lease(directory.root) as lease, self._launcher.driver_gpu.open_scope():
            completed_steps = directory.initialize_run(self._settings, total_steps, overwrite=self._overwrite)
            if directory.has_result():
                stored_result = directory.read_result()
                if stored_result["steps"] >= total_steps:
                    return stored_result
            frames = self._extract_frames()
            faces = frames.to_shard_index()
            self._launch_training(frames, faces, completed_steps, lease)
            lease.check_ownership()
            self._export_editor(frames, faces)
        return directory.read_result()

    def _compute_run_settings(self) -> EditorRunSettings:
        """Return the settings to store. They identify the models by hash, so that the model files may move."""
        recipe = self._recipe
        age_info = self._resolved_models["age"].get_resumable_info(self._directory.settings_path)
        detector_sha256 = self._resolved_models["detector"].info.sha256
        hashed_models = self._local_models.replace_sources({"detector": detector_sha256})
        return {
            "seed": recipe.seed,
            "editor": recipe.editor.model_dump(exclude={"steps"}),
            "age": {"kind": self._local_models.age.kind, "sha256": age_info.sha256},
            "faces": self._source.compute_fingerprint(recipe.model_copy(update={"models": hashed_models})),
        }

    def _check_output_directory(self) -> None:
        """Raise InputError if the directory holds another run, unless `overwrite` can delete it and keep the source."""
        try:
            self._directory.check_settings(self._settings)
        except OutputConflictError:
            if not self._overwrite:
                raise
            check_inputs_outside([self._source.content.root], [self._directory.private_directory])

    def _extract_frames(self) -> TrainingFrames:
        """Write the training frames. The detector is freed on return, because a worker may be assigned its GPU."""
        detector = None
        if not self._images.is_aligned:
            runtime = InferenceRuntime(self._launcher.driver_gpu.acquire())
            detector = Detector(self._local_models.detector, runtime)
        return TrainingFrames.from_images(self._images, self._directory.frames_directory, self._recipe.editor, detector)

    def _launch_training(self, frames: TrainingFrames, faces: ShardIndex, completed_steps: int, lease: Lease) -> None:
        """Run the steps after `completed_steps`, in this process or on workers, until the last checkpoint exists."""
        recipe = self._recipe
        job = EditorTrainingJob(
            age_settings=self._local_models.age,
            faces=faces,
            face_box=frames.median_face_box,
            settings=recipe.editor,
            seed=recipe.seed,
            checkpoints=self._directory.checkpoints,
        )
        task = TrainingTask(
            label="Training the editor",
            training_loop=partial(_train_on_worker, job, recipe.models.age, self._resolved_models["age"].info.sha256),
            completed_steps=completed_steps,
            total_steps=recipe.editor.steps,
            shard_paths=faces.shard_paths,
            rendezvous_directory=self._directory.frames_directory,
        )
        self._launcher.run_training(task, lease)

    def _export_editor(self, frames: TrainingFrames, faces: ShardIndex) -> None:
        """Write the averaged generator of the last checkpoint as the editor, with the record of its training."""
        state = self._directory.checkpoints.load_state()
        assert state is not None
        min_age = round(faces.ages.min())
        max_age = round(faces.ages.max())
        architecture_fields = self._recipe.editor.model_dump(include=set(ArchitectureSettings.model_fields))
        info = editor_file.EditorInfo(
            shape=ArchitectureSettings(**architecture_fields),
            ages=(min_age, max_age),
            box=frames.median_face_box,
            faces_only=self._is_exempt_from_safety_checker(),
        )
        weights = {name: tensor.numpy() for name, tensor in state[EMA_STATE_KEY].items()}
        image_hashes = [frame.image_hash for frame in frames.frames] + self._images.list_source_photo_hashes()
        history = MeanLossHistory(state)
        record: EditorTrainingRecord = {
            "steps": history.completed_steps,
            "faces": len(frames.frames),
            "ages": [min_age, max_age],
            "losses": [_label_loss_row(row) for row in history.rows],
        }
        serialized_editor = editor_file.serialize_editor(info, weights, image_hashes)
        self._directory.write_result(serialized_editor, record, frames.skip_reasons_by_name)

    def _is_exempt_from_safety_checker(self) -> bool:
        """Return whether the frames come from a generator that needs no safety checker, or from the demo's drawings."""
        if dataset := self._source.dataset:
            return "safety_checker" not in dataset.read_info().models
        return not self._images.is_aligned and resolver.is_demo_detector(self._local_models.detector)


def _check_editor_fits_device(recipe: Recipe, *, has_gpus: bool) -> None:
    """Raise InputError if `device=auto` would fall back to the CPU for a large editor."""
    is_large = recipe.editor.size * recipe.editor.width > _MAX_CPU_SIZE_TIMES_WIDTH
    if is_large and recipe.device == "auto" and not has_gpus:
        raise InputError(
            f"{describe_missing_gpu()} An editor of this size needs months on a CPU. Lower editor.size "
            "and editor.width, or add --set device=cpu."
        )


def _train_on_worker(
    job: EditorTrainingJob, recipe_age_settings: AgeSettings, driver_sha256: str, context: WorkerContext
) -> Iterator[int]:
    """Train in `context`. A cluster node resolves `recipe_age_settings`, since it lacks the driver's files."""
    if context.is_cluster_node:
        node_model = resolver.resolve_onnx_model("age", recipe_age_settings.source)
        resolver.check_same_model("age", node_model.info.sha256, driver_sha256, recipe_age_settings.source)
        job = replace(job, age_settings=recipe_age_settings.model_copy(update={"source": str(node_model.path)}))
    yield from run_editor_training(replace(job, use_gpu=context.use_gpu, loader_count=context.loader_count))


def _label_loss_row(row: list[float]) -> dict[str, float]:
    """Return a row of `MeanLossHistory` as rounded values by name."""
    names = ("step", *EDITOR_LOSS_NAMES)
    return {name: round(value, _LOSS_DECIMALS) for name, value in zip(names, row, strict=True)}
