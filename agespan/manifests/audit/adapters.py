"""Check the saved LoRA adapters. They are private and optional, so every finding is a warning."""

from collections.abc import Iterator

from agespan.manifests.audit.findings import AuditCheck
from agespan.manifests.audit.results import AuditFinding
from agespan.manifests.build_state.adapters import list_adapter_files
from agespan.manifests.dataset import Dataset
from agespan.manifests.schema import DatasetInfo


def audit_adapters(dataset: Dataset, info: DatasetInfo, *, verify_hashes: bool) -> Iterator[AuditFinding]:
    """Report the adapters of identities that `info` lacks and, with `verify_hashes`, the corrupt ones."""
    identities = {identity for split_identities in info.identities.values() for identity in split_identities}
    adapters = list_adapter_files(dataset)
    orphan_names = [adapter.path.name for adapter in adapters if adapter.identity not in identities]
    check = AuditCheck("adapters", "Delete them from private/adapters.", "warning")
    yield from check.report_items("Adapters belong to no identity of the dataset", orphan_names)
    if verify_hashes:
        corrupt_names = [
            adapter.path.name for adapter in adapters if not adapter.read_content(adapter.read_fingerprint())
        ]
        check = AuditCheck("adapters", "Restore them from a copy, or an extension will train them again.", "warning")
        yield from check.report_items("Adapters differ from their hashes", corrupt_names)
