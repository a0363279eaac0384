"""Audit a dataset: first its files, and then on request its faces."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from agespan.common.storage.paths import PathLikeOrUrl
from agespan.manifests.audit.files import audit_dataset_files
from agespan.manifests.audit.findings import make_audit_result
from agespan.manifests.audit.results import AuditSummary
from agespan.manifests.dataset import Dataset

log = logging.getLogger(__name__)


def audit_dataset(
    dataset: Dataset,
    *,
    deep: bool,
    against: Sequence[PathLikeOrUrl],
    recipe: PathLikeOrUrl | None,
    overrides: Mapping[str, Any] | None,
) -> AuditSummary:
    """Check the files of `dataset`. If they have no finding, run the face checks that `deep` and `against` request."""
    findings = audit_dataset_files(dataset, read_all_shards=deep)
    checks_faces = deep or bool(against)
    if checks_faces and findings:
        log.warning("The faces were not examined, since the files must be repaired first.")
    elif checks_faces:
        from agespan.evaluation.face_audit import audit_faces  # It imports onnxruntime, which a file audit avoids.

        findings = audit_faces(dataset, deep, against, recipe, overrides)
    return make_audit_result(findings)
