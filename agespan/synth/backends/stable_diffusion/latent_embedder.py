"""Compute face embeddings from latents differentiably, for the biometric loss, identity guidance and refinement."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from agespan.biometrics.differentiable_crop import DifferentiableCrop
from agespan.biometrics.framing import CROP_SIZE, FRAMINGS, Framing
from agespan.config.recipe import Recipe
from agespan.manifests.images import Pixels
from agespan.synth.backends.stable_diffusion.pipeline import DiffusionComponents
from agespan.torch_utils.conversion import to_frames
from agespan.torch_utils.precision import create_autocast_context

_CROP_BATCH_SIZE = 32


class LatentFaceEmbedder:
    """Decodes latents, crops the face at the fixed position that a framing defines, and embeds it."""

    def __init__(
        self,
        components: DiffusionComponents,
        framing: Framing,
        matcher: Callable[[Tensor], Tensor],
        *,
        requires_host_sync: bool = False,
    ) -> None:
        """`matcher` takes aligned RGB crops in [−1, 1]. If it `requires_host_sync`, no CUDA graph can capture it."""
        self._components = components
        self._matcher = matcher
        self.requires_host_sync = requires_host_sync
        self.crop_faces = DifferentiableCrop(framing, components.resolution, (0, 0, CROP_SIZE), CROP_SIZE)
        self.crop_faces.to(components.device)

    def embed_latents(self, latents: Tensor) -> Tensor:
        """Return the unit-length embedding of the face in each of `latents`."""
        return self.embed_crops(self.crop_faces(self._components.decode_latents(latents)))

    def embed_crops(self, crops: Tensor) -> Tensor:
        """Return the unit-length embedding of each of the aligned `crops`."""
        with create_autocast_context(self._components.device, self._components.dtype):
            embeddings = self._matcher(crops.contiguous(memory_format=torch.channels_last))
            return F.normalize(embeddings.float())

    def compute_mean_embedding(self, crops: Sequence[Pixels]) -> Tensor:
        """Return the normalized mean embedding of one identity's aligned `crops`, on the CPU."""
        batches = to_frames(crops, self._components.device).split(_CROP_BATCH_SIZE)
        embeddings = torch.cat([self.embed_crops(batch) for batch in batches])
        return F.normalize(embeddings.sum(0), dim=0).cpu()

    def compute_distance(self, latents: Tensor, mean_embedding: Tensor) -> Tensor:
        """Return the cosine distance from each latent's face to `mean_embedding`.

        Both arguments may have an additional leading axis of identities.
        """
        embeddings = self.embed_latents(latents.flatten(0, -4)).unflatten(0, latents.shape[:-3])
        return 1 - (embeddings * mean_embedding.unsqueeze(-2)).sum(-1)


def load_face_embedder(
    recipe: Recipe, model_paths: Mapping[str, str], components: DiffusionComponents
) -> LatentFaceEmbedder | None:
    """Return the embedder for the `loss_matcher` among `model_paths`, or None if `recipe` uses none."""
    if "loss_matcher" not in model_paths:
        return None
    from agespan.biometrics.networks.backbone import Backbone  # onnx2torch takes seconds to import.

    settings = recipe.models.loss_matcher or recipe.models.matcher
    local_settings = settings.model_copy(update={"source": model_paths["loss_matcher"]})
    network = Backbone(local_settings, components.dtype).requires_grad_(False)
    network.to(components.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    framing = FRAMINGS[recipe.models.generator.framing]
    return LatentFaceEmbedder(components, framing, network, requires_host_sync=network.requires_host_sync)
