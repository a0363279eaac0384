"""One identity with diffusers' own training script and pipeline, as shipped or at their fastest settings.

A part of the work is timed and scaled up, which omits the peer's fixed costs: loading, saving and starting an epoch.
"""

import os
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import torch
from diffusers import StableDiffusionPipeline
from torch.optim.optimizer import register_optimizer_step_post_hook

from agespan.common.batches import get_balanced_batch_size
from agespan.synth.backends.stable_diffusion import prompts
from agespan.synth.backends.stable_diffusion.sampler import SCHEDULERS
from agespan.torch_utils.execution import should_compile
from agespan.torch_utils.precision import get_compute_dtype
from bench.measurement import DEVICE, HAS_GPU, read_clock
from bench.workload import CLASS_IMAGE_COUNT, IdentityWorkload

TrainingVariant = Literal["stock", "tuned", "tuned and compiled"]

_WARM_UP_STEPS = 4
_SETTLING_STEPS = 10  # They use up the batches that the loaders prepared during the wait.
_MAX_TIMED_STEPS = 50


class _TimingFinished(Exception):
    """Stops the script after the last timed step."""


def time_baseline_training(
    workload: IdentityWorkload, script_directory: Path, variant: TrainingVariant, finish_warm_up: Callable[[], None]
) -> dict[str, float]:
    """`script_directory` is `examples/dreambooth` of diffusers' repository."""
    settings = workload.recipe.personalize
    timed_step_count = min(settings.steps, _MAX_TIMED_STEPS)
    step_count = 0
    times = []

    def count_step(*_: object) -> None:
        nonlocal step_count
        step_count += 1
        if step_count == _WARM_UP_STEPS:
            finish_warm_up()
        if step_count - _WARM_UP_STEPS - _SETTLING_STEPS in (0, timed_step_count):
            times.append(read_clock())
        if len(times) == 2:
            raise _TimingFinished

    script = script_directory / ("train_dreambooth_lora.py" if settings.lora_rank else "train_dreambooth.py")
    sys.argv = [str(script), *_get_script_arguments(workload, tuned=variant != "stock")]
    if variant == "tuned and compiled" and should_compile(workload.recipe.compile, saves_time=HAS_GPU):
        os.environ["ACCELERATE_DYNAMO_BACKEND"] = "inductor"
    with register_optimizer_step_post_hook(count_step), suppress(_TimingFinished):
        runpy.run_path(str(script), run_name="__main__")
    return {"training": (times[1] - times[0]) * settings.steps / timed_step_count}


def _get_script_arguments(workload: IdentityWorkload, *, tuned: bool) -> list[str]:
    settings = workload.recipe.personalize
    options = {
        "pretrained_model_name_or_path": workload.generator_path,
        "instance_data_dir": workload.photo_directory,
        "class_data_dir": workload.class_directory,
        "num_class_images": CLASS_IMAGE_COUNT,
        "instance_prompt": prompts.make_instance_prompt(settings),
        "class_prompt": prompts.make_regularization_caption("child"),
        "resolution": workload.resolution,
        "train_batch_size": settings.batch,
        "learning_rate": settings.learning_rate,
        "max_train_steps": _WARM_UP_STEPS + _SETTLING_STEPS + _MAX_TIMED_STEPS,
        "checkpointing_steps": 10**9,
        "mixed_precision": "bf16" if HAS_GPU else "no",
        "output_dir": workload.directory / "peer",
    }
    arguments = ["--with_prior_preservation", *(f"--{key}={value}" for key, value in options.items())]
    if settings.lora_rank:
        arguments.append(f"--rank={settings.lora_rank}")
    if tuned:
        arguments += ["--allow_tf32", "--dataloader_num_workers=4"]
    # The LoRA script keeps precomputed embeddings on the GPU, where forked loaders cannot read them.
    if tuned and not settings.lora_rank:
        arguments += ["--pre_compute_text_embeddings", "--set_grads_to_none"]
    return arguments


def time_baseline_sampling(
    workload: IdentityWorkload, tuned: bool, finish_warm_up: Callable[[], None]
) -> dict[str, float]:
    """It samples from the base weights, which is as fast as from fused adapters."""
    sample = workload.recipe.sample
    image_count = len(workload.prompts) * sample.keep
    pipeline = StableDiffusionPipeline.from_pretrained(workload.generator_path, dtype=get_compute_dtype(DEVICE)).to(
        DEVICE
    )
    pipeline.scheduler = SCHEDULERS[sample.scheduler].from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    pipeline.safety_checker = None  # agespan's side of this row does not run it either.
    batch_size = sample.keep
    if tuned:
        batch_size = get_balanced_batch_size(image_count, sample.get_max_batch_size(HAS_GPU))
        pipeline.unet.to(memory_format=torch.channels_last)
        pipeline.vae.enable_slicing()  # A whole batch would need tens of GiB.
        if should_compile(workload.recipe.compile, saves_time=HAS_GPU):
            pipeline.unet.compile()

    def generate_batch(step_count: int) -> None:
        options = {"num_images_per_prompt": batch_size, "guidance_scale": sample.guidance}
        pipeline(workload.prompts[0], num_inference_steps=step_count, **options)

    generate_batch(2)
    finish_warm_up()
    start_time = read_clock()
    generate_batch(sample.steps)
    return {"sampling": (read_clock() - start_time) * image_count / batch_size}
