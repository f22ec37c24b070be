"""muP: parameter groups under which a rate that was tuned on a narrow model suits a wide one."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from static_optim.algorithms import routing
from static_optim.algorithms.routing import Assignment
from static_optim.rules.widths import ADAMS_SCALE, WIDTH_RATIO, own_scale
from static_optim.runtime.optimizer import Optimizer


def mup_groups(
    model: nn.Module, base: nn.Module, groups: Iterable[Mapping[str, Any]] | None = None
) -> list[dict[str, Any]]:
    """The model's parameters in groups that each have a `"width_ratio"`, for any of our optimizers.

    That is how many times as wide a matrix's input is as in `base`. It is 1 for embeddings and
    vectors. The step scales the group's rate by it, in the way that suits the algorithm.

    Args:
        base: The same architecture at the width where the rate was tuned. It may be on `"meta"`.
        groups: Your own groups, to be split further. By default there is one of all parameters.

    >>> import torch, static_optim
    >>> model, base = torch.nn.Linear(64, 64), torch.nn.Linear(16, 16)
    >>> [(g["param_names"], g["width_ratio"]) for g in static_optim.mup_groups(model, base)]
    [(['weight'], 4.0), (['bias'], 1.0)]
    """
    assignments, narrow = routing.route(model, {}), dict(base.named_parameters())
    split = []
    for group in [{"params": model.parameters()}] if groups is None else groups:
        given, by_ratio = group["params"], {}  # type: ignore[var-annotated]
        for entry in [given] if isinstance(given, Tensor) else given:
            if (param := entry[1] if isinstance(entry, tuple) else entry) not in assignments:
                raise ValueError(f"the model lacks a parameter of shape {tuple(param.shape)}")
            by_ratio.setdefault(_ratio(param, assignments[param], narrow), []).append(param)
        for ratio, params in by_ratio.items():
            names = [assignments[param].name for param in params]
            split.append({**group, "params": params, "param_names": names, WIDTH_RATIO: ratio})
    return split


def _ratio(param: Tensor, assignment: Assignment, narrow: Mapping[str, Tensor]) -> float:
    if assignment.purpose not in (routing.MATRICES, routing.HEAD):
        return 1.0
    if (other := narrow.get(assignment.name)) is None or other.ndim != param.ndim:
        raise ValueError(
            f"the base model has no matrix {assignment.name!r}: it must differ only in its widths"
        )
    return _inputs(param, assignment) / _inputs(other, assignment)


def _inputs(matrix: Tensor, assignment: Assignment) -> int:
    if assignment.transposed:
        return matrix.shape[0]
    return matrix.shape[-1] if assignment.stacked else math.prod(matrix.shape[1:])


def convert_adams_scales(optimizer: Optimizer, model: nn.Module) -> bool:
    """Give the groups of hidden matrices their algorithm's own `adjust_learning_rate`.

    ModelZoo's is `1 / width`, which is right for Adam. Call this once, on fresh groups. It returns
    whether any group has such a scale.
    """
    if not (groups := [g for g in optimizer.param_groups if g.get(ADAMS_SCALE, 1) != 1]):
        return False
    hidden = {p for p, each in routing.route(model, {}).items() if each.purpose == routing.MATRICES}
    for group in (group for group in groups if not hidden.isdisjoint(group["params"])):
        group[ADAMS_SCALE] = own_scale(optimizer._engine.mixture.algorithm_of(group), group)
    return True
