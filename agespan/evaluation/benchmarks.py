"""Evaluate matchers on real benchmarks: a .bin verification set, an LFW-style pair list, or all pairs of photos."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from agespan.biometrics.embed import Matcher
from agespan.common.errors import InputError
from agespan.common.hashing import compute_file_sha256, compute_fingerprint
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath
from agespan.config.recipe import Recipe
from agespan.evaluation.aligner import FaceAligner
from agespan.evaluation.breakdowns import TableCells
from agespan.evaluation.fixed_pairs import PairBenchmark
from agespan.evaluation.identity_overlap import IdentityTemplates, find_shared_identities
from agespan.evaluation.leakage import describe_identity_match
from agespan.evaluation.results import BenchmarkResult, SharedIdentity
from agespan.evaluation.sources import FaceSource
from agespan.evaluation.verify import evaluate_verification
from agespan.manifests.face_set import FaceSet
from agespan.manifests.formats.pair_lists import PairList, is_pair_list, read_pair_list
from agespan.manifests.formats.verification_bin import VerificationSet, decode_verification_image, read_verification_set
from agespan.manifests.images import InvalidImageError, read_photo
from agespan.manifests.readers.collection import escape_path
from agespan.manifests.readers.photo_tables import resolve_source_path


def is_fixed_pair_source(location: PathLikeOrUrl) -> bool:
    """Return whether `location` is a .bin verification set or a pair list."""
    path = resolve_source_path(location)
    suffix = path.suffix.lower()
    if suffix == ".txt" and path.is_file():
        return is_pair_list(path)  # Spreadsheets also save tables as .txt.
    return suffix == ".bin"


class Benchmark:
    """A benchmark whose files are listed, but whose photos have not been read."""

    def __init__(self, location: PathLikeOrUrl, recipe: Recipe, *, aligned: bool = False) -> None:
        """Open `location`. With `aligned`, the photos of a pair list are aligned crops."""
        self.path = resolve_source_path(location)
        self.name = escape_path(self.path.name)
        self._recipe = recipe
        self._is_aligned = aligned
        self._source = _open_benchmark_source(location, recipe)

    def read_cells(self) -> TableCells:
        """Return the cells of the extra table columns. A benchmark with fixed pairs has none."""
        return self._source.read_cells() if isinstance(self._source, FaceSource) else {}

    def compute_fingerprint(self, breakdown: Sequence[str]) -> str:
        """Return a hash of the files and the settings that determine its result, and of the `breakdown` columns."""
        source = self._source
        if isinstance(source, FaceSource):
            return compute_fingerprint(
                source.compute_fingerprint(self._recipe), source.compute_columns_fingerprint(breakdown)
            )
        paths = [self.path, *source.photo_paths] if isinstance(source, PairList) else [self.path]
        file_hashes = [compute_file_sha256(path) for path in paths]
        return compute_fingerprint(file_hashes, self._recipe.models.detector.model_dump())

    def align_faces(self, aligner: FaceAligner) -> AlignedBenchmark:
        """Read and align every image. Raise InputError if the benchmark is unusable."""
        return AlignedBenchmark(self.name, self._load_content(aligner), self._recipe.seed)

    def _load_content(self, aligner: FaceAligner) -> FaceSet | PairBenchmark:
        source = self._source
        if isinstance(source, FaceSource):
            return source.load_split(aligner, "test").filter_rows(lambda row: row.role == "gallery")
        if isinstance(source, VerificationSet):
            pairs = _load_verification_set(source, self.path)
            aligner.check_aligned_images(source.encoded_images, decode_verification_image, escape_path(self.path))
            return pairs
        if self._is_aligned:
            aligner.check_aligned_images(source.photo_paths, read_photo, escape_path(self.path))
        images = list(aligner.iter_central_face_jpegs(source.photo_paths, self._is_aligned))
        return PairBenchmark(images, source.identity_names, source.pair_indices, source.is_genuine, source.fold_count)


@dataclass(frozen=True)
class AlignedBenchmark:
    """A benchmark that is ready to be scored, as long as the temporary directory of its `FaceAligner` exists."""

    name: str
    content: FaceSet | PairBenchmark
    seed: int

    def compute_identity_templates(self, matcher: Matcher) -> IdentityTemplates:
        if isinstance(self.content, FaceSet):
            return IdentityTemplates.from_faces(self.content, matcher)
        return self.content.compute_identity_templates(self.content.embed_images(matcher))

    def evaluate_matchers(
        self,
        matchers: Mapping[str, Matcher],
        training_templates: Mapping[str, IdentityTemplates],
        scores_directory: StoragePath | None = None,
        *,
        breakdown: Sequence[str] = (),
    ) -> tuple[BenchmarkResult, list[SharedIdentity]]:
        """Return the shareable result of `matchers`, and their training identities that may be in the benchmark.

        `training_templates` has the training identities of the matchers for which they are known, by matcher name.
        """
        content = self.content
        result: BenchmarkResult
        if isinstance(content, FaceSet):
            verification = evaluate_verification(
                content, matchers, self.seed, scores_directory=scores_directory, breakdown=breakdown
            )
            result = {"name": self.name, "protocol": "all pairs", **verification, "shared_people": None}
            templates = {name: self.compute_identity_templates(matchers[name]) for name in training_templates}
        else:
            embeddings = {name: content.embed_images(matcher) for name, matcher in matchers.items()}
            fixed_pair_result = content.evaluate_matchers(embeddings, scores_directory)
            result = {"name": self.name, "protocol": "folds", **fixed_pair_result, "shared_people": None}
            templates = {name: content.compute_identity_templates(embeddings[name]) for name in training_templates}
        shared_identities = [
            shared_identity
            for name, training in training_templates.items()
            for shared_identity in self._list_shared_identities(training, templates[name])
        ]
        if training_templates:
            result["shared_people"] = len({shared_identity["training"] for shared_identity in shared_identities})
        return result, shared_identities

    def _list_shared_identities(self, training: IdentityTemplates, tested: IdentityTemplates) -> list[SharedIdentity]:
        """Return one entry for each identity of `training` that matches any of `tested`."""
        match_by_training_index = {match.first_index: match for match in find_shared_identities(training, tested)}
        return [
            describe_identity_match(self.name, training, tested, match) for match in match_by_training_index.values()
        ]


def _open_benchmark_source(location: PathLikeOrUrl, recipe: Recipe) -> FaceSource | VerificationSet | PairList:
    if is_fixed_pair_source(location):
        path = resolve_source_path(location)
        return read_verification_set(path) if path.suffix.lower() == ".bin" else read_pair_list(path)
    source = FaceSource.from_path(location, recipe, is_additional=True)
    source.check_has_real_photos()
    return source


def _load_verification_set(verification_set: VerificationSet, path: StoragePath) -> PairBenchmark:
    """Deduplicate the images, and decode each, so that a corrupt one raises InputError before any training."""
    index_by_image: dict[bytes, int] = {}
    for position, image in enumerate(verification_set.encoded_images):
        if image in index_by_image:
            continue
        try:
            decode_verification_image(image)
        except InvalidImageError as error:
            raise InputError(f"{path}, image {position}: {error}.") from None
        index_by_image[image] = len(index_by_image)
    pair_indices = np.reshape([index_by_image[image] for image in verification_set.encoded_images], (-1, 2))
    return PairBenchmark(list(index_by_image), None, pair_indices, verification_set.is_genuine)
