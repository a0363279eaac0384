"""Time the training and sampling of one identity, with the code that a build's worker runs."""

from collections.abc import Callable
from unittest.mock import patch

from agespan.manifests.images import decode_jpeg
from agespan.synth.backends.dreambooth.batch_sampler import BatchSampler
from agespan.synth.backends.dreambooth.batch_trainer import BatchTrainer, TunedIdentity
from agespan.synth.backends.dreambooth.trainer import IdentityTrainingData
from agespan.synth.backends.stable_diffusion.pipeline import DiffusionComponents
from agespan.synth.backends.stable_diffusion.sampler import SampleRequest
from agespan.torch_utils.conversion import to_pixels
from agespan.torch_utils.execution import StageRunner, should_compile
from agespan.torch_utils.memory import MemoryBudget
from bench.measurement import DEVICE, HAS_GPU, read_clock
from bench.workload import IdentityWorkload

_WARM_UP_STEP_COUNT = 4
_MAX_SAMPLED_IDENTITIES = 2


def time_identity(workload: IdentityWorkload, finish_warm_up: Callable[[], None]) -> dict[str, float]:
    """Return the seconds per identity, by stage. Training includes encoding the photos."""
    benchmark = _IdentityBenchmark(workload)
    benchmark.warm_up()
    finish_warm_up()

    start_time = read_clock()
    identities = benchmark.train_identities()
    trained_time = read_clock()
    sampled_identities = identities[:_MAX_SAMPLED_IDENTITIES]
    for identity in sampled_identities:
        benchmark.generate_images(identity)
    return {
        "training": (trained_time - start_time) / len(identities),
        "sampling": (read_clock() - trained_time) / len(sampled_identities),
    }


class _IdentityBenchmark:
    """The DreamBooth backend's trainer and sampler, with the photos and prompts of a workload."""

    def __init__(self, workload: IdentityWorkload) -> None:
        recipe = workload.recipe
        self._recipe = recipe
        self._components = DiffusionComponents.from_pretrained(workload.generator_path, DEVICE)
        self._jpegs = [path.read_bytes() for path in workload.photo_directory.iterdir()]
        self._requests = [
            SampleRequest(prompt, seed) for prompt in workload.prompts for seed in range(recipe.sample.keep)
        ]
        regularization_latents = {"child": self._encode_photos().latents}
        runner = StageRunner(DEVICE)
        self._sampler = BatchSampler(self._components, recipe.sample, MemoryBudget(), runner)
        self._trainer = BatchTrainer(
            self._components,
            recipe.personalize,
            regularization_latents,
            MemoryBudget(),
            runner,
            identity_count=recipe.personalize.get_max_identities_per_batch(HAS_GPU),
        )
        if should_compile(recipe.compile, saves_time=HAS_GPU):
            self._trainer.compile_models()
            self._sampler.compile_models()

    def warm_up(self) -> None:
        """Train and sample for a few steps, so that compilation and autotuning precede the timed work."""
        few_steps = {"steps": _WARM_UP_STEP_COUNT}
        with (
            patch.object(self._trainer._trainer, "_settings", self._recipe.personalize.model_copy(update=few_steps)),
            patch.object(self._sampler, "_settings", self._recipe.sample.model_copy(update=few_steps)),
        ):
            self.generate_images(self.train_identities()[0])

    def train_identities(self) -> list[TunedIdentity]:
        """Encode and train one full batch. Raise FloatingPointError if a loss is not finite."""
        identity_count = self._trainer.identities_per_batch
        training_data = [self._encode_photos() for _ in range(identity_count)]
        results = self._trainer.train_identities(training_data, range(identity_count))
        identities = [identity for identity in results if identity]
        if len(identities) < identity_count:
            raise FloatingPointError("The loss is not finite, so training may have stopped early.")
        return identities

    def generate_images(self, identity: TunedIdentity) -> None:
        """Generate all images of `identity`, and copy them to the host."""
        for frames in self._sampler.generate_identity_images(identity, self._requests):
            to_pixels(frames)

    def _encode_photos(self) -> IdentityTrainingData:
        return IdentityTrainingData(self._components.encode_images(decode_jpeg(jpeg) for jpeg in self._jpegs))
