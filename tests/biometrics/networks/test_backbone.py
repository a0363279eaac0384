"""Load, train and export each kind of matcher."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import onnx
import pytest
import torch
from insightface.app import FaceAnalysis
from insightface.model_zoo import get_model
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from agespan import InputError, WorkError
from agespan.biometrics.embed import Matcher
from agespan.biometrics.networks.backbone import Backbone, normalize_crops
from agespan.biometrics.runtime import InferenceRuntime
from agespan.torch_utils import devices
from tests.support.common import DEMO_MODELS, REPOSITORY_ROOT
from tests.support.replicas import matchers, onnx_matchers
from tests.support.replicas.matchers import CROPS, RGB_IMAGES, are_parallel, create_settings, embed_crops
from tests.support.replicas.onnx_matchers import TinyMatcher, export_network, export_with_fixed_batch

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")

CPU_PROVIDERS = ["CPUExecutionProvider"]
MATCHER_BUILDERS = [
    matchers.save_arcface,
    matchers.save_narrow_arcface,
    matchers.save_adaface,
    matchers.save_cvlface,
    matchers.save_timm_classifier,
    matchers.save_timm_transformer,
    onnx_matchers.save_with_raw_pixel_input,
    onnx_matchers.save_with_fixed_batch_of_one,
    onnx_matchers.save_with_fixed_batch_of_two,
    onnx_matchers.save_with_undeclared_batch_of_one,
    onnx_matchers.save_with_opset_20,
    onnx_matchers.save_with_norm_and_unit_vector_outputs,
    onnx_matchers.save_with_float16_weights,
    onnx_matchers.save_with_raw_channels_last_input,
    onnx_matchers.save_with_dynamic_image_size,
]


def run_training_step(backbone):
    """Change every parameter of `backbone` by 0.01. A parameter without a gradient raises an error."""
    backbone(RGB_IMAGES)[0, 0].backward()
    with torch.no_grad():
        for parameter in backbone.parameters():
            parameter -= 0.01 * parameter.grad.sign()


def embed_with_insightface(recognizer):
    return recognizer.get_feat(list(CROPS[..., ::-1].copy()))


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


class RoundTrip(NamedTuple):
    """The results of loading one matcher, training it for a step and exporting it."""

    original_path: Path
    original_embeddings: Tensor
    is_rng_state_unchanged: bool
    backbone: Backbone
    loaded_embeddings: Tensor
    tuned_embeddings: Tensor
    tuned_tensors: dict[str, Tensor]
    export_path: Path


@pytest.fixture(scope="module", params=MATCHER_BUILDERS)
def round_trip(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("matcher")
    original_path = directory / "weights"
    torch.manual_seed(0)
    original_embeddings = request.param(original_path)

    rng_state = torch.get_rng_state()
    backbone = Backbone(create_settings(original_path)).train()
    is_rng_state_unchanged = torch.get_rng_state().equal(rng_state)
    loaded_embeddings = backbone(normalize_crops(torch.from_numpy(CROPS)))

    run_training_step(backbone)
    tuned_embeddings = backbone(RGB_IMAGES)
    tuned_tensors = {name: tensor.clone() for name, tensor in backbone.state_dict().items()}
    export_path = directory / "matcher.onnx"
    backbone.export_onnx(export_path)
    return RoundTrip(
        original_path,
        original_embeddings,
        is_rng_state_unchanged,
        backbone,
        loaded_embeddings,
        tuned_embeddings,
        tuned_tensors,
        export_path,
    )


class TestRoundTrip:
    def test_replica_distinguishes_the_crops(self, round_trip):
        assert not are_parallel(round_trip.original_embeddings, round_trip.original_embeddings.roll(1, 0))

    def test_matcher_gives_the_original_embeddings(self, round_trip):
        assert are_parallel(embed_crops(round_trip.original_path), round_trip.original_embeddings)

    def test_backbone_gives_the_original_embeddings(self, round_trip):
        assert are_parallel(round_trip.loaded_embeddings, round_trip.original_embeddings)
        assert round_trip.backbone.embedding_size == round_trip.original_embeddings.shape[1]

    def test_loading_does_not_advance_the_random_generator(self, round_trip):
        assert round_trip.is_rng_state_unchanged

    def test_backbone_stays_in_evaluation_mode(self, round_trip):
        assert not any(layer.training for layer in round_trip.backbone.modules())

    def test_training_changes_the_embeddings(self, round_trip):
        assert not are_parallel(round_trip.tuned_embeddings, round_trip.original_embeddings)

    def test_export_does_not_change_the_backbone(self, round_trip):
        tensors = round_trip.backbone.state_dict()
        assert all(tensor.equal(round_trip.tuned_tensors[name]) for name, tensor in tensors.items())

    def test_export_gives_the_tuned_embeddings_in_insightface(self, round_trip):
        recognizer = get_model(str(round_trip.export_path), providers=CPU_PROVIDERS)
        assert are_parallel(embed_with_insightface(recognizer), round_trip.tuned_embeddings)

    def test_export_is_one_file(self, round_trip):
        assert set(round_trip.export_path.parent.iterdir()) == {round_trip.original_path, round_trip.export_path}

    def test_export_has_the_documented_interface(self, round_trip):
        model = onnx.load(round_trip.export_path)
        shapes = {
            value.name: [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]
            for value in (*model.graph.input, *model.graph.output)
        }
        assert shapes == {"images": ["batch", 3, 112, 112], "embeddings": ["batch", round_trip.backbone.embedding_size]}
        assert [entry.key for entry in model.metadata_props] == ["agespan.input"]

    def test_export_contains_no_local_path(self, round_trip):
        content = round_trip.export_path.read_bytes()
        assert bytes(REPOSITORY_ROOT) not in content
        assert bytes(Path(torch.__file__).parent) not in content

    def test_export_converts_for_gpu_inference(self, round_trip, monkeypatch):
        monkeypatch.setattr(devices, "GPU_DEVICE_TYPE", "cpu")
        matcher = Matcher(create_settings(round_trip.export_path), InferenceRuntime(use_gpu=True, thread_count=1))
        assert matcher.model.is_on_gpu, matcher.model.conversion_error
        assert are_parallel(matcher(CROPS), round_trip.tuned_embeddings)

    def test_export_ignores_preprocessing_overrides(self, round_trip):
        embeddings = embed_crops(round_trip.export_path, mean=0, std=1, channels="bgr")
        assert are_parallel(embeddings, round_trip.tuned_embeddings)

    def test_export_loads_with_trainable_weights(self, round_trip):
        reloaded = Backbone(create_settings(round_trip.export_path))
        assert are_parallel(reloaded(RGB_IMAGES), round_trip.tuned_embeddings)
        assert count_parameters(reloaded) > 0.95 * count_parameters(round_trip.backbone)

    def test_export_can_be_trained_and_exported_again(self, round_trip, tmp_path):
        reloaded = Backbone(create_settings(round_trip.export_path))
        run_training_step(reloaded)
        reloaded.export_onnx(tmp_path / "second.onnx")
        assert are_parallel(embed_crops(tmp_path / "second.onnx"), reloaded(RGB_IMAGES))
        onnx.checker.check_model(tmp_path / "second.onnx")


@pytest.mark.parametrize("overrides", [{}, {"mean": 0, "std": 1}, {"channels": "bgr"}])
def test_export_in_a_model_pack_applies_the_preprocessing_overrides(tmp_path, overrides):
    source = DEMO_MODELS.matcher.source
    Backbone(create_settings(source, **overrides)).export_onnx(tmp_path / "matcher.onnx")
    shutil.copy(DEMO_MODELS.detector.source, tmp_path)
    embeddings = embed_with_insightface(FaceAnalysis(name=str(tmp_path), providers=CPU_PROVIDERS).models["recognition"])
    assert are_parallel(embeddings, embed_crops(source, **overrides))
    assert are_parallel(embeddings, embed_crops(source)) == (not overrides)


def test_narrow_strided_convolution_gets_the_correct_gradient(matcher_path):
    """oneDNN overruns a buffer if such a layer has fewer input channels than a vector register holds."""
    reference = nn.Sequential(nn.Conv2d(3, 16, kernel_size=1, stride=2), nn.AvgPool2d(28), nn.Flatten())
    export_with_fixed_batch(reference, matcher_path)
    backbone = Backbone(create_settings(matcher_path)).to(memory_format=torch.channels_last)
    backbone(RGB_IMAGES).square().sum().backward()
    reference.double()(RGB_IMAGES.double()).square().sum().backward()
    for parameter, expected in zip(backbone.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, expected.grad.float(), atol=1e-4, rtol=1e-3)


def test_weight_without_a_gradient_is_frozen(matcher_path):
    export_with_fixed_batch(TinyMatcher(), matcher_path)
    model = onnx.load(matcher_path)
    model.graph.initializer.append(onnx.numpy_helper.from_array(torch.ones(112).numpy(), "unused_weight"))
    model.graph.node.insert(0, onnx.helper.make_node("Mul", [model.graph.input[0].name, "unused_weight"], ["unused"]))
    onnx.save(model, matcher_path)
    parameters = Backbone(create_settings(matcher_path)).parameters()
    assert [parameter.numel() for parameter in parameters if not parameter.requires_grad] == [112]


class CpuWithoutBf16Backward(TorchDispatchMode):
    """Raises the error that oneDNN raises on CPUs with the instruction set avx2_vnni_2."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.convolution_backward.default and args[0].dtype == torch.bfloat16:
            raise RuntimeError("DNNL does not support bf16/f16 backward on the platform with avx2_vnni_2")
        return operation(*args, **(kwargs or {}))


