"""Load the faces of an experiment's sources, and check that no held-out identity is in the training data."""

from collections.abc import Sequence
from dataclasses import dataclass

from agespan.biometrics.embed import Matcher
from agespan.config.recipe import Recipe
from agespan.evaluation import leakage
from agespan.evaluation.aligner import FaceAligner
from agespan.evaluation.identity_overlap import IdentityTemplates, find_shared_identities
from agespan.evaluation.results import SharedIdentity
from agespan.evaluation.sources import FaceSource
from agespan.manifests.face_set import FaceSet


@dataclass(frozen=True)
class DataSplits:
    """The faces on which an experiment trains, validates and tests."""

    primary_faces: FaceSet
    """All splits of the first source. Only that source has held-out identities."""
    training_faces: FaceSet
    """The training splits of all sources."""
    training_templates: IdentityTemplates
    """The identities of `training_faces` under the original matcher, followed by `inherited_templates`."""
    inherited_templates: IdentityTemplates | None
    """The identities on which an earlier run fine-tuned the original matcher, if any."""
    possible_duplicates: list[SharedIdentity]
    """The held-out identities that may be in the training data."""
    skip_reasons_by_path: dict[str, str]


def load_data_splits(
    sources: Sequence[FaceSource],
    aligner: FaceAligner,
    recipe: Recipe,
    original_matcher: Matcher,
    inherited_templates: IdentityTemplates | None,
) -> DataSplits:
    """Load all splits of `sources[0]`, and add the training split of each other source.

    Raise InputError if a validation or test identity is certainly in the training data or in `inherited_templates`.
    """
    primary_source, *additional_sources = sources
    primary_faces = primary_source.load_all_splits(aligner, recipe)
    training_faces = primary_faces.select_split("train")
    skip_reasons_by_path = dict(primary_faces.skip_reasons_by_path)
    for source in additional_sources:
        additional_faces = source.load_split(aligner, "train")
        training_faces = _merge_face_sets(training_faces, additional_faces, original_matcher)
        skip_reasons_by_path |= additional_faces.skip_reasons_by_path

    training_templates = compute_training_templates(training_faces, original_matcher, inherited_templates)
    held_out_faces = primary_faces.filter_rows(lambda row: row.split != "train")
    held_out_templates = IdentityTemplates.from_faces(held_out_faces, original_matcher)
    if inherited_templates is None:
        suggested_fix = "Remove them from one side."
    else:
        suggested_fix = "Remove them from one side, or start from a matcher that has not trained on them."
    possible_duplicates = leakage.check_identity_leakage(
        training_templates,
        held_out_templates,
        f"the validation and test splits of {primary_source.name}",
        suggested_fix,
    )
    return DataSplits(
        primary_faces=primary_faces,
        training_faces=training_faces,
        training_templates=training_templates,
        inherited_templates=inherited_templates,
        possible_duplicates=possible_duplicates,
        skip_reasons_by_path=skip_reasons_by_path,
    )


def compute_training_templates(
    training_faces: FaceSet, matcher: Matcher, inherited_templates: IdentityTemplates | None
) -> IdentityTemplates:
    """Return the templates of `training_faces` under `matcher`, followed by `inherited_templates`.

    The inherited embeddings are not recomputed. A further fine-tuning run changes them little.
    """
    templates = IdentityTemplates.from_faces(training_faces, matcher)
    return templates if inherited_templates is None else templates.concatenate_with(inherited_templates)


def _merge_face_sets(faces: FaceSet, additional_faces: FaceSet, matcher: Matcher) -> FaceSet:
    """Return the union of both sets, in which an identity that is certainly in both remains one class."""
    matches = find_shared_identities(
        IdentityTemplates.from_faces(faces, matcher), IdentityTemplates.from_faces(additional_faces, matcher)
    )
    identities = faces.identities
    additional_identities = additional_faces.identities
    identity_mapping = {
        additional_identities[match.second_index]: identities[match.first_index]
        for match in matches
        if match.is_conclusive
    }
    return faces.merge_with(additional_faces, identity_mapping)
