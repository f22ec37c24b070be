"""The parameter shapes of the models that the benchmarks step."""

import torch
from torch import Tensor, nn

Shapes = list[tuple[int, ...]]


def _gpt2() -> Shapes:
    d = 768
    attention = [(d,), (d,), (d, 3 * d), (3 * d,), (d, d), (d,)]
    mlp = [(d,), (d,), (d, 4 * d), (4 * d,), (4 * d, d), (d,)]
    return [(50257, d), (1024, d), *(attention + mlp) * 12, (d,), (d,)]


def llama(d: int, kv: int, hidden: int, layers: int) -> Shapes:
    """With a head that is tied to the embedding."""
    layer = [(d, d), (kv, d), (kv, d), (d, d), (hidden, d), (hidden, d), (d, hidden), (d,), (d,)]
    return [(128256, d), *layer * layers, (d,)]


def _resnet50() -> Shapes:
    convolutions, channels = [(64, 3, 7, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            convolutions += [
                (width, channels, 1, 1),
                (width, width, 3, 3),
                (4 * width, width, 1, 1),
            ]
            if block == 0:
                convolutions.append((4 * width, channels, 1, 1))
            channels = 4 * width
    with_norms = [shape for conv in convolutions for shape in (conv, conv[:1], conv[:1])]
    return [*with_norms, (1000, 2048), (1000,)]


MODELS: dict[str, Shapes] = {
    "llama1b": llama(2048, 512, 8192, layers=16),
    "gpt2": _gpt2(),
    "resnet50": _resnet50(),
    "lora": [(16, 2048), (2048, 16)] * 500,
}
EMBEDDINGS: dict[str, Shapes] = {
    "llama1b": MODELS["llama1b"][:1],
    "gpt2": MODELS["gpt2"][:1],
    **{f"width{width}": [(2**27 // width, width)] for width in (256, 4096, 8192, 16384)},
}
HIDDEN_MATRICES: dict[str, Shapes] = {
    name: [shape for shape in MODELS[name][first:] if len(shape) == 2]
    for name, first in (("llama1b", 1), ("gpt2", 2))
}


def random_tensors(shapes: Shapes, dtype: torch.dtype, device: str, seed: int) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(seed)
    return [
        torch.empty(shape, dtype=dtype, device=device).normal_(std=0.02, generator=generator)
        for shape in shapes
    ]


def parameters_with_gradients(
    shapes: Shapes, dtype: torch.dtype = torch.float32, device: str = "cuda"
) -> list[nn.Parameter]:
    params = [nn.Parameter(tensor) for tensor in random_tensors(shapes, dtype, device, seed=0)]
    for param, grad in zip(params, random_tensors(shapes, dtype, device, seed=1), strict=True):
        param.grad = grad
    return params
