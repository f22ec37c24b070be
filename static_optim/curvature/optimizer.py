"""The step that K-FAC and Hadron share."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from static_optim.authoring import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Group,
    Hyperparameters,
    Options,
    ParamsT,
    Range,
    Unpack,
)
from static_optim.curvature.attachment import AttachedOptimizer, Block
from static_optim.curvature.clock import Branch, Due, is_recorded, select
from static_optim.curvature.factors import (
    SOLVERS,
    blend,
    factors_in,
    grouped,
    precondition,
    solve,
    solved_parts,
)
from static_optim.curvature.products import without_autocast
from static_optim.curvature.recorder import Sums
from static_optim.curvature.replay import Replay
from static_optim.engine.plain import total
from static_optim.engine.slots import Control, Gradients, Slot
from static_optim.rules.algorithm import Rule
from static_optim.rules.precision import compute_dtype
from static_optim.rules.ranges import check_count
from static_optim.runtime.plan import Plan

# A CUDA graph holds on to its scratch memory, and larger models keep the GPU busy without one.
REPLAYED_ELEMENTS = 2**26


class CurvatureOptimizer(AttachedOptimizer):
    """Replaces each layer's gradient by its clipped natural gradient, then applies `rule`.

    Attributes:
        grad_scaler: The `torch.amp.GradScaler`, since hooks see scaled gradients. `scaler.step`
            sets it, unless a wrapper hides the optimizer from the scaler.
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "stat_decay": FRACTION,
        "damping": POSITIVE,
        "kl_clip": Range(0, exclude_low=True, optional=True),
        "weight_decay": NON_NEGATIVE,
    }

    def __init__(
        self,
        model: nn.Module | ParamsT,
        defaults: dict[str, Any],
        grad_scaler: torch.amp.GradScaler | None,
        **options: Unpack[Options],
    ) -> None:
        self.grad_scaler = grad_scaler
        super().__init__(model, defaults, **options)

    @staticmethod
    def check_group(group: Group) -> None:
        for name in ("TCov", "TInv", "sweeps", "max_factor_size"):
            check_count(name, group[name])
        if group["solver"] not in SOLVERS:
            raise ValueError(f"solver must be one of {SOLVERS}, got {group['solver']!r}")

    def _refine(
        self, directions: dict[int, Tensor], settings: list[Hyperparameters], skip: Tensor | None
    ) -> dict[int, Tensor]:
        """What a subclass makes of the natural gradients, by slot index, before the KL clip."""
        return directions

    def _connect(self, plan: Plan) -> None:
        super()._connect(plan)
        self._statistics_checked = False
        params = [self._plan.slots[index].param for index in self._preconditioned()]
        devices = {param.device for param in params}
        replayable = (
            self.options.backend != "plain"
            and [device.type for device in devices] == ["cuda"]
            and sum(param.numel() for param in params) <= REPLAYED_ELEMENTS
        )
        self._replay = Replay(devices.pop()) if replayable else None

    def _preconditioned(self) -> list[int]:
        return [i for block in self._blocks for i in (block.weight, block.bias) if i is not None]

    def _step(self, closure: Any = None) -> Any:
        self._require_model()
        return super()._step(closure)

    def _update(self, plan: Plan, gradients: Gradients, control: Control) -> None:
        if not is_dynamo_compiling():
            self._check_statistics()
        with without_autocast(self.global_step.device):
            self._update_curvature(plan.slots, self._inverse_loss_scale(control), control.skip)
            directions = self._directions(gradients, control)
        substitutes = [
            None if grad is None else _substitute(grad, directions.get(index), control)
            for index, grad in enumerate(gradients.tensors)
        ]
        plan.apply(Gradients(substitutes), Control(None, control.skip))

    def _inverse_loss_scale(self, control: Control) -> Tensor | None:
        """What turns the output gradients that the hooks saw into true ones. None stands for 1."""
        if control.unscale is not None:
            return control.unscale
        if self.grad_scaler is not None:
            return 1 / self.grad_scaler.scale(self.grad_norm.new_ones(()))
        return None

    def _meet_scaler(self, scaler: torch.amp.GradScaler) -> None:
        self.grad_scaler = scaler

    # The periodic work

    def _update_curvature(
        self, slots: list[Slot], unscale: Tensor | None, skip: Tensor | None
    ) -> None:
        by_period = grouped(self._blocks, lambda block: block.recorder.period)
        by_solver = grouped(self._blocks, lambda block: _solver_of(slots[block.weight]))
        due = {n: self._clock.due(n) for n in [*by_period, *[key[0] for key in by_solver]]}
        self._clock.tick(skip)
        for period, blocks in by_period.items():
            if due[period] is not False:
                self._update_factors(slots, blocks, unscale, _unless(due[period], skip))
        for (period, solver, sweeps), blocks in by_solver.items():
            if due[period] is not False:
                self._update_bases(slots, blocks, solver, sweeps, _unless(due[period], skip))

    def _update_factors(
        self, slots: list[Slot], blocks: list[Block], unscale: Tensor | None, due: Due
    ) -> None:
        states = [slots[block.weight].state for block in blocks]
        settings = _settings([slots[block.weight] for block in blocks])
        staged = [tensor for block in blocks for tensor in block.recorder.sums()]
        ranks = self._replicas.count(staged[0])

        def blended() -> "list[Tensor]":  # quoted, or torch 2.4 cannot trace it
            sums = self._replicas.add_up(staged)
            return [
                matrix
                for n, state in enumerate(states)
                for matrix in blend(
                    state, Sums(*sums[3 * n : 3 * n + 3]), settings[n], ranks, unscale
                )
            ]

        _commit(due, [factor.matrix for state in states for factor in factors_in(state)], blended)
        for block in blocks:
            block.recorder.clear()

    def _update_bases(
        self, slots: list[Slot], blocks: list[Block], solver: str, sweeps: int, due: Due
    ) -> None:
        factors = [factor for block in blocks for factor in factors_in(slots[block.weight].state)]
        product = self._product
        _commit(due, solved_parts(factors), lambda: solve(factors, solver, sweeps, product))

    def _will_compile(self, rule: Rule | None) -> None:
        super()._will_compile(rule)
        self._gather()
        self._check_statistics()

    def _check_statistics(self) -> None:
        """Warn, at the first chance, of layers that would go on with identity factors."""
        if self._statistics_checked or self._clock.due(1) is not True:
            return
        expected = [
            block
            for block in self._blocks
            if self._plan.slots[block.weight].param.grad is not None
            and self._clock.due(block.recorder.period)
        ]
        self._statistics_checked = bool(expected)
        if missing := [block.name for block in expected if block.recorder.sums().samples == 0]:
            warnings.warn(
                f"{type(self).__name__} has gradients but no statistics for layers {missing}. It "
                "gathers them in backward(), from layers called in training mode after attach()",
                stacklevel=1,
            )

    # The work of every step

    def _directions(self, gradients: Gradients, control: Control) -> dict[int, Tensor | None]:
        """By slot index, what takes the place of each preconditioned gradient."""
        indices = self._preconditioned()
        arguments = [*[gradients.tensors[i] for i in indices], control.multiplier, control.skip]
        if (
            is_recorded(self.global_step)
            or self._replay is None
            # A setting given as a tensor has no address that a recording could rely on.
            or any(mirror.tensors for mirror in self._plan.mirrors)
        ):
            directions = self._clipped_directions(arguments)
        else:
            directions = self._replay(self._clipped_directions, arguments)
        return {index: directions[n] for n, index in enumerate(indices)}

    def _clipped_directions(self, arguments: list[Tensor | None]) -> list[Tensor | None]:
        """From the gradients of `_preconditioned()`, the multiplier and the skip flag."""
        slots, indices = self._plan.slots, self._preconditioned()
        multiplier, skip = arguments[-2:]
        settings = _settings(slots)
        grads = {
            indices[n]: _multiplied(grad, multiplier)
            for n, grad in enumerate(arguments[:-2])
            if grad is not None
        }
        directions: dict[int, Tensor] = {}
        for block in self._blocks:
            if block.weight in grads:
                damping = settings[block.weight]["damping"]
                directions.update(self._natural_gradient(block, grads, damping))
        directions = self._refine(directions, settings, skip)

        terms = [(settings[i]["lr"] ** 2 * (d * grads[i]).sum()) for i, d in directions.items()]
        divergence = total(terms)
        clipped = {}
        for index, direction in directions.items():
            clipped[index] = _kl_clipped(direction, divergence, settings[index]["kl_clip"])
        return [clipped.get(index) for index in indices]

    def _natural_gradient(
        self, block: Block, grads: dict[int, Tensor], damping: Tensor
    ) -> dict[int, Tensor]:
        geometry, state = block.geometry, self._plan.slots[block.weight].state
        matrix = geometry.to_matrix(grads[block.weight])
        bias = None if block.bias is None else grads.get(block.bias)
        if state["input_factor"].shape[-1] > geometry.inputs:
            shape = (geometry.groups, geometry.outputs, 1)
            column = matrix.new_zeros(shape) if bias is None else bias.reshape(shape)
            matrix = torch.cat([matrix, column.to(matrix.dtype)], dim=2)
        natural = precondition(matrix, state, damping, self._product)
        directions = {block.weight: geometry.from_matrix(natural[:, :, : geometry.inputs])}
        if block.bias is not None and bias is not None:
            directions[block.bias] = natural[:, :, geometry.inputs :].reshape(-1)
        return directions

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"grad_scaler": self.grad_scaler}


