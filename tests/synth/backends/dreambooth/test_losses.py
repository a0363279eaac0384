"""Test each identity loss on the real U-Net, against a reference in NumPy and onnxruntime."""

import numpy as np
import pytest
import torch
from PIL import Image

from agespan.biometrics.detect import Detector
from agespan.biometrics.embed import Matcher
from agespan.biometrics.framing import FRAMINGS
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.synthesis import LossWeights, PersonalizeSettings
from agespan.manifests.images import read_photo
from agespan.synth.backends.dreambooth.losses import LOSS_FUNCTIONS, compute_biometric_loss
from agespan.synth.backends.dreambooth.trainer import DreamBoothBatch, DreamBoothTrainer, IdentityTrainingData
from agespan.torch_utils.conversion import to_pixels
from tests.support.common import DEMO_MODELS

IDENTITY_LOSS_NAMES = ["biometric", "contrastive", "cosine"]


@pytest.fixture(scope="module")
def faces(photos):
    """One face of each of three identities."""
    detector = Detector(DEMO_MODELS.detector, InferenceRuntime())
    return [detector(read_photo(min(photos.glob(f"J. Secret {number}/*"))))[0] for number in (1, 2, 3)]


@pytest.fixture
def latents(components, faces):
    """Two latents for each face. The first identity's are trained on, and the others are the regularization set."""
    return components.encode_images(face.extract_frame(FRAMINGS["tight"], components.resolution) for face in faces)


@pytest.fixture
def impostor_crop(faces):
    """The second identity's crop. As the biometric target, it makes the distance far from zero."""
    return faces[1].extract_crop()


@pytest.fixture
def impostor_embedding(face_embedder, impostor_crop):
    return face_embedder.compute_mean_embedding([impostor_crop])


@pytest.fixture
def trainer_factory(components, face_embedder, latents):
    """A function that returns a trainer with the loss weights in its keywords, and all others at 0."""

    def create_trainer(batch_size=1, **weights):
        losses = {"prior": 0, "contrastive": 0, **weights}
        settings = PersonalizeSettings(
            batch=batch_size, text_encoder=False, losses=losses, learning_rate=1e-4, steps=30
        )
        trainer = DreamBoothTrainer(components, settings, {"old": latents[2:]}, face_embedder)
        trainer.strategy.reset_parameters(1)
        return trainer

    return create_trainer


def create_batch(timesteps, latents, mean_embedding):
    """Return a batch of one identity, with a row for each of `timesteps`."""
    clean_latents = latents[None, : len(timesteps), 0]
    return DreamBoothBatch(
        clean_latents=clean_latents,
        noise=torch.randn(clean_latents.shape, generator=torch.Generator().manual_seed(0)),
        timesteps=torch.tensor([timesteps]),
        caption_indices=torch.ones(1, len(timesteps), dtype=torch.long),
        negative_indices=torch.tensor([[0, 2]]),
        mean_embedding=mean_embedding[None],
    )


def compute_cosine(first, second):
    first_vector, second_vector = (torch.as_tensor(vector).double().numpy() for vector in (first, second))
    return np.vdot(first_vector, second_vector) / np.linalg.norm(first_vector) / np.linalg.norm(second_vector)


@torch.no_grad()
def compute_reference_loss(loss_name, components, batch, negative_latents, target_crop):
    """Compute ẑ₀ with diffusers' scheduler, the crop with Pillow and the embeddings with onnxruntime."""
    scheduler = components.scheduler
    clean_latents = batch.clean_latents[0]
    [timestep] = batch.timesteps[0]
    noisy_latents = scheduler.add_noise(clean_latents, batch.noise[0], timestep)
    context = components.text_encoder(components.tokenize_prompts(["photo of a sks person"]))[0]
    predicted_noise = components.unet(noisy_latents, timestep, context).sample
    scheduler.set_timesteps(10)
    estimate = scheduler.step(predicted_noise, timestep, noisy_latents).pred_original_sample
    alpha_bar = np.prod(1 - scheduler.betas.double().numpy()[: timestep + 1])
    if loss_name == "cosine":
        return alpha_bar * (1 - compute_cosine(estimate, clean_latents))
    if loss_name == "contrastive":
        exponentials = np.exp([compute_cosine(estimate, latent) / 0.5 for latent in (clean_latents, *negative_latents)])
        return -alpha_bar * np.log(exponentials[0] / exponentials.sum())
    frame = Image.fromarray(to_pixels(components.decode_latents(estimate))[0]).resize((128, 128), Image.BICUBIC)
    embeddings = Matcher(DEMO_MODELS.matcher, InferenceRuntime())([np.asarray(frame)[8:120, 8:120], target_crop])
    return alpha_bar * (1 - compute_cosine(*embeddings))


def test_every_loss_weight_has_a_function():
    assert LOSS_FUNCTIONS.keys() == LossWeights.model_fields.keys()


@pytest.mark.parametrize("timestep", [50, 450])
@pytest.mark.parametrize("loss_name", IDENTITY_LOSS_NAMES)
def test_loss_and_its_gradient_path_match_definition(
    components, trainer_factory, latents, impostor_crop, impostor_embedding, loss_name, timestep
):
    batch = create_batch([timestep], latents, impostor_embedding)
    loss = LOSS_FUNCTIONS[loss_name](trainer_factory(**{loss_name: 1}).predict_noise(batch))
    expected = compute_reference_loss(loss_name, components, batch, latents[[2, 4], 0], impostor_crop)
    assert loss.item() == pytest.approx(expected, rel=0.02 if loss_name == "biometric" else 1e-3)

    loss.backward()
    assert components.unet.conv_in.weight.grad.abs().max() > 1e-6
    assert components.unet.conv_out.weight.grad.abs().max() > 1e-6
    assert all(weight.grad is None for weight in components.vae.parameters())


def test_total_loss_is_weighted_sum_of_terms(trainer_factory, latents, impostor_embedding):
    weights = {"biometric": 2, "contrastive": 3, "cosine": 5}
    trainer = trainer_factory(**weights)
    batch = create_batch([300], latents, impostor_embedding)
    step = trainer.predict_noise(batch)
    denoising_loss = (step.predicted_noise - step.noise).square().mean()
    expected = denoising_loss + sum(weight * LOSS_FUNCTIONS[name](step) for name, weight in weights.items())
    torch.testing.assert_close(trainer.compute_losses(batch), expected)


def test_biometric_loss_is_zero_in_noisier_half_of_schedule(trainer_factory, latents, impostor_embedding):
    def compute_loss(timesteps):
        batch = create_batch(timesteps, latents, impostor_embedding)
        return compute_biometric_loss(trainer_factory(len(timesteps)).predict_noise(batch)).item()

    assert compute_loss([500]) == 0
    assert compute_loss([499, 700]) == pytest.approx(compute_loss([499]) / 2, rel=1e-3)


def test_biometric_loss_moves_faces_towards_mean_embedding(trainer_factory, latents, impostor_embedding):
    def compute_distance_after_training(weight):
        trainer = trainer_factory(batch_size=2, biometric=weight)
        trainer.train_identities([IdentityTrainingData(latents[:2], mean_embedding=impostor_embedding)], [0])
        distance = compute_biometric_loss(trainer.predict_noise(create_batch([400, 900], latents, impostor_embedding)))
        trainer.strategy.reset_parameters(1)  # The next trainer takes these as its base weights.
        return distance.item()

    baseline_distance = compute_distance_after_training(0)
    assert compute_distance_after_training(3) < baseline_distance / 2
