"""Detect unsafe images with Stable Diffusion's safety checker."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from agespan.common.errors import wrap_input_errors
from agespan.torch_utils.conversion import quantize_frames


class SafetyChecker:
    """Runs the checker on tensors, so that generated frames need not leave the GPU first."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        """Load the checker in `directory`. Raise InputError if it is invalid."""
        # diffusers and transformers take seconds to import, which is longer than a CUSP network takes to edit.
        import transformers
        from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker

        from agespan.torch_utils.pretrained import load_pretrained_model

        transformers.logging.disable_progress_bar()
        # A diffusers pipeline stores the checker's preprocessing in a sibling directory.
        is_standalone = (directory / "preprocessor_config.json").exists()
        with wrap_input_errors(f"Cannot load the safety checker {directory}"):
            processor_directory = directory if is_standalone else directory.with_name("feature_extractor")
            self._processor = transformers.CLIPImageProcessor.from_pretrained(
                processor_directory, local_files_only=True
            )
            self._model = load_pretrained_model(StableDiffusionSafetyChecker, directory).to(device)
        self._device = device

    @torch.no_grad()
    def find_unsafe(self, frames: Tensor) -> list[bool]:
        """Return whether each image is unsafe. `frames` is RGB in [−1, 1], on any device."""
        images = quantize_frames(frames.to(self._device))
        batch = self._processor(images, input_data_format="channels_first", return_tensors="pt").pixel_values
        # `forward` synchronizes with the GPU twenty times per image. Both methods overwrite the images that they flag.
        placeholder_images = batch.new_zeros(len(batch))
        _, unsafe_flags = self._model.forward_onnx(batch, placeholder_images)
        return unsafe_flags.tolist()


def load_safety_checker(model_paths: Mapping[str, str], device: torch.device) -> SafetyChecker | None:
    """Return the checker among `model_paths`, or None if the resolver determined that the generator needs none."""
    if "safety_checker" not in model_paths:
        return None
    return SafetyChecker(Path(model_paths["safety_checker"]), device)
