"""The scores of a perception study, as a table."""

from agespan.evaluation.perception.results import StudyScores
from agespan.manifests.age_groups import AGE_RANGES
from agespan.reports.tables import Table, format_number, format_with_interval

_TITLES_BY_KIND = {"who": "Who is this", "age": "Which age group", "better": "Which version is better"}


def create_study_table(scores: StudyScores) -> Table:
    scores_by_kind = scores["results"]
    groups = [group for group in AGE_RANGES if any(group in score["groups"] for score in scores_by_kind.values())]
    rows = [
        [
            _TITLES_BY_KIND[kind],
            str(score["answers"]),
            format_with_interval(score["rate"], score["interval"], ".2f"),
            f"{score['chance']:.2f}",
            *(format_number(score["groups"].get(group), ".2f") for group in groups),
        ]
        for kind, score in scores_by_kind.items()
    ]
    expected_version = "this dataset's image" if scores["versus"] else "the image with the higher similarity"
    note = (
        f"Rates are of correct answers. Between two versions, they are of answers that preferred {expected_version}. "
        "Brackets are 95% confidence intervals over respondents."
    )
    return Table(
        f"{scores['respondents']} respondent(s)", ["Question", "Answers", "Rate", "Chance", *groups], rows, note
    )
