"""Our parameter groups against ModelZoo's own, when a checkout of it can be imported."""

import pytest
from torch import nn

import static_optim

optim_utils = pytest.importorskip("cerebras.modelzoo.common.optim_utils")
layers = pytest.importorskip("cerebras.modelzoo.layers")

TAGS = [
    {"params": ["linear.weight", "*embedding*"], "tag": "a"},
    {"params": "decoder.*", "tag": "b"},
]


def build_model():
    decoder = {
        "norm": layers.RMSNorm(4),
        "norm_gate": nn.Linear(4, 4),
        "linear": nn.Linear(4, 4),
        "dense": nn.Linear(4, 4),
        "batch": nn.BatchNorm1d(4),
        "frozen": nn.Linear(4, 4).requires_grad_(False),
    }
    decoder["dense"].weight_scale = nn.Parameter(decoder["dense"].bias.detach().clone())
    parts = {"decoder": nn.ModuleDict(decoder), "embedding": nn.Embedding(4, 4)}
    return nn.ModuleDict({**parts, "head": nn.Linear(4, 4)})


def outline(groups):
    return [
        (
            [id(param) for param in group["params"]],
            group["weight_decay"],
            set(group.get("tags", ())),
            group.get("adjust_learning_rate"),
        )
        for group in groups
    ]


@pytest.mark.parametrize("filters", [[], TAGS])
@pytest.mark.parametrize(
    "scales",
    [{}, {"embedding": 1.0}, {"decoder_kernel": 0.5, "embedding": 2.0}, {"decoder_kernel": 0.5}],
)
def test_same_groups_in_the_same_order(filters, scales):
    model = build_model()
    block = {"weight_decay": 0.1, "params": filters, "adjust_learning_rate": scales}
    config = {"optimizer": {"AdamW": block}, "schedulers": {"ConstantLR": {"learning_rate": 1}}}
    ours = static_optim.from_config(config, model)[0].param_groups
    assert outline(ours) == outline(optim_utils.configure_param_groups(model, block))
