"""Image metrics of randomly initialized networks, against their formulas in NumPy."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy.special import softmax
from scipy.stats import entropy
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from transformers import CLIPTokenizer

from agespan.common.errors import InputError
from agespan.common.hashing import compute_file_sha256
from agespan.evaluation import image_metrics
from agespan.evaluation.image_metrics import ClipScorer, InceptionMetrics
from tests.support.common import DEMO_MODELS
from tests.support.replicas.scorers import (
    create_gradient_images,
    create_square_batch,
    initialize_and_calibrate,
    save_clip,
    save_inception,
)

CPU = torch.device("cpu")

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def compute_timm_outputs(model, images, size):
    """Return the features and the logits of `images`, resized by Pillow."""
    planes = [Image.fromarray(image[..., channel].astype(np.float32)) for image in images for channel in range(3)]
    resized = np.stack([plane.resize((size, size), Image.Resampling.BILINEAR) for plane in planes])
    batch = torch.from_numpy(resized.reshape(-1, 3, size, size) / 127.5 - 1)
    features = model.forward_features(batch).mean((2, 3))
    return features, model.fc(features)


def compute_torch_fidelity_outputs(model, images):
    """Return the features and the logits of `images`, computed one image at a time."""
    outputs = [model(torch.tensor(image).permute(2, 0, 1)[None]) for image in images]
    return [torch.cat(tensors) for tensors in zip(*outputs, strict=True)]


def compute_reference_fid(generated, real):
    a, b = ((features - features.mean(0)) / np.sqrt(len(features) - 1) for features in (generated, real))
    mean_distance = np.square(generated.mean(0) - real.mean(0)).sum()
    return mean_distance + (a**2).sum() + (b**2).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")


def compute_reference_kid(generated, real):
    def compute_kernel(first, second):
        return (first @ second.T / first.shape[1] + 1) ** 3

    within_sets = compute_kernel(generated, generated) + compute_kernel(real, real)
    is_off_diagonal = ~np.eye(len(generated), dtype=bool)
    return within_sets[is_off_diagonal].mean() - 2 * compute_kernel(generated, real).mean()


def compute_reference_scores(generated_outputs, real_outputs):
    """Return the expected scores of two sets of equal size, from the features and the logits of each."""
    features, logits = (output.double().numpy() for output in generated_outputs)
    real_features = real_outputs[0].double().numpy()
    fid = compute_reference_fid(features, real_features)
    kid = compute_reference_kid(features, real_features)
    probabilities = softmax(logits, 1)
    inception_score = np.exp(entropy(probabilities, probabilities.mean(0), axis=1).mean())
    assert min(fid, abs(kid), inception_score - 1) > 1e-3  # Degenerate scores would match any implementation.
    return pytest.approx({"fid": fid, "kid": kid, "inception_score": inception_score}, rel=1e-3)


@pytest.fixture(scope="module")
def inception_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inception")
    save_inception(directory)
    return directory


@pytest.fixture(scope="module")
def inception(inception_directory):
    return InceptionMetrics(inception_directory, CPU)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A saved CLIP model and its directory."""
    directory = tmp_path_factory.mktemp("clip")
    return SimpleNamespace(model=save_clip(directory), directory=directory)


@pytest.fixture(scope="module")
def torch_fidelity_weights(tmp_path_factory):
    """A model for images of 75 pixels, and the path of its weights in the legacy format of the published file."""
    path = tmp_path_factory.mktemp("torch-fidelity") / "weights.pth"
    torch.save({}, path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FeatureExtractorInceptionV3, "INPUT_IMAGE_SIZE", 75)
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        model = FeatureExtractorInceptionV3("", ["2048", "logits_unbiased"], path)
        state_dict = initialize_and_calibrate(model, create_square_batch(75)).state_dict()
    torch.save(state_dict, path, _use_new_zipfile_serialization=False)
    return SimpleNamespace(model=model, path=path)


