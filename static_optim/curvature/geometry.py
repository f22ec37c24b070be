"""Each supported layer seen as a matrix product, one for every group of a convolution.

A geometry lays out a layer's inputs and output gradients as (groups, features, samples).
"""

import sys
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Dense:
    """A Linear layer. Every position of a sequence counts as a sample."""

    inputs: int
    outputs: int
    transposed: bool = False  # the weight is stored as (inputs, outputs)
    groups: int = 1
    masked: bool = False  # its second argument marks the tokens that it takes, as an expert's does

    def input_columns(self, inputs: Tensor) -> Tensor:
        return inputs.reshape(1, -1, self.inputs).transpose(1, 2)

    def output_columns(self, grad: Tensor) -> Tensor:
        return grad.reshape(1, -1, self.outputs).transpose(1, 2)

    def positions(self, grad: Tensor) -> int:
        return 1


@dataclass(frozen=True)
class Convolution:
    """A Conv2d layer. `inputs` and `outputs` are those of one group."""

    inputs: int
    outputs: int
    groups: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # left, right, top, bottom
    padding_mode: str

    def input_columns(self, inputs: Tensor) -> Tensor:
        """The patches under the kernel.

        Slices lower on every compiler, and `F.unfold` launches one kernel per image on CUDA.
        """
        images = inputs.reshape(-1, *inputs.shape[-3:])
        if any(self.padding):
            images = F.pad(images, self.padding, self.padding_mode)
        images = images.transpose(0, 1)
        taps = [
            images[:, :, rows, columns]
            for rows in self._windows(0, images.shape[2])
            for columns in self._windows(1, images.shape[3])
        ]
        return torch.stack(taps, dim=1).reshape(self.groups, self.inputs, -1)

    def _windows(self, axis: int, length: int) -> list[slice]:
        """The pixels that each tap of the kernel visits along one axis."""
        reach = self.dilation[axis] * (self.kernel[axis] - 1)
        offsets = range(0, reach + 1, self.dilation[axis])
        return [slice(offset, length - reach + offset, self.stride[axis]) for offset in offsets]

    def output_columns(self, grad: Tensor) -> Tensor:
        images = grad.reshape(-1, *grad.shape[-3:])
        return images.transpose(0, 1).reshape(self.groups, self.outputs, -1)

    def positions(self, grad: Tensor) -> int:
        return grad.shape[-2] * grad.shape[-1]


Geometry = Dense | Convolution


def geometry_of(module: nn.Module) -> Geometry | None:
    """The module's geometry, or None if it is not a supported kind of layer."""
    if isinstance(module, nn.Linear):
        return Dense(module.in_features, module.out_features)
    if type(module).__name__ == "SparseActLinear":  # ModelZoo's
        outputs, inputs = cast(Tensor, module.weight).shape
        return Dense(inputs, outputs, masked=True)
    if isinstance(module, nn.Conv2d):
        height, width = module.kernel_size
        return Convolution(
            inputs=module.in_channels // module.groups * height * width,
            outputs=module.out_channels // module.groups,
            groups=module.groups,
            kernel=module.kernel_size,
            stride=module.stride,
            dilation=module.dilation,
            padding=_explicit_padding(module),
            padding_mode="constant" if module.padding_mode == "zeros" else module.padding_mode,
        )
    # GPT-2's Conv1D is a Linear with a transposed weight. Whoever has one has imported it.
    transformers = sys.modules.get("transformers.pytorch_utils")
    if transformers is not None and isinstance(module, transformers.Conv1D):
        inputs, outputs = module.weight.shape
        return Dense(inputs, outputs, transposed=True)
    return None


def _explicit_padding(conv: nn.Conv2d) -> tuple[int, ...]:
    sides: list[int] = []
    for axis in (1, 0):
        if isinstance(conv.padding, str):
            reach = conv.dilation[axis] * (conv.kernel_size[axis] - 1)
            total = reach if conv.padding == "same" else 0
        else:
            total = 2 * conv.padding[axis]
        sides += [total // 2, total - total // 2]
    return tuple(sides)
