"""Test the DreamBooth step against plain torch and peft, and the isolation between identities."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from agespan.config.synthesis import PersonalizeSettings
from agespan.synth.backends.dreambooth.lora import BatchedLoraLayer
from agespan.synth.backends.dreambooth.losses import LOSS_FUNCTIONS
from agespan.synth.backends.dreambooth.trainer import DreamBoothBatch, DreamBoothTrainer, IdentityTrainingData
from agespan.synth.backends.stable_diffusion.denoiser import Denoiser
from agespan.torch_utils.execution import CUDA_GRAPH, StageRunner
from agespan.torch_utils.flat_parameters import flatten_tensors

ALL_LOSSES = dict.fromkeys(LOSS_FUNCTIONS, 1)
REFERENCE_LOSSES = {"prior": 0.5, "contrastive": 0}
BLACK_CROP = np.zeros((112, 112, 3), np.uint8)


def create_latents(components, seed):
    """Return random latent moments, as for two photos and their mirror images."""
    return torch.rand(4, 2, *components.latent_shape, generator=torch.Generator().manual_seed(seed))


def create_identity(components, seed, **fields):
    return IdentityTrainingData(create_latents(components, seed), **fields)


def make_non_finite(identity):
    return identity._replace(latents=identity.latents * math.nan)


def create_trainer(components, face_embedder=None, runner=None, steps=3, **settings):
    regularization_latents = {"child": create_latents(components, 8), "old": create_latents(components, 9)}
    personalize = PersonalizeSettings(steps=steps, **settings)
    return DreamBoothTrainer(components, personalize, regularization_latents, face_embedder, runner=runner)


def flatten_tuned_weights(trainer, identity_index=0):
    weights_by_model = trainer.strategy.get_tuned_weights(identity_index)
    return torch.cat([weight.detach().flatten().cpu() for weights in weights_by_model for _, weight in weights])


def sample_identity_rows(trainer, identity, generator):
    """Return a batch of only `identity`, without the identity axis."""
    return DreamBoothBatch(*(tensor[0] for tensor in trainer.sample_batch([identity], [generator])))


def create_fixed_batch(components, identity_count=1):
    """Return a batch with one photo and one regularization image of the group `old` for each identity."""
    generator = torch.Generator().manual_seed(0)
    clean_latents, noise = torch.randn(2, identity_count, 2, *components.latent_shape, generator=generator)
    return DreamBoothBatch(
        clean_latents=clean_latents,
        noise=noise,
        timesteps=torch.tensor([[100, 700]] * identity_count),
        caption_indices=torch.tensor([[2, 1]] * identity_count),
        negative_indices=torch.zeros(identity_count, 0, dtype=torch.long),
        mean_embedding=torch.zeros(identity_count, 0),
    )


def backpropagate_reference_loss(components, unet, text_encoder, batch, identity_index=0):
    """Return and backpropagate the textbook DreamBooth loss, with `REFERENCE_LOSSES`, for a `create_fixed_batch`."""
    noise = batch.noise[identity_index]
    timesteps = batch.timesteps[identity_index]
    noisy_latents = components.scheduler.add_noise(batch.clean_latents[identity_index], noise, timesteps)
    context = text_encoder(components.tokenize_prompts(["photo of a sks person", "A photo of a old"]))[0]
    predicted_noise = unet(noisy_latents, timesteps, context).sample
    prior_loss = F.mse_loss(predicted_noise[1], noise[1])
    loss = F.mse_loss(predicted_noise[0], noise[0]) + REFERENCE_LOSSES["prior"] * prior_loss
    loss.backward()
    return loss


def inject_peft_adapters(model, reference_model, rank):
    """Add peft adapters to `reference_model` wherever `model` has adapters, and return pairs of their weights."""
    lora_layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, BatchedLoraLayer)}
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules="|".join(lora_layers)), reference_model)
    weight_pairs = []
    for name, layer in lora_layers.items():
        peft_layer = reference_model.get_submodule(name)
        weight_pairs.append((layer.down, peft_layer.lora_A["default"].weight))
        weight_pairs.append((layer.up, peft_layer.lora_B["default"].weight))
    return weight_pairs


def convert_to_peft_layout(weight, peft_shape):
    return weight.unflatten(1, (peft_shape[0], -1)).transpose(0, 1).reshape(peft_shape)


def test_full_finetuning_gradients_match_plain_dreambooth(components):
    models = (components.unet, components.text_encoder)
    reference_models = [copy.deepcopy(model).requires_grad_(True) for model in models]
    trainer = create_trainer(components, losses=REFERENCE_LOSSES)
    trainer.strategy.reset_parameters(1)
    batch = create_fixed_batch(components)
    [loss] = trainer.compute_losses(batch)
    loss.backward()
    torch.testing.assert_close(loss, backpropagate_reference_loss(components, *reference_models, batch))
    for model, reference_model in zip(models, reference_models, strict=True):
        for weight, reference_weight in zip(model.parameters(), reference_model.parameters(), strict=True):
            torch.testing.assert_close(weight.grad, reference_weight.grad, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("lora_layers", ["attention", "all"])
def test_batched_lora_gradients_match_peft_for_each_identity(components, lora_layers):
    models = (components.unet, components.text_encoder)
    reference_models = [copy.deepcopy(model) for model in models]
    trainer = create_trainer(components, lora_rank=3, lora_layers=lora_layers, losses=REFERENCE_LOSSES)
    master_weights = trainer.strategy.reset_parameters(2).master
    master_weights.copy_(0.03 * torch.randn(master_weights.shape, generator=torch.Generator().manual_seed(1)))
    batch = create_fixed_batch(components, identity_count=2)
    losses = trainer.compute_losses(batch)
    losses.sum().backward()

    weight_pairs = []
    for model, reference_model in zip(models, reference_models, strict=True):
        weight_pairs += inject_peft_adapters(model, reference_model, rank=3)
    for identity_index in range(2):
        for weight, peft_weight in weight_pairs:
            peft_weight.data = convert_to_peft_layout(weight.data[identity_index], peft_weight.shape)
            peft_weight.grad = None
        expected_loss = backpropagate_reference_loss(components, *reference_models, batch, identity_index)
        torch.testing.assert_close(losses[identity_index], expected_loss)
        for weight, peft_weight in weight_pairs:
            gradient = convert_to_peft_layout(weight.grad[identity_index], peft_weight.shape)
            torch.testing.assert_close(gradient, peft_weight.grad, rtol=1e-3, atol=1e-5)


def test_identity_is_unaffected_by_others_in_batch(components, face_embedder):
    settings = {"lora_rank": 4, "lora_layers": "all", "max_grad_norm": 0.01, "learning_rate": 1e-3, "steps": 4}
    trainer = create_trainer(components, face_embedder, losses=ALL_LOSSES, **settings)
    embedding = face_embedder.compute_mean_embedding([BLACK_CROP])
    identity = create_identity(components, 1, mean_embedding=embedding)
    other_identity = create_identity(components, 2, mean_embedding=-embedding)
    trainer.strategy.reset_parameters(1)
    base_weights = flatten_tuned_weights(trainer)
    trainer.train_identities([identity], [1])
    unbatched_weights = flatten_tuned_weights(trainer)
    update_norm = (unbatched_weights - base_weights).norm()

    finite_flags = trainer.train_identities([make_non_finite(other_identity), other_identity, identity], [3, 2, 1])
    assert finite_flags == [False, True, True]
    batched_weights = flatten_tuned_weights(trainer, 2)
    assert (batched_weights - unbatched_weights).norm() < 1e-3 * update_norm
    assert (flatten_tuned_weights(trainer, 1) - unbatched_weights).norm() > 0.1 * update_norm

    trainer.train_identities([other_identity, identity, identity], [5, 6, 1])
    assert flatten_tuned_weights(trainer, 2).equal(batched_weights)


@pytest.mark.parametrize("lora_rank", [None, 4])
@pytest.mark.parametrize("trains_text_encoder", [True, False])
def test_identity_is_unaffected_by_earlier_batches(components, trains_text_encoder, lora_rank):
    trainer = create_trainer(components, text_encoder=trains_text_encoder, learning_rate=1e-4, lora_rank=lora_rank)
    trainer.train_identities([create_identity(components, 1)], [1])
    expected_weights = flatten_tuned_weights(trainer)
    assert len(trainer.strategy.get_tuned_weights(0)) == (2 if trains_text_encoder else 1)

    trainer.train_identities([create_identity(components, 2)], [2])
    assert not flatten_tuned_weights(trainer).equal(expected_weights)
    assert trainer.train_identities([make_non_finite(create_identity(components, 3))], [3]) == [False]
    trainer.train_identities([create_identity(components, 1)], [1])
    assert flatten_tuned_weights(trainer).equal(expected_weights)


def test_master_weights_keep_updates_that_bfloat16_would_round_away(components):
    components = replace(components, dtype=torch.bfloat16)
    sorted_base_weights = flatten_tensors(list(components.unet.parameters()), row_count=1).sort().values
    compute_dtypes = set()
    components.unet.conv_in.register_forward_hook(lambda _module, _inputs, output: compute_dtypes.add(output.dtype))
    trainer = create_trainer(components, steps=1, learning_rate=1e-6, text_encoder=False)
    parameters = trainer.strategy.reset_parameters(1)
    assert parameters.master.sort().values.equal(sorted_base_weights)
    base_weights = parameters.master.clone()
    trainer.strategy.reset_parameters = lambda _: parameters
    trainer.train_identities([create_identity(components, 1)], [1])
    update = parameters.master - base_weights

    assert compute_dtypes == {torch.bfloat16}
    assert (update != 0).float().mean() > 0.9
    changes_in_bfloat16 = base_weights.bfloat16() + update.bfloat16() != base_weights.bfloat16()
    assert changes_in_bfloat16.float().mean() < 0.05


def test_frozen_text_encoder_runs_once(components):
    calls = []
    components.text_encoder.register_forward_hook(lambda *arguments: calls.append(arguments))
    trainer = create_trainer(components, text_encoder=False)
    for seed in (1, 2):
        trainer.train_identities([create_identity(components, seed)], [seed])
    assert len(calls) == 1


@pytest.mark.parametrize(("lora_rank", "identity_count"), [(None, 1), (4, 2)])
def test_step_uses_only_operators_that_cuda_graphs_capture(
    components, face_embedder, monkeypatch, lora_rank, identity_count
):
    """A graph can neither read a value on the host nor create a tensor from host data. Both are visible on a CPU."""
    assert not face_embedder.requires_host_sync
    operator_names = set()

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operator_names.add(operator.overloadpacket.__name__)
            return operator(*args, **(kwargs or {}))

    def record_second_step(_runner, run_step, batches, *_, **__):
        first_batch, second_batch, _ = batches
        run_step(*first_batch)
        with OperatorRecorder():
            run_step(*second_batch)
        return ()

    monkeypatch.setattr(StageRunner, "run_steps", record_second_step)
    settings = {"max_grad_norm": 1, "losses": ALL_LOSSES, "lora_rank": lora_rank, "age_captions": True}
    trainer = create_trainer(components, face_embedder, **settings)
    embedding = face_embedder.compute_mean_embedding([BLACK_CROP])
    identity = create_identity(components, 1, ages=[20, 30], mean_embedding=embedding)
    trainer.train_identities([identity] * identity_count, range(identity_count))
    assert {"convolution_backward", "_fused_adamw_"} <= operator_names
    assert not operator_names & {"_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"}


@pytest.mark.gpu
@pytest.mark.usefixtures("requires_gpu")
@pytest.mark.parametrize(("lora_rank", "identity_count"), [(None, 1), (4, 3)])
def test_cuda_graph_updates_match_eager(components, lora_rank, identity_count):
    def compute_update(disabled_features):
        gpu_components = replace(copy.deepcopy(components), device=torch.device("cuda"), dtype=torch.bfloat16)
        runner = StageRunner(gpu_components.device)
        runner.failures = dict.fromkeys(disabled_features, "disabled for comparison")
        settings = {"steps": 10, "lora_rank": lora_rank, "max_grad_norm": 1, "learning_rate": 1e-3}
        trainer = create_trainer(gpu_components, runner=runner, **settings)
        trainer.strategy.reset_parameters(identity_count)
        base_weights = flatten_tuned_weights(trainer)
        for seed in (2, 1):
            trainer.train_identities([create_identity(components, seed)] * identity_count, [seed] * identity_count)
        return flatten_tuned_weights(trainer, identity_count - 1) - base_weights

    assert F.cosine_similarity(compute_update([]), compute_update([CUDA_GRAPH]), dim=0) > 0.99


@pytest.mark.parametrize(("dtype", "max_error_ratio"), [(torch.float32, 1e-3), (torch.bfloat16, 0.3)])
def test_merged_weights_reproduce_adapters_over_unchanged_base(components, dtype, max_error_ratio):
    components = replace(components, dtype=dtype)
    tuned_denoiser = Denoiser(components)
    base_denoiser = Denoiser(components)
    trainer = create_trainer(components, lora_rank=4, lora_layers="all", learning_rate=1e-3)
    trainer.train_identities([create_identity(components, seed) for seed in (1, 2)], [1, 2])
    frozen_weights = {name.replace(".base", ""): weight for name, weight in components.unet.named_parameters()}
    assert all(frozen_weights[name].equal(weight) for name, weight in base_denoiser.unet.named_parameters())
    step = trainer.predict_noise(create_fixed_batch(components, identity_count=2))

    def compute_error(denoiser, identity_index):
        context = denoiser.encode_prompts([["photo of a sks person"]])
        prediction = denoiser.predict_noise(step.noisy_latents[identity_index, :1], torch.tensor(100), context)
        return (prediction.noise_by_prompt[0][0] - step.predicted_noise[identity_index, 0]).norm()

    for identity_index in (0, 1):
        tuned_denoiser.load_weights(trainer.strategy.get_tuned_weights(identity_index))
        base_error = compute_error(base_denoiser, identity_index)
        assert compute_error(tuned_denoiser, identity_index) < max_error_ratio * base_error


def test_age_caption_matches_photo_and_its_mirror_image(components):
    batch_size = 64
    trainer = create_trainer(components, age_captions=True, batch=batch_size)
    image_shape = (components.resolution, components.resolution, 3)
    images = [np.full(image_shape, grey, np.uint8) for grey in (0, 120, 255)]
    moments = components.encode_images(images)
    moments[:, 1] = 0  # Without variance, each sampled latent identifies its photo.
    identity = IdentityTrainingData(moments, ages=[0.2, 34.6, 117])
    rows = sample_identity_rows(trainer, identity, torch.Generator().manual_seed(0))

    photo_latents = torch.stack([components.encode_images([image])[0, 0] for image in images])
    photo_indices = torch.cdist(rows.clean_latents[:batch_size].flatten(1), photo_latents.flatten(1)).argmin(1)
    assert set(photo_indices.tolist()) == {0, 1, 2}
    photo_tokens = components.tokenize_prompts([f"photo of a sks person as {age}-year-old" for age in (1, 35, 100)])
    assert trainer._caption_table[rows.caption_indices[:batch_size]].equal(photo_tokens[photo_indices])


def test_age_groups_of_different_sizes_are_sampled_equally(components):
    batch_size = 2000
    regularization_latents = {
        "child": create_latents(components, 8)[:2],
        "old": create_latents(components, 9).repeat(20, 1, 1, 1, 1),
    }
    trainer = DreamBoothTrainer(components, PersonalizeSettings(batch=batch_size), regularization_latents)
    rows = sample_identity_rows(trainer, create_identity(components, 1), torch.Generator().manual_seed(0))
    assert rows.caption_indices[batch_size:].float().mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_timesteps_are_uniform_and_stratified_by_row(components, batch_size):
    trainer = create_trainer(components, batch=batch_size)
    identity = create_identity(components, 1)
    generator = torch.Generator()
    batches = [sample_identity_rows(trainer, identity, generator) for _ in range(1200 // batch_size)]
    timesteps = torch.stack([rows.timesteps[:batch_size] for rows in batches])
    assert timesteps.float().histc(4, 0, 1000).tolist() == pytest.approx([300] * 4, abs=50)
    assert (timesteps[:, (batch_size + 1) // 2 :] >= 500).all()


def test_gradient_checkpointing_saves_memory_with_same_weights(components):
    def train_identity(components, gradient_checkpointing):
        """Return the number of elements that were saved for the backward pass, and the tuned weights."""
        saved_sizes = []

        def record_size(tensor):
            saved_sizes.append(tensor.numel())
            return tensor

        trainer = DreamBoothTrainer(
            components,
            PersonalizeSettings(steps=2),
            {"old": create_latents(components, 9)},
            gradient_checkpointing=gradient_checkpointing,
        )
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            trainer.train_identities([create_identity(components, 1)], [1])
        return sum(saved_sizes), flatten_tuned_weights(trainer)

    baseline_size, expected_weights = train_identity(copy.deepcopy(components), gradient_checkpointing=False)
    checkpointed_size, weights = train_identity(components, gradient_checkpointing=True)
    assert checkpointed_size < 0.6 * baseline_size
    assert weights.equal(expected_weights)
