"""The losses of the CUSP generator and its discriminator."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from agespan.biometrics.age_network import AgeNetwork
from agespan.synth.backends.editing.cusp.discriminator import Discriminator
from agespan.synth.backends.editing.cusp.generator import CuspGenerator
from agespan.synth.backends.editing.cusp.layers import ModulatedConv2d
from agespan.synth.backends.editing.mask import compute_age_masks

_R1_GAMMA = 0.56
_R1_INTERVAL_STEPS = 16
_AGE_MEAN_WEIGHT = 0.2
_AGE_VARIANCE_WEIGHT = 0.05
_SHIFTS_PER_AXIS = 5


class EditorBatch(NamedTuple):
    """The inputs of one training step, which decodes three times: a reconstruction, an edit and a cycle."""

    frames: Tensor
    """N × 3 × size × size RGB in [−1, 1]."""
    source_ages: Tensor
    target_ages: Tensor
    blur_sigmas: Tensor
    """3 × N × 2: σm and σg for each of the three decoder passes."""
    noise: Tensor
    """3 × N × 2 × size × size: the noise of each decoder pass."""


class GeneratorLosses(NamedTuple):
    """The result of `compute_generator_losses`."""

    terms: dict[str, Tensor]
    """The unweighted losses, by field name of `EditorLossWeights`."""
    edits: Tensor
    """The frames at their target ages, detached, for the discriminator's step."""


def compute_generator_losses(
    generator: CuspGenerator, discriminator: Discriminator, age_estimator: AgeNetwork, batch: EditorBatch, step: int
) -> GeneratorLosses:
    """Decode the frames at their source ages and at their target ages, cycle the edits back, and compute each loss."""
    frames, source_ages, target_ages, blur_sigmas, noise = batch
    with _record_squared_activations(generator) as squared_activations:
        source = generator.encode_frames(frames)
        masks = compute_age_masks(age_estimator, frames)
        reconstructions = generator.decode_features(source, masks, blur_sigmas[0], source_ages, noise[0])
        edits = generator.decode_features(source, masks, blur_sigmas[1], target_ages, noise[1])
    encoded_edits = generator.encode_frames(edits)
    edit_masks = compute_age_masks(age_estimator, edits)
    cycled_frames = generator.decode_features(encoded_edits, edit_masks, blur_sigmas[2], source_ages, noise[2])
    terms = {
        "reconstruction": F.l1_loss(reconstructions, frames),
        "cycle": F.l1_loss(cycled_frames, frames),
        "adversarial": F.softplus(-discriminator(edits, target_ages)).mean(),
        "age": compute_age_loss(age_estimator, age_estimator(_augment_edits(edits, step)), target_ages),
        "activations": torch.stack(squared_activations).mean(),
    }
    return GeneratorLosses(terms, edits.detach())


def compute_age_loss(age_estimator: AgeNetwork, outputs: Tensor, target_ages: Tensor) -> Tensor:
    """Return the mean-variance loss of the estimator's `outputs`. For a regressor it has only the mean term.

    It applies softmax once, whereas the CUSP authors' code applies it twice.
    """
    mean_ages = age_estimator.compute_ages(outputs)
    mean_loss = _AGE_MEAN_WEIGHT * (mean_ages - target_ages).square().mean() / 2
    if not age_estimator.spec.is_classifier:
        return mean_loss
    class_ages = age_estimator.years
    variances = (outputs.softmax(1) * (class_ages - mean_ages[:, None]).square()).sum(1)
    target_classes = (class_ages - target_ages[:, None]).abs().argmin(1)
    return mean_loss + F.cross_entropy(outputs, target_classes) + _AGE_VARIANCE_WEIGHT * variances.mean()


def compute_discriminator_loss(discriminator: Discriminator, batch: EditorBatch, edits: Tensor, step: int) -> Tensor:
    """Return the non-saturating logistic loss on the real frames and `edits`, with lazy R1 regularization.

    The R1 penalty applies once in `_R1_INTERVAL_STEPS` steps, so its weight is multiplied by that number.
    """
    is_r1_step = step % _R1_INTERVAL_STEPS == 1
    frames = batch.frames.detach().requires_grad_(is_r1_step)
    real_logits = discriminator(frames, batch.source_ages)
    real_loss = F.softplus(-real_logits).mean()
    edit_loss = F.softplus(discriminator(edits, batch.target_ages)).mean()
    loss = real_loss + edit_loss
    if not is_r1_step:
        return loss
    [frame_gradients] = torch.autograd.grad(real_logits.sum(), frames, create_graph=True)
    r1_penalty = frame_gradients.square().sum((1, 2, 3)).mean()
    return loss + _R1_INTERVAL_STEPS * _R1_GAMMA / 2 * r1_penalty


def _augment_edits(edits: Tensor, step: int) -> Tensor:
    """Mirror and shift `edits`, depending on `step`, before their age is estimated.

    Real signs of age are invariant to this, whereas an adversarial pattern rarely is.
    """
    if step % 2:
        edits = edits.flip(3)
    row_index, column_index = divmod(step % _SHIFTS_PER_AXIS**2, _SHIFTS_PER_AXIS)
    max_shift = _SHIFTS_PER_AXIS // 2
    return edits.roll((row_index - max_shift, column_index - max_shift), dims=(2, 3))


@contextmanager
def _record_squared_activations(generator: CuspGenerator) -> Iterator[list[Tensor]]:
    """Yield a list that receives the mean squared output of each content encoder or decoder convolution that runs."""
    squared_activations: list[Tensor] = []

    def record_output(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        squared_activations.append(output.square().mean())

    decoder_layers = [layer for layer in generator.modules() if isinstance(layer, ModulatedConv2d)]
    with ExitStack() as hooks:
        for layer in (*generator.content.convs, *decoder_layers):
            hooks.enter_context(layer.register_forward_hook(record_output))
        yield squared_activations
