"""Every prompt that agespan uses. There is no free text: the words come from fixed lists."""

from agespan.config.synthesis import MAX_TARGET_AGE, PersonalizeSettings
from agespan.manifests.age_groups import RECONSTRUCTION, AgeTarget

UNAGED_TARGET = AgeTarget()


def make_instance_prompt(settings: PersonalizeSettings, target: AgeTarget = UNAGED_TARGET) -> str:
    """Return the prompt for the tuned identity at `target`, such as `photo of a sks person as old`."""
    return _append_age(f"photo of a {settings.token} {settings.class_word}", target)


def make_class_prompt(settings: PersonalizeSettings, target: AgeTarget = UNAGED_TARGET) -> str:
    """Return the prompt for an arbitrary identity at `target`, such as `photo of a person as 60-year-old`."""
    return _append_age(f"photo of a {settings.class_word}", target)


def make_class_prompt_for_age(settings: PersonalizeSettings, age: float) -> str:
    """Return the class prompt for `age`, rounded and clamped to between 1 and `MAX_TARGET_AGE`."""
    years = min(max(round(age), 1), MAX_TARGET_AGE)
    return make_class_prompt(settings, AgeTarget.from_age(years))


def make_regularization_caption(group: str) -> str:
    """Return the training caption of the regularization images of the age group `group`."""
    return f"A photo of a {group}"


def make_portrait_prompt(age: int) -> str:
    """Return the prompt that generates a regularization image. The base model knows no words like `youngadults`."""
    return f"portrait photo of a {age}-year-old person"


def _append_age(prompt: str, target: AgeTarget) -> str:
    if target.years is not None:
        return f"{prompt} as {target.years}-year-old"
    if target.group == RECONSTRUCTION:
        return prompt
    return f"{prompt} as {target.group}"