@pytest.mark.parametrize(("architecture", "image_count", "size"), [("inception_v3", 5, 75), ("test_resnet", 130, 32)])
def test_timm_model_scores_equal_the_reference(tmp_path, architecture, image_count, size):
    model = save_inception(tmp_path, architecture, size)
    generated = create_gradient_images(image_count, 0)
    real = [image[..., ::-1] // 2 for image in create_gradient_images(image_count, 1)]
    scores = InceptionMetrics(tmp_path, CPU).compute_distribution_scores(iter(generated), iter(real), seed=0)
    outputs = [compute_timm_outputs(model, images, size) for images in (generated, real)]
    assert scores == compute_reference_scores(*outputs)


def test_published_weights_scores_equal_the_reference(torch_fidelity_weights, monkeypatch):
    monkeypatch.setattr(FeatureExtractorInceptionV3, "INPUT_IMAGE_SIZE", 75)
    monkeypatch.setattr(image_metrics, "_PUBLISHED_WEIGHTS_SHA256", compute_file_sha256(torch_fidelity_weights.path))
    generated = create_gradient_images(4, 0)
    real = create_gradient_images(4, 1)
    scores = InceptionMetrics(torch_fidelity_weights.path, CPU).compute_distribution_scores(generated, real, seed=0)
    outputs = [compute_torch_fidelity_outputs(torch_fidelity_weights.model, images) for images in (generated, real)]
    assert scores == compute_reference_scores(*outputs)


def test_unpublished_weights_in_legacy_format_are_rejected(torch_fidelity_weights):
    with pytest.raises(InputError, match=r"before torch 1\.6"):
        InceptionMetrics(torch_fidelity_weights.path, CPU)


def test_pickled_object_in_weights_file_is_not_executed(tmp_path):
    marker_path = tmp_path / "executed"

    class FileCopyOnUnpickle:
        def __reduce__(self):
            return shutil.copy, (__file__, str(marker_path))

    torch.save(FileCopyOnUnpickle(), tmp_path / "weights.pth")
    with pytest.raises(InputError, match="Cannot load the Inception model"):
        InceptionMetrics(tmp_path / "weights.pth", CPU)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("generated_count", "real_count", "expected_names"),
    [(0, 0, []), (1, 5, []), (2, 0, ["inception_score"]), (2, 2, ["fid", "kid", "inception_score"])],
)
def test_score_needs_two_images_per_set(inception, generated_count, real_count, expected_names):
    scores = inception.compute_distribution_scores(
        create_gradient_images(generated_count, 0), create_gradient_images(real_count, 1), seed=0
    )
    assert list(scores) == ["fid", "kid", "inception_score"]
    assert [name for name, score in scores.items() if score is not None and np.isfinite(score)] == expected_names


def test_fid_of_equal_sets_is_zero(inception):
    assert (
        0
        <= inception.compute_distribution_scores(create_gradient_images(9, 0), create_gradient_images(9, 0), seed=0)[
            "fid"
        ]
        < 1e-3
    )


def test_each_image_passes_through_the_network_once(inception, monkeypatch):
    batch_sizes = []
    network = inception._network

    def record_batch(images):
        batch_sizes.append(len(images))
        return network(images)

    monkeypatch.setattr(inception, "_network", record_batch)
    inception.compute_distribution_scores(create_gradient_images(20, 0), create_gradient_images(3, 1), seed=0)
    assert batch_sizes == [16, 4, 3]


def test_subsets_depend_only_on_the_seed_argument(inception, monkeypatch):
    monkeypatch.setattr(image_metrics, "_MIN_SPLIT_SIZE", 4)

    def compute_scores(seed, global_seed):
        torch.manual_seed(global_seed)
        return inception.compute_distribution_scores(create_gradient_images(12, 0), create_gradient_images(5, 1), seed)

    expected = compute_scores(seed=2**47, global_seed=0)
    assert compute_scores(seed=2**47, global_seed=1) == expected
    other_scores = compute_scores(seed=1, global_seed=2)
    assert [name for name, score in other_scores.items() if score != expected[name]] == ["kid", "inception_score"]


