"""Workloads with the shapes of real models. Each divides its widths by `shrink`, for a CPU."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .workload import Workload, squared_error

_TOKENS = 8, 128  # sequences, and the length of each


class _Attention(nn.Module):
    """With fewer heads for keys and values, it has grouped queries and separate projections."""

    def __init__(self, width: int, heads: int, key_heads: int) -> None:
        super().__init__()
        self.head_width, is_fused = width // heads, heads == key_heads
        keys = key_heads * self.head_width
        self.widths = [width, keys, keys]
        sizes = [3 * width] if is_fused else self.widths
        self.inputs = nn.ModuleList(nn.Linear(width, size, bias=is_fused) for size in sizes)
        self.output = nn.Linear(width, width, bias=is_fused)

    def forward(self, x: Tensor) -> Tensor:
        parts = torch.cat([each(x) for each in self.inputs], -1).split(self.widths, -1)
        query, *others = (
            each.unflatten(-1, (-1, self.head_width)).transpose(1, 2) for each in parts
        )
        key, value = (each.repeat(1, query.shape[1] // each.shape[1], 1, 1) for each in others)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.output(mixed.transpose(1, 2).flatten(2))


class _GatedMLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class _Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


class _GPT2(nn.Module):
    def __init__(self, width: int, vocabulary: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(1024, width)
        self.blocks = nn.Sequential()
        for _ in range(layers):
            mlp = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            self.blocks.append(_Residual(nn.LayerNorm(width), _Attention(width, 12, 12)))
            self.blocks.append(_Residual(nn.LayerNorm(width), *mlp))
        self.norm, self.lm_head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.lm_head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return self.lm_head(self.norm(self.blocks(self.tokens(tokens) + self.positions(places))))


class _Experts(nn.Module):
    """Each token visits every expert, weighted by the router, so that all shapes are static."""

    def __init__(self, count: int, width: int, hidden: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.up = nn.Parameter(0.02 * torch.randn(count, hidden, width))
        self.down = nn.Parameter(0.02 * torch.randn(count, width, hidden))

    def forward(self, x: Tensor) -> Tensor:
        outputs = F.silu(x @ self.up.mT) @ self.down.mT
        return (outputs * self.router(x).softmax(-1).mT.unsqueeze(-1)).sum(0)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _cross_entropy(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    inputs, labels = batch
    return F.cross_entropy(model(inputs).flatten(0, -2).float(), labels.flatten())


def gpt2(shrink: int = 1, layers: int = 4) -> Workload:
    """Layers of GPT-2 small, between its tied embedding and head."""
    vocabulary = 50257 // shrink**2 | 1
    batch = torch.randint(vocabulary, _TOKENS), torch.randint(vocabulary, _TOKENS)
    return Workload(_GPT2(768 // shrink, vocabulary, layers), batch, _cross_entropy)


def llama(shrink: int = 1) -> Workload:
    """One block of Llama 3.2 1B."""
    width = 2048 // shrink
    model = nn.Sequential(
        _Residual(nn.RMSNorm(width), _Attention(width, 32, 8)),
        _Residual(nn.RMSNorm(width), _GatedMLP(width, 4 * width)),
    )
    return Workload(model, tuple(torch.randn(2, *_TOKENS, width)), squared_error)


def resnet(shrink: int = 1) -> Workload:
    """ResNet-10, which has each shape of ResNet-18, in the channels-last layout."""
    width = max(16, 64 // shrink)  # with 4 channels, oneDNN's backward pass corrupts the heap
    model = nn.Sequential(_convolution(3, width, 7, 2), nn.ReLU())
    for stride in (1, 2, 2, 2):
        inputs, width = width, width * stride
        branch = _convolution(inputs, width, 3, stride), nn.ReLU(), _convolution(width, width, 3)
        shortcut = _convolution(inputs, width, 1, stride) if stride > 1 else None
        model.extend([_Residual(*branch, shortcut=shortcut), nn.ReLU()])
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000 // shrink)])
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    batch = torch.randn(32, 3, 64, 64), torch.randint(1000 // shrink, (32,))
    return Workload(model, batch, _cross_entropy)


def experts(shrink: int = 1) -> Workload:
    """A router, and two stacks of eight matrices."""
    width = 1024 // shrink
    model = _Residual(nn.LayerNorm(width), _Experts(8, width, 1408 // shrink))
    return Workload(model, tuple(torch.randn(2, 2048, width)), squared_error)


def by_width(width: int) -> Workload:
    """A small language model for the coordinate check, whose head starts as muP has it."""
    mlp = nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
    layers = dict(
        embedding=nn.Embedding(256, width),
        mlp=_Residual(nn.LayerNorm(width), *mlp),
        norm=nn.LayerNorm(width),
        head=nn.Linear(width, 256, bias=False),
    )
    nn.init.normal_(layers["head"].weight, std=1 / width)  # type: ignore[arg-type]
    tokens = torch.randint(256, (2, 16), generator=torch.Generator().manual_seed(0))
    return Workload(nn.Sequential(OrderedDict(layers)), tuple(tokens), _cross_entropy)


MODELS: dict[str, Callable[[int], Workload]] = {
    each.__name__: each for each in (gpt2, llama, resnet, experts)
}


def built_in(name: str, shrink: int = 1) -> Workload:
    """The same weights and batch at every call."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return MODELS[name](shrink)
