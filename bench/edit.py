"""Time both edit engines and the CUSP training step, with random weights. Results are seconds per image."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torchvision

from agespan.biometrics.age_kinds import AGE_MODEL_SPECS
from agespan.biometrics.age_network import AgeNetwork
from agespan.biometrics.framing import FRAMINGS
from agespan.config.recipe import Recipe
from agespan.synth.backends.editing.cusp.generator import CuspGenerator
from agespan.synth.backends.editing.cusp.losses import EditorBatch
from agespan.synth.backends.editing.cusp.train import EditorTrainer
from agespan.synth.backends.editing.diffusion_engine import DiffusionEngine
from agespan.synth.backends.editing.editor import FrameEditor
from agespan.synth.backends.editing.engine import EditEngine, EditRequest
from agespan.synth.backends.editing.network_engine import NetworkEngine
from agespan.synth.backends.stable_diffusion.latent_embedder import LatentFaceEmbedder
from agespan.synth.backends.stable_diffusion.pipeline import DiffusionComponents
from agespan.torch_utils.execution import should_compile
from bench.measurement import DEVICE, HAS_GPU, read_clock
from bench.networks import create_iresnet_50

_HEAD_FRAMING = FRAMINGS["head"]
_BATCH_SIZE = 32
_SMALL_BATCH_SIZE = 2
_MIN_TIMED_SECONDS = 1


def time_diffusion_edit(
    recipe: Recipe, generator_path: Path, small: bool, finish_warm_up: Callable[[], None]
) -> dict[str, float]:
    """Time the diffusion engine. With `small`, the batch is small enough for a CPU."""
    components = DiffusionComponents.from_pretrained(generator_path, DEVICE)
    matcher = create_iresnet_50().eval().requires_grad_(False)
    matcher.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    face_embedder = LatentFaceEmbedder(components, _HEAD_FRAMING, matcher) if recipe.edit.identity_guidance else None
    engine = DiffusionEngine(components, _HEAD_FRAMING, recipe.edit, recipe.personalize, face_embedder)
    return _time_edits(engine, recipe, small, finish_warm_up)


def time_network_edit(recipe: Recipe, small: bool, finish_warm_up: Callable[[], None]) -> dict[str, float]:
    """Time the network engine. With `small`, the batch is small enough for a CPU."""
    engine = NetworkEngine(CuspGenerator(recipe.editor), recipe.edit, DEVICE)
    return _time_edits(engine, recipe, small, finish_warm_up)


def time_editor_training(recipe: Recipe, small: bool, finish_warm_up: Callable[[], None]) -> dict[str, float]:
    """Time a training step of the CUSP network. With `small`, the batch is small enough for a CPU."""
    batch_size = _SMALL_BATCH_SIZE if small else recipe.editor.batch
    size = recipe.editor.size
    settings = recipe.editor.model_copy(update={"batch": batch_size})
    trainer = EditorTrainer(settings, _create_age_network(size), 0, DEVICE)
    frames = torch.rand(batch_size, 3, size, size) * 2 - 1
    ages = torch.full((batch_size,), 30)
    blur_sigmas = torch.rand(3, batch_size, 2)
    noise = torch.randn(3, batch_size, 2, size, size)
    batch = EditorBatch(frames, ages, ages * 2, blur_sigmas, noise)
    return {"training": _time_calls(lambda: trainer.run_step(batch, 2), finish_warm_up) / batch_size}


def _time_edits(
    engine: EditEngine, recipe: Recipe, small: bool, finish_warm_up: Callable[[], None]
) -> dict[str, float]:
    """Time the mask and one edit of each frame, including the copies from and to the host."""
    batch_size = _SMALL_BATCH_SIZE if small else _BATCH_SIZE
    editor = FrameEditor(engine, _create_age_network(engine.size), batch_size)
    if should_compile(recipe.compile, saves_time=HAS_GPU):
        editor.compile_engine()
    frames = list(np.random.default_rng(0).integers(0, 256, (batch_size, engine.size, engine.size, 3), np.uint8))

    def edit_frames() -> None:
        request = EditRequest(source_age=30, target_age=60, seed=0)
        list(editor.generate_edits((source, request) for source in editor.encode_frames(frames)))

    return {"editing": _time_calls(edit_frames, finish_warm_up) / batch_size}


def _time_calls(function: Callable[[], object], finish_warm_up: Callable[[], None]) -> float:
    """Return the mean seconds of a call, after one to warm up."""
    function()
    finish_warm_up()
    start_time = read_clock()
    call_count = 0
    while (elapsed_seconds := read_clock() - start_time) < _MIN_TIMED_SECONDS:
        function()
        call_count += 1
    return elapsed_seconds / call_count


def _create_age_network(size: int) -> AgeNetwork:
    """Return a network for frames of `size` pixels that is larger than buffalo_l's, with the same input."""
    return AgeNetwork(torchvision.models.resnet18(num_classes=3), AGE_MODEL_SPECS["insightface"], _HEAD_FRAMING, size)
