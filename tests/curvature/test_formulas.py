import copy

import pytest
import torch
from torch import nn

from static_optim import KFAC, Hadron
from tests.curvature.common import assert_same_run, batch, both, loss_of, network, plain_run, train
from tests.curvature.reference import Reference

VARIANTS = [
    (KFAC, {"momentum": 0.9}),
    (Hadron, {"muon_momentum": 0.95}),
    (Hadron, {"muon_momentum": 0.8, "srm_gamma": 0.7}),
]


def train_both(model, algorithm, settings, steps=7, shape=(8, 2, 4, 4), **ours_only):
    twin = copy.deepcopy(model)
    optimizer = algorithm(model, **{"solver": "eigh"} | ours_only, **settings)
    reference = Reference(twin, ours_only.get("max_factor_size", 10**6), **settings)
    train(model, optimizer, steps, shape=shape)
    train(twin, reference, steps, shape=shape)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-7, atol=1e-8)
    return optimizer, reference


@pytest.mark.parametrize(("algorithm", "own"), VARIANTS)
@pytest.mark.parametrize("batch_averaged", [True, False])
@pytest.mark.parametrize("kl_clip", [1e-5, 1e3])
def test_eigh_follows_the_formulas(algorithm, own, batch_averaged, kl_clip):
    settings = {"lr": 0.03, "TCov": 2, "TInv": 3, "stat_decay": 0.3, "weight_decay": 0.1}
    settings |= {"batch_averaged": batch_averaged, "kl_clip": kl_clip, "damping": 0.01}
    _, reference = train_both(network(), algorithm, settings | own)
    assert (reference.nu < 1) == (kl_clip < 1)


@pytest.mark.parametrize(("algorithm", "own"), VARIANTS[::2])
@pytest.mark.parametrize(
    "convolution",
    [
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": (3, 2), "stride": (1, 3), "dilation": (2, 1), "padding": (0, 2)},
        {"kernel_size": 3, "groups": 2, "bias": False},
        {"kernel_size": 2, "groups": 4},
        {"kernel_size": 1, "groups": 4, "bias": False},
        {"kernel_size": (2, 3), "dilation": (1, 2), "padding": "same"},
        {"kernel_size": 3, "padding": "valid"},
        {"kernel_size": (3, 2), "padding": "same", "padding_mode": "reflect"},
        {"kernel_size": 3, "padding": 1, "padding_mode": "circular"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions(algorithm, own, convolution):
    torch.manual_seed(0)
    model = nn.Conv2d(4, 4, **convolution).double()
    settings = {"lr": 0.03, "TCov": 1, "TInv": 1, "stat_decay": 0.01}
    train_both(model, algorithm, settings | own, steps=2, shape=(3, 4, 6, 7))


@pytest.mark.parametrize(("algorithm", "own"), VARIANTS[:2])
@pytest.mark.parametrize("limit", [3, 9])
def test_a_factor_past_the_limit_is_diagonal(algorithm, own, limit):
    model = network()
    settings = {"lr": 0.03, "TCov": 2, "TInv": 2, "stat_decay": 0.3}
    optimizer, _ = train_both(model, algorithm, settings | own, max_factor_size=limit)
    assert optimizer.state[model[7].weight]["input_factor"].shape == (1, 1, 20)


def test_diagnostics_hold_each_layers_rho():
    model = network()
    optimizer, reference = train_both(model, Hadron, {"lr": 0.03, "muon_momentum": 0.9})
    assert list(optimizer.diagnostics) == ["0", "3", "7"]
    ours = torch.cat([layer["rho"] for layer in optimizer.diagnostics.values()])
    torch.testing.assert_close(ours, torch.stack(list(reference.rho.values())))


def test_layers_of_one_shape_are_batched_without_mixing(monkeypatch):
    monkeypatch.setattr("static_optim.runtime.planning.dispatch.STACKED", 60)  # two at a time
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(5))).double()
    settings = {"lr": 0.03, "TCov": 1, "TInv": 1, "muon_momentum": 0.9, "srm_gamma": 0.5}
    train_both(model, Hadron, settings, steps=3, shape=(8, 5))


@both
def test_tracking_takes_the_steps_of_a_fresh_eigh(algorithm):
    start = torch.nn.utils.parameters_to_vector(network().parameters())
    moves = []
    for settings in ({}, {"solver": "eigh", "TInv": 2}):
        params = plain_run(algorithm, 10, TCov=2, **settings).param_groups[0]["params"]
        moves.append(torch.nn.utils.parameters_to_vector(params) - start)
    assert torch.cosine_similarity(*moves, dim=0) > 0.999


@both
def test_groups_have_their_own_settings(algorithm):
    """Without the KL clip, which couples them, two groups are two optimizers."""
    first = {"lr": 0.02, "damping": 0.1, "TCov": 2, "stat_decay": 0.5, "max_factor_size": 6}
    second = {"lr": 0.01, "solver": "eigh", "TCov": 1, "TInv": 3, "batch_averaged": False}
    model, twin = network(), network()
    groups = [
        {"params": model[:3].parameters(), **first},
        {"params": model[3:].parameters(), **second},
    ]
    together = algorithm(groups, kl_clip=None)
    together.attach(model)
    apart = [
        algorithm(twin[:3], kl_clip=None, **first),
        algorithm(twin[3:], kl_clip=None, **second),
    ]
    train(model, together, 5)
    for step in range(5):
        twin.zero_grad()
        loss_of(twin, batch(step)).backward()
        for optimizer in apart:
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@both
def test_a_bias_in_another_group_is_preconditioned_with_its_weight(algorithm):
    model = network()
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == m]} for m in (False, True)
    ]
    optimizer = algorithm(groups, lr=0.03)
    optimizer.attach(model)
    train(model, optimizer, 3)
    expected = plain_run(algorithm, lr=0.03).param_groups[0]["params"]
    torch.testing.assert_close(list(model.parameters()), expected)


@both
def test_closure(algorithm):
    model = network()
    optimizer = algorithm(model, TCov=2)
    for step in range(3):

        def closure(inputs=batch(step)):  # noqa: B008
            optimizer.zero_grad()
            loss = loss_of(model, inputs)
            loss.backward()
            return loss

        assert optimizer.step(closure) > 0
    assert_same_run(optimizer, plain_run(algorithm, TCov=2))


@both
def test_clipping_scales_the_gradient_but_not_the_statistics(algorithm):
    model = network()
    by_hand = algorithm(model, lr=0.03, TCov=1)
    for step in range(3):
        by_hand.zero_grad()
        loss_of(model, batch(step)).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        by_hand.step()
    assert_same_run(plain_run(algorithm, lr=0.03, TCov=1, max_grad_norm=0.1), by_hand)


@both
@pytest.mark.parametrize("solver", ["tracking", "eigh"])
def test_singular_and_zero_factors_give_a_finite_step(algorithm, solver):
    torch.manual_seed(0)
    model = nn.Linear(512, 64, bias=False)
    optimizer = algorithm(model, TCov=1, TInv=1, stat_decay=0.0, solver=solver)
    inputs = torch.randn(4, 512) * 100
    inputs[:, :100], inputs[:, 100:200] = 0, inputs[:, 200:300]
    for features, weight in [(inputs, 1), (torch.zeros(4, 512), 1), (inputs, 0)]:
        optimizer.zero_grad()
        (weight * loss_of(model, features)).backward()
        optimizer.step()
        for tensor in (model.weight, *optimizer.state[model.weight].values()):
            assert tensor.isfinite().all()
    assert not optimizer.state[model.weight]["output_factor"].any()
