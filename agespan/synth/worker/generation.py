"""Obtain images from a backend, check and score them, and retry those that miss their target age."""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import batched, chain, islice

from torch import Tensor

from agespan.manifests.images import Pixels
from agespan.manifests.schema import ManifestRow
from agespan.synth.backends.base import DeferredImage, GenerationRequest, IdentityGenerator, ImageBatch
from agespan.synth.worker.scoring import FilteredImage, ImageScorer, ScoredImage
from agespan.synth.worker.state import UNSAFE_REASON, Worker

_SCORING_BATCH_SIZE = 8  # Large enough for the models, and small enough to give several threads a task.


@dataclass(frozen=True)
class GenerationResult:
    """One attempt at an image, before the gates."""

    request: GenerationRequest
    outcome: ScoredImage | str
    """The scored image, or the reason why it has no scores."""
    lpips: float | None = None

    @property
    def age_error(self) -> float | None:
        return None if isinstance(self.outcome, str) else self.outcome.scores.age_error


type GenerationCoroutine = Generator[None, None, list[GenerationResult]]
"""Yields while background threads score its images, so that the GPU can meanwhile serve another identity."""


@dataclass(frozen=True)
class GenerationLoop:
    """Generates and scores the images of one identity."""

    worker: Worker
    generator: IdentityGenerator
    scorer: Future[ImageScorer]

    def generate_with_corrections(self, rows: Sequence[ManifestRow]) -> GenerationCoroutine:
        """Return, for each of `rows`, the attempt nearest its target age after up to `sample.corrections` retries.

        Similarity plays no part in the choice, since selecting by it would bias the measured error rates.
        """
        best_results = yield from self._generate_and_score([self.generator.create_request(row) for row in rows])
        latest_results = dict(enumerate(best_results))
        for _ in range(self.worker.config.recipe.sample.corrections):
            retries = self._create_retries(latest_results)
            if not retries:
                break
            retry_results = yield from self._generate_and_score(list(retries.values()))
            latest_results = dict(zip(retries, retry_results, strict=True))
            for index, result in latest_results.items():
                if _should_replace(best_results[index], result):
                    best_results[index] = result
        return best_results

    def _create_retries(self, results: dict[int, GenerationResult]) -> dict[int, GenerationRequest]:
        """Return the backend's corrected request for each of `results` that has an age error, under the same key."""
        retries = {}
        for index, result in results.items():
            if not result.age_error:
                continue
            if request := self.generator.correct_request(result.request, result.age_error):
                retries[index] = request
        return retries

    def _generate_and_score(self, requests: Sequence[GenerationRequest]) -> GenerationCoroutine:
        """Generate all `requests`, yield once, and return their results when scoring has finished."""
        remaining_requests = iter(requests)
        futures = []
        for batch in self._generate_batches(requests):
            futures += self._submit_scoring(batch, list(islice(remaining_requests, len(batch))))
            del batch  # Free its GPU memory before the next batch, or another identity's, is generated.
        yield
        return [result for results in self.worker.thread_pool.wait_for_results(futures) for result in results]

    def _generate_batches(self, requests: Sequence[GenerationRequest]) -> Iterator[ImageBatch]:
        """With `personalize.save_adapters`, a CPU uses batch size 1, so that an extension equals a new build.

        Rounding depends on the batch size, which would otherwise depend on the quotas and targets.
        """
        config = self.worker.config
        if config.use_gpu or not config.recipe.personalize.save_adapters:
            return self.generator.generate_images(requests)
        return chain.from_iterable(self.generator.generate_images([request]) for request in requests)

    def _submit_scoring(
        self, batch: ImageBatch, requests: Sequence[GenerationRequest]
    ) -> list[Future[list[GenerationResult]]]:
        """Start the background tasks that score `batch`. Frames are checked first, while they are on the device."""
        submit_task = self.worker.thread_pool.submit_task
        request_chunks = batched(requests, _SCORING_BATCH_SIZE)
        if isinstance(batch, Tensor):
            image_chunks = batched(self.worker.filter_frames(batch), _SCORING_BATCH_SIZE)
            return [
                submit_task("examining", self._score_filtered_images, *chunks)
                for chunks in zip(image_chunks, request_chunks, strict=True)
            ]
        return [
            submit_task("examining", self._score_deferred_images, *chunks)
            for chunks in zip(batched(batch, _SCORING_BATCH_SIZE), request_chunks, strict=True)
        ]

    def _score_filtered_images(
        self, images: Sequence[Pixels | str], requests: Sequence[GenerationRequest]
    ) -> list[GenerationResult]:
        filtered_images = [
            FilteredImage(image, request.row.target) for image, request in zip(images, requests, strict=True)
        ]
        outcomes = self.scorer.result().score_images(filtered_images)
        return [GenerationResult(request, outcome) for request, outcome in zip(requests, outcomes, strict=True)]

    def _score_deferred_images(
        self, deferred_images: Sequence[DeferredImage], requests: Sequence[GenerationRequest]
    ) -> list[GenerationResult]:
        """Finish, check and score `deferred_images`. The safety checker gets the pixels that would be stored."""
        images = [finish_image() for finish_image in deferred_images]
        checked_pixels = self.worker.filter_images([image.pixels for image in images])
        filtered_images = [
            FilteredImage(pixels, request.row.target, image.expected_box)
            for pixels, request, image in zip(checked_pixels, requests, images, strict=True)
        ]
        outcomes = self.scorer.result().score_images(filtered_images)
        return [
            GenerationResult(request, outcome, image.lpips)
            for request, outcome, image in zip(requests, outcomes, images, strict=True)
        ]


def _should_replace(best_result: GenerationResult, retry_result: GenerationResult) -> bool:
    """Return whether `retry_result` is nearer the target age, or is unsafe and so must be counted in the manifest."""
    if retry_result.outcome == UNSAFE_REASON:
        return True
    return retry_result.age_error is not None and abs(retry_result.age_error) < abs(best_result.age_error or 0)
