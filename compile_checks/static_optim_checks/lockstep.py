"""A compiled step beside an eager one, from the same weights, state and gradients at every step.

Two runs that were left to themselves would drift apart, and need a tolerance that hides faults.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from static_optim.program.update import widen
from static_optim.rules.state import PARAM, RESIDUALS

from .eager import PrecisionWatch
from .holdings import Snapshot, as_written, tensors_among
from .subject import Subject, Training
from .torch_internals import Compiler, raising_errors

_POISONED_STEP = 4
_BASIS = re.compile(r"_(basis|eigenvectors)\b")


@dataclass
class Agreement:
    """The worst error of the weights and of each kind of state, with the step at which it fell."""

    graphs: int = 0
    tolerance: float = 0.0
    errors: dict[str, tuple[float, int]] = field(default_factory=dict)

    def note(self, name: str, error: float, step: int) -> None:
        error = math.inf if math.isnan(error) else error
        self.errors[name] = max(self.errors.get(name, (0.0, 0)), (error, step))


def compare(subject: Subject, backend: str) -> Agreement:
    """With `skip_nonfinite`, one step gets an infinite gradient."""
    compiler, agreement, precision = (
        Compiler(backend, fullgraph=True),
        Agreement(),
        PrecisionWatch(),
    )

    def poisoning(name: str, part: Callable[..., Any]) -> Callable[..., Any]:
        def poisoned() -> None:
            if step == _POISONED_STEP and subject.arguments.get("skip_nonfinite"):
                _gradients(eager)[0].fill_(math.inf)
            with precision:
                part()

        return poisoned if name == "step" else part

    def compiling(name: str, part: Callable[..., Any]) -> Callable[..., Any]:
        def on_eagers_gradients() -> None:
            for own, eagers in zip(_gradients(compiled), _gradients(eager), strict=True):
                own.copy_(eagers)
            compiled_step()

        if name != "step":
            return part
        compiled_step = compiler.compile(name, part)
        return on_eagers_gradients

    eager, compiled = Training(subject, wrap=poisoning), Training(subject, wrap=compiling)
    before, has_moved = _exact_weights(eager), False
    for step in range(subject.steps):
        eager.iterate(step)
        with raising_errors():
            compiled.iterate(step)
        after = _exact_weights(eager)
        with torch.no_grad():
            for name, error in _errors(compiled, eager, before, after):
                agreement.note(name, error, step + 1)
            own = compiled.values()
            for name, tensor in tensors_among(eager.values()).items():
                own[name].copy_(tensor)
        has_moved = has_moved or not all(map(torch.equal, before.values(), after.values()))
        before = after
    if not all(weight.isfinite().all() for weight in before.values()):
        raise FloatingPointError("eager training diverged")
    if not has_moved:
        raise ValueError("no weight has moved")
    agreement.graphs, agreement.tolerance = len(compiler.graphs["step"]), precision.tolerance
    return agreement


def _gradients(training: Training) -> list[Tensor]:
    return [param.grad for param in training.model.parameters() if param.grad is not None]


def _errors(
    compiled: Training, eager: Training, before: Snapshot, after: Snapshot
) -> Iterator[tuple[str, float]]:
    decays = _cautious_decays(eager)
    for name, weight in _exact_weights(compiled).items():
        yield "weights", weight_error(weight, after[name], before[name], decays.get(name))
    own, eagers = compiled.values(), tensors_among(eager.values())
    for name, expected in eagers.items():
        pair, factor = (own[name], expected), _BASIS.sub("_factor", name)
        if factor != name and factor in eagers:
            pair = approximation(eagers[factor], pair[0]), approximation(eagers[factor], expected)
        if name not in after and name.partition(" of ")[0] not in RESIDUALS:
            yield as_written(name), _error(*pair)


def _cautious_decays(training: Training) -> dict[str, float]:
    names = {param: name for name, param in training.model.named_parameters()}
    return {
        names[param]: float(group["lr"] * group.get("weight_decay", 0))
        for group in training.optimizer.param_groups
        if group.get("cautious_decay")
        for param in group["params"]
    }


def weight_error(
    actual: Tensor, expected: Tensor, before: Tensor, cautious_decay: float | None
) -> float:
    """Of a step's result, or of its update alone once the decay that it called for is taken out.

    A cautious decay jumps where an update passes 0, so rounding may decay a weight in one run only.
    """
    error = _error(actual, expected, before)
    if not cautious_decay:
        return error

    def undecayed(weight: Tensor) -> Tensor:
        change = weight - before
        rest = (change.abs() - cautious_decay * before.abs()).abs()
        return torch.where(change * before < 0, before + change.sign() * rest, weight)

    return min(error, _error(undecayed(actual), undecayed(expected), before))


def approximation(factors: Tensor, basis: Tensor) -> Tensor:
    """What a diagonal in this basis makes of the factors, once they have no small eigenvalues.

    Between equal eigenvalues, rounding decides the basis. So bases are compared by this.
    """
    lift = factors.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
    diagonal = (basis * (factors @ basis + lift * basis)).sum(-2, keepdim=True)
    return (basis * diagonal) @ basis.mT


def _exact_weights(training: Training) -> Snapshot:
    """Each with the residual that a half-precision weight has rounded away."""
    weights = {}
    for name, param in training.model.named_parameters():
        state = training.optimizer.state.get(param, {})
        stored = {key: state[key] for key in RESIDUALS if key in state}
        weights[name] = widen({PARAM: param.detach(), **stored}, ())[PARAM].clone()
    return weights


def _error(actual: Tensor, expected: Tensor, before: Tensor | None = None) -> float:
    """Beyond rounding, as a share of the change since `before`, or else of the value."""
    if torch.equal(actual, expected):
        return 0.0
    rounding = 2 * torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0.0
    is_code, expected = expected.dtype in (torch.int8, torch.uint8), expected.float()
    difference = (actual - expected).abs_().sub_(int(is_code)).clamp_(min=0)
    excess = _norm(difference) - rounding * _norm(expected)
    size = _norm(expected if before is None else expected - before)
    return 0.0 if excess <= 0 else float(excess / size)


def _norm(tensor: Tensor) -> Tensor:
    """Scaled, since squares of second moments would underflow."""
    peak = torch.linalg.vector_norm(tensor, math.inf).clamp(min=1e-37)
    return (tensor / peak).norm() * peak
