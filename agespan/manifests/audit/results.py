"""The JSON types of `agespan audit`."""

from typing import Literal, TypedDict


class AuditFinding(TypedDict):
    """One failed check."""

    check: str
    severity: Literal["error", "warning"]
    message: str
    samples: list[str]
    """The manifest keys of affected samples."""
    remedy: str


class AuditSummary(TypedDict):
    """The findings of an audit, and whether it passed."""

    ok: bool
    """False if any finding is an error."""
    findings: list[AuditFinding]


class AuditResult(AuditSummary):
    """The result of `agespan.audit`."""

    report: str | None
    """The path of `audit.html`, if it was written."""
