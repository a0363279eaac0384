"""Score the answer files that a study page saves."""

import json
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Annotated

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from agespan.common.errors import InputError
from agespan.common.grouping import group_by
from agespan.common.storage.files import read_limited_bytes
from agespan.common.storage.listing import ListingCache
from agespan.common.storage.paths import StoragePath, read_if_present
from agespan.evaluation.perception.results import KeyEntry, QuestionKindScore, StudyKey, StudyScores
from agespan.evaluation.statistics.intervals import compute_mean_interval
from agespan.manifests.age_groups import AGE_RANGES

_MAX_ANSWER_FILE_BYTES = 100_000
_KEY_FILE_PREFIX = "key-"

type _Choices = Mapping[int, int]
"""One respondent's option index for each question index."""


class _AnswerFile(BaseModel):
    study: Annotated[str, Field(pattern="^[0-9a-f]{12}$")]
    respondent: str
    answers: dict[NonNegativeInt, NonNegativeInt]


def get_key_path(study_directory: StoragePath, study_id: str) -> StoragePath:
    return study_directory / f"{_KEY_FILE_PREFIX}{study_id}.json"


def read_study_key(study_directory: StoragePath, study_id: str) -> StudyKey | None:
    stored = read_if_present(get_key_path(study_directory, study_id))
    return json.loads(stored) if stored else None


def score_answer_files(study_directory: StoragePath, locations: Sequence[StoragePath]) -> StudyScores:
    """Score the files at or under `locations`. A respondent who saved twice counts once, with the fuller file."""
    paths = [path for location in locations for path in _list_answer_files(location)]
    files_by_path = {path: _read_answer_file(path) for path in paths}
    study_id = files_by_path[paths[0]].study
    key = read_study_key(study_directory, study_id)
    if key is None:
        raise InputError(
            f"{paths[0]} answers the study {study_id}, whose key is not in {study_directory}. "
            "Give the --out that it had."
        )
    questions = key["questions"]
    choices_by_respondent = {}
    for path, file in sorted(files_by_path.items(), key=lambda item: len(item[1].answers)):
        if file.study != study_id:
            raise InputError(f"{path} and {paths[0]} answer different studies. Score them separately.")
        for index, choice in file.answers.items():
            if index >= len(questions) or choice >= questions[index]["options"]:
                raise InputError(f"{path} has an answer that the study does not offer.")
        choices_by_respondent[file.respondent] = file.answers
    return _score_choices(key, [choices for choices in choices_by_respondent.values() if choices])


def _list_answer_files(location: StoragePath) -> list[StoragePath]:
    if not location.is_dir():
        return [location]
    paths = [location.joinpath(*parts) for parts in ListingCache().list_files(location)]
    paths = [path for path in paths if path.suffix.lower() == ".json" and not path.name.startswith(_KEY_FILE_PREFIX)]
    if not paths:
        raise InputError(f"{location} holds no answer files.")
    return paths


def _read_answer_file(path: StoragePath) -> _AnswerFile:
    text = read_limited_bytes(path, _MAX_ANSWER_FILE_BYTES, "answers").decode("utf-8-sig", "replace")
    try:
        return _AnswerFile.model_validate_json(text)
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise InputError(f"{path} is not an answer file that the study page saved: {reason}.") from None


def _score_choices(key: StudyKey, respondents: Sequence[_Choices]) -> StudyScores:
    questions = key["questions"]
    scores_by_kind = {}
    for kind, indices in group_by(range(len(questions)), lambda index: questions[index]["kind"]).items():
        if score := _score_questions({index: questions[index] for index in indices}, respondents):
            scores_by_kind[kind] = score
    return {"study": key["study"], "respondents": len(respondents), "versus": key["versus"], "results": scores_by_kind}


def _score_questions(
    questions_by_index: Mapping[int, KeyEntry], respondents: Sequence[_Choices]
) -> QuestionKindScore | None:
    """Score one kind of question, with respondents as the independent samples. Return None if it has no answer."""
    respondent_rates = []
    chance_rates = []
    outcomes_by_group: dict[str, list[bool]] = {}
    for choices in respondents:
        outcomes = []
        for index, question in questions_by_index.items():
            if index in choices:
                is_expected = choices[index] == question["expected"]
                outcomes.append(is_expected)
                outcomes_by_group.setdefault(question["group"], []).append(is_expected)
                chance_rates.append(1 / question["options"])
        if outcomes:
            respondent_rates.append(fmean(outcomes))
    if not respondent_rates:
        return None
    interval = compute_mean_interval(respondent_rates)
    return {
        "answers": len(chance_rates),
        "rate": fmean(respondent_rates),
        "interval": [max(interval[0], 0), min(interval[1], 1)] if interval else None,
        "chance": fmean(chance_rates),
        "groups": {group: fmean(outcomes_by_group[group]) for group in AGE_RANGES if group in outcomes_by_group},
    }
