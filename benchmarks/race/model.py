"""A GPT of 27M weights, with the rotary positions and normalised queries and keys of today's."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.corpus import CONTEXT, VOCABULARY

HEAD = 64  # the width of one


def turned(heads: Tensor, angles: Tensor) -> Tensor:
    first, second = F.rms_norm(heads, (HEAD,)).chunk(2, dim=-1)
    cos, sin = angles
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.key, self.value, self.mix = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        query, key = turned(query, angles), turned(key, angles)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, width: int = 512, depth: int = 6) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        angles = torch.arange(CONTEXT)[:, None] / 10_000 ** (torch.arange(0, HEAD, 2) / HEAD)
        self.register_buffer("angles", torch.stack([angles.cos(), angles.sin()]))
        for matrix in (param for param in self.parameters() if param.ndim == 2):
            nn.init.normal_(matrix, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each token from those before it."""
        windows = windows.long()
        with torch.autocast(windows.device.type, torch.bfloat16, enabled=windows.is_cuda):
            x = self.embedding(windows[:, :-1])
            for block in self.blocks:
                x = block(x, self.angles)
            logits = self.head(self.norm(x))
        return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())
