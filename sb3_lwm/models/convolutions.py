"""Convolution stacks for planes of any size, and the transposed stacks that decode them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_lwm.common.spaces import LARGE_IMAGE_SIZE, is_exporting


@functools.cache
def has_fast_bfloat16(device_type: str) -> bool:
    if device_type == "cuda":
        return th.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and (th.cpu._is_avx512_bf16_supported() or th.cpu._is_amx_tile_supported())


def autocast_bfloat16(device: th.device, enabled: bool) -> th.autocast:
    """:return: a context in which networks compute in bfloat16, if the hardware accelerates it"""
    return th.autocast(device.type, th.bfloat16, enabled=enabled and has_fast_bfloat16(device.type))


def _select_geometry(length: int, is_first: bool) -> tuple[int, int, int]:
    """:return: kernel, stride and padding along one axis. At 84 pixels they are those of the Nature CNN."""
    if length >= LARGE_IMAGE_SIZE:
        return 2 * (length // 21), length // 21, 0
    if length > 16:
        return 4, 2, 0
    return 3, (1 if is_first or length <= 9 else 2), (0 if length == 9 and not is_first else 1)


class ConvStack(nn.Module):
    """
    :param shape: (channels, height, width) of the input
    :param channels: of each layer; with none, the planes are only flattened
    :param select_geometry: gives kernel, stride and padding for an axis's length, and for whether the layer is the first
    """

    def __init__(
        self,
        shape: Sequence[int],
        channels: Sequence[int],
        select_geometry: Callable[[int, bool], tuple[int, int, int]] = _select_geometry,
    ) -> None:
        super().__init__()
        self.shapes = [tuple(shape)]
        self.layers = nn.Sequential()
        for index, width in enumerate(channels):
            in_channels, *lengths = self.shapes[-1]
            axes = [select_geometry(length, index == 0) for length in lengths]
            self.layers.extend([nn.Conv2d(in_channels, width, *zip(*axes, strict=True)), nn.ReLU(inplace=True)])  # type: ignore[arg-type]
            kernel, stride, padding = np.array(axes).T
            self.shapes.append((width, *((lengths + 2 * padding - kernel) // stride + 1).tolist()))
        self.output_size = self.shapes[-1][0] * self.shapes[-1][1] * self.shapes[-1][2]

    def forward(self, planes: th.Tensor) -> th.Tensor:
        # bfloat16 only while training: a frozen encoder's latents must not depend on how observations are batched
        is_training = self.training and len(self.layers) > 0 and self.layers[0].weight.requires_grad
        if is_exporting():
            # Exported graphs keep no memory format, and ONNX Runtime has no bfloat16 convolution
            feature_maps = self.layers(planes)
        else:
            with autocast_bfloat16(planes.device, bool(is_training)):
                feature_maps = self.layers(planes.contiguous(memory_format=th.channels_last))
        return feature_maps.permute(0, 2, 3, 1).flatten(1).float()

    def create_mirror(self) -> nn.Sequential:
        """:return: new layers that map this stack's flat output back to the shape of its input"""
        layers: list[nn.Module] = [nn.Unflatten(1, self.shapes[-1])]
        convolutions = [layer for layer in self.layers if isinstance(layer, nn.Conv2d)]
        for convolution, output_shape in reversed(list(zip(convolutions, self.shapes, strict=False))):
            geometry: Any = convolution.kernel_size, convolution.stride, convolution.padding
            output_padding = tuple(
                (length + 2 * pad - kernel) % stride
                for length, kernel, stride, pad in zip(output_shape[1:], *geometry, strict=True)
            )
            upsampling = Upsampling(convolution.out_channels, output_shape[0], *geometry, output_padding=output_padding)  # type: ignore[misc]
            layers += [nn.ReLU(), upsampling]
        return (_MixedPrecisionSequential if max(self.shapes[0][1:]) >= LARGE_IMAGE_SIZE else nn.Sequential)(*layers)


class _MixedPrecisionSequential(nn.Sequential):
    def forward(self, input: th.Tensor) -> th.Tensor:
        with autocast_bfloat16(input.device, input.requires_grad):
            return super().forward(input).float()


class Upsampling(nn.ConvTranspose2d):
    """
    Where the kernel is twice the stride, a transposed convolution is a 2x2 convolution with a block of outputs for each
    position (Shi et al., https://arxiv.org/abs/1609.07009), which takes half the time.
    """

    def forward(self, input: th.Tensor, output_size: list[int] | None = None) -> th.Tensor:
        rows, columns = self.stride
        if self.kernel_size != (2 * rows, 2 * columns):
            return super().forward(input)
        assert self.bias is not None
        weight = self.weight.view(self.in_channels, -1, 2, rows, 2, columns).flip(2, 4).permute(3, 5, 1, 0, 2, 4)
        blocks = F.conv2d(input.contiguous(memory_format=th.channels_last), weight.flatten(0, 2), padding=1)
        batch_size, _, height, width = blocks.shape
        pixels = blocks.movedim(1, -1).unflatten(-1, (rows, -1)).transpose(2, 3).reshape(batch_size, height * rows, -1)
        # Whole rows at a time, since adding along a few channels is slow
        padded = F.pad(pixels, (0, self.output_padding[1] * self.out_channels, 0, self.output_padding[0]))
        shifted = padded + self.bias.to(padded.dtype).repeat(width * columns + self.output_padding[1])
        return shifted.unflatten(-1, (-1, self.out_channels)).movedim(-1, 1)
