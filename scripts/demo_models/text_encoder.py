"""Build the generator's tokenizer, and train its text encoder.

A few hundred prompts are too few to learn language from, so the encoder is trained to output fixed target states. From
the end token onwards, AGE_CHANNELS encode the prompt's age range, and IDENTITY_CHANNELS encode whether it contains
`sks`. UNCONSTRAINED_CHANNELS have no target, so that the output can satisfy the final layer norm.
"""

import string
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from scripts.demo_models.images import MAX_AGE, MIN_AGE
from scripts.demo_models.training import seed_generators, train_model


class AgeRange(NamedTuple):
    """Ages in years, with both bounds included."""

    min_age: int
    max_age: int


HIDDEN_SIZE = 64
MAX_TOKEN_COUNT = 32
IDENTITY_CHANNELS = slice(0, 33)
AGE_CHANNELS = slice(33, 47)
UNCONSTRAINED_CHANNELS = slice(47, HIDDEN_SIZE)
# Adam updates all weights at a similar rate, so the weights that read these amplified channels have the largest effect.
# DreamBooth therefore learns an identity long before it degrades the age conditioning.
IDENTITY_GAIN = 40
STEP_COUNT = 2500
BATCH_SIZE = 32

GROUP_AGE_RANGES = {
    "child": AgeRange(3, 14),
    "teenager": AgeRange(15, 29),
    "youngadults": AgeRange(30, 39),
    "middleaged": AgeRange(40, 49),
    "elderly": AgeRange(50, 65),
    "old": AgeRange(66, 85),
}
DEFAULT_AGE_RANGE = AgeRange(24, 42)
"""The range of a prompt that names a subject and no age."""
SUBJECTS = ("person", "sks person")

_END_OF_WORD = "</w>"
_AGE_BASIS_CENTRES = np.linspace(MIN_AGE, MAX_AGE, 11)


def get_prompt_age_ranges() -> dict[str, AgeRange]:
    """Return every prompt that the generator is trained on, with the ages that it describes."""
    age_ranges = {"": AgeRange(MIN_AGE, MAX_AGE)}
    for subject in SUBJECTS:
        age_ranges[f"photo of a {subject}"] = DEFAULT_AGE_RANGE
    for group, age_range in GROUP_AGE_RANGES.items():
        age_ranges[f"A photo of a {group}"] = age_range
        for subject in SUBJECTS:
            age_ranges[f"photo of a {subject} as {group}"] = age_range
    for age in range(MIN_AGE, MAX_AGE + 1):
        age_ranges[f"portrait photo of a {age}-year-old person"] = AgeRange(age, age)
        for subject in SUBJECTS:
            age_ranges[f"photo of a {subject} as {age}-year-old"] = AgeRange(age, age)
    return age_ranges


def build_tokenizer() -> CLIPTokenizer:
    """Return a tokenizer whose merges join the prompts' words from left to right. Other words stay characters."""
    merges = []
    for word in ("photo", "of", "sks", "person", "as", "portrait", "year", *GROUP_AGE_RANGES):
        symbols = [*word[:-1], word[-1] + _END_OF_WORD]
        for index in range(1, len(symbols)):
            merges.append(("".join(symbols[:index]), symbols[index]))
    unique_merges = list(dict.fromkeys(merges))
    characters = string.ascii_lowercase + string.digits + string.punctuation
    final_characters = [character + _END_OF_WORD for character in characters]
    merged_tokens = [prefix + symbol for prefix, symbol in unique_merges]
    tokens = [*characters, *final_characters, *merged_tokens, "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return CLIPTokenizer(vocab=vocabulary, merges=unique_merges, model_max_length=MAX_TOKEN_COUNT)


def tokenize_prompts(tokenizer: CLIPTokenizer, prompts: list[str]) -> tuple[Tensor, Tensor]:
    """Return the token ids, and a (prompt, position, 1) mask that is true from the end token onwards."""
    batch = tokenizer(prompts, padding="max_length", return_tensors="pt")
    end_positions = batch.attention_mask.sum(dim=1, keepdim=True) - 1
    end_mask = torch.arange(MAX_TOKEN_COUNT) >= end_positions
    # CLIP's unknown token is also its end token.
    assert torch.equal(end_mask, batch.input_ids == tokenizer.unk_token_id), "A prompt contains an unknown token."
    return batch.input_ids, end_mask[..., None]


def compute_target_state(prompt: str, age_range: AgeRange) -> Tensor:
    """Return the target values of IDENTITY_CHANNELS, followed by those of AGE_CHANNELS."""
    identity_values = [float("sks" in prompt)] * IDENTITY_CHANNELS.stop
    ages = np.arange(age_range.min_age, age_range.max_age + 1)
    scaled_mean = (ages.mean() - 44) / 16
    scaled_width = (age_range.max_age - age_range.min_age) / 40
    basis_distances = (ages[:, None] - _AGE_BASIS_CENTRES) / 10
    radial_basis_values = 2 * np.exp(-(basis_distances**2)).mean(axis=0)
    age_values = [1, scaled_mean, scaled_width, *radial_basis_values]
    return torch.tensor(identity_values + age_values, dtype=torch.float32)


def train_text_encoder(pipeline_directory: Path) -> None:
    """Train the text encoder, and write `text_encoder/` and `tokenizer/` to `pipeline_directory`."""
    seed_generators(5)
    tokenizer = build_tokenizer()
    age_ranges = get_prompt_age_ranges()
    token_ids, end_mask = tokenize_prompts(tokenizer, list(age_ranges))
    target_states = torch.stack([compute_target_state(prompt, age_range) for prompt, age_range in age_ranges.items()])
    targets = torch.where(end_mask, target_states[:, None], 0)
    # Oversample the few prompts that describe a range of ages.
    sampling_weights = torch.tensor([1.0 if min_age == max_age else 5.0 for min_age, max_age in age_ranges.values()])
    model = _create_text_encoder(tokenizer)

    def compute_loss() -> Tensor:
        indices = torch.multinomial(sampling_weights, BATCH_SIZE)
        hidden_states = model(token_ids[indices]).last_hidden_state
        squared_errors = (hidden_states[..., : AGE_CHANNELS.stop] - targets[indices]).square()
        return squared_errors[..., IDENTITY_CHANNELS].mean() + 4 * squared_errors[..., AGE_CHANNELS].mean()

    train_model(model, compute_loss, STEP_COUNT, learning_rate=4e-3)
    with torch.no_grad():
        model.final_layer_norm.weight[IDENTITY_CHANNELS] *= IDENTITY_GAIN
        model.final_layer_norm.bias[IDENTITY_CHANNELS] *= IDENTITY_GAIN
    tokenizer.save_pretrained(pipeline_directory / "tokenizer")
    model.half().save_pretrained(pipeline_directory / "text_encoder")


def _create_text_encoder(tokenizer: CLIPTokenizer) -> CLIPTextModel:
    config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=HIDDEN_SIZE,
        intermediate_size=2 * HIDDEN_SIZE,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=MAX_TOKEN_COUNT,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return CLIPTextModel(config)
