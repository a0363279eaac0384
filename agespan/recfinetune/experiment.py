"""Run a fine-tuning experiment: load the data, train each arm, evaluate the arms and write the report."""

from collections.abc import Callable, Sequence
from pathlib import Path

from agespan.cluster.training_launcher import TrainingLauncher
from agespan.common.storage.files import wrap_storage_errors
from agespan.common.storage.lease import Lease, acquire_lease
from agespan.common.storage.output_guard import OutputConflictError, check_inputs_outside, get_relative_location
from agespan.common.storage.paths import StoragePath, parse_path
from agespan.config.recipe import Recipe
from agespan.evaluation import leakage
from agespan.evaluation.aligner import FaceAligner
from agespan.evaluation.benchmarks import AlignedBenchmark
from agespan.evaluation.sources import FaceSource
from agespan.manifests.run_record import read_run_record, register_run, write_run_record
from agespan.recfinetune.arm_evaluation import ArmEvaluation, evaluate_arms, load_arm_matchers
from agespan.recfinetune.arm_training import ArmTrainer, uses_model_selection
from agespan.recfinetune.controls import TrainingSets, build_training_sets
from agespan.recfinetune.data_splits import DataSplits, load_data_splits
from agespan.recfinetune.driver_models import DriverModels
from agespan.recfinetune.results import ArmRecord, ExperimentSettings, FinetuneReport, FinetuneResult, ReportSettings
from agespan.recfinetune.run_directory import RunDirectory
from agespan.recfinetune.run_request import RunRequest, check_run_replacement, extend_run_request, has_column_breakdown
from agespan.torch_utils.device_selection import count_local_gpus
from agespan.weights import resolver

type ReportWriter = Callable[[StoragePath, ArmEvaluation], FinetuneReport]
"""Writes the HTML page of an evaluation to a path, and returns the content of `report.json`."""


