"""ONNX models that are converted to torch. Without a GPU, the same code runs on the CPU."""

import numpy as np
import onnx
import pytest
import torch

import agespan
from agespan.biometrics.age import AgeEstimator
from agespan.biometrics.detect import Detector
from agespan.biometrics.embed import Matcher
from agespan.biometrics.networks import gpu_inference
from agespan.biometrics.quality import QualityScorer
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.models import AgeSettings, DetectorSettings, MatcherSettings, QualitySettings
from agespan.manifests.images import read_photo
from agespan.torch_utils import devices
from tests.support.common import DEMO_MODELS
from tests.support.replicas import onnx_models

pytestmark = pytest.mark.gpu

CPU_RUNTIME = InferenceRuntime(thread_count=1)
GPU_RUNTIME = InferenceRuntime(use_gpu=True, thread_count=1)


@pytest.fixture(autouse=True)
def cpu_as_gpu(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(devices, "GPU_DEVICE_TYPE", "cpu")


@pytest.fixture(scope="module")
def faces(testbed_detector, get_orl_path):
    """The faces that onnxruntime detects in one photo of each of 32 identities."""
    images = [read_photo(get_orl_path(identity, 1)) for identity in range(1, 33)]
    return [image_faces[0] for image_faces in testbed_detector.detect_faces(images)]


def load_on_gpu(model_class, settings):
    """Load a model for the GPU, and assert that it did not fall back to onnxruntime."""
    converted = model_class(settings, GPU_RUNTIME)
    assert converted.model.is_on_gpu, converted.model.conversion_error
    return converted


def save_model(model, path):
    onnx.save(model, path)
    return str(path)


@pytest.mark.parametrize("batch_size", [1, 32])
def test_landmarks_match_onnxruntime(testbed_models, faces, batch_size):
    detector = load_on_gpu(Detector, testbed_models.detector)
    detector.batch_size = batch_size
    expected_faces = faces[:batch_size]
    detections = detector.detect_faces(face.image for face in expected_faces)
    for [face], expected in zip(detections, expected_faces, strict=True):
        assert np.abs(face.landmarks - expected.landmarks).max() < 0.1


@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize("name", ["sface", "mobilefacenet"])
def test_embeddings_match_onnxruntime(testbed, faces, name, batch_size):
    path = testbed / f"models/{name}.onnx"
    if not path.exists():
        pytest.skip(f"This copy of the testbed has no {path.name}")
    settings = MatcherSettings(source=str(path))
    crops = [face.extract_crop() for face in faces[:batch_size]]
    cosines = (load_on_gpu(Matcher, settings)(crops) * Matcher(settings, CPU_RUNTIME)(crops)).sum(1)
    assert cosines.min() > 0.9999


@pytest.mark.parametrize("batch_size", [1, 32])
def test_ages_match_onnxruntime(testbed_models, faces, batch_size):
    expected = list(AgeEstimator(testbed_models.age, CPU_RUNTIME).estimate_ages(faces[:batch_size]))
    ages = list(load_on_gpu(AgeEstimator, testbed_models.age).estimate_ages(faces[:batch_size]))
    assert ages == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("model_class", "settings", "build_replica"),
    [
        (Detector, DetectorSettings(size=128), onnx_models.build_det_10g),
        (Matcher, MatcherSettings(), lambda: onnx_models.build_w600k_r50(width=4)),
        (AgeEstimator, AgeSettings(), onnx_models.build_genderage),
        (QualityScorer, QualitySettings(), lambda: onnx_models.build_ediffiqa(width=8)),
    ],
)
def test_replica_of_each_default_model_converts(tmp_path, model_class, settings, build_replica):
    source = save_model(build_replica(), tmp_path / "replica.onnx")
    assert load_on_gpu(model_class, settings.model_copy(update={"source": source}))


@pytest.fixture
def unconvertible_matcher(tmp_path):
    """The demo's matcher, followed by an operator that onnx2torch lacks."""
    model = onnx.load(DEMO_MODELS.matcher.source)
    output = model.graph.output[0]
    model.graph.node.append(onnx.helper.make_node("Shrink", [output.name], ["shrunk"], lambd=0.0))
    output.name = "shrunk"
    return MatcherSettings(source=save_model(model, tmp_path / "shrink.onnx"))


def test_unconvertible_model_gives_the_cpu_embeddings(unconvertible_matcher):
    crops = np.random.default_rng(0).integers(0, 256, (2, 112, 112, 3), np.uint8)
    matcher = Matcher(unconvertible_matcher, GPU_RUNTIME)
    assert (matcher(crops) == Matcher(unconvertible_matcher, CPU_RUNTIME)(crops)).all()


def test_unconvertible_model_is_logged_with_the_cause(unconvertible_matcher, caplog):
    Matcher(unconvertible_matcher, GPU_RUNTIME)
    assert f"The matcher {unconvertible_matcher.source} stays on the CPU" in caplog.text
    assert "Shrink" in caplog.text


def test_wrong_conversion_is_not_used(monkeypatch, caplog):
    convert_onnx_to_torch = gpu_inference.convert_onnx_to_torch

    def convert_with_error(model):
        layers = convert_onnx_to_torch(model)
        layers.register_forward_hook(lambda _layers, _inputs, output: output * 1.01)
        return layers

    monkeypatch.setattr(gpu_inference, "convert_onnx_to_torch", convert_with_error)
    assert not Matcher(DEMO_MODELS.matcher, GPU_RUNTIME).model.is_on_gpu
    assert "differs between torch and onnxruntime" in caplog.text


def test_models_command_reports_the_device_of_each_model(unconvertible_matcher, monkeypatch):
    monkeypatch.setattr("agespan.torch_utils.device_selection._count_usable_gpus", lambda **_: 1)
    overrides = {"device": "auto", "models.matcher": unconvertible_matcher.source}
    models = {model["role"]: model for model in agespan.models(recipe="demo", overrides=overrides)["models"]}
    devices_by_role = {role: model["device"] for role, model in models.items()}
    assert devices_by_role == {"generator": "cuda", "detector": "cuda", "matcher": "cpu", "age": "cuda"}
    assert "Shrink" in models["matcher"]["notes"][0]
