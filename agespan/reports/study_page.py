"""Write a perception study as one offline page. Its key is a separate file, so respondents cannot read it."""

import random
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow.compute as pc

from agespan.common.errors import InputError
from agespan.common.grouping import group_by
from agespan.common.hashing import compute_fingerprint
from agespan.common.storage.files import write_json
from agespan.common.storage.output_guard import OutputGuard
from agespan.common.storage.paths import StoragePath
from agespan.evaluation.perception.questions import QuestionSampler, StudyImage, StudyQuestion
from agespan.evaluation.perception.results import KeyEntry, StudyKey, StudyPageResult
from agespan.evaluation.perception.scoring import get_key_path, read_study_key
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.schema import ManifestRow
from agespan.reports.contact_sheet import to_jpeg_data_url
from agespan.reports.rendering import write_template

_PAGE_NAME = "study.html"
_MAX_IDENTITY_COUNT = 500
_STUDY_ID_LENGTH = 12


@dataclass(frozen=True)
class StudyRequest:
    """The arguments that determine a study."""

    dataset: Dataset
    other_dataset: Dataset | None
    questions_per_kind: int
    is_anonymous: bool

    @property
    def shows_real_photos(self) -> bool:
        return self.dataset.has_real_photos and not self.is_anonymous


def write_study_page(request: StudyRequest, directory: StoragePath, *, overwrite: bool) -> StudyPageResult:
    """Write `study.html` and its key in `directory`."""
    names = {entry.identity: entry.name for entry in BuildStateStore(request.dataset).read_identities()}
    questions = _sample_questions(request, names)
    key_entries: list[KeyEntry] = [
        {"kind": item.kind, "group": item.group, "options": len(item.options), "expected": item.expected_index}
        for item in questions
    ]
    data_urls = _read_data_urls(request, questions)
    study_id = compute_fingerprint(key_entries, sorted(data_urls.values()))[:_STUDY_ID_LENGTH]
    key: StudyKey = {"study": study_id, "versus": bool(request.other_dataset), "questions": key_entries}

    page_path = directory / _PAGE_NAME
    arguments = {
        "dataset": request.dataset.root,
        "versus": request.other_dataset.root if request.other_dataset else None,
        "questions": request.questions_per_kind,
        "anonymous": request.is_anonymous,
    }
    guard = OutputGuard(directory, "study", arguments, overwrite=overwrite)
    existing_names = [_PAGE_NAME] if page_path.exists() else []
    guard.check_conflicts(existing_names, lambda: _is_repetition(page_path, study_id, request))
    guard.write_record()
    write_json(get_key_path(directory, study_id), key)
    write_template(page_path, "study.html", banner=None, study=study_id, questions=questions, data_urls=data_urls)
    guard.write_record([_PAGE_NAME])

    private_content = []
    if request.shows_real_photos:
        private_content.append("real photos")
    if names and not request.is_anonymous:
        private_content.append("names")
    notes = [f"The page shows {' and '.join(private_content)}. --anonymous leaves them out."] if private_content else []
    return {"study": study_id, "page": str(page_path), "questions": len(questions), "notes": notes}


def _sample_questions(request: StudyRequest, names: Mapping[int, str]) -> list[StudyQuestion]:
    """Sample questions with the dataset's seed, or raise InputError if it has too few images for any."""
    info = request.dataset.read_info()
    rng = random.Random(info.recipe["seed"])
    other_rows = _read_rows_of_same_identities(names, request.other_dataset) if request.other_dataset else None
    if other_rows:
        identities = sorted(other_rows)
    else:
        identities = sorted(identity for split_identities in info.identities.values() for identity in split_identities)
    rows = _read_image_rows(request.dataset, rng.sample(identities, min(len(identities), _MAX_IDENTITY_COUNT)))
    if not request.shows_real_photos:
        rows = [row for row in rows if row.kind != "real"]
    sampler = QuestionSampler(rows, {} if request.is_anonymous else names, other_rows, rng)
    questions = sampler.sample_questions(request.questions_per_kind)
    if not questions:
        raise InputError(f"{request.dataset.root} has too few aged images for any question.")
    return questions


def _read_image_rows(dataset: Dataset, identities: Sequence[int]) -> list[ManifestRow]:
    return dataset.read_rows(pc.field("identity").isin(identities) & pc.field("shard").is_valid())


def _read_rows_of_same_identities(names: Mapping[int, str], other: Dataset) -> dict[int, list[ManifestRow]]:
    """Return the images of `other` by the identity that has the same name in `names`."""
    identities_by_name = {name: identity for identity, name in names.items()}
    identity_mapping = {
        entry.identity: identities_by_name[entry.name]
        for entry in BuildStateStore(other).read_identities()
        if entry.name in identities_by_name
    }
    if not identity_mapping:
        raise InputError(
            f"--versus needs a dataset of the same identities, and {other.root} shares no name with this one."
        )
    rows = _read_image_rows(other, list(identity_mapping)[:_MAX_IDENTITY_COUNT])
    return group_by(rows, lambda row: identity_mapping[row.identity])


def _read_data_urls(request: StudyRequest, questions: Sequence[StudyQuestion]) -> dict[StudyImage, str]:
    """Read each image as its aligned crop, so that neither framing nor size reveals its source."""
    images = {image for question in questions for image in (question.reference_image, *question.option_images)}
    data_urls = {}
    for dataset, is_other in ((request.dataset, False), (request.other_dataset, True)):
        if dataset:
            rows = [image.row for image in images if image.is_from_other_dataset == is_other]
            for row, jpeg in dataset.iter_images(rows):
                data_urls[StudyImage(row, is_other)] = to_jpeg_data_url(jpeg)
    return data_urls


def _is_repetition(page_path: StoragePath, study_id: str, request: StudyRequest) -> bool:
    """Return whether the page is the study `study_id`, or that of `request` on an earlier state of its dataset."""
    html = page_path.read_bytes().decode(errors="replace")
    match = re.search(r'<form data-study="([0-9a-f]{12})">', html)
    if not match:
        return False
    if match[1] == study_id:
        return True
    if page_path.parent != request.dataset.study_directory:
        return False
    key = read_study_key(page_path.parent, match[1])
    if key is None:
        return False
    questions_per_kind = max(Counter(question["kind"] for question in key["questions"]).values())
    is_anonymous = 'value="0"> A\n' in html  # Letters replace the names.
    return (
        key["versus"] == bool(request.other_dataset)
        and questions_per_kind == request.questions_per_kind
        and is_anonymous == request.is_anonymous
    )
