"""Load a matcher from a checkpoint of arcface_torch, AdaFace or CVLface."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path

from agespan.biometrics.networks.adapter import MatcherAdapter
from agespan.biometrics.networks.iresnet import IResNet
from agespan.biometrics.preprocessing import INSIGHTFACE_PREPROCESSING, Preprocessing
from agespan.config.models import CropModelSettings
from agespan.torch_utils.state_dict import StateDict, read_checkpoint

_STAGE_COUNT = 4
# What DistributedDataParallel, Lightning, CVLface and torch.compile prepend to tensor names.
_WRAPPER_PREFIX_PATTERN = re.compile(r"((module|model|net|backbone|_orig_mod)\.)*")

# From the layer names of `IResNet` to those of arcface_torch.
_ARCFACE_OUTER_LAYER_NAMES = {
    "input_layer.0": "conv1",
    "input_layer.1": "bn1",
    "input_layer.2": "prelu",
    "output_layer.0": "bn2",
    "output_layer.3": "fc",
    "output_layer.4": "features",
}
_ARCFACE_BLOCK_LAYER_NAMES = {
    "res_layer.0": "bn1",
    "res_layer.1": "conv1",
    "res_layer.2": "bn2",
    "res_layer.3": "prelu",
    "res_layer.4": "conv2",
    "res_layer.5": "bn3",
    "shortcut_layer.0": "downsample.0",
    "shortcut_layer.1": "downsample.1",
}


def load_checkpoint_matcher(settings: CropModelSettings) -> MatcherAdapter:
    """Load the file `settings.source`, whose tensor names and shapes determine the architecture.

    Raise ValueError unless it contains exactly the tensors of a supported IResNet.
    """
    checkpoint = read_checkpoint(Path(settings.source))
    # AdaFace also stores the class centres of its training set.
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith("head.")}
    prefix = _find_wrapper_prefix(tensors)
    tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}

    if any(name.startswith(("input_layer.", "body.")) for name in tensors):
        layers = _load_adaface_layers(tensors)
        preprocessing = _infer_adaface_preprocessing(prefix, settings)
    elif any(name.startswith("layer1.0.prelu.") for name in tensors):
        layers = _load_arcface_layers(tensors)
        preprocessing = INSIGHTFACE_PREPROCESSING
    elif any("attn." in name for name in tensors):
        raise ValueError("it is a transformer. Export it to ONNX or, for a timm model, set source to its directory")
    else:
        raise ValueError(
            "it is not an IResNet of arcface_torch, AdaFace or CVLface. For a timm model, set source to its directory"
        )
    return MatcherAdapter(layers, preprocessing.apply_overrides(settings), requires_host_sync=False)


def _find_wrapper_prefix(tensor_names: Iterable[str]) -> str:
    """Return the most frequent prefix that wrapper modules added to `tensor_names`, which may be empty."""
    prefixes = [match[0] for name in tensor_names if (match := _WRAPPER_PREFIX_PATTERN.match(name))]
    return max(prefixes, key=prefixes.count, default="")


def _infer_adaface_preprocessing(prefix: str, settings: CropModelSettings) -> Preprocessing:
    """Return the channel order of AdaFace (BGR) or CVLface (RGB), whose checkpoints differ only in `prefix`."""
    if prefix.endswith("net."):
        return INSIGHTFACE_PREPROCESSING
    if prefix.endswith("model."):
        return Preprocessing(channels="bgr")
    if settings.channels is None:
        raise ValueError(
            "its tensor names do not determine its channel order. Set channels to bgr for AdaFace, or rgb for CVLface"
        )
    return Preprocessing(channels=settings.channels)


def _load_adaface_layers(tensors: StateDict) -> IResNet:
    """Build an IResNet from `tensors` with the names of AdaFace and CVLface."""
    block_count = _count_blocks(tensors, "body")
    block_widths = [_get_output_size(tensors, f"body.{index}.res_layer.1.weight") for index in range(block_count)]
    depths = [len(list(stage)) for _, stage in groupby(block_widths)]
    if len(depths) != _STAGE_COUNT:
        raise ValueError(f"its blocks form {len(depths)} stages of equal width, but an IResNet has {_STAGE_COUNT}")
    layers = IResNet(
        depths,
        width=_get_output_size(tensors, "input_layer.0.weight"),
        embedding_size=_get_output_size(tensors, "output_layer.3.weight"),
        squeeze_excitation=any(".se_block." in name for name in tensors),
    )
    _copy_tensors(layers, tensors, checkpoint_layer_names={})
    return layers


def _load_arcface_layers(tensors: StateDict) -> IResNet:
    """Build an IResNet from `tensors` with the names of arcface_torch."""
    depths = [max(_count_blocks(tensors, f"layer{stage}"), 1) for stage in range(1, _STAGE_COUNT + 1)]
    block_names = [f"layer{stage}.{index}" for stage, depth in enumerate(depths, 1) for index in range(depth)]
    checkpoint_layer_names = _ARCFACE_OUTER_LAYER_NAMES | {
        f"body.{index}.{layer_name}": f"{block_name}.{arcface_name}"
        for index, block_name in enumerate(block_names)
        for layer_name, arcface_name in _ARCFACE_BLOCK_LAYER_NAMES.items()
    }
    layers = IResNet(
        depths,
        width=_get_output_size(tensors, "conv1.weight"),
        embedding_size=_get_output_size(tensors, "fc.weight"),
        arcface_variant=True,
    )
    _copy_tensors(layers, tensors, checkpoint_layer_names)
    return layers


def _count_blocks(tensors: StateDict, sequence_name: str) -> int:
    """Return the length of the `nn.Sequential` named `sequence_name`, from the highest index in a tensor name."""
    pattern = re.compile(rf"{sequence_name}\.(\d{{1,3}})\.")
    indices = [int(match[1]) for name in tensors if (match := pattern.match(name))]
    return max(indices, default=-1) + 1


def _get_output_size(tensors: StateDict, weight_name: str) -> int:
    """Return the number of output channels or features of a weight. Raise ValueError if it is missing."""
    if weight_name not in tensors:
        raise ValueError(f"it lacks the tensor {weight_name}")
    return len(tensors[weight_name])


def _copy_tensors(layers: IResNet, tensors: StateDict, checkpoint_layer_names: Mapping[str, str]) -> None:
    """Copy `tensors` into `layers`. Raise ValueError for a missing or unexpected tensor, or a wrong shape.

    `checkpoint_layer_names` gives the name in `tensors` of each layer whose name differs there.
    """
    targets = {}
    for name, target in layers.state_dict().items():
        layer_name, _, attribute_name = name.rpartition(".")
        targets[f"{checkpoint_layer_names.get(layer_name, layer_name)}.{attribute_name}"] = target
    if missing := _sort_required_names(targets.keys() - tensors):
        raise ValueError(f"as an IResNet, it lacks {len(missing)} tensor(s), such as {missing[0]}")
    if unexpected := _sort_required_names(tensors.keys() - targets):
        raise ValueError(f"as an IResNet, it has {len(unexpected)} unexpected tensor(s), such as {unexpected[0]}")
    for name, tensor in tensors.items():
        if name not in targets:
            continue
        if tensor.shape != targets[name].shape:
            raise ValueError(f"its {name} has the shape {list(tensor.shape)}, not {list(targets[name].shape)}")
        targets[name].copy_(tensor.detach())


def _sort_required_names(tensor_names: Iterable[str]) -> list[str]:
    """Return `tensor_names` in order, without BatchNorm's step counters, which some checkpoints omit."""
    return sorted(name for name in tensor_names if not name.endswith(".num_batches_tracked"))
