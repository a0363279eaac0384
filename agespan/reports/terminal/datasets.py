"""Print the results of the commands that check, share and correct a dataset."""

from agespan.evaluation.perception.results import StudyPageResult, StudyScores
from agespan.manifests.audit.results import AuditResult
from agespan.manifests.formats.export_results import ExportResult
from agespan.reports.study_table import create_study_table
from agespan.reports.terminal.console import print_list, print_tables, print_text
from agespan.synth.results import ForgetResult


def print_audit_result(result: AuditResult) -> None:
    for finding in result["findings"]:
        print_text(f"{finding['severity']} ({finding['check']}): {finding['message']} {finding['remedy']}")
    print_text("The audit passed." if result["ok"] else "The audit failed.")
    if result["report"]:
        print_text(f"Report: {result['report']}")


def print_export_result(result: ExportResult) -> None:
    pairs = f", in {result['pairs']:,} pairs" if "pairs" in result else ""
    print_text(
        f"{result['images']:,} images of {result['people']:,} identities ({', '.join(result['splits'])}){pairs}."
    )
    print_text(f"Groups: {', '.join(result['groups']) or 'none'}.")
    photos = "real photos" if result["real"] else "no real photos"
    names = "names" if result["names"] else "no names"
    print_text(f"With {photos} and {names}: {result['out']}")


def print_forget_result(result: ForgetResult) -> None:
    print_text(f"The identity is removed, and {len(result['rewritten'])} shard(s) were rewritten.")
    print_list(result["notes"])


def print_study_result(result: StudyPageResult | StudyScores) -> None:
    if "page" in result:
        print_text(f"{result['questions']} questions: {result['page']}")
        print_list(result["notes"])
    else:
        print_tables([create_study_table(result)])
