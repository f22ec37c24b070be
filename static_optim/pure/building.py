"""Building an optimizer's class from named tensors, for the pure function to follow."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from static_optim.curvature.attachment import LayerOptimizer, ModelOptimizer
from static_optim.rules.algorithm import Tensors
from static_optim.runtime.optimizer import Optimizer

_NEEDS_HOOKS = (
    "{} cannot be a pure function of the gradients: hooks in the model give it each layer's inputs "
    "and output gradients. SOAP takes its factors from the gradients alone"
)


@dataclass(frozen=True)
class Recipe:
    """An algorithm with its arguments, and how named parameters are to be grouped."""

    algorithm: type[Optimizer]
    arguments: dict[str, Any]
    groups: Sequence[Mapping[str, Any]]
    model: nn.Module | None

    def __post_init__(self) -> None:
        algorithm = self.algorithm
        if not (isinstance(algorithm, type) and issubclass(algorithm, Optimizer)):
            raise TypeError(f"functional takes a subclass of static_optim.Optimizer: {algorithm!r}")
        if issubclass(algorithm, LayerOptimizer):
            raise ValueError(_NEEDS_HOOKS.format(algorithm.__name__))
        if algorithm.step is not Optimizer.step:
            raise ValueError(f"{algorithm.__name__} overrides step(), which functional cannot run")
        if self.arguments.get("backend") == "triton":
            raise ValueError('backend="triton" writes in place: compile the function instead')
        for name in (name for name in ("packed", "specialize") if self.arguments.get(name)):
            raise ValueError(f"{name}=True needs state on the host, and a pure function has none")
        for group in self.groups:
            globs = group.get("params") if isinstance(group, Mapping) else None
            if not (isinstance(globs, Sequence) and all(isinstance(x, str) for x in globs)):
                raise TypeError('each group must be a dict with a glob, or a list, as its "params"')
        inspect.signature(algorithm).bind(None, **self.arguments)

    def build(self, params: Tensors) -> tuple[Optimizer, dict[Tensor, str]]:
        """The optimizer for tensors like these, and their names. It shares their memory."""
        leaves: Tensors = {name: nn.Parameter(x.detach()) for name, x in params.items()}
        twin = None if self.model is None else _twin(self.model, leaves)
        routes = twin is not None and issubclass(self.algorithm, ModelOptimizer)
        names = {leaf: name for name, leaf in leaves.items()}
        named = leaves if twin is None else {names.get(p, n): p for n, p in twin.named_parameters()}
        with torch.device("cpu"):
            if routes and not self.groups:
                optimizer = self.algorithm(twin, **self.arguments)  # type: ignore[arg-type]
            else:
                optimizer = self.algorithm(grouped(named, self.groups), **self.arguments)
                if routes:
                    optimizer.attach(twin)  # type: ignore[attr-defined]
        mixture = optimizer._engine.mixture
        try:
            mixture.check_ready()
        except RuntimeError:
            raise ValueError(
                "Hybrid needs model=, to tell embeddings from other matrices"
            ) from None
        for group in optimizer.param_groups:
            algorithm: Any = mixture.algorithm_of(group)
            if issubclass(algorithm, LayerOptimizer):
                raise ValueError(_NEEDS_HOOKS.format(algorithm.__name__))
            algorithm._check_as_role(group)
        return optimizer, names


def grouped(
    params: Mapping[str, Tensor], groups: Sequence[Mapping[str, Any]], is_part: bool = False
) -> list[dict[str, Any]]:
    """The first glob that matches wins, and the rest are a last group. A part may have no match."""
    left, filled = dict(params), []
    for group in groups:
        globs = [group["params"]] if isinstance(group["params"], str) else group["params"]
        for glob in () if is_part else globs:
            if not any(fnmatchcase(name, glob) for name in params):
                raise ValueError(f"{glob!r} matches no parameter; names look like {[*params][:3]}")
        names = [name for name in left if any(fnmatchcase(name, glob) for glob in globs)]
        filled.append({**group, "params": list(map(left.pop, names)), "param_names": names})
    rest = {"params": list(left.values()), "param_names": list(left)}
    return [*filled, rest] if left else filled


def _twin(model: nn.Module, params: Tensors) -> nn.Module:
    """A copy of the model that holds `params`, and no memory for anything else."""
    own = dict(model.named_parameters(remove_duplicate=False))
    for name in (
        name for name in params if name not in own or own[name].shape != params[name].shape
    ):
        raise ValueError(
            f"the model has no parameter {name!r} of shape {tuple(params[name].shape)}"
        )
    stand_ins: dict[int, Any] = {id(x): on_meta(x) for x in model.buffers()}
    stand_ins |= {id(x): nn.Parameter(on_meta(x), False) for x in own.values()}
    stand_ins |= {id(own[name]): param for name, param in params.items()}
    if len({id(own[name]) for name in params}) < len(params):
        raise ValueError("the model ties two of these parameters: give each just once")
    return copy.deepcopy(model, stand_ins)


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
