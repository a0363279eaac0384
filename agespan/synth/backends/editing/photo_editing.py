"""Edit the one face in a photo to several ages, for `agespan edit`."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from agespan.biometrics.age import AgeEstimator
from agespan.biometrics.age_network import AgeNetwork
from agespan.biometrics.align import Face
from agespan.biometrics.detect import Detector
from agespan.biometrics.face_selection import find_faces_in_image
from agespan.biometrics.runtime import InferenceRuntime
from agespan.common.errors import InputError, WorkError
from agespan.common.hashing import derive_seed
from agespan.config.recipe import Recipe
from agespan.config.synthesis import MAX_TARGET_AGE
from agespan.manifests.images import InvalidImageError, Pixels, hash_pixels
from agespan.synth.backends.editing.blending import blend_edit, warp_mask_to_photo
from agespan.synth.backends.editing.editor import FrameEditor
from agespan.synth.backends.editing.engine import EditRequest
from agespan.synth.backends.editing.photo_files import EditInputs
from agespan.synth.backends.editing.spec import EditingSpec
from agespan.synth.backends.registry import get_backend_spec, resolve_build_models
from agespan.torch_utils.conversion import to_frames
from agespan.torch_utils.device_selection import should_use_local_gpu
from agespan.torch_utils.devices import get_device
from agespan.weights import resolver

_MODEL_ROLES = ("age", "generator", "editor", "loss_matcher")
_SAFETY_CHECK_SIZE = (512, 512)


class UnsafeImageDetector(Protocol):
    def find_unsafe(self, frames: Tensor) -> list[bool]:
        """Return whether each of `frames` is unsafe."""


type SafetyCheckerLoader = Callable[[Mapping[str, str], torch.device], UnsafeImageDetector | None]
"""Returns the checker among the model paths, if there is one."""


class EditedPhoto(NamedTuple):
    """The edits of one photo. All images have the photo's size."""

    images: list[Pixels]
    """One for each target age."""
    measured_ages: list[float]
    source_age: float
    mask: Pixels


def select_editing_engine(recipe: Recipe) -> Recipe:
    """Return `recipe` if its engine edits. Otherwise select `network` if it has an editor, and `diffusion` if not."""
    if isinstance(get_backend_spec(recipe.engine), EditingSpec):
        return recipe
    return recipe.model_copy(update={"engine": "network" if recipe.models.editor else "diffusion"})


def check_ages(target_ages: Sequence[int], source_age: float | None) -> None:
    """Raise InputError unless `target_ages` are one or more integers, and all ages are in the supported range."""
    if not (isinstance(target_ages, Sequence) and target_ages and all(type(age) is int for age in target_ages)):
        raise InputError("Give one age or more, in whole years, such as --age 25 --age 60.")
    for age in target_ages:
        if not 1 <= age <= MAX_TARGET_AGE:
            raise InputError(f"--age {age} is outside the supported range, 1 to {MAX_TARGET_AGE}.")
    if source_age is not None and not 0 <= source_age <= MAX_TARGET_AGE:
        raise InputError(f"--own-age {source_age:g} is outside 0 to {MAX_TARGET_AGE}.")


