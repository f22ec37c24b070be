"""Every distinct optimizer block of ModelZoo 2.10.0, if a copy lies beside the checkout."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import static_optim

BLOCKS = Path(__file__).parents[3] / "shared" / "modelzoo" / "blocks.json"
ENTRIES = json.loads(BLOCKS.read_text()) if BLOCKS.exists() else []
# The names that DINOv2's globs and muP's default groups look for.
NAMES = [
    *("net.mask_token", "net.cls_embedding", "net.position_embeddings.weight"),
    *("net.embedding_layer.linear_proj.weight", "net.mlp.0.weight", "net.last_layer.weight"),
    *("net.transformer_encoder.norm.weight", "net.mlp.decoder.linear.weight", "net.mlp.0.bias"),
    *(
        f"net.encoder.transformer_encoder.layers.{layer}.{part}.proj.weight"
        for layer in range(24)
        for part in ("self_attn", "ffn")[: 2 if layer == 0 else 1]
    ),
]


def model_with(names):
    model = nn.Module()
    for name in names:
        *path, leaf = name.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, nn.Parameter(torch.zeros(2)))
    return model


@pytest.mark.filterwarnings("error::static_optim.config.ConfigWarning")
@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: Path(entry["source"]).stem)
def test_block_loads_and_steps(entry):
    text = json.dumps(entry["config"])
    model = model_with(NAMES if '"tag"' in text else NAMES[:9])
    optimizer, scheduler = static_optim.from_config(entry["config"], model)
    assert f'"{type(optimizer).__name__.lower()}"' in text.lower()
    assert (optimizer.options.max_grad_norm is not None) == ("max_gradient_norm" in text)

    # Some schedules hold the rate at 0 for their first thousand steps.
    for step in (0, 1, 2, 10, 2000):
        scheduler.step(step)
        for param in model.parameters():
            param.grad = torch.ones(2)
        optimizer.step()
    assert all(-1 < value < 0 for param in model.parameters() for value in param.tolist())