class FinetuneExperiment:
    """Fine-tunes the matcher of one recipe into one output directory, and resumes after an interruption."""

    def __init__(
        self,
        output_directory: StoragePath,
        recipe: Recipe,
        write_report: ReportWriter,
        *,
        resuming: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Check the hardware, the output directory and the matcher, and raise InputError if one is unusable.

        These checks need no data, so `agespan run` makes them before it builds the dataset. With `resuming`, the
        cluster may have fewer nodes than the recipe requests. With `overwrite`, any stored run may be replaced.
        """
        self._directory = RunDirectory(output_directory)
        self._recipe = recipe
        self._write_report = write_report
        self._overwrite = overwrite
        self._launcher = TrainingLauncher(
            recipe.hardware,
            count_local_gpus(recipe.device),
            recipe.finetune.batch,
            resuming=resuming or self._directory.settings_path.exists(),
        )

        local_matcher, matcher_info = resolver.resolve_matcher(recipe.models.matcher)
        local_model = resolver.LocalModel(Path(local_matcher.source), matcher_info)
        recorded_sha256 = local_model.get_resumable_info(self._directory.settings_path).sha256
        self._matcher_sha256 = matcher_info.sha256
        self._settings: ExperimentSettings = {
            "seed": recipe.seed,
            "finetune": recipe.finetune.model_dump() | {"choose": uses_model_selection(recipe)},
            "matcher": local_matcher.model_dump(exclude={"source"}) | {"sha256": recorded_sha256},
        }
        matcher_path = parse_path(recipe.models.matcher.source)
        if overwrite:
            check_inputs_outside([matcher_path], self._directory.list_outputs())
        else:
            self._directory.read_data_fingerprints(self._settings)  # Raises if the stored settings differ.

        self._models = DriverModels(local_matcher, self._launcher.driver_gpu)
        self._models.load_backbone()  # Raises if the matcher cannot be trained.
        self._inherited_templates = leakage.load_training_templates(matcher_path, matcher_info.sha256)

    def run_experiment(self, request: RunRequest, *, is_update: bool = False) -> FinetuneResult:
        """Run the stages that remain for `request`, and return the result.

        With `is_update`, the caller has already checked that the stored results may be replaced.
        """
        directory = self._directory
        self._check_input_paths(request)
        data_fingerprints = [source.compute_fingerprint(self._recipe) for source in request.sources]
        report_fingerprint = request.compute_report_fingerprint(self._recipe)
        report_settings: ReportSettings = {**self._settings, "data": data_fingerprints, "report": report_fingerprint}
        record = request.to_record(directory.root, self._recipe)
        with (
            wrap_storage_errors(),
            acquire_lease(directory.root) as lease,
            directory.open_temporary_directory() as temporary_directory,
            self._launcher.driver_gpu.open_scope(self._models.unload_models),
        ):
            finished_result = self._read_finished_result(report_settings)
            if not (finished_result or self._overwrite or is_update):
                check_run_replacement(directory, self._settings, data_fingerprints, request, record)
            for source in request.sources:
                if source.dataset:
                    register_run(source.dataset, directory.root)
            if finished_result:
                write_run_record(directory.root, record)
                directory.remove_stale_training_records()
                return finished_result

            splits, training_sets, benchmarks = self._prepare_data(request, temporary_directory)
            keep_controls = request.include_controls or not self._overwrite
            directory.initialize_run(self._settings, data_fingerprints, record, keep_controls=keep_controls)
            directory.remove_stale_training_records()

            arm_records = self._train_arms(splits, training_sets, lease)
            evaluation = self._evaluate_arms(splits, benchmarks, request, report_settings, arm_records)
            lease.check_ownership()
            report = self._write_report(directory.page_path, evaluation)
            directory.write_result(report, evaluation.private_details)
        return directory.read_result()

    def check_replaceable(self, dataset_directory: StoragePath) -> None:
        """Raise OutputConflictError unless the output directory is unused, or has a run on `dataset_directory` only."""
        if self._overwrite:
            return
        root = self._directory.root
        data_fingerprints = self._directory.read_data_fingerprints(self._settings)
        if not data_fingerprints:
            return
        record = read_run_record(root)
        expected_sources = [get_relative_location(dataset_directory, root)]
        if len(data_fingerprints) > 1 or (record and record.sources != expected_sources):
            raise OutputConflictError(f"{root} holds a matcher that was trained on another dataset")

    def update_experiment(self, source: FaceSource, breakdown: Sequence[str]) -> FinetuneResult:
        """Bring the run up to date with `source`, for `agespan run`. Call `check_replaceable` first.

        Controls, benchmarks and breakdowns that `agespan finetune` added to the run are kept, unless `overwrite`.
        """
        request = RunRequest([source], breakdown=breakdown)
        if self._overwrite:
            return self.run_experiment(request)
        if not breakdown and self._directory.has_result():
            result = self._directory.read_result()
            if self._is_up_to_date(result, source):
                self._directory.remove_stale_training_records()
                return result
        return self.run_experiment(extend_run_request(request, self._directory, self._recipe), is_update=True)

    def _is_up_to_date(self, result: FinetuneResult, source: FaceSource) -> bool:
        """Return whether `result` was trained on the current content of `source`, and its report may be kept."""
        has_run_record = read_run_record(self._directory.root) is not None
        if result["settings"]["data"] != [source.compute_fingerprint(self._recipe)]:
            return False
        # agespan 0.1.0 wrote no run record, and reported every table column without being asked to.
        return has_run_record or not has_column_breakdown(result)

    def _check_input_paths(self, request: RunRequest) -> None:
        """Raise InputError if the run would write into one of its inputs, or delete one."""
        for source in request.sources:
            source.check_output_outside(self._directory.root)
        if self._overwrite:
            check_inputs_outside(request.list_input_paths(), self._directory.list_outputs())

    def _read_finished_result(self, report_settings: ReportSettings) -> FinetuneResult | None:
        """Return the stored result if it was made with `report_settings`, and otherwise None."""
        directory = self._directory
        if not (directory.is_trained_on(self._settings, report_settings["data"]) and directory.has_result()):
            return None
        result = directory.read_result()
        return result if result["settings"]["report"] == report_settings["report"] else None

    def _prepare_data(
        self, request: RunRequest, temporary_directory: StoragePath
    ) -> tuple[DataSplits, TrainingSets, list[AlignedBenchmark]]:
        """Load the sources and align the benchmarks, so that bad input raises InputError before any training.

        The aligner's models are freed on return, because the training workers may be assigned their GPU.
        """
        recipe = self._recipe
        matcher = self._models.load_original_matcher()
        aligner = FaceAligner(recipe, matcher, self._models.create_runtime(), temporary_directory)
        splits = load_data_splits(request.sources, aligner, recipe, matcher, self._inherited_templates)
        training_sets = build_training_sets(
            splits.training_faces.rows, include_controls=request.include_controls, seed=recipe.seed
        )
        benchmarks = [benchmark.align_faces(aligner) for benchmark in request.benchmarks]
        return splits, training_sets, benchmarks

    def _train_arms(self, splits: DataSplits, training_sets: TrainingSets, lease: Lease) -> dict[str, ArmRecord]:
        arm_trainer = ArmTrainer(
            recipe=self._recipe,
            directory=self._directory,
            lease=lease,
            launcher=self._launcher,
            models=self._models,
            matcher_sha256=self._matcher_sha256,
            splits=splits,
        )
        return {arm: arm_trainer.train_arm(arm, rows) for arm, rows in training_sets.items()}

    def _evaluate_arms(
        self,
        splits: DataSplits,
        benchmarks: Sequence[AlignedBenchmark],
        request: RunRequest,
        settings: ReportSettings,
        arm_records: dict[str, ArmRecord],
    ) -> ArmEvaluation:
        matchers = load_arm_matchers(arm_records, self._directory, self._models)
        return evaluate_arms(
            matchers, splits, benchmarks, request, self._recipe, settings=settings, arm_records=arm_records
        )
