"""The JSON types of `agespan study`."""

from typing import Literal, TypedDict, final

from agespan.evaluation.statistics.results import Interval

type QuestionKind = Literal["who", "age", "better"]


class KeyEntry(TypedDict):
    """One question in a study key."""

    kind: QuestionKind
    group: str
    options: int
    expected: int
    """The index of the correct option."""


class StudyKey(TypedDict):
    """The content of `key-STUDY.json`, which scores the answers to one page."""

    study: str
    versus: bool
    questions: list[KeyEntry]


@final
class StudyPageResult(TypedDict):
    """The result of `agespan.study` without answers."""

    study: str
    page: str
    questions: int
    notes: list[str]


class QuestionKindScore(TypedDict):
    """The answers to one kind of question. Each rate is the fraction that chose the expected option."""

    answers: int
    rate: float
    interval: Interval | None
    chance: float
    groups: dict[str, float]


@final
class StudyScores(TypedDict):
    """The result of `agespan.study` with answers."""

    study: str
    respondents: int
    versus: bool
    results: dict[QuestionKind, QuestionKindScore]
