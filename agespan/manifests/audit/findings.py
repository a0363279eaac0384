"""Format the findings of an audit: the problem, the affected samples and the suggested fix."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from agespan.manifests.audit.results import AuditFinding, AuditSummary

DEFAULT_SUGGESTED_FIX = "Repeat the build command to repair it."
MAX_FINDING_SAMPLES = 100
_MAX_ITEMS_IN_MESSAGE = 5


class AuditCheck(NamedTuple):
    """A category of findings. `name` appears in the JSON result."""

    name: str
    suggested_fix: str = DEFAULT_SUGGESTED_FIX
    severity: Literal["error", "warning"] = "error"

    def make_finding(self, message: str, sample_keys: Iterable[str] = ()) -> AuditFinding:
        """Return a finding with `message` and the first `MAX_FINDING_SAMPLES` of the manifest keys `sample_keys`."""
        return {
            "check": self.name,
            "severity": self.severity,
            "message": message,
            "samples": list(sample_keys)[:MAX_FINDING_SAMPLES],
            "remedy": self.suggested_fix,
        }

    def report_items(
        self, description: str, items: Collection[object], sample_keys: Iterable[str] = ()
    ) -> Iterator[AuditFinding]:
        """Yield one finding with `description` and the first few of the sorted `items`, or none if `items` is empty."""
        if not items:
            return
        labels = sorted(str(item) for item in items)
        item_list = ", ".join(labels[:_MAX_ITEMS_IN_MESSAGE])
        omitted_count = len(labels) - _MAX_ITEMS_IN_MESSAGE
        if omitted_count > 0:
            item_list += f" and {omitted_count:,} more"
        yield self.make_finding(f"{description}: {item_list}.", sample_keys)

    def report_samples(self, description: str, keys: Collection[str]) -> Iterator[AuditFinding]:
        """Yield one finding about the samples with the manifest keys `keys`, or none if `keys` is empty."""
        sample_keys = sorted(str(key) for key in keys)  # A corrupt manifest may have null keys.
        return self.report_items(description, keys, sample_keys)


def make_audit_result(findings: list[AuditFinding]) -> AuditSummary:
    """Return the JSON result of an audit. `ok` is true if no finding has the severity `error`."""
    has_errors = any(finding["severity"] == "error" for finding in findings)
    return {"ok": not has_errors, "findings": findings}


def format_identity_label(identity: int, names_by_identity: Mapping[int, str]) -> str:
    """Return `NUMBER (NAME)`, or only the number if the name is unknown."""
    if identity in names_by_identity:
        return f"{identity} ({names_by_identity[identity]})"
    return str(identity)
