"""Optimizers as their users would write them, from public names alone."""

import functools

import torch

from static_optim import Hybrid
from static_optim.authoring import (
    DECAY_RATE,
    NON_NEGATIVE,
    Direction,
    Optimizer,
    Part,
    State,
    cautious,
    decoupled_decay,
    every,
    momentum,
    moving_average,
    orthogonalize,
    random_bits,
    total,
    wrap,
)
from static_optim_checks import Workload


class RowNormalisedMuon(Optimizer):
    ranges = {"lr": NON_NEGATIVE, "betas": (DECAY_RATE, DECAY_RATE), "weight_decay": NON_NEGATIVE}

    def __init__(self, params, lr=1e-3, betas=(0.95, 0.95), weight_decay=0.1, **options):
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay), **options)

    @staticmethod
    def declare(param, group):
        return {"mean": State(), "rows": State(shape=(len(param), 1))}

    @staticmethod
    def direction(param, grad, state, hp):
        mean, update = momentum(state["mean"], grad, hp["betas"][0])
        update = orthogonalize(update)
        rows = moving_average(state["rows"], update.square().mean(1, True), hp["betas"][1])
        update = update / (rows.sqrt() + 1e-8)
        rate = 0.2 * hp["lr"] / update.square().mean().sqrt()
        return Direction(update, rate, {"mean": mean, "rows": rows}, decoupled_decay(hp))


def with_rule(function, **state):
    """An optimizer class whose only setting is `lr`."""

    class Custom(Optimizer):
        ranges = {"lr": NON_NEGATIVE}
        rule, declare = staticmethod(function), staticmethod(lambda param, group: state)

        def __init__(self, params, lr=1e-2, **options):
            super().__init__(params, dict(lr=lr), **options)

    return Custom


def every_primitive(param, grad, state, hp):
    moved = total((param - state["start"]).square()).sqrt()
    step_size = 100 * hp["lr"] * (moved + 0.01) / total(grad * grad).sqrt()
    peak = every(2, hp["global_step"], lambda: grad.abs().amax(-1, True) + 0 * grad, state["peak"])
    kept = random_bits(grad, state["step"], seed=7) < 2**23
    return param - step_size * kept * grad / peak, {"peak": peak}


class EveryPrimitive(with_rule(every_primitive, start=State("param"), peak=State(1.0))):
    """Named, so that it can be sent to another rank."""


CautiousHadronForMatrices = functools.partial(
    wrap(Hybrid, cautious), embeddings="adamw", matrices={"hadron": {"TCov": 2, "sweeps": 1}}
)


EVERY_OPTION = dict(
    row_blocks=(3, 1),
    ns_coefficients=[(2.0, -1.5, 0.5), (1.5, -0.5, 0.0)],
    adjust_lr_fn="spectral_unclamped",
    cautious=True,
    cautious_decay=True,
)


def one_matrix():
    """A workload whose weight suits `EVERY_OPTION`."""
    torch.manual_seed(0)
    model = torch.nn.Linear(6, 4, bias=False)
    return Workload(model, torch.randn(8, 6), lambda model, x: model(x).float().square().mean())


class Hyperball(Part):
    """The manual's example."""

    @staticmethod
    def declare(param, group):
        return {"radius": State(shape=())}

    @staticmethod
    def direction(direction, param, grad, state, hp):
        radius = torch.where(state["step"] == 1, param.norm(), state["radius"])
        rate = hp["lr"] * radius / direction.tensor.norm().clamp(min=1e-12)
        return Direction(direction.tensor, rate, {"radius": radius})

    @staticmethod
    def finish(new, param, grad, state, hp):
        return new * (state["radius"] / new.norm().clamp(min=1e-12)), {}


# All that watches and steadies a run
WATCHING = dict(statistics=True, skip_spikes=6.0, ema=0.9)
