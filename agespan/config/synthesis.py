"""The settings of models, DreamBooth training and sampling. Defaults are those that the paper's authors released."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from agespan.common.settings import BatchSize, CosineSimilarity, ModelSettings, Settings
from agespan.config.models import (
    GENDERAGE_SOURCE,
    AgeSettings,
    DetectorSettings,
    MatcherSettings,
    QualitySettings,
    SexSettings,
)
from agespan.manifests.age_groups import AgeGroup, AgeTarget
from agespan.manifests.schema import SPLITS, Split

MAX_TARGET_AGE = 100
_GPU_IDENTITIES_PER_BATCH = 8
_GPU_SAMPLE_BATCH_SIZE = 32
_CPU_SAMPLE_BATCH_SIZE = 14


def _sort_groups_by_age(groups: tuple[AgeGroup, ...]) -> tuple[AgeGroup, ...]:
    return tuple(group for group in get_args(AgeGroup) if group in groups)


AgeGroups = Annotated[tuple[AgeGroup, ...], Field(min_length=1), AfterValidator(_sort_groups_by_age)]


class GeneratorSettings(ModelSettings):
    """The section `models.generator`: a Stable Diffusion 1.x model."""

    source: str = "stable-diffusion-v1-5/stable-diffusion-v1-5"
    framing: Literal["head", "tight"] = "head"


class GeneratorConfigSettings(ModelSettings):
    """The architecture and tokenizer for a single-file checkpoint, which holds only weights."""

    source: str = "stable-diffusion-v1-5/stable-diffusion-v1-5"


class SafetyCheckerSettings(ModelSettings):
    """The safety checker for a generator that does not include one."""

    source: str = "CompVis/stable-diffusion-safety-checker"


def _get_default_sex_model(models: dict[str, Any]) -> SexSettings | None:
    """Return the default age estimator if `models` has it. Another of its kind may have untrained sex outputs."""
    return SexSettings() if models["age"].source == GENDERAGE_SOURCE else None


class ModelsByRole(Settings):
    """The section `models`. `matcher` is evaluated and fine-tuned, and is the default of the two other matchers."""

    generator: GeneratorSettings = GeneratorSettings()
    generator_config: GeneratorConfigSettings = GeneratorConfigSettings()
    safety_checker: SafetyCheckerSettings = SafetyCheckerSettings()
    detector: DetectorSettings = DetectorSettings()
    matcher: MatcherSettings = MatcherSettings()
    loss_matcher: MatcherSettings | None = None
    gate_matcher: MatcherSettings | None = None
    age: AgeSettings = AgeSettings()
    sex: SexSettings | None = Field(default_factory=_get_default_sex_model)
    quality: QualitySettings = QualitySettings()
    editor: ModelSettings | None = None
    lpips: ModelSettings | None = None
    inception: ModelSettings | None = None
    clip: ModelSettings | None = None

    def replace_sources(self, paths: Mapping[str, str]) -> Self:
        """Return a copy in which each configured role in `paths` has that path as its source."""
        changes = {
            role: model.model_copy(update={"source": paths[role]}) for role, model in self if model and role in paths
        }
        return self.model_copy(update=changes)


class LossWeights(Settings):
    """The section `personalize.losses`: the weight of each term of the DreamBooth objective."""

    prior: NonNegativeFloat = 1.0
    biometric: NonNegativeFloat = 0.0
    contrastive: NonNegativeFloat = 0.1
    cosine: NonNegativeFloat = 0.0


class PersonalizeSettings(Settings):
    """The section `personalize`: DreamBooth training of one identity."""

    steps: NonNegativeInt = 800
    batch: BatchSize = 1
    learning_rate: PositiveFloat = 1e-6
    max_grad_norm: PositiveFloat | None = None
    text_encoder: bool = True
    lora_rank: Annotated[int, Field(gt=0, le=1024)] | None = None
    lora_layers: Literal["attention", "all"] = "attention"
    pack: Annotated[int, Field(gt=0, le=64)] | None = None
    photos: PositiveInt | None = None
    age_captions: bool = False
    losses: LossWeights = LossWeights()
    token: Literal["sks", "wzx", "ams", "ukj"] = "sks"
    class_word: Literal["person", "man", "woman"] = "person"
    save_adapters: bool = False

    @field_validator("save_adapters")
    @classmethod
    def _check_has_adapters(cls, save_adapters: bool, info: ValidationInfo) -> bool:
        if save_adapters and not info.data.get("lora_rank"):
            raise ValueError("it needs personalize.lora_rank, since training all weights creates no adapters")
        return save_adapters

    def get_max_identities_per_batch(self, gpu: bool) -> int:
        """Return how many identities may train in one batch, which only LoRA allows.

        The CPU default is 1: batching gains little there, and a constant shape keeps results bitwise reproducible.
        """
        if not self.lora_rank:
            return 1
        if self.pack:
            return self.pack
        return _GPU_IDENTITIES_PER_BATCH if gpu else 1


class DenoisingSettings(Settings):
    """The settings that identity samples and regularization images both have."""

    steps: Annotated[int, Field(gt=0, lt=1000)] = 100
    scheduler: Literal["ddim", "dpm-solver++"] = "ddim"
    guidance: Annotated[float, Field(ge=1)] = 10.0

    def to_sample_settings(self) -> SampleSettings:
        """Return SampleSettings with these values, and with no steering or approximation."""
        return SampleSettings(steps=self.steps, scheduler=self.scheduler, guidance=self.guidance)


class RefinementSettings(Settings):
    """The section `sample.refinement`: gradient steps on each denoised latent. A step size is an RMS."""

    steps: Annotated[int, Field(ge=0, le=100)] = 0
    age_step: Annotated[float, Field(ge=0, le=1)] = 0.03
    identity_step: Annotated[float, Field(ge=0, le=1)] = 0.03

    @property
    def uses_age_estimator(self) -> bool:
        return bool(self.steps and self.age_step)

    @property
    def uses_matcher(self) -> bool:
        return bool(self.steps and self.identity_step)


class SampleSettings(DenoisingSettings):
    """The section `sample`: which images are generated for each identity, and how."""

    guided: Annotated[float, Field(gt=0, le=1)] = 1.0
    deep_every: Annotated[int, Field(gt=0, le=10)] = 1
    tuning_scale: Annotated[float, Field(ge=0, le=1)] = 1.0
    steering: Annotated[float, Field(ge=0, le=1)] = 0.0
    younger_steering: Annotated[float, Field(ge=0, le=1)] = 1.0
    max_steering_age: Annotated[int, Field(ge=45, le=MAX_TARGET_AGE)] | None = None
    corrections: Annotated[int, Field(ge=0, le=10)] = 0
    head_start: Annotated[float, Field(ge=0, lt=1)] = 0.0
    head_start_from: Literal["mean", "photos"] = "mean"
    identity_guidance: NonNegativeFloat = 0.0
    refinement: RefinementSettings = RefinementSettings()
    groups: AgeGroups = get_args(AgeGroup)
    ages: tuple[Annotated[int, Field(ge=1, le=MAX_TARGET_AGE)], ...] = ()
    with_groups: bool = False
    keep: PositiveInt = 4
    unaged: PositiveInt | None = None
    tries: PositiveInt = 2
    batch: BatchSize | None = None

    def get_max_batch_size(self, gpu: bool) -> int:
        default_size = _GPU_SAMPLE_BATCH_SIZE if gpu else _CPU_SAMPLE_BATCH_SIZE
        return self.batch or default_size

    @property
    def starts_from_photos(self) -> bool:
        """Whether each image is denoised from one source photo."""
        return bool(self.head_start) and self.head_start_from == "photos"

    @property
    def generates_groups(self) -> bool:
        """Whether `groups` are targets. Exact ages replace them, unless `with_groups` is true."""
        return self.with_groups or not self.ages

    @property
    def targets(self) -> list[AgeTarget]:
        """The exact ages and the generated groups, in order of age. The reconstruction comes last."""
        aged_targets = [AgeTarget.from_age(age) for age in set(self.ages)]
        if self.generates_groups:
            aged_targets += [AgeTarget(group) for group in self.groups]
        return [*sorted(aged_targets, key=lambda target: target.age or 0), AgeTarget()]

    def get_target_index(self, target: AgeTarget) -> int:
        """Return the index of `target` in `targets`. Groups and exact ages do not count each other."""
        if not target.age:
            return len(self.targets) - 1
        return [other for other in self.targets if (other.years is None) == (target.years is None)].index(target)

    @property
    def image_counts_by_split(self) -> dict[Split, int]:
        """The number of images to keep for one identity of each split."""
        return {split: sum(self.get_quotas(split).values()) for split in SPLITS}

    def get_quotas(self, split: Split) -> dict[AgeTarget, int]:
        """Return the number of images to keep for each target. `unaged` applies to training identities only."""
        unaged_count = self.unaged if self.unaged and split == "train" else self.keep
        return dict.fromkeys(self.targets, self.keep) | {AgeTarget(): unaged_count}


class RegularizationSettings(DenoisingSettings):
    """The section `regularization`. It has its own denoising settings, so that `sample` cannot change training."""

    source: str | None = None
    groups: AgeGroups | None = None
    per_group: PositiveInt = 102
    same_person: CosineSimilarity = 0.5
