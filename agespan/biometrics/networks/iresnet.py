"""The residual network of ArcFace (Deng et al., 2019), which arcface_torch, AdaFace and CVLface share."""

from collections.abc import Sequence

from torch import Tensor, nn

_FINAL_MAP_SIZE = 7  # Four stages each halve the 112 pixels of a crop.
_SQUEEZE_RATIO = 16


class IResNet(nn.Module):
    """Maps aligned crops to embeddings. Its attribute names are the tensor names of AdaFace's checkpoints."""

    def __init__(
        self,
        depths: Sequence[int],
        width: int,
        embedding_size: int,
        *,
        squeeze_excitation: bool = False,
        arcface_variant: bool = False,
    ) -> None:
        """`depths` gives the number of blocks in each stage. The first has `width` channels, and each doubles them.

        `arcface_variant` adds what only arcface_torch has: a learned first shortcut, and an affine final BatchNorm.
        """
        super().__init__()
        self.input_layer = nn.Sequential(_create_convolution(3, width, 3), nn.BatchNorm2d(width), nn.PReLU(width))
        self.body = nn.Sequential()
        channels = width
        for stage_index, depth in enumerate(depths):
            stage_channels = width * 2**stage_index
            first_block = _ResidualBlock(
                channels,
                stage_channels,
                stride=2,
                squeeze_excitation=squeeze_excitation,
                learned_shortcut=arcface_variant or stage_index > 0,
            )
            self.body.append(first_block)
            channels = stage_channels
            for _ in range(depth - 1):
                self.body.append(_ResidualBlock(channels, channels, squeeze_excitation=squeeze_excitation))
        self.output_layer = nn.Sequential(
            nn.BatchNorm2d(channels),
            nn.Identity(),  # It keeps the index of the original's Dropout, which evaluation mode would disable.
            nn.Flatten(),
            nn.Linear(channels * _FINAL_MAP_SIZE**2, embedding_size),
            nn.BatchNorm1d(embedding_size, affine=arcface_variant),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.output_layer(self.body(self.input_layer(images)))


class _ResidualBlock(nn.Module):
    """Two 3×3 convolutions and a shortcut, which is a 1×1 convolution if `learned_shortcut`."""

    def __init__(
        self,
        input_channels: int,
        output_channels: int,
        *,
        squeeze_excitation: bool,
        stride: int = 1,
        learned_shortcut: bool = False,
    ) -> None:
        super().__init__()
        self.shortcut_layer: nn.Module
        if learned_shortcut:
            projection = _create_convolution(input_channels, output_channels, 1, stride)
            self.shortcut_layer = nn.Sequential(projection, nn.BatchNorm2d(output_channels))
        elif stride > 1:
            self.shortcut_layer = nn.MaxPool2d(1, stride)
        else:
            self.shortcut_layer = nn.Identity()
        self.res_layer = nn.Sequential(
            nn.BatchNorm2d(input_channels),
            _create_convolution(input_channels, output_channels, 3),
            nn.BatchNorm2d(output_channels),
            nn.PReLU(output_channels),
            _create_convolution(output_channels, output_channels, 3, stride),
            nn.BatchNorm2d(output_channels),
        )
        if squeeze_excitation:
            self.res_layer.add_module("se_block", _SqueezeExcitation(output_channels))

    def forward(self, feature_maps: Tensor) -> Tensor:
        return self.res_layer(feature_maps) + self.shortcut_layer(feature_maps)


class _SqueezeExcitation(nn.Module):
    """Scales each channel by a gate that is computed from the means of all channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc1 = _create_convolution(channels, channels // _SQUEEZE_RATIO, 1)
        self.fc2 = _create_convolution(channels // _SQUEEZE_RATIO, channels, 1)

    def forward(self, feature_maps: Tensor) -> Tensor:
        channel_means = feature_maps.mean((2, 3), keepdim=True)
        gates = self.fc2(self.fc1(channel_means).relu()).sigmoid()
        return feature_maps * gates


def _create_convolution(input_channels: int, output_channels: int, kernel_size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(input_channels, output_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
