"""Test `FrameEditor` with the diffusion engine: compilation, the memory trial and the dtype of the weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from agespan.biometrics.framing import FRAMINGS
from agespan.config.editing import EditSettings
from agespan.config.synthesis import PersonalizeSettings
from agespan.synth.backends.editing.diffusion_engine import DiffusionEngine
from agespan.synth.backends.editing.editor import FrameEditor
from agespan.synth.backends.editing.engine import EditRequest

pytestmark = pytest.mark.gpu

MAX_BATCH_SIZE = 3


def create_engine(components, face_embedder=None):
    return DiffusionEngine(components, FRAMINGS["tight"], EditSettings(steps=2), PersonalizeSettings(), face_embedder)


def edit_random_frames(editor, frame_count):
    random = np.random.default_rng(0)
    frames = random.integers(0, 256, (frame_count, 64, 64, 3), np.uint8)
    masks = random.random((frame_count, 64, 64), np.float32)
    requests = ((source, EditRequest(30, 60, 0)) for source in editor.encode_frames(frames, masks))
    return np.concatenate(list(editor.generate_edits(requests)), dtype=float)


def test_compiled_editor_matches_eager_and_compiles_once_for_all_sizes(device_components, compile_counter):
    editor = FrameEditor(create_engine(device_components), None, MAX_BATCH_SIZE)
    expected = edit_random_frames(editor, 5)
    editor.compile_engine()
    edit_random_frames(editor, 3)
    compilation_count = compile_counter.frame_count
    editor.compile_engine()
    assert np.abs(edit_random_frames(editor, 5) - expected).mean() < 0.5
    assert editor.runner.paths == {"editing": "compiled"}
    assert compile_counter.frame_count == compilation_count


def test_editing_trial_includes_identity_guidance_and_decoding(
    components, face_embedder, trial_budget, decoder_gradient_modes
):
    FrameEditor(create_engine(components, face_embedder), None, MAX_BATCH_SIZE, trial_budget)
    assert True in decoder_gradient_modes
    assert decoder_gradient_modes[-1] is False


def test_diffusion_engine_keeps_no_float32_weights(device_components):
    components = replace(device_components, dtype=torch.bfloat16)
    engine = create_engine(components)
    assert engine._denoiser.unet is components.unet
    models = (components.unet, components.vae, components.text_encoder)
    assert {weight.dtype for model in models for weight in model.parameters()} == {torch.bfloat16}