def test_global_generator_is_unchanged(inception_directory, clip):
    expected_state = torch.manual_seed(0).get_state()
    InceptionMetrics(inception_directory, CPU).compute_distribution_scores(
        create_gradient_images(12, 0), create_gradient_images(5, 1), seed=1
    )
    ClipScorer(clip.directory, CPU)
    assert torch.equal(torch.get_rng_state(), expected_state)


def test_clip_score_is_100_times_the_mean_cosine(clip):
    tokenizer = CLIPTokenizer.from_pretrained(clip.directory)
    texts = ["photo of a person", "photo of a sks person as child", "old"] * 6
    pairs = list(zip(create_gradient_images(18, 0, [(32, 32), (50, 50)]), texts, strict=True))
    cosines = []
    for image, text in pairs:
        pixels = (np.asarray(Image.fromarray(image).resize((32, 32)), np.float32) / 255 - 0.4) / 0.3
        output = clip.model(torch.tensor([tokenizer(text).input_ids]), torch.from_numpy(pixels).permute(2, 0, 1)[None])
        cosines.append(output.image_embeds[0].numpy() @ output.text_embeds[0].numpy())
    scorer = ClipScorer(clip.directory, CPU)
    assert scorer.compute_clip_score(iter(pairs)) == pytest.approx(100 * np.mean(cosines), rel=1e-4)
    assert scorer.compute_clip_score(pairs[:1]) == pytest.approx(100 * cosines[0], rel=1e-4)


def test_clip_score_needs_an_image(clip):
    with pytest.raises(ValueError, match="at least one image"):
        ClipScorer(clip.directory, CPU).compute_clip_score([])


@pytest.fixture
def inception_weights(inception_directory, tmp_path):
    """The tensors of an Inception model, whose configuration is copied to `tmp_path`."""
    shutil.copy(inception_directory / "config.json", tmp_path)
    return load_file(inception_directory / "model.safetensors")


def test_inception_model_with_missing_tensor_is_rejected(inception_weights, tmp_path):
    del inception_weights["fc.bias"]
    save_file(inception_weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="lacks 1 tensors"):
        InceptionMetrics(tmp_path, CPU)


def test_inception_model_with_nan_output_is_rejected(inception_weights, tmp_path):
    inception_weights["fc.bias"] = torch.full_like(inception_weights["fc.bias"], torch.nan)
    save_file(inception_weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="not finite"):
        InceptionMetrics(tmp_path, CPU)


def test_clip_model_is_rejected_as_inception_model(clip):
    with pytest.raises(InputError, match="not a timm model"):
        InceptionMetrics(clip.directory, CPU)


def test_clip_model_without_vocabulary_is_rejected(clip, tmp_path):
    directory = shutil.copytree(clip.directory, tmp_path / "clip")
    (directory / "vocab.json").unlink()
    (directory / "merges.txt").unlink()
    with pytest.raises(InputError, match="no vocabulary"):
        ClipScorer(directory, CPU)


def test_clip_model_with_missing_tensor_is_rejected(clip, tmp_path):
    directory = shutil.copytree(clip.directory, tmp_path / "clip")
    weights = clip.model.state_dict()
    del weights["text_projection.weight"]
    torch.save(weights, directory / "pytorch_model.bin")
    with pytest.raises(InputError, match="lacks 1 tensors"):
        ClipScorer(directory, CPU)


def test_text_encoder_is_rejected_as_clip_model():
    with pytest.raises(InputError, match="not a CLIP model"):
        ClipScorer(Path(DEMO_MODELS.generator.source, "text_encoder"), CPU)


@pytest.mark.parametrize("metric_class", [InceptionMetrics, ClipScorer])
def test_missing_model_is_rejected(metric_class, tmp_path):
    with pytest.raises(InputError, match="No such file"):
        metric_class(tmp_path / "missing", CPU)
