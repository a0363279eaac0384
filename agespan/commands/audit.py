"""`agespan audit`: verify that a dataset matches its manifest."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from agespan.common.storage.files import resolve_output_directory
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath
from agespan.evaluation.dataset_audit import audit_dataset
from agespan.manifests.audit.results import AuditResult
from agespan.manifests.dataset import Dataset


def audit(
    dataset: PathLikeOrUrl,
    *,
    deep: bool = False,
    against: Sequence[PathLikeOrUrl] = (),
    out: PathLikeOrUrl | None = None,
    recipe: PathLikeOrUrl | None = None,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> AuditResult:
    """Check a dataset's hashes, counts, keys and splits against its manifest.

    Args:
        dataset: The dataset's directory or URL.
        deep: Also decode every image, and check it for copying, identity drift, duplicate identities and age errors.
        against: Benchmarks or photo collections to search for the dataset's identities.
        out: The directory for `audit.html`, outside the dataset. Without it, an audit with findings, `deep` or
            `against` writes the page to the dataset's `private/` directory, if that exists and is writable.
        recipe: The preset or recipe file whose models check the faces. Defaults to the dataset's recipe.
        overrides: Recipe values by dotted key, such as `{"limits.similarity": 0.25}`.
        overwrite: Replace a page in `out` that this command line did not write.

    Returns:
        `findings`; `ok`, which is false if any finding is an error; and `report`, the page's path or None.

    Raises:
        InputError: `dataset` is not a dataset, a model or benchmark is unusable, or `out` may not be written.
            A failed check raises nothing.
    """
    source = Dataset.open(dataset)
    directory = None
    if out is not None:
        from agespan.evaluation.audit_directory import AuditDirectory  # Its imports would slow a plain audit.

        root = resolve_output_directory(out)
        directory = AuditDirectory(
            root, source, deep=deep, against=against, recipe=recipe, overrides=overrides, overwrite=overwrite
        )
    summary = audit_dataset(source, deep=deep, against=against, recipe=recipe, overrides=overrides)

    def write_page(path: StoragePath) -> None:
        from agespan.reports.audit_page import write_audit_page  # Its imports would slow a plain audit.

        write_audit_page(path, source, summary)

    if directory is not None:
        return {**summary, "report": str(directory.write_page(write_page))}
    if summary["findings"] or deep or against:
        with suppress(OSError):  # A read-only dataset can still be audited.
            if source.private_directory.exists():
                write_page(source.audit_page_path)
                return {**summary, "report": str(source.audit_page_path)}
    return {**summary, "report": None}