def _solver_of(slot: Slot) -> tuple[int, str, int]:
    """How often the slot's eigenvectors are renewed, by which solver and in how many sweeps."""
    group = slot.mirror.constants
    period = group["TInv"] if group["solver"] == "eigh" else group["TCov"]
    return int(period), group["solver"], int(group["sweeps"])


def _settings(slots: list[Slot]) -> list[Hyperparameters]:
    """Each slot's hyperparameters. Neighbours in one group share a reading."""
    settings: list[Hyperparameters] = []
    for index, slot in enumerate(slots):
        same = index > 0 and slot.mirror is slots[index - 1].mirror
        settings.append(settings[-1] if same else slot.mirror.read())
    return settings


def _unless(due: Due, skip: Tensor | None) -> Due:
    return due if skip is None else ~skip & due


def _commit(due: Due, targets: list[Tensor], compute: Branch) -> None:
    for index, value in enumerate(select(due, compute, lambda: targets)):
        targets[index].copy_(value)


def _substitute(grad: Tensor, direction: Tensor | None, control: Control) -> Tensor:
    return _multiplied(grad, control.multiplier) if direction is None else direction


def _multiplied(grad: Tensor, multiplier: Tensor | None) -> Tensor:
    wide = grad.to(compute_dtype(grad.dtype))
    return wide if multiplier is None else wide * multiplier.to(grad.device)


def _kl_clipped(direction: Tensor, divergence: Tensor | None, limit: Tensor | None) -> Tensor:
    if limit is None or divergence is None:
        return direction
    return direction * (limit / divergence.to(limit.device).clamp(min=1e-8)).sqrt().clamp(max=1)