def edit_photo(
    inputs: EditInputs,
    target_ages: Sequence[int],
    source_age: float | None,
    recipe: Recipe,
    load_safety_checker: SafetyCheckerLoader,
) -> EditedPhoto:
    """Edit the photo of `inputs` to each of `target_ages`. Without `source_age`, estimate it.

    `recipe` is a result of `select_editing_engine`. Raise InputError unless the photo has exactly one face and the
    models are valid, and WorkError if an edit is unsafe or not finite.
    """
    spec = get_backend_spec(recipe.engine)
    assert isinstance(spec, EditingSpec)
    resolver.check_local_sources(recipe)
    use_gpu = should_use_local_gpu(recipe)
    face = _detect_single_face(inputs, recipe, InferenceRuntime(use_gpu))  # Before the large downloads.

    models = resolve_build_models(recipe, roles=_MODEL_ROLES)
    spec.check_target_ages(models, target_ages, "--age")
    model_paths = {role: str(model.path) for role, model in models.items()}
    age_settings = recipe.models.replace_sources(model_paths).age
    estimate_age = AgeEstimator(age_settings, InferenceRuntime(use_gpu))
    if source_age is None:
        source_age = estimate_age(face)

    engine = spec.load_engine(recipe, model_paths, get_device(use_gpu))
    safety_checker = load_safety_checker(model_paths, engine.device)
    age_network = None
    if inputs.mask is None:
        age_network = AgeNetwork.from_settings(age_settings, engine.framing, engine.size, engine.box)
    editor = FrameEditor(engine, age_network, min(len(target_ages), recipe.sample.get_max_batch_size(use_gpu)))

    seed = derive_seed(recipe.seed, hash_pixels(face.image))  # Shared, so that the edits differ only in age.
    requests = [EditRequest(source_age, target_age, seed) for target_age in target_ages]
    images, mask = _edit_face(editor, face, inputs.mask, requests, safety_checker)
    measured_ages = [estimate_age(Face(image, face.box, face.landmarks)) for image in images]
    return EditedPhoto(images, measured_ages, source_age, mask)


def _detect_single_face(inputs: EditInputs, recipe: Recipe, runtime: InferenceRuntime) -> Face:
    """Return the face in the photo. Raise InputError if there is none, or more than one."""
    detector = None
    if not recipe.photos.aligned:
        detector = Detector(resolver.resolve_onnx_settings("detector", recipe.models.detector), runtime)
    try:
        faces = find_faces_in_image(inputs.photo, detector)
    except InvalidImageError as error:
        raise InputError(f"Cannot edit {inputs.photo_path}: {error}.") from None
    if len(faces) > 1:
        raise InputError(f"Cannot edit {inputs.photo_path}: it has several faces ({len(faces)}). Crop it to one.")
    return faces[0]


def _edit_face(
    editor: FrameEditor,
    face: Face,
    user_mask: Pixels | None,
    requests: Sequence[EditRequest],
    safety_checker: UnsafeImageDetector | None,
) -> tuple[list[Pixels], Pixels]:
    """Return the photo of `face` after each of `requests`, and the mask that was applied."""
    engine = editor.engine
    frame_masks = []
    if user_mask is not None:
        mask_frame = Face(user_mask, face.box, face.landmarks).extract_frame(engine.framing, engine.size)
        frame_masks.append(mask_frame.mean(2, np.float32) / 255)
    [source] = editor.encode_frames([face.extract_frame(engine.framing, engine.size)], frame_masks)
    mask = warp_mask_to_photo(face, engine.framing, source.mask[0].cpu().numpy())

    batches = editor.generate_edits((source, request) for request in requests)
    frames = (frame for batch in batches for frame in batch)
    images = []
    for request, frame in zip(requests, frames, strict=True):
        if frame is None or source.reconstruction is None:
            raise WorkError(f"The edit to {request.target_age} is not finite, so nothing was written.")
        image = blend_edit(face, engine.framing, source.reconstruction, frame)
        if safety_checker and _is_unsafe(safety_checker, frame, image, engine.device):
            raise WorkError(f"The safety checker flagged the edit to {request.target_age}, so nothing was written.")
        images.append(image)
    return images, mask


def _is_unsafe(safety_checker: UnsafeImageDetector, frame: Pixels, photo: Pixels, device: torch.device) -> bool:
    """Check the edited `frame`, and the whole `photo`, padded because the checker would crop it to its centre."""
    padded_photo = np.asarray(ImageOps.pad(Image.fromarray(photo), _SAFETY_CHECK_SIZE))
    return any(safety_checker.find_unsafe(to_frames([image], device))[0] for image in (frame, padded_photo))
