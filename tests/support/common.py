"""Constants and functions that several test modules share."""

import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import torch
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from transformers import CLIPConfig

from agespan.common.storage.files import write_bytes
from agespan.common.storage.listing import ListingCache
from agespan.config.recipe import load_recipe

REPOSITORY_ROOT = Path(__file__).parents[2]
DEMO_MODELS = load_recipe("demo").models

# Overrides of the `demo` preset that minimize the work and still run every stage.
MINIMAL_OVERRIDES = {
    "regularization.per_group": 2,
    "regularization.steps": 8,
    "personalize.steps": 4,
    "sample.steps": 8,
    "sample.keep": 2,
    "limits.similarity": -1,  # Four training steps are too few to learn an identity.
    "finetune.steps": 4,
    "finetune.batch": 16,
}

TINY_TRANSFORMER_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY_VISION_CONFIG = {**TINY_TRANSFORMER_CONFIG, "image_size": 32, "patch_size": 8}
# These are the legacy keys that Stable Diffusion 1.5 uses.
TINY_CLIP_PREPROCESSOR_CONFIG = {
    "feature_extractor_type": "CLIPFeatureExtractor",
    "size": 32,
    "crop_size": 32,
    "resample": 3,
}

_CLI_TIMEOUT_SECONDS = 900


def make_cli_command(*arguments):
    """Return the command line of `python -m agespan ARGUMENTS`."""
    return [sys.executable, "-m", "agespan", *map(str, arguments)]


def run_cli(*arguments, command_prefix=(), **subprocess_options):
    """Run agespan under the wrapper `command_prefix`, and return the CompletedProcess with its output as text."""
    command = [*command_prefix, *make_cli_command(*arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=_CLI_TIMEOUT_SECONDS, **subprocess_options)


def read_shard_bytes(dataset_directory):
    """Return the content of each tar file of a dataset, by relative path."""
    return {str(path.relative_to(dataset_directory)): path.read_bytes() for path in dataset_directory.glob("*/*.tar")}


def upload_directory(source_directory, destination):
    """Copy every file below `source_directory` to the storage path `destination`, and return `destination`."""
    for path_parts in ListingCache().list_files(source_directory):
        content = source_directory.joinpath(*path_parts).read_bytes()
        write_bytes(destination.joinpath(*path_parts), content)
    return destination


def open_standalone_page(browser, html_path, tmp_path):
    """Open a copy of `html_path` in `tmp_path`, and return the page.

    Assert that the page requests no other resource, and that all of its images load.
    """
    page_url = shutil.copy(html_path, tmp_path / "page.html").as_uri()
    requested_urls = []
    page = browser.new_page()
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(page_url)
    assert [url for url in requested_urls if not url.startswith("data:")] == [page_url]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page


def save_quality_scorer(path):
    """Write an ONNX model with eDifFIQA's interface that returns the mean of the red channel, and return `path`."""
    red_selector = torch.nn.Linear(3, 1, bias=False)
    red_selector.weight.data = torch.tensor([[1.0, 0, 0]])
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), red_selector)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (torch.zeros(1, 3, 112, 112),), path, dynamo=False, opset_version=13)
    return path


def save_safety_checker(model_directory, preprocessor_directory, threshold):
    """Write a tiny random safety checker that flags cosines above `threshold`: 2 flags no image, and -2 all."""
    config = CLIPConfig(
        text_config=dict(TINY_TRANSFORMER_CONFIG), vision_config=dict(TINY_VISION_CONFIG), projection_dim=8
    )
    torch.manual_seed(0)
    checker = StableDiffusionSafetyChecker(config)
    checker.concept_embeds.data.normal_()
    checker.special_care_embeds.data.normal_()
    checker.concept_embeds_weights.data.fill_(threshold)
    checker.special_care_embeds_weights.data.fill_(2)
    checker.save_pretrained(model_directory)
    preprocessor_directory.mkdir(parents=True, exist_ok=True)
    (preprocessor_directory / "preprocessor_config.json").write_text(json.dumps(TINY_CLIP_PREPROCESSOR_CONFIG))
