"""Sample the questions of a perception study."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agespan.common.grouping import group_by
from agespan.evaluation.perception.results import QuestionKind
from agespan.manifests.age_groups import AGE_RANGES
from agespan.manifests.schema import ManifestRow

_CANDIDATE_COUNT = 4
_OPTION_LETTERS = "ABCD"


@dataclass(frozen=True)
class StudyImage:
    """An image of the studied dataset, or of the one that it is compared with."""

    row: ManifestRow
    is_from_other_dataset: bool = False


class StudyOption(NamedTuple):
    """One answer to choose."""

    label: str
    image: StudyImage | None


@dataclass(frozen=True)
class StudyQuestion:
    """A multiple-choice question about `reference_image`."""

    kind: QuestionKind
    group: str
    text: str
    reference_image: StudyImage
    options: list[StudyOption]
    expected_index: int
    """The correct option. Of two versions: this dataset's, or else the one with the higher similarity."""

    @property
    def option_images(self) -> list[StudyImage]:
        return [option.image for option in self.options if option.image]


@dataclass(frozen=True)
class QuestionSampler:
    """Samples questions about the aged images among `rows`."""

    rows: Sequence[ManifestRow]
    """Rows that have an image. Real photos among them are preferred as references."""
    names: Mapping[int, str]
    other_dataset_rows: Mapping[int, Sequence[ManifestRow]] | None
    """Another dataset's images, by this dataset's identity."""
    rng: random.Random

    def sample_questions(self, max_per_kind: int) -> list[StudyQuestion]:
        """Return up to `max_per_kind` questions of each kind, balanced over age groups.

        No aged image appears twice, since that would reveal an answer.
        """
        rows_by_identity = group_by(self.rows, lambda row: row.identity)
        references_by_identity = {
            identity: min(rows, key=_get_reference_rank)
            for identity, rows in rows_by_identity.items()
            if not all(row.is_aged for row in rows)
        }
        aged_rows = [row for row in self.rows if row.is_aged]
        present_groups = {row.group for row in aged_rows}
        groups = [group for group in AGE_RANGES if group in present_groups]

        questions_by_kind: dict[QuestionKind, list[StudyQuestion]] = {"who": [], "age": [], "better": []}
        used_rows: set[ManifestRow] = set()
        for row in self._interleave_groups(aged_rows):
            if row in used_rows:
                continue
            identity_rows = rows_by_identity[row.identity]
            reference = _select_reference(row, identity_rows)
            candidates = [_create_age_question(row, groups)]
            if reference:
                unused_rows = [other for other in identity_rows if other not in used_rows]
                candidates.insert(0, self._sample_identity_question(row, reference, references_by_identity))
                candidates.append(self._sample_preference_question(row, reference, unused_rows))
            question = min(
                filter(None, candidates), key=lambda question: len(questions_by_kind[question.kind]), default=None
            )
            if question and len(questions_by_kind[question.kind]) < max_per_kind:
                questions_by_kind[question.kind].append(question)
                used_rows.add(row)
                used_rows.update(image.row for image in question.option_images if not image.is_from_other_dataset)
        return [question for questions in questions_by_kind.values() for question in self._shuffle_items(questions)]

    def _shuffle_items[Item](self, items: Sequence[Item]) -> list[Item]:
        return self.rng.sample(items, len(items))

    def _interleave_groups(self, rows: Sequence[ManifestRow]) -> list[ManifestRow]:
        """Shuffle `rows`, and order them round-robin by age group."""
        rows_by_group = group_by(self._shuffle_items(rows), lambda row: row.group)
        indexed_rows = [indexed_row for group_rows in rows_by_group.values() for indexed_row in enumerate(group_rows)]
        indexed_rows.sort(key=lambda indexed_row: indexed_row[0])
        return [row for _, row in indexed_rows]

    def _sample_identity_question(
        self, row: ManifestRow, reference: ManifestRow, references_by_identity: Mapping[int, ManifestRow]
    ) -> StudyQuestion | None:
        """Ask which of a few identities `row` shows, or return None if there is only one."""
        if len(references_by_identity) < 2:
            return None
        sampled = self.rng.sample(list(references_by_identity), min(len(references_by_identity), _CANDIDATE_COUNT))
        impostors = [identity for identity in sampled if identity != row.identity]
        identities = self._shuffle_items([row.identity, *impostors[: _CANDIDATE_COUNT - 1]])
        options = []
        for identity, letter in zip(identities, _OPTION_LETTERS, strict=False):
            option_row = reference if identity == row.identity else references_by_identity[identity]
            options.append(StudyOption(self.names.get(identity, letter), StudyImage(option_row)))
        text = "Who is this, at another age?"
        return StudyQuestion("who", row.group or "", text, StudyImage(row), options, identities.index(row.identity))

    def _sample_preference_question(
        self, row: ManifestRow, reference: ManifestRow, unused_rows: Sequence[ManifestRow]
    ) -> StudyQuestion | None:
        """Ask whether `row` or another image of its target is better, or return None if there is no other."""
        has_other_dataset = self.other_dataset_rows is not None
        pool = unused_rows if self.other_dataset_rows is None else self.other_dataset_rows.get(row.identity, [])
        alternatives = [other for other in pool if other is not row and other.is_aged and other.target == row.target]
        if not alternatives:
            return None
        images = [StudyImage(row), StudyImage(self.rng.choice(alternatives), has_other_dataset)]
        expected_image = images[0] if has_other_dataset else max(images, key=lambda image: image.row.similarity or 0)
        self.rng.shuffle(images)
        group = row.group or ""
        text = f"Which better shows this person, aged {row.target.years or _describe_age_range(group)}?"
        options = [StudyOption(letter, image) for letter, image in zip(_OPTION_LETTERS, images, strict=False)]
        return StudyQuestion("better", group, text, StudyImage(reference), options, images.index(expected_image))


def _create_age_question(row: ManifestRow, groups: list[str]) -> StudyQuestion | None:
    """Ask which of `groups` `row` belongs to, or return None if there is only one."""
    if len(groups) < 2:
        return None
    options = [StudyOption(_describe_age_range(group), None) for group in groups]
    group = row.group or ""
    return StudyQuestion("age", group, "How old is this person?", StudyImage(row), options, groups.index(group))


def _select_reference(row: ManifestRow, identity_rows: Sequence[ManifestRow]) -> ManifestRow | None:
    """Return the best unaged image of the identity that was not made from the same photo as `row`."""
    eligible_rows = [other for other in identity_rows if not (other.is_aged or other.has_same_source_photo(row))]
    return min(eligible_rows, key=_get_reference_rank, default=None)


def _get_reference_rank(row: ManifestRow) -> tuple[bool, bool, bool, str]:
    """Rank gallery photos first, since the generator never saw them, then other photos, then reconstructions."""
    return row.role != "gallery", row.kind != "real", row.is_aged, row.key


def _describe_age_range(group: str) -> str:
    ages = AGE_RANGES[group]
    if group == "child":
        return f"under {ages.stop}"
    if group == "old":
        return f"over {ages.start - 1}"
    return f"{ages[0]} to {ages[-1]}"
