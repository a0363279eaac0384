"""Load diffusers and transformers directories, and reject incomplete ones that those libraries would accept."""

from pathlib import Path
from typing import Any

import torch
from transformers import CLIPTokenizer

_PROBE_PROMPT = "photo of a 35-year-old person"


def load_pretrained_model(model_class: Any, directory: Path) -> Any:
    """Load `directory` as a `model_class` in float32.

    Raise ValueError if a tensor is missing. The libraries would initialize it at random, with only a warning.
    """
    model, loading_info = model_class.from_pretrained(
        directory, local_files_only=True, output_loading_info=True, dtype=torch.float32
    )
    if missing := sorted(loading_info["missing_keys"]):
        raise ValueError(f"{directory.name} lacks {len(missing)} tensors, such as {missing[0]}")
    return model


def load_tokenizer(directory: Path) -> CLIPTokenizer:
    """Load a CLIP tokenizer. Raise ValueError if it has no vocabulary, which would make every token unknown."""
    tokenizer = CLIPTokenizer.from_pretrained(directory, local_files_only=True)
    token_ids = tokenizer(_PROBE_PROMPT, add_special_tokens=False).input_ids
    if tokenizer.unk_token_id in token_ids:
        raise ValueError("its tokenizer has no vocabulary")
    return tokenizer