def test_loading_for_bf16_needs_no_bf16_backward_pass_on_the_cpu():
    with CpuWithoutBf16Backward():
        backbone = Backbone(DEMO_MODELS.matcher, torch.bfloat16)
    assert all(parameter.requires_grad for parameter in backbone.parameters())


def test_diverged_matcher_is_not_exported(matcher_path):
    backbone = Backbone(DEMO_MODELS.matcher)
    next(backbone.parameters()).data.fill_(torch.nan)
    with pytest.raises(WorkError, match="not finite"):
        backbone.export_onnx(matcher_path)
    assert not matcher_path.exists()


def test_wrong_export_fails_before_training(monkeypatch, matcher_path):
    matchers.save_cvlface(matcher_path)
    export = torch.onnx.export

    def export_other_network(_network, *arguments, **options):
        return export(TinyMatcher().eval(), *arguments, **options)

    monkeypatch.setattr(torch.onnx, "export", export_other_network)
    with pytest.raises(InputError, match=r"Cannot export .* other embeddings"):
        Backbone(create_settings(matcher_path))


def save_with_large_input(path):
    export_network(TinyMatcher(preprocess=lambda images: images[..., :112, :112]), path, shape=(1, 3, 160, 160))


def save_with_uint8_input(path):
    export_network(TinyMatcher(preprocess=Tensor.float), path, dtype=torch.uint8)


def save_with_two_different_outputs(path):
    export_network(TinyMatcher(get_outputs=lambda embeddings: (embeddings, embeddings[:, :5] + 1)), path)


def save_with_unsupported_operator(path):
    export_with_fixed_batch(TinyMatcher(preprocess=nn.GELU()), path, opset=20)


@pytest.mark.parametrize(
    ("save_matcher", "message"),
    [
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (Path.mkdir, "config.json"),
        (lambda path: torch.save(nn.Linear(1, 1), path), "no state dict"),
        (lambda path: torch.save(nn.Linear(1, 1).state_dict(), path), "not an IResNet"),
        (lambda path: save_file({"model.net.blocks.0.attn.qkv.weight": torch.ones(1)}, path), "a transformer"),
        (save_with_large_input, "3×160×160"),
        (save_with_uint8_input, "input is uint8"),
        (save_with_two_different_outputs, "unclear which output"),
        (save_with_unsupported_operator, "Gelu"),
    ],
)
def test_file_that_is_not_a_trainable_matcher_is_rejected(matcher_path, save_matcher, message):
    save_matcher(matcher_path)
    with pytest.raises(InputError, match=f"the matcher {re.escape(str(matcher_path))}.*{message}"):
        Backbone(create_settings(matcher_path))
