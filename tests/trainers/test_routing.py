"""Hybrid on Hugging Face's architectures."""

import pytest
import torch
import transformers
from torch import nn

from static_optim import Hybrid, NorMuon

SIZES = dict(vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=1)
HEADS = dict(num_attention_heads=2, num_key_value_heads=2)


def language_model(kind, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **HEADS, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def switch():
    sizes = dict(vocab_size=32, d_model=8, d_kv=4, d_ff=12, num_heads=2, num_experts=2)
    layers = dict(num_layers=1, num_decoder_layers=1, num_sparse_encoder_layers=1)
    config = transformers.SwitchTransformersConfig(**sizes, **layers)
    return transformers.SwitchTransformersEncoderModel(config)


def with_adapter():
    """Named as peft names them, beside a dense layer that is called a gate."""
    factors = {f"lora_{side}": nn.ModuleDict(dict(default=nn.Linear(4, 4, False))) for side in "AB"}
    return nn.ModuleDict(dict(mlp=nn.ModuleDict(dict(gate=nn.Linear(4, 4), **factors))))


@pytest.mark.parametrize(
    ("build", "kinds"),
    [
        (lambda: language_model("mixtral"), {"routers": ["mlp.gate.weight"]}),
        (lambda: language_model("gpt_oss", num_local_experts=4), {"routers": ["router.weight"]}),
        (lambda: language_model("mamba"), {"decay_rates": ["A_log"]}),
        (switch, {"position_biases": ["_bias.weight"], "routers": ["router.classifier.weight"]}),
        (with_adapter, {"adapters": ["lora_A.default.weight", "lora_B.default.weight"]}),
    ],
)
def test_a_kind_of_parameter_is_named_and_can_be_routed_by_that_name(build, kinds):
    model = build()
    usual = {route.parameter: route for route in Hybrid(model).routing()}
    named = [route for route in usual.values() if "one of the" in route.reason]
    assert len(named) == sum(map(len, kinds.values()))
    for kind, endings in kinds.items():
        moved = [
            r for r in Hybrid(model, routing={kind: "lion"}).routing() if r.algorithm == "lion"
        ]
        for route, ending in zip(moved, endings, strict=True):
            assert route.parameter.endswith(ending) and kind in usual[route.parameter].reason


def test_under_hadron_experts_and_routers_get_muon_and_the_model_learns_as_fast():
    model = language_model("mixtral", num_local_experts=4)
    optimizer = Hybrid(model, lr=0.03, matrices="hadron")
    routes = {route.parameter.split("layers.0.")[-1]: route for route in optimizer.routing()}
    assert routes["self_attn.q_proj.weight"].algorithm == "hadron"
    for name in ("mlp.gate.weight", "mlp.experts.down_proj"):
        assert routes[name].algorithm == "muon"
    assert optimizer.param_groups[routes["mlp.experts.down_proj"].group]["stacked"] is True

    def final_loss(model, optimizer):
        for _ in range(15):
            (loss := model(tokens, labels=tokens).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss

    tokens, twin = torch.randint(32, (4, 8)), language_model("mixtral", num_local_experts=4)
    assert final_loss(model, optimizer) < 1.1 * final_loss(twin, Hybrid(twin, lr=0.03)) < 2.5


def test_hadron_takes_steps_of_adamws_size_and_normuon_knows_conv1ds_neurons():
    model = transformers.GPT2Model(
        transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)
    )
    weight = model.h[0].mlp.c_fc.weight
    assert Hybrid(model, matrices=NorMuon).state[weight]["row_var"].shape == (1, 64)

    optimizer, before = (
        Hybrid(model, lr=1, weight_decay=0, matrices="hadron"),
        weight.detach().clone(),
    )
    model(torch.randint(32, (8, 8))).last_hidden_state[..., 0].square().mean().backward()
    optimizer.step()
    assert 0.1 < (weight - before).square().mean().sqrt() < 0.25
