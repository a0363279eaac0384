"""`agespan export`: write a dataset in another tool's format."""

from collections.abc import Sequence

from agespan.common.storage.files import resolve_output_directory
from agespan.common.storage.paths import PathLikeOrUrl
from agespan.manifests.audit.opening import open_audited_dataset
from agespan.manifests.formats.export_results import ExportResult
from agespan.manifests.formats.exporter import DatasetExporter, ExportRequest
from agespan.reports.cards import write_export_card


def export(
    dataset: PathLikeOrUrl,
    out: PathLikeOrUrl,
    *,
    to: str,
    splits: Sequence[str] = (),
    groups: Sequence[str] = (),
    real: bool = False,
    names: bool = False,
    overwrite: bool = False,
) -> ExportResult:
    """Export a dataset's aged images. The export is complete once it has its README.md.

    Args:
        dataset: The dataset's directory or URL.
        out: The output directory or URL.
        to: The format: `folders`, `recordio`, `bin` or `huggingface`.
        splits: The splits to export. The default depends on the format.
        groups: Age groups, or `reconstruction` for the unaged images. The default is every age group.
        real: Include real photos.
        names: Include the identities' names.
        overwrite: Replace the results of a different command line.

    Returns:
        The splits, groups and counts that were written.

    Raises:
        InputError: The dataset fails its audit or lacks what was requested, or `out` cannot be used.
    """
    group_set = frozenset([groups] if isinstance(groups, str) else groups)
    request = ExportRequest(to, splits, group_set, include_real=real, include_names=names)
    output_directory = resolve_output_directory(out)
    exporter = DatasetExporter(open_audited_dataset(dataset), request, output_directory)
    return exporter.write_export(write_export_card, overwrite=overwrite)
