"""`agespan study`: write a perception study, or score its answers."""

from collections.abc import Sequence

from agespan.common.errors import InputError
from agespan.common.storage.files import resolve_output_directory
from agespan.common.storage.paths import PathLikeOrUrl, is_subpath, resolve_path
from agespan.evaluation.perception.results import StudyPageResult, StudyScores
from agespan.evaluation.perception.scoring import score_answer_files
from agespan.manifests.audit.opening import open_audited_dataset
from agespan.manifests.dataset import Dataset
from agespan.reports.study_page import StudyRequest, write_study_page

MAX_QUESTIONS = 200


def study(
    dataset: PathLikeOrUrl,
    *,
    answers: Sequence[PathLikeOrUrl] = (),
    out: PathLikeOrUrl | None = None,
    versus: PathLikeOrUrl | None = None,
    questions: int = 12,
    anonymous: bool = False,
    overwrite: bool = False,
) -> StudyPageResult | StudyScores:
    """Write a perception study as one offline page, or score the answer files that the page saves.

    Args:
        dataset: The dataset's directory or URL.
        answers: Answer files, or directories of them. If there are any, they are scored and nothing is written.
        out: The directory of the page and its key. The default is the dataset's `private/study`.
        versus: Another dataset of the same identities, for the questions that compare two versions.
        questions: The number of questions of each kind.
        anonymous: Show no real photo and no name.
        overwrite: Replace the page of a different command line.

    Returns:
        The study's id and the page's path, or with `answers` the rate of expected answers for each kind of question.

    Raises:
        InputError: A dataset, an answer file or `out` cannot be used.
    """
    opened = Dataset.open(dataset)
    if out is None and not opened.private_directory.exists():
        raise InputError(f"{opened.root} has no private/ directory for the study. Name another with --out.")
    directory = opened.study_directory if out is None else resolve_output_directory(out)
    if is_subpath(directory, opened.root) and directory != opened.study_directory:
        raise InputError(f"{directory} lies inside the dataset, and would become part of it. Choose another --out.")
    if answers:
        return score_answer_files(directory, [resolve_path(location) for location in answers])
    if not 1 <= questions <= MAX_QUESTIONS:
        raise InputError(f"A study has 1 to {MAX_QUESTIONS} questions of each kind, not {questions}.")
    other_dataset = None if versus is None else open_audited_dataset(versus)
    request = StudyRequest(open_audited_dataset(dataset), other_dataset, questions, anonymous)
    return write_study_page(request, directory, overwrite=overwrite)
