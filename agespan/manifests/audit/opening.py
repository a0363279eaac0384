"""Open a dataset only if its files pass the audit."""

from agespan.common.errors import InputError
from agespan.common.storage.paths import PathLikeOrUrl
from agespan.manifests.audit.files import audit_dataset_files
from agespan.manifests.dataset import Dataset

_MAX_FINDINGS_IN_MESSAGE = 4


def open_audited_dataset(path: PathLikeOrUrl) -> Dataset:
    """Return the dataset at `path`. Raise InputError if `audit_dataset_files` has any finding."""
    dataset = Dataset.open(path)
    findings = audit_dataset_files(dataset)
    if findings:
        messages = " ".join(finding["message"] for finding in findings[:_MAX_FINDINGS_IN_MESSAGE])
        raise InputError(f"{dataset.root} fails its audit. {messages} {findings[0]['remedy']}")
    return dataset
