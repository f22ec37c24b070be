"""Sophia with the Gauss-Newton-Bartlett estimate (Liu et al., arXiv 2305.14342)."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from static_optim import torch_private
from static_optim.authoring import *
from static_optim.program.slots import Control, Gradients
from static_optim.runtime.engine import Engine
from static_optim.runtime.planning.jobs import Job, with_rule
from static_optim.runtime.planning.plan import Plan
from static_optim.runtime.plugins import Extension, Plugins
from static_optim.runtime.store.side_stream import SideStream


def _estimate(grad: Tensor, state: Tensors, hp: Hyperparameters) -> Tensor:
    return moving_average(state["hessian"], grad * grad, hp["betas"][1])


class SophiaG(Optimizer):
    """Momentum divided by an estimate of the Hessian's diagonal, and clipped element by element.

        m = b1 m + (1 - b1) g
        p = p (1 - lr weight_decay) - lr sign(m) min(|m| / max(rho bs h, eps), 1)

    Every few steps, run `sampled_label_loss(logits).backward()` and then `update_hessian()`;
    `bs` is the number of tokens in that loss. A trainer with one backward pass can set
    `hessian_interval=k` instead. Steps 1, k + 1, ... then update `h` from their own gradient,
    which gives the empirical Fisher rather than the paper's estimate.

    >>> import torch, static_optim
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = static_optim.SophiaG([weight], lr=0.1, bs=1, hessian_interval=10)
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([0.8900])
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "betas": (DECAY_RATE, DECAY_RATE),
        "rho": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
        "bs": POSITIVE,
        "eps": POSITIVE,
    }
    width_exponent = 1.0

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.965, 0.99),
        rho: float = 0.04,
        weight_decay: float = 0.1,
        *,
        bs: float,
        eps: float = 1e-15,
        hessian_interval: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def check_group(group: Group) -> None:
        if group["hessian_interval"] is not None:
            check_count("hessian_interval", group["hessian_interval"])

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return {"exp_avg": MOMENT, "hessian": SECOND_MOMENT}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        hessian = state["hessian"]
        if (interval := hp["hessian_interval"]) is not None:
            hessian = every(interval, state["step"], lambda: _estimate(grad, state, hp), hessian)
        mean = moving_average(state["exp_avg"], grad, hp["betas"][0])
        curvature = torch.maximum(hp["rho"] * hp["bs"] * hessian, hp["eps"])
        new = {"exp_avg": mean, "hessian": hessian}
        return Direction((mean / curvature).clamp(-1, 1), hp["lr"], new, decoupled_decay(hp))

    @staticmethod
    def sampled_label_loss(logits: Tensor) -> Tensor:
        """The mean cross-entropy against labels drawn from `logits`, whose last axis is classes."""
        logits = logits.reshape(-1, logits.shape[-1]).float()
        gumbel = -(-torch.rand_like(logits).log()).log()
        return F.cross_entropy(logits, (logits.detach() + gumbel).argmax(dim=-1))

    def update_hessian(self, grad_scaler: "torch.amp.GradScaler | None" = None) -> None:
        """`h = b2 h + (1 - b2) g^2` for each parameter that has a gradient.

        Pass `grad_scaler` if the loss was scaled. With it, or with `skip_nonfinite`, an estimate
        that has overflowed is dropped.
        """
        self._estimates.take(self._engine, grad_scaler, is_scheduled=False)

    def schedule_hessian_update(self, grad_scaler: "torch.amp.GradScaler | None" = None) -> None:
        """`update_hessian`, overlapping later work in eager CUDA.

        The gradients may be set to None at once. Any other write to them must follow a call of
        this optimizer, such as `zero_grad(set_to_none=False)`, which waits for the update.
        """
        self._estimates.take(self._engine, grad_scaler, is_scheduled=True)

    def _plug_in(self, plugins: Plugins) -> None:
        super()._plug_in(plugins)
        self._estimates = Estimates()
        plugins.extensions.append(self._estimates)

    @staticmethod
    def _check_as_role(group: Group) -> None:
        if group["hessian_interval"] is None:
            raise ValueError("there is no update_hessian() here, so SophiaG needs hessian_interval")


def _estimating(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
    return param, {"hessian": _estimate(grad, state, hp)}


ESTIMATE = Job("estimate", lambda slot: with_rule(slot, _estimating), is_in_step=False)


class Estimates(Extension):
    """Takes in estimates between steps, and warns of a run that has none."""

    jobs = (ESTIMATE,)

    def __init__(self) -> None:
        self.token = torch_private.register(self)
        self._may_lack_hessian, self._has_scheduled, self._needs_calls = True, False, False

    def take(
        self, engine: Engine, scaler: "torch.amp.GradScaler | None", is_scheduled: bool
    ) -> None:
        self._note_estimate(is_scheduled)
        (plan, gradients), counters = engine.begin(ESTIMATE), engine.counters
        with torch.no_grad():
            unscale = skip = None
            if scaler is not None:
                unscale = 1 / scaler.scale(torch.ones_like(counters.grad_norm)).reshape(())
            if scaler is not None or plan.skips_nonfinite:
                squares = plan.sum_of_squares(
                    gradients, Control(counters.clock, unscale, None, None)
                )
                skip = None if squares is None else ~squares.isfinite()
            control = Control(counters.clock, unscale, skip, unscale)
            if is_scheduled and not is_dynamo_compiling() and SideStream.can_serve(plan.params):
                held = gradients._replace(tensors=list(gradients.tensors))  # past zero_grad()
                device = counters.global_step.device
                engine.store.side_stream.start(device, plan.apply, held, control, ESTIMATE)
            else:
                plan.apply(gradients, control, ESTIMATE)

    def check_step(self, groups: list[Any]) -> None:
        if self._may_lack_hessian:
            self._needs_calls = any(group["hessian_interval"] is None for group in groups)

    def update(
        self, proceed: Callable[[], None], plan: Plan, gradients: Gradients, control: Control
    ) -> None:
        self._warn_without_hessian()
        proceed()

    def loaded(self) -> None:
        self._may_lack_hessian = False  # the run that saved it has had its warning

    @torch_private.while_tracing
    def _note_estimate(self, is_scheduled: bool) -> None:
        if self._has_scheduled and not is_scheduled:
            warnings.warn(
                "update_hessian() after schedule_hessian_update() takes in a second estimate. If "
                "it is there to wait for the first, remove it: SophiaG waits by itself.",
                stacklevel=5,
            )
        self._may_lack_hessian, self._has_scheduled = False, is_scheduled

    @torch_private.while_tracing
    def _warn_without_hessian(self) -> None:
        """Say that the step is sign-momentum, which nothing else would show."""
        if self._may_lack_hessian and self._needs_calls:
            warnings.warn(
                "SophiaG has no Hessian estimate yet, so this step is sign-momentum. Call "
                "update_hessian() before the first step and every few after, "
                "or set hessian_interval.",
                stacklevel=9,
            )
        self._may_lack_hessian = False
