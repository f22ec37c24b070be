"""Optimizers as their users would write them, from public names alone."""

import functools

from static_optim import Hybrid
from static_optim.authoring import (
    DECAY_RATE,
    NON_NEGATIVE,
    Direction,
    Optimizer,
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
    step_size = (moved + 0.01) / total(grad * grad).sqrt()
    peak = every(2, hp["global_step"], lambda: grad.abs().amax(-1, True) + 0 * grad, state["peak"])
    kept = random_bits(grad, state["step"], seed=7) < 2**23
    return param - step_size * kept * grad / peak, {"peak": peak}


class EveryPrimitive(with_rule(every_primitive, start=State("param"), peak=State(1.0))):
    """Named, so that it can be sent to another rank."""


CautiousHadronForMatrices = functools.partial(
    wrap(Hybrid, cautious), embeddings="adamw", matrices={"hadron": {"TCov": 2, "sweeps": 1}}
)
