"""The `Backend` of the engines `diffusion` and `network`, which edit source photos to their target ages."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import override

from agespan.biometrics.age_network import AgeNetwork
from agespan.biometrics.align import Face
from agespan.manifests.images import Pixels
from agespan.synth.backends.base import (
    Backend,
    BackendContext,
    DeferredImage,
    GenerationRequest,
    HostImage,
    IdentityGenerator,
    IdentityInput,
    SourcePhoto,
)
from agespan.synth.backends.editing import cost
from agespan.synth.backends.editing.blending import blend_edit, mask_other_faces
from agespan.synth.backends.editing.editor import EncodedSource, FrameEditor
from agespan.synth.backends.editing.engine import EditEngine, EditRequest
from agespan.synth.jobs import Workload
from agespan.torch_utils.execution import should_compile

type _ImageDistance = Callable[[Pixels, Pixels], float]


class EditingBackend(Backend):
    """Edits with an `EditEngine`. Identities need no preparation, so all jobs of a call form one batch."""

    def __init__(self, context: BackendContext, engine: EditEngine) -> None:
        config = context.config
        sample = config.recipe.sample
        self._context = context
        self.framing = engine.framing
        self.frame_size = engine.size
        age_network = AgeNetwork.from_settings(config.local_models.age, engine.framing, engine.size, engine.box)
        self._editor = FrameEditor(
            engine,
            age_network,
            sample.get_max_batch_size(config.use_gpu),
            context.memory_budget,
            edits_per_call=sample.image_counts_by_split["train"],
        )
        self._compute_lpips = _load_lpips_metric(context)

    @override
    def preprocess_face(self, face: Face) -> Face:
        """Return `face` upright and without bystanders, in a frame with at least the resolution of its crop."""
        upright_face = face.rotate_upright()
        masked_face = mask_other_faces(upright_face, self._context.detector(upright_face.image))
        return masked_face.to_framed_face(self.framing, max(self.frame_size, self.framing.side_length))

    @override
    def prepare_workload(self, workload: Workload) -> int:
        config = self._context.config
        edit_count = workload.identity_count * config.recipe.sample.image_counts_by_split["train"]
        saves_time = config.use_gpu and cost.should_compile_editing(config.recipe.edit, edit_count)
        if should_compile(config.recipe.compile, saves_time):
            self._editor.compile_engine()
        return workload.jobs_per_call

    @override
    def prepare_identities(self, identities: Sequence[IdentityInput]) -> list[IdentityGenerator]:
        return [
            EditingIdentityGenerator(self._context, self._editor, identity, self._compute_lpips)
            for identity in identities
        ]

    @override
    def get_execution_paths(self) -> Mapping[str, str]:
        return self._editor.runner.paths


def _load_lpips_metric(context: BackendContext) -> _ImageDistance | None:
    """Return the LPIPS metric, or None if the recipe has no `models.lpips`."""
    settings = context.config.local_models.lpips
    if not settings:
        return None
    from agespan.evaluation.lpips import LpipsMetric  # torchmetrics takes seconds to import.

    return LpipsMetric(Path(settings.source), context.device)


@dataclass(frozen=True)
class EditingIdentityGenerator(IdentityGenerator):
    """Edits the photo that each row names as its `source`, and blends the change back into that photo."""

    context: BackendContext
    editor: FrameEditor
    identity: IdentityInput
    compute_lpips: _ImageDistance | None

    @override
    def generate_images(self, requests: Sequence[GenerationRequest]) -> Iterator[list[DeferredImage]]:
        photos_by_key = {photo.key: photo for photo in self.identity.wait_for_source_photos()}
        photos = [photos_by_key[request.row.source or ""] for request in requests]
        with self.context.time_stage("encoding"):
            sources = self._encode_photos(photos)
        edit_requests = [
            EditRequest(photo.age, request.row.target_age or photo.age, request.row.seed or 0)
            for photo, request in zip(photos, requests, strict=True)
        ]
        remaining_inputs = zip(photos, sources, strict=True)
        with self.context.time_stage("editing"):
            for edits in self.editor.generate_edits(zip(sources, edit_requests, strict=True)):
                batch: list[DeferredImage] = []
                for edit in edits:
                    photo, source = next(remaining_inputs)
                    batch.append(partial(self._blend_into_photo, photo.face, source.reconstruction, edit))
                yield batch

    def _encode_photos(self, photos: Sequence[SourcePhoto]) -> list[EncodedSource]:
        """Return the encoding of each of `photos`. A repeated photo is encoded once."""
        engine = self.editor.engine
        faces_by_key = {photo.key: photo.face for photo in photos}
        frames = [face.extract_frame(engine.framing, engine.size) for face in faces_by_key.values()]
        sources_by_key = dict(zip(faces_by_key, self.editor.encode_frames(frames), strict=True))
        return [sources_by_key[photo.key] for photo in photos]

    def _blend_into_photo(self, face: Face, reconstruction: Pixels | None, edit: Pixels | None) -> HostImage:
        """Return the image of `face`, with the change from `reconstruction` to `edit` if both are finite."""
        if reconstruction is None or edit is None:
            return HostImage(None)
        image = blend_edit(face, self.editor.engine.framing, reconstruction, edit)
        lpips = self.compute_lpips(face.image, image) if self.compute_lpips else None
        return HostImage(image, face.box, lpips)
