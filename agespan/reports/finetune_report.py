"""Complete the report of a fine-tuning run with its verdicts and notes, and write its page."""

from agespan.common.storage.paths import StoragePath
from agespan.manifests.schema import DatasetInfo
from agespan.recfinetune.arm_evaluation import ArmEvaluation
from agespan.recfinetune.results import FinetuneReport
from agespan.reports import limitations
from agespan.reports.matcher_pages import write_finetune_page
from agespan.reports.summary import list_model_bias_notes, summarize_targets
from agespan.reports.verdict import compute_verdicts


def write_finetune_report(page_path: StoragePath, evaluation: ArmEvaluation) -> FinetuneReport:
    """Write the HTML page of `evaluation` to `page_path`, and return the content of `report.json`."""
    dataset_info = evaluation.dataset.read_info() if evaluation.dataset else None
    report: FinetuneReport = {
        "verdict": compute_verdicts(evaluation.measurements, evaluation.possible_duplicate_count > 0),
        **evaluation.measurements,
        "groups": summarize_targets(evaluation.test_rows) if dataset_info else [],
        "notes": _list_notes(evaluation, dataset_info),
    }
    write_finetune_page(page_path, report, evaluation.dataset)
    return report


def _list_notes(evaluation: ArmEvaluation, dataset_info: DatasetInfo | None) -> list[str]:
    """Return the limitations of the measurements. `dataset_info` is None for a photo collection."""
    measurements = evaluation.measurements
    notes = []
    if dataset_info and dataset_info.drawn:
        notes.append(limitations.DEMO_DATA_NOTICE)
    notes += limitations.list_finetune_limitations(measurements, evaluation.possible_duplicate_count)
    if dataset_info:
        notes += list_model_bias_notes(dataset_info, measurements["settings"]["matcher"]["sha256"])
    return notes
